package watches

import (
	"context"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// Watch(ctx, ListOptions{}) has no version, no timeout, no bookmarks and no loop around it.
func TestPlainWatchLastsUntilItsUserLosesAccess(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	check(t, b.Restart(ctx, "--min-request-timeout=2")) // It cuts watches after 2 to 4 s, not 30 to 60 minutes.
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	check(t, journal.Put(ctx, "first"))
	check(t, cp.MakeAdmin(ctx, rbacv1.UserKind, journal.Namespace))

	var watch *witness.Watch
	harness.Steer(t, proxy, a, func() {
		events, err := proxy.Clientset(cp.PKI.CA.User(journal.Namespace)).CoreV1().ConfigMaps(journal.Namespace).Watch(ctx, metav1.ListOptions{})
		check(t, err)
		watch = witness.Follow(events)
		t.Cleanup(watch.Close)
		check(t, watch.Expect(ctx, journal.Events()))
		if !harness.HasWatchList(t, a) {
			// Here only a change proves that the snapshot is over.
			check(t, journal.Put(ctx, "first"))
			check(t, watch.Expect(ctx, journal.Events()))
		}
	})

	a.Kill()
	check(t, journal.Cycle(ctx, "after-the-kill"))
	check(t, watch.Expect(ctx, journal.Events()))
	wantMoves(t, proxy, 3) // the kill, and two cuts
	check(t, journal.Cycle(ctx, "after-two-cuts"))
	check(t, watch.Expect(ctx, journal.Events()))

	check(t, b.Clientset(cp.AdminToken).RbacV1().ClusterRoleBindings().Delete(ctx, "admin:User:"+journal.Namespace, metav1.DeleteOptions{}))
	wantCleanEnd(t, watch, journal.Events())
}

func TestWithoutWatchListOnlyAnchoredWatchesAreResumed(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	if harness.HasWatchList(t, a) {
		restartAll(t, cp, "--feature-gates=WatchList=false")
	}
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	changed := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	onlyAdded := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	check(t, onlyAdded.Put(ctx, "old"))
	p, client := newPanel(t, proxy, changed), proxy.HTTPClient(cp.Admin)

	var unanchored *witness.Watch
	harness.Steer(t, proxy, a, func() {
		p.open("from a version", client, changed, changed.WatchPath(), witness.JSON)
		p.open("without a version", client, changed, changed.Path()+"?watch=true", witness.JSON)
		informer := witness.MustInformer(t, proxy.Endpoint, cp.Admin, changed, witness.Protobuf)
		check(t, informer.AwaitSync(ctx))
		p.expect["informer"] = func(ctx context.Context) error { return informer.Expect(ctx, changed.Events()) }
		p.round("at first", b)

		// Nothing tells where this one's snapshot ends.
		unanchored = witness.MustWatch(t, client, proxy.URL()+onlyAdded.Path()+"?watch=true", witness.JSON)
		check(t, unanchored.Expect(ctx, onlyAdded.Events()))
	})
	a.Kill()
	p.round("after a kill", b)
	wantCleanEnd(t, unanchored, onlyAdded.Events())
}

func TestTimeoutEndsAWatchOnAFrozenAPIServer(t *testing.T) {
	cp := harness.Shared(t)
	a := cp.APIServers[0]
	// With such patience, nothing but the timeout can end the watch.
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Backends: []*harness.APIServer{a},
		Cluster:  "health: {suspect_after: 5m, dead_after: 10m}",
	})
	journal := witness.MustJournal(t, cp, a.Endpoint, witness.ConfigMaps)
	opened := time.Now()
	watch := witness.MustWatch(t, proxy.HTTPClient(cp.Admin), proxy.URL()+journal.WatchPath()+"&timeoutSeconds=2", witness.JSON)
	check(t, a.Freeze())
	wantCleanEnd(t, watch, nil)
	if lasted := time.Since(opened); lasted < 2*time.Second {
		t.Errorf("the watch lasted only %v", lasted)
	}
}

func TestWithResumeOffAWatchEndsCleanly(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "watch: {resume: false}"})
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	var watch *witness.Watch
	harness.Steer(t, proxy, a, func() {
		watch = witness.MustWatch(t, proxy.HTTPClient(cp.Admin), proxy.URL()+journal.WatchPath(), witness.JSON)
		check(t, journal.Cycle(ctx, "before"))
		check(t, watch.Expect(ctx, journal.Events()))
	})
	a.Kill()
	wantCleanEnd(t, watch, journal.Events())
}
