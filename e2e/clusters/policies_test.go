package clusters

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
	"github.com/kproxy/kproxy/internal/observe/inspect"
)

const (
	configMaps = "/api/v1/namespaces/default/configmaps"
	leases     = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
)

func withPolicies(t *testing.T, cp *harness.ControlPlane, policies string) *harness.Proxy {
	return harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "policies:" + policies})
}

func clientOf(proxy *harness.Proxy, u harness.TokenUser) *http.Client {
	return proxy.HTTPClient(harness.Credential{Token: u.Token})
}

func policyStatus(t *testing.T, proxy *harness.Proxy, name string) inspect.Policy {
	t.Helper()
	status, err := proxy.Status(t.Context())
	check(t, err)
	for _, policy := range status.Clusters[0].Policies {
		if policy.Name == name {
			return policy
		}
	}
	t.Fatalf("the status has no policy %s", name)
	return inspect.Policy{}
}

// wantDenied checks an answer that kproxy gives for a policy.
func wantDenied(t *testing.T, code int, policy string, client *http.Client, url string, headers ...string) {
	t.Helper()
	a := want(t, code, client, url, headers...)
	if !strings.Contains(a.message(), policy) || a.header.Get("Audit-Id") != "" {
		t.Errorf("want a Status from kproxy that names %s, got %v %s", policy, a.header, a.body)
	}
	if seconds, _ := strconv.Atoi(a.header.Get("Retry-After")); (code == http.StatusTooManyRequests) != (1 <= seconds && seconds <= 60) {
		t.Errorf("%d with Retry-After %q", code, a.header.Get("Retry-After"))
	}
}

func reload(t *testing.T, proxy *harness.Proxy, config string) {
	t.Helper()
	check(t, proxy.WriteConfig(config))
	_, err := harness.Output(proxy.Command(t.Context(), "reload", "--admin", proxy.AdminSocket))
	check(t, err)
}

func TestDocumentedExampleTamesOneUsersLists(t *testing.T) {
	cp := prodPlane(t)
	proxy := withPolicies(t, cp, `
  - name: tame-lists
    match: {verbs: [list], resources: [configmaps], users: [reporter]}
    rate: {per_second: 2, burst: 5, per: user}`)
	client, url := clientOf(proxy, reporter), proxy.URL()+configMaps

	began, admitted := time.Now(), 0
	for get(t, client, url).code == http.StatusOK {
		if admitted++; float64(admitted) > 5+2*time.Since(began).Seconds() {
			t.Fatalf("%d lists passed in %s", admitted, time.Since(began))
		}
	}
	if policy := policyStatus(t, proxy, "tame-lists"); admitted < 5 || policy.Limited != 1 {
		t.Errorf("%d lists passed, and the status says %+v", admitted, policy)
	}
	for range 10 {
		want(t, 404, client, url+"/absent")
		want(t, 200, client, proxy.URL()+"/api/v1/namespaces/default/secrets")
		want(t, 200, clientOf(proxy, intern), url)
	}
	// kubectl waits as it is told, and gets through. Before 1.22 it never repeats a raw request.
	list := []string{"get", "--raw", configMaps}
	if cp.Minor < 22 {
		list = []string{"get", "configmaps", "--namespace", "default"}
	}
	for get(t, client, url).code == http.StatusOK {
	}
	_, err := harness.Output(proxy.Kubectl(t.Context(), harness.Credential{Token: reporter.Token}, list...))
	check(t, err)

	out, err := harness.Output(proxy.Command(t.Context(), "explain", "--config", proxy.ConfigFile, "GET", url, "--user", "reporter"))
	if !strings.Contains(out, "tame-lists") {
		t.Errorf("explain says %q: %v", out, err)
	}
}

// The rates below refill too slowly to matter, so the counts are exact.

