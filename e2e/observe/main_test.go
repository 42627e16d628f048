// Package observe_test checks what an operator sees of kproxy, with the real tools: Prometheus, promtool,
// the OpenTelemetry Collector's OTLP receiver, Chromium, and kproxy's own commands.
package observe_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }

// exposeUsers is a ProxyOptions.Config.
func exposeUsers(p *harness.Proxy) string {
	return strings.Replace(p.GeneratedConfig(), "admin:\n", "admin:\n  expose_users: true\n", 1)
}

// request takes headers as pairs of name and value.
func request(ctx context.Context, client *http.Client, url string, headers ...string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	return client.Do(req)
}

// get reads a whole response, and returns its headers.
func get(t testing.TB, client *http.Client, url string, wantCode int, headers ...string) http.Header {
	t.Helper()
	resp, err := request(t.Context(), client, url, headers...)
	harness.Check(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != wantCode {
		t.Fatalf("GET %s: %s, %v: %s", url, resp.Status, err, body)
	}
	return resp.Header
}

// watchNamespaces opens a watch that can move, and reads it until the test ends. The channel gets how it
// ended, which is nil for cleanly.
func watchNamespaces(t *testing.T, proxy *harness.Proxy, user harness.Credential, userAgent string) <-chan error {
	t.Helper()
	list, err := proxy.Clientset(user).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{})
	harness.Check(t, err)
	url := proxy.URL() + "/api/v1/namespaces?watch=1&allowWatchBookmarks=1&resourceVersion=" + list.ResourceVersion
	resp, err := request(t.Context(), proxy.HTTPClient(user), url, "User-Agent", userAgent) //nolint:bodyclose // the reader closes it
	harness.Check(t, err)
	ended := make(chan error, 1)
	go func() {
		defer resp.Body.Close()
		_, err := io.Copy(io.Discard, resp.Body)
		ended <- err
	}()
	if resp.StatusCode != http.StatusOK {
		t.Fatalf("watch: %s", resp.Status)
	}
	return ended
}

// busiest returns the apiserver with the most watches.
func busiest(t *testing.T, cp *harness.ControlPlane, proxy *harness.Proxy) (server *harness.APIServer) {
	t.Helper()
	most := -1
	for _, s := range cp.APIServers {
		b, err := proxy.Backend(t.Context(), s)
		harness.Check(t, err)
		if b.Streams.Watches > most {
			server, most = s, b.Streams.Watches
		}
	}
	return server
}

func contains(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in:\n%s", part, text)
		}
	}
	return nil
}
