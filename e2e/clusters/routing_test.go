package clusters

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
	"github.com/kproxy/kproxy/e2e/workload"
)

// site is one of the clusters behind a shared port.
type site struct {
	*harness.ControlPlane
	name, host string
	via        harness.Endpoint
}

func (s site) named(config *rest.Config) { config.ServerName = s.host }

// client trusts only this cluster's CA.
func (s site) client(t *testing.T, c harness.Credential) *http.Client {
	config := s.via.RESTConfig(c)
	s.named(config)
	client, err := rest.HTTPClientFor(config)
	check(t, err)
	return client
}

func (s site) config(t *testing.T) string {
	serving := filepath.Join(t.TempDir(), "serving")
	check(t, s.PKI.CA.Serving(s.host).Write(serving))
	var backends []string
	for _, server := range s.APIServers {
		backends = append(backends, server.Address)
	}
	return fmt.Sprintf(`
  - name: %s
    hosts: [%s]
    serving_tls: {cert_file: %[3]s.crt, key_file: %[3]s.key}
    backends: [%[4]s]
    tls: {ca_file: %[5]s/ca.crt}
    identity: {client_ca_file: %[5]s/ca.crt, proxy_cert_file: %[5]s/front-proxy-client.crt, proxy_key_file: %[5]s/front-proxy-client.key}`,
		s.name, s.host, serving, strings.Join(backends, ", "), s.PKI.Dir)
}

func onOnePort(t *testing.T, extra string) (proxy *harness.Proxy, prod, dev site) {
	prod = site{ControlPlane: prodPlane(t), name: "prod", host: "api.prod.example.com"}
	dev = site{ControlPlane: devPlane(t), name: "dev", host: "api.dev.example.com"}
	proxy = harness.NewProxy(t, prod.ControlPlane, harness.ProxyOptions{Config: func(p *harness.Proxy) string {
		head, _, _ := strings.Cut(p.GeneratedConfig(), "clusters:")
		return head + "clusters:" + prod.config(t) + dev.config(t) + "\n" + extra
	}})
	prod.via, dev.via = prod.Endpoint(proxy.Address), dev.Endpoint(proxy.Address)
	return proxy, prod, dev
}

func TestEachAdminWorksOnItsOwnClusterOnly(t *testing.T) {
	proxy, prod, dev := onOnePort(t, "")
	for _, pair := range [][2]site{{prod, dev}, {dev, prod}} {
		own, other := pair[0], pair[1]
		onlyHere := proxy.URL() + "/api/v1/namespaces/" + harness.Namespace(t, own.ControlPlane)
		admin := own.client(t, own.Admin)
		want(t, 200, admin, onlyHere)
		want(t, 200, own.client(t, own.AdminToken), onlyHere)
		want(t, 404, other.client(t, other.Admin), onlyHere)
		want(t, 401, other.client(t, own.AdminToken), onlyHere)
		want(t, 421, admin, onlyHere, "Host: "+other.host)
		// Both CAs have the same name, so the client does offer its certificate.
		want(t, 401, other.client(t, own.Admin), onlyHere)
	}

	// Without SNI, each request is routed, and its certificate judged, by its own Host: on a connection
	// that has served the other cluster, and in a session that is resumed from such a one.
	config := prod.via.TLSConfig(prod.Admin)
	config.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	connect := func() *http.Client {
		return &http.Client{Transport: &http.Transport{TLSClientConfig: config.Clone(), ForceAttemptHTTP2: true}}
	}
	client := connect()
	const path = "/api/v1/namespaces/default"
	want(t, 200, client, proxy.URL()+path, "Host: API.Prod.example.com.:443")
	if a := want(t, 404, client, proxy.URL()+path, "Host: api.test.example.com"); !strings.Contains(a.message(), "api.test.example.com") {
		t.Errorf("an unknown name got %s", a.body)
	}
	want(t, 401, client, proxy.URL()+path, "Host: "+dev.host)
	want(t, 401, connect(), proxy.URL()+path, "Host: "+dev.host)
	want(t, 200, connect(), proxy.URL()+path, "Host: "+prod.host)
}

func TestTroubleInOneClusterLeavesTheOtherUntouched(t *testing.T) {
	proxy, prod, dev := onOnePort(t, "limits: {buffer_memory: 8MiB}")
	ctx, server := t.Context(), dev.APIServers[0]
	bystanders := workload.Must(t, prod.ControlPlane, prod.via, workload.Options{Visitors: true, Configure: prod.named})

	t.Log("dev's watchers stop reading, and fill the budget that both clusters share")
	journal := witness.MustJournal(t, dev.ControlPlane, server.Endpoint, witness.ConfigMaps)
	stalled := dev.via.TLSConfig(dev.Admin)
	stalled.ServerName = dev.host
	client := &http.Client{Transport: &http.Transport{
		TLSClientConfig: stalled, ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 16 << 10},
	}}
	for range 60 {
		resp, err := client.Get(proxy.URL() + journal.WatchPath())
		check(t, err)
		defer resp.Body.Close()
	}
	journal.Padding = strings.Repeat("x", 240<<10)
	for range 4 {
		check(t, journal.Put(ctx, "large"))
	}
	harness.Eventually(t, func(ctx context.Context) error {
		if n, err := proxy.Metric(ctx, "kproxy_watch_moves_total", `cluster="dev"`, `reason="buffer_pressure"`); n > 0 {
			return err
		}
		if !strings.Contains(proxy.Log(), "buffer_pressure") {
			status, err := proxy.Status(ctx)
			return errors.Join(fmt.Errorf("the budget is under no pressure: %+v", status.Budget), err)
		}
		return nil
	})
	check(t, bystanders.AwaitProgress(ctx))

	t.Log("dev freezes, and its requests pile up")
	check(t, server.Freeze())
	var waiting sync.WaitGroup
	defer waiting.Wait()
	defer server.Kill()
	client = dev.client(t, dev.Admin)
	for range 300 {
		waiting.Go(func() {
			if _, err := harness.Get(ctx, client, proxy.URL()+journal.Path()); err == nil {
				t.Error("a request for dev succeeded without an apiserver")
			}
		})
	}
	check(t, proxy.AwaitState(ctx, server, "suspect"))
	check(t, bystanders.AwaitProgress(ctx))

	t.Log("dev dies")
	server.Kill()
	check(t, proxy.AwaitState(ctx, server, "dead"))
	if a := want(t, 503, client, proxy.URL()+"/version"); a.header.Get("Retry-After") == "" {
		t.Errorf("no Retry-After with %s", a.body)
	}
	for path, ready := range map[string]bool{"/readyz": true, "/readyz?cluster=prod": true, "/readyz?cluster=dev": false} {
		if body, err := proxy.AdminGet(ctx, path); (err == nil) != ready {
			t.Errorf("%s: %s", path, body)
		}
	}

	bystanders.WantUndisturbed(t)
	if n, err := proxy.Metric(ctx, "kproxy_goaways_total", `cluster="prod"`); err != nil || n > 0 {
		t.Errorf("%v of prod's clients got GOAWAY: %v", n, err)
	}
}