func TestAUserHasOneAllowanceWhateverTheCredential(t *testing.T) {
	cp := prodPlane(t)
	proxy := withPolicies(t, cp, `
  - name: robots
    match: {service_accounts: [default/robot]}
    rate: {per_second: 0.001, burst: 2, per: user}
  - name: reporter
    match: {users: [reporter]}
    rate: {per_second: 0.001, burst: 2, per: user}`)
	url := proxy.URL() + "/version"

	certificate := proxy.HTTP1Client(cp.PKI.CA.User("reporter"))
	want(t, 200, clientOf(proxy, reporter), url, "Impersonate-User: intern")
	want(t, 200, certificate, url)
	wantDenied(t, 429, "reporter", clientOf(proxy, reporter), url, "Impersonate-User: intern")
	wantDenied(t, 429, "reporter", certificate, url)
	want(t, 200, clientOf(proxy, intern), url, "Impersonate-User: reporter")

	tokens := serviceAccount(t, cp, "default", "robot")
	want(t, 200, proxy.HTTPClient(tokens()), url)
	want(t, 200, proxy.HTTPClient(tokens()), url)
	wantDenied(t, 429, "robots", proxy.HTTPClient(tokens()), url)

	// A token that only claims the name gets the apiserver's verdict.
	forged := tokens()
	forged.Token = forged.Token[:strings.LastIndexByte(forged.Token, '.')] + ".AAAA"
	want(t, 401, proxy.HTTPClient(forged), url)
}

func TestRefusalByGroupHoldsFromATokensFirstRequest(t *testing.T) {
	cp := prodPlane(t)
	proxy := withPolicies(t, cp, `
  - name: no-secrets-for-interns
    match: {groups: [interns], resources: [secrets]}
    refuse: true
  - name: no-exec-in-payments
    match: {namespaces: [payments], subresources: [exec, attach]}
    refuse: true`)
	const secrets = "/api/v1/namespaces/default/secrets"
	for _, path := range []string{secrets, secrets + "/", "/api/v1/namespaces/default/%73ecrets", "/api/v1/watch/secrets", "/api/v1/secrets?watch=1"} {
		wantDenied(t, 403, "no-secrets-for-interns", clientOf(proxy, intern), proxy.URL()+path)
	}
	wantDenied(t, 403, "no-secrets-for-interns", proxy.HTTPClient(cp.PKI.CA.User("ann", "system:masters", "interns")), proxy.URL()+secrets)
	want(t, 200, clientOf(proxy, reporter), proxy.URL()+secrets)
	want(t, 200, clientOf(proxy, intern), proxy.URL()+configMaps)

	_, err := harness.Output(proxy.Kubectl(t.Context(), cp.Admin, "create", "namespace", "payments"))
	check(t, err)
	_, err = harness.NewKubelet(t, cp).AddPod(t.Context(), "payments", "pod")
	check(t, err)
	_, err = harness.Output(proxy.Kubectl(t.Context(), cp.Admin, "-n", "payments", "exec", "pod", "--", "true"))
	if !strings.Contains(fmt.Sprint(err), "no-exec-in-payments") {
		t.Errorf("kubectl exec does not name the policy: %v", err)
	}
}

