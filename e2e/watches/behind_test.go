package watches

import (
	"context"
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

var identitySection = regexp.MustCompile(`(?m)^    identity:\n(      .*\n)+`)

func TestWatchesLeaveAnApiserverThatIsReadyButStale(t *testing.T) {
	// Without anonymous access and without an identity section, the probes get 401 whatever happens.
	cp := harness.NewControlPlane(t, harness.Options{TappedEtcd: 1, Flags: []string{"--anonymous-auth=false"}})
	stale, fresh := cp.APIServers[0], cp.APIServers[1]
	for _, fault := range []struct {
		name  string
		apply func() error
	}{
		{"stuck caches", stale.StickCaches},
		{"one resource's connection", func() error { return stale.StallResource("configmaps") }},
		{"no etcd", func() error { harness.Need(t, harness.CanDropPackets()); return stale.CutEtcd() }},
	} {
		t.Run(fault.name, func(t *testing.T) {
			proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Config: func(p *harness.Proxy) string {
				return identitySection.ReplaceAllString(p.GeneratedConfig(), "")
			}})
			journal := witness.MustJournal(t, cp, fresh.Endpoint, witness.ConfigMaps)
			var watches []*witness.Watch
			for range 4 {
				watches = append(watches, witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+journal.WatchPath(), witness.JSON))
			}
			check(t, fault.apply())
			defer func() { check(t, stale.Reconnect()) }()
			check(t, journal.Cycle(t.Context(), "missed"))
			for _, w := range watches {
				check(t, w.Expect(t.Context(), journal.Events()))
			}
			harness.Eventually(t, func(ctx context.Context) error {
				moved, err := proxy.Metric(ctx, "kproxy_watch_moves_total", `reason="backend_behind"`, `outcome="moved"`)
				if err == nil && moved != 2 {
					err = fmt.Errorf("%v watches moved for being behind, want 2", moved)
				}
				return err
			})
		})
	}
}

func TestALoneWatchLeavesAStuckCacheWithoutStreamingLists(t *testing.T) {
	cp := harness.NewControlPlane(t, harness.Options{TappedEtcd: 1})
	if harness.HasWatchList(t, cp.APIServers[1]) {
		restartAll(t, cp, "--feature-gates=WatchList=false")
	}
	stale, fresh := cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	journal := witness.MustJournal(t, cp, fresh.Endpoint, witness.ConfigMaps)
	var w *witness.Watch
	check(t, proxy.Steer(t.Context(), stale.Address, func() error {
		w = witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+journal.WatchPath(), witness.JSON)
		return nil
	}))
	// A steady flow that stops has the cache tested at once, so the test need not wait for the routine.
	for range 6 {
		check(t, journal.Put(t.Context(), "flow"))
		time.Sleep(100 * time.Millisecond)
	}
	check(t, stale.StickCaches())
	check(t, journal.Cycle(t.Context(), "missed"))
	check(t, w.Expect(t.Context(), journal.Events()))
}

func TestTheProbeRoleLetsKproxyAskForTheStore(t *testing.T) {
	harness.Need(t, harness.CanDropPackets())
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 29, "FlowSchema v1")
	check(t, harness.Run(cp.APIServers[1].Kubectl(t.Context(), cp.AdminToken, "apply", "-f", "../../deploy/rbac/probe.yaml")))
	// With rare probes and no watch, nothing else could show that etcd is gone.
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "health: {probe: {interval: 10m}}"})
	client, url := proxy.HTTPClient(cp.Admin), proxy.URL()+"/api/v1/namespaces/default"
	_, err := harness.Get(t.Context(), client, url)
	check(t, err)
	check(t, cp.APIServers[0].CutEtcd())
	harness.Eventually(t, func(ctx context.Context) error {
		if _, err := harness.Get(ctx, client, url); err != nil {
			t.Errorf("a GET failed: %v", err)
		}
		b, err := proxy.Backend(ctx, cp.APIServers[0])
		if err == nil && (b.State != "healthy" || b.Avoided != "backend_behind") {
			err = fmt.Errorf("the backend is %+v", b)
		}
		return err
	})
}
