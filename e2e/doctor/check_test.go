// Package doctor tries "kproxy check" on real apiservers, set up rightly and in each wrong way that it knows.
package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }

// namesUsersSince is the first minor version with SelfSubjectReview.
const namesUsersSince = 28

// setUp is a configuration, by default the right one.
type setUp struct {
	cp       *harness.ControlPlane
	backends string
	tls      string
	identity string
	more     string
}

func newSetUp(t *testing.T) setUp {
	cp := harness.Shared(t)
	s := setUp{cp: cp, backends: fmt.Sprintf("%q, %q", cp.APIServers[0].Address, cp.APIServers[1].Address)}
	s.tls = "ca_file: " + cp.PKI.File("ca.crt")
	s.identity = s.withProxyPair(cp.PKI.File("front-proxy-client"))
	return s
}

func (s setUp) withProxyPair(stem string) string {
	return fmt.Sprintf("client_ca_file: %s, proxy_cert_file: %s.crt, proxy_key_file: %[2]s.key", s.cp.PKI.File("ca.crt"), stem)
}

func (s setUp) withProxy(t *testing.T, c harness.Credential) string {
	stem := filepath.Join(t.TempDir(), "proxy")
	harness.Check(t, c.Write(stem))
	return s.withProxyPair(stem)
}

func (s setUp) command(t *testing.T, args ...string) *exec.Cmd {
	binary, err := harness.KproxyBinary()
	harness.Check(t, err)
	return exec.CommandContext(t.Context(), binary, append([]string{"check", "--config", write(t, fmt.Sprintf(`
listeners: [{address: "127.0.0.1:1", tls: {cert_file: %s.crt, key_file: %[1]s.key}}]
clusters: [{name: c, backends: [%s], tls: {%s}, identity: {%s}, %s}]
`, s.cp.PKI.File("apiserver"), s.backends, s.tls, s.identity, s.more))}, args...)...)
}

func write(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file.yaml")
	harness.Check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func outcome(cmd *exec.Cmd, passes bool, phrases ...string) error {
	out, err := harness.Output(cmd)
	if (err == nil) != passes {
		return fmt.Errorf("exit: %w\n%s", err, out)
	}
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			return fmt.Errorf("no %q in:\n%s", phrase, out)
		}
	}
	return nil
}

func wantPass(t *testing.T, cmd *exec.Cmd, phrases ...string) {
	t.Helper()
	harness.Check(t, outcome(cmd, true, phrases...))
}

func wantFail(t *testing.T, cmd *exec.Cmd, phrases ...string) {
	t.Helper()
	harness.Check(t, outcome(cmd, false, phrases...))
}

func TestRightSetUp(t *testing.T) {
	s := newSetUp(t)
	wantPass(t, s.command(t), "speaks HTTP/2", fmt.Sprintf("version v1.%d", s.cp.Minor), "/readyz passes",
		"trusts the proxy certificate", "2 backends belong to one cluster", "No problem found")

	s.identity = ""
	wantPass(t, s.command(t), "only tokens work", "cannot tell whether the backends belong to one cluster")
	s.more = "health: {probe: {token_file: " + write(t, s.cp.AdminToken.Token) + "}}"
	wantPass(t, s.command(t), "2 backends belong to one cluster")
}

