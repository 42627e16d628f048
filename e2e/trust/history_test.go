package trust

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

func withoutIdentity(p *harness.Proxy) string {
	return regexp.MustCompile(`    identity:\n(      .*\n)+`).ReplaceAllString(p.GeneratedConfig(), "")
}

// together runs subtests that mostly wait, at the same time however few processors there are.
func together(t *testing.T, subtests map[string]func(*testing.T)) {
	var running sync.WaitGroup
	for name, subtest := range subtests {
		running.Go(func() { t.Run(name, subtest) })
	}
	running.Wait()
}

// With another prefix B has the same keys and even the same revisions, so it would accept any of A's watches.
func TestBackendOfAnotherCluster(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	deserted := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: inTurn})
	tokens := filepath.Join(t.TempDir(), "tokens.csv")
	check(t, os.WriteFile(tokens, fmt.Appendf(nil, "%s,admin,admin,system:masters\n%s,banned,banned\n", cp.AdminToken.Token, cp.UserToken.Token), 0o600))
	check(t, b.Restart(ctx, "--etcd-prefix=/other", "--token-auth-file="+tokens))
	check(t, b.AllowTokenReviews(ctx))

	ours, theirs := twinJournals(t, cp)

	t.Run("a reload leads there", func(t *testing.T) {
		proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
			Backends: []*harness.APIServer{a}, Cluster: "policies: [{name: ban, match: {users: [banned]}, refuse: true}]",
		})
		user := as(proxy.Endpoint, cp.UserToken)
		user.want(t, "/api", http.StatusOK, "")
		watch := witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+ours.WatchPath(), witness.JSON)
		check(t, watch.Expect(ctx, ours.Events()))
		informer := startInformer(t, proxy.Endpoint, cp.AdminToken, ours.Namespace)
		informer.awaitNames(t, "ours")

		check(t, proxy.WriteConfig(strings.Replace(proxy.GeneratedConfig(), a.Address, b.Address, 1)))
		_, err := harness.Output(proxy.Command(ctx, "reload", "--admin", proxy.AdminSocket))
		check(t, err)
		together(t, map[string]func(*testing.T){
			"watch":    func(t *testing.T) { wantExpiry(t, watch, ours.Events()) },
			"informer": func(t *testing.T) { informer.awaitNames(t, "theirs") },
			"token": func(t *testing.T) {
				as(proxy.Endpoint, cp.AdminToken).await(t, ours.Path()+"/theirs", http.StatusOK, "")
				user.want(t, "/api", http.StatusForbidden, "ban")
			},
		})
	})

	knowing := map[string]*harness.Proxy{"it was a member": deserted, "it never was": harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: inTurn})}
	blind := harness.NewProxy(t, cp, harness.ProxyOptions{Config: withoutIdentity})
	check(t, deserted.AwaitHealthy(ctx))
	watches := map[*harness.Proxy]*witness.Watch{}
	for _, proxy := range []*harness.Proxy{blind, deserted, knowing["it never was"]} {
		if proxy != blind {
			wantOnly(t, as(proxy.Endpoint, cp.AdminToken).repeat(t, ours.Path()+"/ours", 20), http.StatusOK)
		}
		harness.Steer(t, proxy, a, func() {
			watches[proxy] = witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+ours.WatchPath(), witness.JSON)
		})
		check(t, watches[proxy].Expect(ctx, ours.Events()))
	}

	a.Kill()
	check(t, theirs.Put(ctx, "theirs"))
	subtests := map[string]func(*testing.T){
		"kproxy has no credential": func(t *testing.T) {
			harness.NeedMinor(t, cp, 20, "telling clusters apart by the headers of priority and fairness")
			wantExpiry(t, watches[blind], ours.Events())
		},
	}
	for name, proxy := range knowing {
		subtests[name] = func(t *testing.T) {
			if code, body := as(proxy.Endpoint, cp.AdminToken).get(ctx, ours.Path()); code != http.StatusServiceUnavailable {
				t.Errorf("without A, a list got %d: %.100s", code, body)
			}
			seen, _ := watches[proxy].Seen()
			if err := witness.Compare(seen, ours.Events()); err != nil {
				t.Error(err)
			}
			status, err := proxy.Backend(ctx, b)
			check(t, err)
			if status.State != "drained" || !strings.Contains(status.Evidence, "another cluster") {
				t.Errorf("B is %s: %s", status.State, status.Evidence)
			}
		}
	}
	together(t, subtests)
}

// B cannot be asked for its cluster once it distrusts kproxy, and what it said before the restart no longer holds.
func TestNoSpliceOntoAMemberThatReturnsAsAStranger(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 20, "priority and fairness")
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: probeByToken(t, cp)})
	check(t, b.Restart(ctx, "--etcd-prefix=/other", distrust(t)))
	check(t, proxy.AwaitHealthy(ctx))
	ours, theirs := twinJournals(t, cp)
	var watch *witness.Watch
	harness.Steer(t, proxy, a, func() {
		watch = witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+ours.WatchPath(), witness.JSON)
	})
	check(t, watch.Expect(ctx, ours.Events()))

	a.Kill()
	check(t, theirs.Put(ctx, "theirs"))
	wantExpiry(t, watch, ours.Events())
}

// twinJournals returns a namespace of one name in A's cluster and in B's, with the object "ours" or "theirs".
func twinJournals(t *testing.T, cp *harness.ControlPlane) (ours, theirs *witness.Journal) {
	t.Helper()
	ctx, b := t.Context(), cp.APIServers[1]
	ours = witness.MustJournal(t, cp, cp.APIServers[0].Endpoint, witness.ConfigMaps)
	_, err := b.Clientset(cp.AdminToken).CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ours.Namespace}}, metav1.CreateOptions{})
	check(t, err)
	theirs, err = witness.NewJournal(ctx, b.Endpoint, cp.AdminToken, witness.ConfigMaps, ours.Namespace)
	check(t, err)
	check(t, theirs.Put(ctx, "theirs"))
	check(t, ours.Put(ctx, "ours"))
	return ours, theirs
}

