package clusters

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/workload"
	"github.com/kproxy/kproxy/internal/observe/inspect"
)

// serviceAccount creates an account, and returns a source of new tokens for it.
func serviceAccount(t *testing.T, cp *harness.ControlPlane, namespace, name string) func() harness.Credential {
	core := cp.APIServers[0].Clientset(cp.AdminToken).CoreV1()
	_, err := core.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		check(t, err)
	}
	accounts := core.ServiceAccounts(namespace)
	_, err = accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		check(t, err)
	}
	seconds := int64(3600)
	return func() harness.Credential {
		seconds++ // Older apiservers would otherwise issue the same token twice.
		issued, err := accounts.CreateToken(t.Context(), name,
			&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: &seconds}}, metav1.CreateOptions{})
		check(t, err)
		return harness.Credential{Token: issued.Status.Token}
	}
}

// discoveryToken returns the file of a token that has only the permissions which the manual lists.
func discoveryToken(t *testing.T, cp *harness.ControlPlane) string {
	manual, err := os.ReadFile("../../docs/tasks/discovery.md")
	check(t, err)
	role := regexp.MustCompile("(?s)```yaml\n(apiVersion: rbac.*?)```").FindSubmatch(manual)
	if role == nil {
		t.Fatal("docs/tasks/discovery.md shows no Role")
	}
	_, err = harness.Output(cp.APIServers[0].Kubectl(t.Context(), cp.AdminToken, "apply", "--validate=false", "-f", writeFile(t, string(role[1]))))
	check(t, err)
	return writeFile(t, serviceAccount(t, cp, "kproxy", "kproxy")().Token)
}

// advertising restarts the apiservers on addresses of their own and one port, as on separate machines,
// because an EndpointSlice may not hold a loopback address. It returns a function that starts one again.
func advertising(t *testing.T, cp *harness.ControlPlane) (start func(*harness.APIServer) error) {
	harness.Need(t, harness.CanDropPackets()) // which proves that the network namespace is the tests' own
	ip, serving := harness.NeedProgram(t, "ip"), filepath.Join(t.TempDir(), "serving")
	hosts := []string{"192.0.2.11", "192.0.2.12"}
	check(t, cp.PKI.CA.Serving(append(hosts, "kubernetes")...).Write(serving))
	for i, s := range cp.APIServers {
		_, err := harness.Output(exec.Command(ip, "address", "replace", hosts[i]+"/32", "dev", "lo"))
		check(t, err)
		s.Kill()
		original := s.Address
		s.Address = hosts[i] + ":6443"
		t.Cleanup(func() {
			s.Kill()
			s.Address = original
		})
	}
	start = func(s *harness.APIServer) error {
		host, _, _ := strings.Cut(s.Address, ":")
		flags := []string{
			"--bind-address=" + host, "--advertise-address=" + host, "--endpoint-reconciler-type=lease",
			"--tls-cert-file=" + serving + ".crt", "--tls-private-key-file=" + serving + ".key",
		}
		if cp.StopsAbruptly() {
			flags = append(flags, "--shutdown-delay-duration=5s") // as the manual advises, so that no write is under way at the exit
		}
		return s.Start(t.Context(), flags...)
	}
	return start
}

// awaitBackends waits until kproxy has just these backends, all healthy.
func awaitBackends(t *testing.T, proxy *harness.Proxy, servers ...*harness.APIServer) {
	t.Helper()
	var wanted []string
	for _, s := range servers {
		wanted = append(wanted, s.Address+" healthy")
	}
	check(t, proxy.AwaitStatus(t.Context(), func(status inspect.Status) error {
		var got []string
		for _, b := range status.Clusters[0].Backends {
			got = append(got, b.Address+" "+b.State)
		}
		slices.Sort(got)
		if source := status.Clusters[0].Discovery; !slices.Equal(got, wanted) || source == nil || source.LastAnswer.IsZero() {
			return fmt.Errorf("the backends are %q, want %q; discovery says %+v", got, wanted, source)
		}
		return nil
	}))
}

