package observe_test

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestNoSecretIsShownAnywhere(t *testing.T) {
	cp := harness.Shared(t)
	collector := startCollector(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Config: exposeUsers,
		Extra: fmt.Sprintf("log: {level: debug}\naccess_log: {path: access.log}\n"+
			"telemetry: {otlp_endpoint: 'http://%s', traces: true, metrics: true}", collector.httpAddress),
		Env: quickExports,
	})
	op := operator{t, proxy}
	op.succeeds("top --interval 100ms")

	wrongToken, password := rand.Text(), rand.Text()
	encodedToken := base64.RawURLEncoding.EncodeToString([]byte(cp.AdminToken.Token))
	secrets := []string{cp.AdminToken.Token, cp.UserToken.Token, wrongToken, password, encodedToken}
	for _, name := range []string{"apiserver.key", "front-proxy-client.key"} {
		key, err := os.ReadFile(cp.PKI.File(name))
		harness.Check(t, err)
		secrets = append(secrets, strings.Split(string(key), "\n")[1])
	}

	watchNamespaces(t, proxy, cp.AdminToken, "watcher")
	pods := "/api/v1/pods?watch=1&labelSelector=a%3D" + password + harness.MovableFrom(t, cp.APIServers[0])
	open, err := request(t.Context(), proxy.HTTPClient(cp.AdminToken), proxy.URL()+pods)
	harness.Check(t, err)
	defer open.Body.Close()
	exec := proxy.URL() + "/api/v1/namespaces/default/pods/none/exec?stdout=1&command=" + password
	get(t, proxy.HTTP1Client(harness.Credential{}), exec, http.StatusNotFound,
		"Connection", "Upgrade", "Upgrade", "websocket", "Sec-WebSocket-Version", "13", "Sec-WebSocket-Key", "dGhlIHNhbXBsZSBub25jZQ==",
		"Sec-WebSocket-Protocol", "base64url.bearer.authorization.k8s.io."+encodedToken+", v5.channel.k8s.io")
	get(t, proxy.HTTPClient(cp.UserToken), proxy.URL()+"/api/v1/secrets", http.StatusForbidden)
	get(t, proxy.HTTPClient(harness.Credential{Token: wrongToken}), proxy.URL()+"/api", http.StatusUnauthorized)
	get(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+"/api/v1/pods?limit=x&continue="+password, http.StatusBadRequest)
	// A move handles the watch's credential once more.
	op.succeeds("drain " + busiest(t, cp, proxy).Address + " --wait")
	// The socket's owner, who could read the keys, sees a watch's selectors.
	op.succeeds("streams -o wide", "a="+password)
	auditID := get(t, proxy.HTTPClient(cp.Admin), proxy.URL()+"/version", http.StatusOK).Get("Audit-Id")

	shown := map[string]string{}
	for _, path := range []string{"/", "/page/history", "/status", "/metrics", "/top", "/streams"} {
		body, err := proxy.AdminGet(t.Context(), path)
		harness.Check(t, err)
		shown[path] = string(body)
	}
	harness.Check(t, proxy.Stop(t.Context()))
	accessLog, err := os.ReadFile(filepath.Join(proxy.Dir, "access.log"))
	harness.Check(t, err)
	shown["the access log"], shown["the log"], shown["OTLP"] = string(accessLog), proxy.Log(), collector.received()

	// The search means something only if these requests were recorded.
	harness.Check(t, contains(shown["the access log"], auditID, `"user":"kubernetes-admin"`, `"user":"admin"`, "pods/exec", `"code":401`, `"moves":1`))
	harness.Check(t, contains(shown["OTLP"], auditID, "pods/none/exec", `"name":"move"`, "kproxy.requests"))
	harness.Check(t, contains(shown["/streams"], "/api/v1/pods"))
	for where, text := range shown {
		for i, secret := range secrets {
			if at := strings.Index(text, secret); at >= 0 {
				t.Errorf("%s shows secret %d after %q", where, i, text[max(0, at-200):at])
			}
		}
	}
}
