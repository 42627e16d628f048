package observe_test

import (
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestPageFollowsABackendsDeathAndReturn(t *testing.T) {
	chromium := harness.NeedProgram(t, "chromium")
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Config:  exposeUsers,
		Cluster: "policies: [{name: tame-lists, match: {verbs: [list]}, rate: {per_second: 100, burst: 100}, dry_run: true}]",
	})
	const hostile = `<script>window.ran = 1</script><img src=x onerror="window.ran = 1">`
	watchNamespaces(t, proxy, cp.Admin, hostile)
	watchNamespaces(t, proxy, cp.AdminToken, "controller/v1.2")

	page := startBrowser(t, chromium)
	page.call("Page.navigate", params{"url": "http://" + proxy.AdminAddress + "/"})
	page.await("#verdict", "Serving")
	page.await("#callers tr", "kubernetes-admin", hostile)
	page.await("#callers tr", "admin", "controller/v1.2")
	page.await("#clusters tr", "tame-lists", "dry run")
	page.await("#certificates tr", "front-proxy-client.crt", "in ")

	victim := busiest(t, cp, proxy)
	harness.Check(t, victim.Freeze())
	page.await("#clusters tr", victim.Address, "dead")
	page.await("#verdict", "1 backend failing")
	page.await("#failovers tr", victim.Address, "dead")
	harness.Check(t, victim.Thaw())
	page.await("#clusters tr", victim.Address, "healthy")

	for what, expression := range map[string]string{
		"markup from a client stays text": `!window.ran && !document.querySelector("main script, main img")`,
		"the timeline keeps the death":    `!!document.querySelector(".timeline .dead")`,
		"a failover shows what it moved":  `[...document.querySelectorAll("#failovers td:nth-child(5)")].some(td => td.innerText > 0)`,
		"nothing comes from elsewhere":    `performance.getEntriesByType("resource").every(r => r.name.startsWith(location.origin))`,
	} {
		if page.evaluate(expression) != "true" {
			t.Errorf("not so: %s\n%s", what, page.evaluate("document.body.innerText"))
		}
	}
	backgrounds := map[string]bool{}
	for _, scheme := range []string{"light", "dark"} {
		page.setScheme(scheme)
		backgrounds[page.evaluate("getComputedStyle(document.body).backgroundColor")] = true
	}
	if len(backgrounds) != 2 || page.faults != nil {
		t.Errorf("backgrounds: %v; faults: %q", backgrounds, page.faults)
	}

	proxy.Kill()
	page.await("#verdict", "No answer")
}
