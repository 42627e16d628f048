package doctor

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// connectProxy leads every CONNECT to one address, whichever the client names.
func connectProxy(t *testing.T, address string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", address)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		// Either copy ends when its side closes, which is no fault.
		go func() { _, _ = io.Copy(near, far) }()
		_, _ = io.Copy(far, near)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestCheckIsTheUserThatKubectlIs(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	closed, err := harness.FreeAddress()
	harness.Check(t, err)
	file := func(cluster, user string) string {
		return write(t, fmt.Sprintf(`
current-context: x
contexts: [{name: x, context: {cluster: x, user: x}}]
clusters: [{name: x, cluster: {certificate-authority: %q, %s}}]
users: [{name: x, user: {%s}}]
`, cp.PKI.File("ca.crt"), cluster, user))
	}
	direct, token := fmt.Sprintf("server: %q", proxy.URL()), "token: "+cp.AdminToken.Token
	certificate := fmt.Sprintf("client-certificate: %s, client-key: %s", write(t, string(cp.Admin.CertPEM)), write(t, string(cp.Admin.KeyPEM)))
	proxied := fmt.Sprintf("server: 'https://%s', tls-server-name: kubernetes, proxy-url: ", closed)
	plugin := write(t, fmt.Sprintf(`case $KUBERNETES_EXEC_INFO in *'"config":{"audience":7}'*)
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": %q}}'; esac`, cp.AdminToken.Token))

	for name, kubeconfig := range map[string]string{
		"proxy-url":                file(proxied+connectProxy(t, proxy.Address), token),
		"impersonation":            file(direct, certificate+", as: bob, as-groups: ['system:masters'], as-user-extra: {'a.example/b c': [d]}"),
		"a list":                   write(t, "users: [{name: x, user: {"+certificate+"}}]") + ":" + t.TempDir() + "/absent:" + file(direct, token),
		"repeated and unknown key": file(direct+", novelty: [1]", "token: stale, "+token),
		"a token without its file": file(direct, token+", tokenFile: absent"),
		"a plugin's cluster": file(direct+", extensions: [{name: client.authentication.k8s.io/exec, extension: {audience: 7}}]",
			"exec: {apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, provideClusterInfo: true, command: sh, args: ["+plugin+"]}"),
	} {
		t.Run(name, func(t *testing.T) {
			harness.NeedMinor(t, cp, namesUsersSince, "auth whoami")
			kubectl := proxy.Kubectl(t.Context(), cp.Admin, "auth", "whoami", "-o", "jsonpath={.status.userInfo.username}")
			kubectl.Env = append(kubectl.Env, "KUBECONFIG="+kubeconfig)
			user, err := harness.Output(kubectl)
			harness.Check(t, err)
			wantPass(t, proxy.Command(t.Context(), "check", "--config", proxy.ConfigFile, "--kubeconfig", kubeconfig),
				"sees the user "+strings.TrimSpace(user)+",", "WebSocket works")
		})
	}

	for want, kubeconfig := range map[string]string{
		"through the proxy " + closed + " fails": file(direct+", proxy-url: 'http://"+closed+"'", token),
		"impersonation is refused":               file(direct, "token: "+cp.UserToken.Token+", as: bob"),
		"would send no credential":               file(direct, ""),
	} {
		wantFail(t, proxy.Command(t.Context(), "check", "--config", proxy.ConfigFile, "--kubeconfig", kubeconfig), want)
	}
}