func TestRefusalOfCreateStopsExecInBothItsForms(t *testing.T) {
	cp, ctx := prodPlane(t), t.Context()
	harness.NeedMinor(t, cp, 31, "kubectl over WebSocket")
	proxy := withPolicies(t, cp, `
  - name: no-shells
    match: {verbs: [create], subresources: [exec], namespaces: [vault]}
    refuse: true`)
	kubelet := harness.NewKubelet(t, cp)
	for namespace, refused := range map[string]bool{"vault": true, "lobby": false} {
		_, err := harness.Output(proxy.Kubectl(ctx, cp.Admin, "create", "namespace", namespace))
		check(t, err)
		_, err = kubelet.AddPod(ctx, namespace, "pod")
		check(t, err)
		for _, webSocket := range []bool{true, false} {
			exec := proxy.Kubectl(ctx, cp.Admin, "-n", namespace, "exec", "pod", "--", "true")
			exec.Env = append(exec.Env, fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", webSocket))
			_, err = harness.Output(exec)
			if refused && !strings.Contains(fmt.Sprint(err), "no-shells") || !refused && err != nil {
				t.Errorf("exec in %s, WebSocket %v: %v", namespace, webSocket, err)
			}
		}
	}
}

func TestBroadLimitSparesLeasesAndHealthAndSurvivesAReload(t *testing.T) {
	cp := prodPlane(t)
	proxy := withPolicies(t, cp, `
  - name: trial
    refuse: true
    dry_run: true
  - name: everyone
    rate: {per_second: 0.001, burst: 2}
    watches: {max: 1}`)
	client, url := proxy.HTTPClient(cp.Admin), proxy.URL()+configMaps

	witness.MustWatch(t, client, url+"?watch=true", witness.JSON)
	wantDenied(t, 429, "everyone", client, url+"?watch=true")
	want(t, 200, client, url)
	wantDenied(t, 429, "everyone", client, url)
	for _, path := range []string{leases, "/readyz", "/livez/ping", "/healthz"} {
		want(t, 200, client, proxy.URL()+path)
	}
	before := policyStatus(t, proxy, "everyone")
	if before != (inspect.Policy{Name: "everyone", Matched: 4, Limited: 2, Watches: 1}) {
		t.Errorf("the status says %+v", before)
	}
	if trial := policyStatus(t, proxy, "trial"); trial.Refused != 4 || !strings.Contains(proxy.Log(), "policy=trial") {
		t.Errorf("the dry run should count and log 4 refusals: %+v", trial)
	}

	reload(t, proxy, strings.Replace(proxy.GeneratedConfig(), "policies:",
		"policies:\n      - {name: no-leases, match: {resources: [leases]}, refuse: true}", 1))
	if after := policyStatus(t, proxy, "everyone"); after != before {
		t.Errorf("a reload changed %+v to %+v", before, after)
	}
	wantDenied(t, 429, "everyone", client, url)
	wantDenied(t, 403, "no-leases", client, proxy.URL()+leases)
	if n, err := proxy.Metric(t.Context(), "kproxy_policy_rejections_total", `policy="everyone"`); n != 3 {
		t.Errorf("the metrics count %v rejections, want 3: %v", n, err)
	}
}

func TestSubsetsKeepTrafficApartAndFallBackOnlyIfTold(t *testing.T) {
	cp, ctx := prodPlane(t), t.Context()
	general, batch := cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Cluster: `policies:
  - name: batch
    match: {groups: [batch]}
    backends: {labels: [batch]}
  - name: interns
    match: {groups: [interns]}
    backends: {labels: [batch], fallback: true}
    rate: {per_second: 0.001, burst: 8}
  - name: everyone-else
    backends: {labels: [general]}`,
		Config: func(p *harness.Proxy) string {
			return strings.NewReplacer(
				`"`+general.URL()+`"`, `{address: "`+general.Address+`", labels: [general]}`,
				`"`+batch.URL()+`"`, `{address: "`+batch.Address+`", labels: [batch]}`,
			).Replace(p.GeneratedConfig())
		},
	})
	strict, lenient, admin := clientOf(proxy, reporter), clientOf(proxy, intern), proxy.HTTPClient(cp.Admin)
	wantServed := func(who string, client *http.Client, by *harness.APIServer) {
		t.Helper()
		if got := auditOf(t, cp, want(t, 404, client, proxy.URL()+audited)).server; got != by {
			t.Errorf("%s served %s, want %s", got.Name, who, by.Name)
		}
	}
	for range 6 {
		wantServed("the reporter", strict, batch)
		wantServed("the intern", lenient, batch)
		wantServed("the admin", admin, general)
	}
	journal := witness.MustJournal(t, cp, general.Endpoint, witness.ConfigMaps)
	watch := witness.MustWatch(t, lenient, proxy.URL()+journal.WatchPath(), witness.JSON)

	check(t, batch.Freeze())
	check(t, journal.Cycle(ctx, "during"))
	check(t, watch.Expect(ctx, journal.Events()))
	wantServed("the intern", lenient, general) // the last of its 8, so the watch's move was not charged
	wantDenied(t, 429, "interns", lenient, proxy.URL()+audited)

	// Without a fallback, a request waits for its own backend, although another is healthy.
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _, err := harness.Get(brief, strict, proxy.URL()+"/version"); err == nil {
		t.Error("a request left its subset")
	}
}
