package operations

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestOutputOfInitWaitsForThePKIAndThenServes(t *testing.T) {
	cp, ctx := sharedInParallel(t), t.Context()
	pki := filepath.Join(t.TempDir(), "pki")
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{NoWait: true, Config: func(p *harness.Proxy) string {
		text, err := harness.Output(p.Command(ctx, "init", "--pki-dir", pki, "--listen", p.Address,
			"--backend", cp.APIServers[0].Address, "--backend", cp.APIServers[1].Address))
		check(t, err)
		return strings.NewReplacer("127.0.0.1:9901", p.AdminAddress, "/run/kproxy/admin.sock", p.AdminSocket).Replace(text)
	}})

	_, err := proxy.AdminGet(ctx, "/livez")
	check(t, err)
	if body, err := proxy.AdminGet(ctx, "/readyz"); err == nil || !strings.Contains(string(body), pki) {
		t.Errorf("/readyz should fail and name a missing file, but says %q", body)
	}
	if _, err := harness.Get(ctx, proxy.HTTPClient(cp.Admin), proxy.URL()+"/version"); err == nil {
		t.Error("kproxy served a client without a certificate of its own")
	}

	check(t, os.CopyFS(pki, os.DirFS(cp.PKI.Dir)))
	check(t, proxy.AwaitHealthy(ctx))
	_, err = proxy.AdminGet(ctx, "/readyz?cluster=kubernetes")
	check(t, err)
	for _, c := range []harness.Credential{cp.Admin, cp.AdminToken} {
		out, err := harness.Output(proxy.Kubectl(ctx, c, "get", "namespace", "default", "-o", "name"))
		if out != "namespace/default\n" {
			t.Errorf("got %q: %v", out, err)
		}
	}
	kubeconfig, err := proxy.Kubeconfig(cp.Admin)
	check(t, err)
	if out, err := harness.Output(proxy.Command(ctx, "check", "--config", proxy.ConfigFile, "--kubeconfig", kubeconfig)); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
