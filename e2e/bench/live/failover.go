package live

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kproxy/kproxy/e2e/bench/report"
	"github.com/kproxy/kproxy/e2e/harness"
)

// faults hit the first apiserver, apart from the rolling restart.
var faults = map[string]func(context.Context, []*harness.APIServer) error{
	"kill":      func(_ context.Context, s []*harness.APIServer) error { s[0].Kill(); return nil },
	"blackhole": func(_ context.Context, s []*harness.APIServer) error { return s[0].BlackHole() },
	"freeze":    func(_ context.Context, s []*harness.APIServer) error { return s[0].Freeze() },
	"etcd-cut":  func(_ context.Context, s []*harness.APIServer) error { return s[0].CutEtcd() },
	"rolling":   restartInTurn,
}

func restartInTurn(ctx context.Context, servers []*harness.APIServer) error {
	for i, s := range servers {
		if i > 0 {
			pause(ctx, 5*time.Second)
		}
		// Behind a proxy that keeps its watches open, an apiserver lasts until it is killed. That is a result, not an error.
		if err := s.Stop(ctx); err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		if err := s.Start(ctx); err != nil {
			return err
		}
	}
	return nil
}

// FailoverOptions narrow the comparison.
type FailoverOptions struct {
	// Faults is empty for all. Proxies is empty for kproxy and haproxy; haproxy-tcp takes minutes to recover.
	Faults, Proxies []string
	Repeats         int
	// Window is the longest wait for recovery.
	Window time.Duration
}

var failoverColumns = []report.Column{
	{Figure: "informer_delay_s", Label: "Worst informer delay, s"},
	{Figure: "relists", Label: "Relists"},
	{Figure: "watches_ended", Label: "Plain watches ended, of 10"},
	{Figure: "streams_hung", Label: "Streams hung"},
	{Figure: "events_lost", Label: "Events lost"},
	{Figure: "events_repeated", Label: "Events repeated"},
	{Figure: "reads_failed", Label: "Reads failed"},
	{Figure: "writes_failed", Label: "Writes failed"},
	{Figure: "slowest_request_s", Label: "Slowest request, s"},
}

// Failover breaks one of two apiservers under each proxy, and saves what client-go saw in dir.
func Failover(ctx context.Context, dir string, o FailoverOptions) error {
	if o.Faults == nil {
		o.Faults = []string{"kill", "blackhole", "freeze", "etcd-cut", "rolling"}
	}
	if o.Proxies == nil {
		o.Proxies = []string{kproxy, haproxy}
	}
	if err := errors.Join(known(o.Faults, slices.Sorted(maps.Keys(faults))), known(o.Proxies, []string{kproxy, haproxy, haproxyTCP})); err != nil {
		return err
	}
	cp, r, err := begin(ctx, harness.Options{})
	if err != nil {
		return err
	}
	defer cp.Close()
	proxies := installed(r, o.Proxies)
	for range o.Repeats {
		for _, fault := range o.Faults {
			for _, proxy := range proxies {
				if err := cp.Repair(ctx); err != nil {
					return err
				}
				figures, err := failOnce(ctx, cp, proxy, fault, o.Window)
				r.Add(newRun(fault, proxy, figures, err))
				// Repaired without a restart, it would hold this run's watches well into the next.
				cp.APIServers[0].Kill()
			}
		}
	}
	return r.Save(dir, "failover", r.Listing("Fault", "Proxy", failoverColumns))
}

func known(names, choices []string) error {
	for _, name := range names {
		if !slices.Contains(choices, name) {
			return fmt.Errorf("%q is unknown; choose from %s", name, strings.Join(choices, ", "))
		}
	}
	return nil
}

func failOnce(ctx context.Context, cp *harness.ControlPlane, proxy, fault string, window time.Duration) (report.Figures, error) {
	endpoint, stop, err := startProxy(ctx, cp, proxy)
	if err != nil {
		return nil, err
	}
	defer stop()
	watchesOnFirst := func() (float64, error) {
		return cp.APIServers[0].Metric(ctx, "apiserver_longrunning_requests", `resource="configmaps"`, `scope="namespace"`)
	}
	ownWatches, err := watchesOnFirst()
	if err != nil {
		return nil, err
	}
	f, err := startFleet(ctx, cp, endpoint)
	if err != nil {
		return nil, err
	}
	defer f.close()
	if !f.log.awaitCalm(ctx, overdue, time.Minute) {
		return nil, errors.New("the clients were in trouble before the fault; is the machine too busy?")
	}
	allWatches, err := watchesOnFirst()
	if err != nil {
		return nil, err
	}
	if allWatches <= ownWatches {
		return nil, errors.New("no watch is on the first apiserver, so its failure would show nothing")
	}

	start := time.Now()
	if err := faults[fault](ctx, cp.APIServers); err != nil {
		return nil, err
	}
	f.log.awaitCalm(ctx, 2*overdue, window)
	figures := f.log.figuresSince(start)
	figures["watches_exposed"] = allWatches - ownWatches
	figures["observed_s"] = time.Since(start).Seconds()
	return figures, ctx.Err()
}
