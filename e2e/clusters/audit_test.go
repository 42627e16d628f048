package clusters

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// audited is a path whose 404 goes into prod's audit log.
const audited = "/api/v1/namespaces/default/podtemplates/absent"

type auditEvent struct {
	AuditID   string
	User      struct{ Username string }
	SourceIPs []string

	server *harness.APIServer
}

// auditOf returns what an apiserver recorded of the request that got an answer.
func auditOf(t *testing.T, cp *harness.ControlPlane, a answer) (event auditEvent) {
	t.Helper()
	id := a.header.Get("Audit-Id")
	if id == "" {
		t.Fatalf("no apiserver gave this answer: %d %s", a.code, a.body)
	}
	harness.Eventually(t, func(context.Context) error {
		for _, s := range cp.APIServers {
			for line := range strings.Lines(s.Log()) {
				if strings.Contains(line, id) && json.Unmarshal([]byte(line), &event) == nil {
					event.server = s
					return nil
				}
			}
		}
		return fmt.Errorf("no audit event %s", id)
	})
	return event
}

// behindBalancer returns a client whose connections begin with a PROXY header.
func behindBalancer(e harness.Endpoint, c harness.Credential, header string) *http.Client {
	return &http.Client{Transport: &http.Transport{
		TLSClientConfig:   e.TLSConfig(c),
		ForceAttemptHTTP2: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			if _, err := conn.Write([]byte(header)); err != nil {
				conn.Close()
				return nil, err
			}
			return conn, nil
		},
	}}
}

func TestAuditLogShowsTheSourceFromAPROXYHeader(t *testing.T) {
	const (
		version1 = "PROXY TCP4 192.0.2.7 192.0.2.1 40000 443\r\n"
		version2 = "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c" + "\xc0\x00\x02\x08" + "\xc0\x00\x02\x01" + "\x9c\x40\x01\xbb" // from 192.0.2.8
		ipv6     = "PROXY TCP6 2001:db8::7 2001:db8::1 40000 443\r\n"
		outsider = "PROXY TCP4 198.51.100.7 192.0.2.1 40000 443\r\n"
	)
	cp := prodPlane(t)
	trusting := func(sources string) *harness.Proxy {
		return harness.NewProxy(t, cp, harness.ProxyOptions{
			Cluster: `allowed_sources: [127.0.0.1, 192.0.2.0/24, "2001:db8::/32"]`,
			Config: func(p *harness.Proxy) string {
				return strings.Replace(p.GeneratedConfig(), "\nadmin:", "\n    proxy_protocol: {trusted_sources: ["+sources+"]}\nadmin:", 1)
			},
		})
	}

	proxy := trusting("127.0.0.1")
	for header, source := range map[string]string{version1: "192.0.2.7", version2: "192.0.2.8", ipv6: "2001:db8::7"} {
		client := behindBalancer(proxy.Endpoint, cp.Admin, header)
		event := auditOf(t, cp, want(t, 404, client, proxy.URL()+audited))
		if !slices.Equal(event.SourceIPs, []string{source, "127.0.0.1"}) || event.User.Username != "kubernetes-admin" {
			t.Errorf("from %s: %+v", source, event)
		}
		// Whatever a client claims, the address before kproxy's own is the real one.
		event = auditOf(t, cp, want(t, 404, client, proxy.URL()+audited, "X-Forwarded-For: 203.0.113.1", "X-Real-Ip: 203.0.113.2"))
		if n := len(event.SourceIPs); n < 2 || event.SourceIPs[n-2] != source {
			t.Errorf("from %s, claiming other addresses: %v", source, event.SourceIPs)
		}
	}
	if a := want(t, 403, behindBalancer(proxy.Endpoint, cp.Admin, outsider), proxy.URL()+audited); a.header.Get("Audit-Id") != "" {
		t.Error("a request from outside allowed_sources reached an apiserver")
	}

	proxy = trusting("192.0.2.1")
	want(t, 404, proxy.HTTPClient(cp.Admin), proxy.URL()+audited)
	if _, err := harness.Get(t.Context(), behindBalancer(proxy.Endpoint, cp.Admin, version1), proxy.URL()+"/version"); err == nil {
		t.Error("kproxy took a PROXY header from a source that it does not trust")
	}
}