func TestWrongSetUps(t *testing.T) {
	right := newSetUp(t)
	pki := right.cp.PKI
	serving := pki.CA.Serving("127.0.0.1")
	pair, err := tls.X509KeyPair(serving.CertPEM, serving.KeyPEM)
	harness.Check(t, err)
	http1 := httptest.NewUnstartedServer(http.NotFoundHandler())
	http1.TLS = &tls.Config{Certificates: []tls.Certificate{pair}}
	http1.StartTLS()
	defer http1.Close()
	nobody, err := harness.FreeAddress()
	harness.Check(t, err)
	expiring := pki.FrontProxyCA.Issue(x509.Certificate{Subject: pkix.Name{CommonName: "front-proxy-client"}, NotAfter: time.Now().AddDate(0, 0, 10)})

	mistaken := `takes kproxy for the user "kubernetes-`
	if right.cp.Minor < namesUsersSince {
		mistaken = "takes kproxy for a user with rights"
	}

	for want, spoil := range map[string]func(*setUp){
		"not reachable":                          func(s *setUp) { s.backends += `, "` + nobody + `"` },
		"does not offer HTTP/2":                  func(s *setUp) { s.backends += `, "` + http1.URL + `"` },
		"set tls.server_name to one of its name": func(s *setUp) { s.tls += ", server_name: other.example" },
		"set tls.ca_file":                        func(s *setUp) { s.tls = "ca_file: " + pki.File("front-proxy-ca.crt") },
		`--requestheader-allowed-names "other"`:  func(s *setUp) { s.identity = s.withProxy(t, pki.FrontProxyCA.User("other")) },
		`must hold the issuer "stranger"`:        func(s *setUp) { s.identity = s.withProxy(t, harness.NewCA("stranger").User("front-proxy-client")) },
		mistaken:                                 func(s *setUp) { s.identity = s.withProxy(t, s.cp.Admin) },
		"proxy.crt expires within 30 days":       func(s *setUp) { s.identity = s.withProxy(t, expiring) },
		`username-headers "X-Who"`:               func(s *setUp) { s.identity += ", headers: {user: X-Who}" },
		"loses their groups":                     func(s *setUp) { s.identity += ", headers: {group: X-Team}" },
		"probes cannot see whether it is ready":  func(s *setUp) { s.more = "health: {probe: {token_file: " + write(t, "wrong") + "}}" },
	} {
		t.Run(want, func(t *testing.T) {
			s := right
			spoil(&s)
			wantFail(t, s.command(t), want)
		})
	}

	t.Run("a drained backend may be down", func(t *testing.T) {
		s := right
		s.backends += `, {address: "` + nobody + `", drained: true}`
		wantPass(t, s.command(t), "warn  not reachable")
	})
	t.Run("few descriptors", func(t *testing.T) {
		wantFail(t, exec.Command("sh", append([]string{"-c", `ulimit -n 1024 && exec "$@"`, "sh"}, right.command(t).Args...)...), "only 1024 descriptors")
	})
}

func TestFailingBackends(t *testing.T) {
	s := newSetUp(t)
	victim := s.cp.APIServers[1]
	harness.Check(t, victim.Freeze())
	wantFail(t, s.command(t, "--timeout=2s"), "frozen")
	harness.Check(t, victim.Thaw())

	harness.Check(t, victim.Restart(t.Context(), "--shutdown-delay-duration=10m"))
	harness.Check(t, victim.Terminate())
	harness.Eventually(t, func(context.Context) error { return outcome(s.command(t), false, "/readyz fails: 500 [-]shutdown") })
	victim.Kill()
}

func TestBackendOfAnotherClusterWithTheSameCertificates(t *testing.T) {
	s := newSetUp(t)
	harness.Check(t, s.cp.APIServers[1].Restart(t.Context(), "--etcd-prefix=/other"))
	harness.Eventually(t, func(context.Context) error { return outcome(s.command(t), false, "belong to different clusters") })
}

func TestEveryHeaderThatTheAPIServerBelievesMustBeListed(t *testing.T) {
	s := newSetUp(t)
	// The cluster remembers every name that an apiserver has ever had, so this one gets a store of its own.
	server := s.cp.APIServers[1]
	harness.Check(t, server.Restart(t.Context(), "--etcd-prefix=/headers", "--requestheader-group-headers=X-Teams"))
	s.backends = fmt.Sprintf("%q", server.Address)
	harness.Eventually(t, func(context.Context) error {
		return outcome(s.command(t), false, `"X-Teams", which a certificate user could forge`, "add it to identity.headers.group")
	})
	s.identity += ", headers: {group: [X-Remote-Group, X-Teams]}"
	wantPass(t, s.command(t), "No problem found")
}

func TestAUIDThatWouldBeDroppedIsNoted(t *testing.T) {
	const flag = "--requestheader-uid-headers=X-Remote-Uid"
	s := newSetUp(t)
	harness.NeedMinor(t, s.cp, 33, "a UID in a certificate")
	wantPass(t, s.command(t), flag)

	server := s.cp.APIServers[1]
	harness.Check(t, server.Restart(t.Context(), "--etcd-prefix=/uid", flag))
	s.backends = fmt.Sprintf("%q", server.Address)
	harness.Eventually(t, func(context.Context) error {
		out, err := harness.Output(s.command(t))
		if err == nil && (strings.Contains(out, flag) || strings.Contains(out, "cannot read which identity headers")) {
			err = fmt.Errorf("with the flag, the check says:\n%s", out)
		}
		return err
	})
}

