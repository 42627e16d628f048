package operations

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/workload"
	"github.com/kproxy/kproxy/internal/observe/inspect"
)

func TestNobodyNoticesTheRestartOfADrainedAPIServer(t *testing.T) {
	cp, ctx := harness.Shared(t), t.Context()
	a, b := cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	run := func(args ...string) {
		t.Helper()
		_, err := harness.Output(proxy.Command(ctx, append(args, "--admin", proxy.AdminSocket)...))
		check(t, err)
	}
	drain := func(s *harness.APIServer) {
		t.Helper()
		run("drain", s.Address, "--wait", "--timeout", harness.Patience.String())
		backend, err := proxy.Backend(ctx, s)
		check(t, err)
		if backend.Streams != (inspect.Streams{}) {
			t.Errorf("the command succeeded, but %s has %+v", s.Name, backend.Streams)
		}
	}
	var load *workload.Load
	harness.Steer(t, proxy, b, func() { load = workload.Must(t, cp, proxy.Endpoint, workload.Options{Visitors: true}) })

	drain(b)
	// The apiserver's own count shows that the watches have really left.
	longRunning := "apiserver_longrunning_requests"
	if cp.Minor < 23 {
		longRunning = "apiserver_longrunning_gauge"
	}
	harness.Eventually(t, func(ctx context.Context) error {
		n, err := b.Metric(ctx, longRunning, `resource="configmaps"`, `scope="namespace"`)
		if other, otherErr := a.Metric(ctx, longRunning, `resource="configmaps"`, `scope="namespace"`); otherErr != nil || other < n+4 {
			return fmt.Errorf("%v watches on the drained apiserver and %v on the other: %w", n, other, otherErr)
		}
		return err
	})
	check(t, b.Restart(ctx))
	// A reload leaves a cluster alone unless something in it has changed.
	check(t, proxy.WriteConfig(strings.Replace(proxy.GeneratedConfig(), "    backends:", "    balancer: {policy: round_robin}\n    backends:", 1)))
	run("reload")
	check(t, load.AwaitProgress(ctx))
	check(t, proxy.AwaitState(ctx, b, "drained"))
	if n, err := b.Metric(ctx, "apiserver_request_total", `resource="configmaps"`, `verb="PATCH"`); err != nil || n > 0 {
		t.Errorf("the drained apiserver got %v writes after its restart and a reload: %v", n, err)
	}

	run("undrain", b.Address)
	check(t, proxy.AwaitState(ctx, b, "healthy"))
	drain(a)
	load.WantUndisturbed(t)
	if moved := harness.WatchesMoved(t, proxy); moved < 8 {
		t.Errorf("four watches should have moved there and back, but there were %d moves", moved)
	}
}