func TestBackendsFollowEndpointSlices(t *testing.T) {
	cp, host, ctx := prodPlane(t), devPlane(t), t.Context()
	a, b := cp.APIServers[0], cp.APIServers[1]
	start := advertising(t, cp)
	check(t, start(a))

	// One kproxy reads what the apiservers say of themselves, and has only one of them as its seed.
	own := harness.NewProxy(t, cp, harness.ProxyOptions{
		Backends: []*harness.APIServer{a},
		Cluster:  "discovery: {endpoint_slices: {service: default/kubernetes, token_file: " + discoveryToken(t, cp) + "}}",
	})
	// The other has no seed, and reads a Service in another cluster.
	publish := hostedService(t, host)
	publish(map[*harness.APIServer]bool{a: true, b: false})
	hostToken := discoveryToken(t, host)
	hostedConfig := func(p *harness.Proxy) string {
		return regexp.MustCompile(`backends: .*`).ReplaceAllLiteralString(p.GeneratedConfig(), fmt.Sprintf(
			"discovery: {endpoint_slices: {service: default/tenant, server: %q, ca_file: %s, token_file: %s}}",
			host.APIServers[0].URL(), host.PKI.File("ca.crt"), hostToken))
	}
	hosted := harness.NewProxy(t, cp, harness.ProxyOptions{Config: hostedConfig})
	awaitBackends(t, own, a)
	awaitBackends(t, hosted, a)
	ownLoad := workload.Must(t, cp, own.Endpoint, workload.Options{})
	hostedLoad := workload.Must(t, cp, hosted.Endpoint, workload.Options{})

	t.Log("a second apiserver joins")
	check(t, start(b))
	awaitBackends(t, own, a, b)
	awaitBackends(t, hosted, a)
	publish(map[*harness.APIServer]bool{a: true, b: true})
	awaitBackends(t, hosted, a, b)

	t.Log("the first leaves the hosted Service, with every watch on it")
	publish(map[*harness.APIServer]bool{b: true})
	awaitBackends(t, hosted, b)

	t.Log("the Service is emptied")
	publish(nil)
	check(t, hosted.AwaitStatus(ctx, func(status inspect.Status) error {
		if status.Clusters[0].Discovery.Problem == "" {
			return errors.New("the status does not say that the backends are stale")
		}
		return nil
	}))
	awaitBackends(t, hosted, b)
	reload(t, hosted, hostedConfig(hosted)+"log: {level: debug}\n")
	awaitBackends(t, hosted, b)
	hostedLoad.WantUndisturbed(t)

	t.Log("the seed shuts down, and takes itself off default/kubernetes")
	check(t, a.Terminate())
	awaitBackends(t, own, b)
	reload(t, own, own.GeneratedConfig()+"log: {level: debug}\n")
	awaitBackends(t, own, b)
	ownLoad.WantUndisturbed(t)

	t.Log("kproxy is upgraded while its only seed is gone")
	a.Kill()
	check(t, own.Signal(syscall.SIGUSR2))
	harness.Eventually(t, func(context.Context) error {
		if !own.Exited() && !strings.Contains(own.Log(), "upgrade failed") {
			return errors.New("the upgrade has not ended")
		}
		return nil
	})
	want(t, 200, own.HTTPClient(cp.Admin), own.URL()+configMaps)
}

// hostedService returns a function that lists apiservers, ready or not, under the Service default/tenant.
func hostedService(t *testing.T, host *harness.ControlPlane) func(map[*harness.APIServer]bool) {
	server, collection := host.APIServers[0], "/apis/discovery.k8s.io/"+host.VersionOf(21)+"/namespaces/default/endpointslices"
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{GenerateName: "tenant-", Labels: map[string]string{discoveryv1.LabelServiceName: "tenant"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports: []discoveryv1.EndpointPort{
			{Name: new("konnectivity"), Port: new(int32(8132))},
			{Name: new("https"), Port: new(int32(6443))},
		},
	}
	check(t, server.Exchange(t.Context(), host.AdminToken, http.MethodPost, collection, slice))
	return func(servers map[*harness.APIServer]bool) {
		slice.Endpoints = nil
		for s, ready := range servers {
			address, _, _ := strings.Cut(s.Address, ":")
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{address}, Conditions: discoveryv1.EndpointConditions{Ready: &ready},
			})
		}
		check(t, server.Exchange(t.Context(), host.AdminToken, http.MethodPut, collection+"/"+slice.Name, slice))
	}
}

func TestDiscoveryFindsASeedAgainAfterAFullStop(t *testing.T) {
	cp := prodPlane(t)
	a, b := cp.APIServers[0], cp.APIServers[1]
	start := advertising(t, cp)
	check(t, start(a))
	check(t, start(b))
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Cluster: "discovery: {endpoint_slices: {service: default/kubernetes, token_file: " + discoveryToken(t, cp) + "}}",
	})
	awaitBackends(t, proxy, a, b)

	t.Log("the first stops, and leaves the second alone on the list")
	check(t, a.Terminate())
	awaitBackends(t, proxy, b)
	a.Kill()

	t.Log("the second stops too, and only the first returns")
	b.Kill()
	check(t, proxy.AwaitState(t.Context(), b, "dead"))
	check(t, start(a))
	returned := time.Now()
	check(t, proxy.AwaitState(t.Context(), a, "healthy"))
	// An apiserver that has failed to list itself at its start tries again after 10 s.
	if took := time.Since(returned); took > 20*time.Second {
		t.Errorf("kproxy took %v to use the apiserver", took)
	}
	want(t, 200, proxy.HTTPClient(cp.Admin), proxy.URL()+configMaps)
}