func TestImpersonationWithTheShippedRole(t *testing.T) {
	s := newSetUp(t)
	s.identity = "mode: impersonate, " + s.withProxy(t, s.cp.PKI.CA.User("kproxy"))
	wantFail(t, s.command(t), "kproxy may not impersonate", "deploy/rbac/impersonate.yaml")

	rbac := "../../deploy/rbac"
	if s.cp.Minor < 29 {
		rbac += "/impersonate.yaml" // Another of the files has a FlowSchema v1.
	}
	_, err := harness.Output(s.cp.APIServers[0].Kubectl(t.Context(), s.cp.AdminToken, "apply", "-f", rbac))
	harness.Check(t, err)
	harness.Eventually(t, func(context.Context) error { return outcome(s.command(t), true, "lets kproxy impersonate") })
	_, err = harness.Output(s.cp.APIServers[0].Kubectl(t.Context(), s.cp.AdminToken, "patch", "clusterrole", "kproxy:impersonator",
		"--type=json", `--patch=[{"op":"remove","path":"/rules/2"}]`))
	harness.Check(t, err)
	harness.Eventually(t, func(context.Context) error { return outcome(s.command(t), false, `"kubectl --as" would not work`) })
	_, err = harness.Output(s.cp.APIServers[0].Kubectl(t.Context(), s.cp.AdminToken, "delete", "-f", rbac))
	harness.Check(t, err)
}

func TestDiscoveredBackends(t *testing.T) {
	s := newSetUp(t)
	host, port, _ := strings.Cut(s.cp.APIServers[1].Address, ":")
	s.more = "discovery: {dns: {name: localhost, port: " + port + "}}"
	// Where localhost is also ::1, that backend is down and the check fails, so only the report counts.
	if out, err := harness.Output(s.command(t)); !strings.Contains(out, "discovery finds "+host+":"+port) {
		t.Errorf("%v\n%s", err, out)
	}
	s.more = "discovery: {endpoint_slices: {service: default/kubernetes, token_file: " + write(t, s.cp.UserToken.Token) + "}}"
	wantFail(t, s.command(t, "--timeout=3s"), "discovery finds no backend", "403")
}

func TestThroughRunningProxy(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	check := func(e harness.Endpoint, c harness.Credential) *exec.Cmd {
		kubeconfig, err := e.Kubeconfig(c)
		harness.Check(t, err)
		return proxy.Command(t.Context(), "check", "--config", proxy.ConfigFile, "--kubeconfig", kubeconfig)
	}
	sees := func(user string) string {
		if cp.Minor < namesUsersSince {
			return "too old to say whose it is"
		}
		return "sees the user " + user
	}
	wantPass(t, check(proxy.Endpoint, cp.Admin), sees("kubernetes-admin"), "a watch works", "WebSocket works")
	wantPass(t, check(cp.APIServers[0].Endpoint, cp.AdminToken), sees("admin"), "bypasses kproxy")
	wantPass(t, check(proxy.Endpoint, cp.UserToken), "no watch was tried")
	wantFail(t, check(proxy.Endpoint, harness.NewCA("stranger").User("ann")), "the credential is refused", "unknown authority")
	wantFail(t, check(cp.Endpoint("127.0.0.1:1"), cp.Admin), "own server 127.0.0.1:1 fails")

	plugin := write(t, fmt.Sprintf(`
current-context: x
contexts: [{name: x, context: {cluster: x, user: x}}]
clusters: [{name: x, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: x, user: {exec: {command: echo, args: ['{"status":{"token":%q}}']}}}]
`, proxy.URL(), cp.PKI.File("ca.crt"), cp.AdminToken.Token))
	wantPass(t, proxy.Command(t.Context(), "check", "--config", proxy.ConfigFile, "--kubeconfig", plugin), sees("admin"))

	proxy.Kill()
	wantFail(t, check(proxy.Endpoint, cp.Admin), "start kproxy")
}