// wantExpiry waits for one event after those given, which must be the error that makes a client list again.
func wantExpiry(t *testing.T, w *witness.Watch, before []witness.Event) {
	t.Helper()
	seen, end := w.AwaitEnd(t.Context())
	if len(seen) != len(before)+1 || seen[len(before)].Type != "ERROR" || !strings.Contains(seen[len(before)].Name, "list again") {
		t.Fatalf("want %v and an ERROR; the watch brought %v, and then: %v", before, seen, end)
	}
	check(t, witness.Compare(seen[:len(before)], before))
}

// An apiserver accepts a watch from a version that etcd has not reached, and sends nothing until it has.
func TestInformersConvergeAfterARestoreOfEtcd(t *testing.T) {
	cp := harness.Shared(t)
	ctx := t.Context()
	journal := witness.MustJournal(t, cp, cp.APIServers[0].Endpoint, witness.ConfigMaps)
	check(t, journal.Put(ctx, "kept"))
	backup, err := cp.BackUpEtcd()
	check(t, err)

	start := func(p *harness.Proxy, c harness.Credential) *informer {
		return startInformer(t, p.Endpoint, c, journal.Namespace)
	}
	// A starting apiserver refuses users whose rights come from RBAC, and that alone would make an informer list.
	master := cp.PKI.CA.User("master", "system:masters")
	busy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	stayed := map[string]*informer{
		"its watch stayed open":    start(busy, master),
		"kproxy has no credential": start(harness.NewProxy(t, cp, harness.ProxyOptions{Config: withoutIdentity}), cp.AdminToken),
	}
	left := map[string]*informer{
		"it came back after another": start(busy, master),
		"it came back alone":         start(harness.NewProxy(t, cp, harness.ProxyOptions{}), master),
	}
	// The apiservers' own writes must not make up for these while the test lasts.
	for range 200 {
		check(t, journal.Put(ctx, "lost"))
	}
	check(t, journal.Put(ctx, "marker"))
	for _, group := range []map[string]*informer{stayed, left} {
		for _, i := range group {
			i.awaitNames(t, "kept", "lost", "marker")
		}
	}
	for _, i := range left {
		i.leave()
	}

	check(t, cp.RestoreEtcd(ctx, backup))
	check(t, cp.Repair(ctx))
	check(t, journal.Put(ctx, "new"))
	converge := func(group map[string]*informer) {
		subtests, began := map[string]func(*testing.T){}, time.Now()
		for name, i := range group {
			subtests[name] = func(t *testing.T) {
				i.awaitNames(t, "kept", "new")
				t.Logf("converged after %v and %d errors 410", time.Since(began).Round(time.Millisecond), i.expired.Load())
				if i.expired.Load() == 0 {
					t.Error("the informer listed again, but not because of a 410")
				}
			}
		}
		together(t, subtests)
	}
	converge(stayed)
	for _, i := range left {
		i.comeBack()
	}
	converge(left)
}

func TestRollingRestartAndEtcdPauseExpireNoWatch(t *testing.T) {
	cp := harness.Shared(t)
	ctx := t.Context()
	journal := witness.MustJournal(t, cp, cp.APIServers[0].Endpoint, witness.ConfigMaps)
	proxies := []*harness.Proxy{harness.NewProxy(t, cp, harness.ProxyOptions{}), harness.NewProxy(t, cp, harness.ProxyOptions{Config: withoutIdentity})}
	var watches []*witness.Watch
	for i, cred := range []harness.Credential{cp.Admin, cp.AdminToken} {
		for range 2 {
			watches = append(watches, witness.MustWatch(t, proxies[i].HTTPClient(cred), proxies[i].URL()+journal.WatchPath(), witness.JSON))
		}
	}
	load := as(proxies[0].Endpoint, cp.Admin, oddHeader).startLoad(t, secrets)
	settle := func(name string) {
		t.Helper()
		for _, proxy := range proxies {
			check(t, proxy.AwaitHealthy(ctx))
		}
		check(t, journal.Cycle(ctx, name))
		for _, watch := range watches {
			check(t, watch.Expect(ctx, journal.Events()))
		}
	}
	settle("first")

	// An apiserver that stops abruptly would cut off the load's responses, so the load's kproxy leaves it first.
	spareLoad := func(args ...string) {
		t.Helper()
		if cp.StopsAbruptly() {
			check(t, harness.Run(proxies[0].Command(ctx, append(args, "--admin", proxies[0].AdminSocket)...)))
		}
	}
	for _, s := range cp.APIServers {
		spareLoad("drain", s.Address, "--wait")
		check(t, s.Stop(ctx))
		check(t, s.Start(ctx))
		spareLoad("undrain", s.Address)
		settle(s.Name)
	}
	check(t, cp.FreezeEtcd())
	for _, proxy := range proxies {
		for _, s := range cp.APIServers {
			check(t, proxy.AwaitState(ctx, s, "unready"))
		}
	}
	check(t, cp.ThawEtcd())
	settle("thawed")
	wantOnly(t, load.stop(), http.StatusOK)
	for _, proxy := range proxies {
		if log := proxy.Log(); strings.Contains(log, "has been restored") || strings.Contains(log, "another cluster") {
			t.Error("kproxy saw a break in the cluster's history")
		}
	}
}
