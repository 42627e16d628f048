// Package logs tests that kubectl logs -f through kproxy outlives its apiserver, with the very bytes of a direct stream.
package logs

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// kproxy gets the first two apiservers. The third is never touched, and serves the direct streams.
func TestMain(m *testing.M) { harness.Main(m, harness.Options{APIServers: 3}) }

var check = harness.Check

type bench struct {
	t     *testing.T
	cp    *harness.ControlPlane
	proxy *harness.Proxy
	pod   *harness.Pod
	pairs []pair
	said  int
}

// pair is the same command, through kproxy and directly.
type pair struct {
	flags           string
	proxied, direct *witness.Program
}

func newBench(t *testing.T) *bench {
	cp := harness.Shared(t)
	pod, err := harness.NewKubelet(t, cp).AddPod(t.Context(), harness.Namespace(t, cp), "talker")
	check(t, err)
	return &bench{t: t, cp: cp, pod: pod, proxy: harness.NewProxy(t, cp, harness.ProxyOptions{Backends: cp.APIServers[:2]})}
}

// follow starts a pair for each set of flags, on the first apiserver. The log must have a line for each.
func (b *bench) follow(flagSets ...string) {
	harness.Steer(b.t, b.proxy, b.cp.APIServers[0], func() {
		for _, flags := range flagSets {
			start := func(via harness.Endpoint) *witness.Program {
				args := append([]string{"logs", "-f", "-n", b.pod.Namespace, b.pod.Name}, strings.Fields(flags)...)
				return witness.MustProgram(b.t, via.Kubectl(b.t.Context(), b.cp.Admin, args...))
			}
			p := pair{flags, start(b.proxy.Endpoint), start(b.cp.APIServers[2].Endpoint)}
			p.proxied.Want(b.t, "mark")
			p.direct.Want(b.t, "mark")
			b.pairs = append(b.pairs, p)
		}
	})
}

// freezeFirst waits for every thread of the apiserver to stop, since one may pass on more lines after the signal has been sent.
func (b *bench) freezeFirst() {
	first := b.cp.APIServers[0]
	check(b.t, first.Freeze())
	harness.Eventually(b.t, func(context.Context) error {
		threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", first.PID()))
		for _, thread := range threads {
			if stat, err := os.ReadFile(thread); err == nil && !strings.Contains(string(stat), ") T ") {
				return fmt.Errorf("%s says %s", thread, stat)
			}
		}
		return err
	})
}

// talk writes whatever makes a position hard to find, and then a line that is like no other.
func (b *bench) talk() (mark string) {
	now := time.Now()
	same := harness.LogEntry{At: now, Text: "same\n"}
	b.pod.Write(same, same, harness.LogEntry{At: now.Add(-time.Millisecond), Stderr: true, Text: "late\n"}, same)
	b.said++
	mark = fmt.Sprintln("mark", b.said)
	b.pod.Log(strings.Repeat("long", 10_000) + "\n\n1999-01-01T00:00:00.123456789Z its own stamp\n" + mark)
	return mark
}

// wantSame has the container talk, and leave a line unfinished. kubectl shows such a line only at its end.
func (b *bench) wantSame() {
	b.t.Helper()
	mark := b.talk()
	b.pod.Log("unfinished ")
	for _, p := range b.pairs {
		harness.Eventually(b.t, func(context.Context) error {
			if got, want := p.proxied.Stdout(), p.direct.Stdout(); got != want || !strings.HasSuffix(want, mark) && !p.direct.Exited() {
				return fmt.Errorf("with %q, kubectl has printed %d bytes, and %d directly: %s", p.flags, len(got), len(want), p.proxied.Stderr())
			}
			return nil
		})
	}
}

func (b *bench) wantSameEnd() {
	b.t.Helper()
	for _, p := range b.pairs {
		harness.Eventually(b.t, func(context.Context) error {
			if !p.proxied.Exited() || !p.direct.Exited() {
				return fmt.Errorf("with %q, kubectl goes on", p.flags)
			}
			return nil
		})
		check(b.t, p.direct.Wait())
		if err, got, want := p.proxied.Wait(), p.proxied.Stdout(), p.direct.Stdout(); err != nil || got != want {
			b.t.Errorf("with %q, kubectl printed %d bytes, and %d directly: %v %s", p.flags, len(got), len(want), err, p.proxied.Stderr())
		}
	}
}

// wantMoves guards against a test that passes because its fault hit no log.
func (b *bench) wantMoves(atLeast int) {
	b.t.Helper()
	harness.Eventually(b.t, func(ctx context.Context) error {
		moved, err := b.proxy.Metric(ctx, "kproxy_log_moves_total", `outcome="moved"`)
		if err == nil && int(moved) < atLeast {
			err = fmt.Errorf("kproxy moved %v logs, want at least %d", moved, atLeast)
		}
		return err
	})
}

func TestALogOfAContainerThatRestartsDuringAFreezeIsFinished(t *testing.T) {
	b := newBench(t)
	b.talk()
	b.follow("")
	b.freezeFirst()
	b.talk()
	b.pod.Restart()
	b.talk()
	b.wantSameEnd()
	b.wantMoves(1)
}

func TestALogThatIsRotatedDuringAFreezeFailsVisibly(t *testing.T) {
	b := newBench(t)
	b.talk()
	b.follow("")
	b.freezeFirst()
	b.talk()
	b.pod.Rotate()
	b.talk()
	p := b.pairs[0]
	harness.Eventually(t, func(context.Context) error {
		if !p.proxied.Exited() {
			return fmt.Errorf("kubectl goes on after %d bytes", len(p.proxied.Stdout()))
		}
		return nil
	})
	if err := p.proxied.Wait(); err == nil || !strings.HasSuffix(p.proxied.Stdout(), "mark 1\n") {
		t.Errorf("kubectl ended with %v, after %d bytes", err, len(p.proxied.Stdout()))
	}
}

// It comes last, so that no other test waits for the apiserver that it leaves stopped.
func TestKubectlLogsOutliveAFreezeAKillAndARollingRestart(t *testing.T) {
	b := newBench(t)
	ctx, first, second := t.Context(), b.cp.APIServers[0], b.cp.APIServers[1]
	b.pod.Write(harness.LogEntry{At: time.Now().Add(-time.Hour), Text: "an hour ago\n"})
	b.talk()
	// A tail cannot move if it misses 32 KiB within a second of its first line, which a quick machine would bring about.
	time.Sleep(1100 * time.Millisecond)
	since := time.Now().Add(-time.Minute).Format(time.RFC3339)
	// The limit is reached after the last fault.
	b.follow("", "--timestamps", "--tail=3", "--since=10m", "--since-time="+since, "--limit-bytes=380000")
	b.wantSame()

	b.freezeFirst()
	b.wantSame()
	b.wantMoves(len(b.pairs))
	check(t, first.Thaw())
	check(t, b.proxy.AwaitHealthy(ctx))

	b.pod.Rotate()
	b.wantSame()
	second.Kill()
	b.wantSame()
	b.wantMoves(2 * len(b.pairs))
	check(t, second.Start(ctx))
	check(t, b.proxy.AwaitHealthy(ctx))

	check(t, first.Terminate())
	b.wantSame()
	b.wantMoves(3 * len(b.pairs))
	first.Kill() // It would wait a minute for its own watches.
	check(t, first.Start(ctx))
	check(t, b.proxy.AwaitHealthy(ctx))
	check(t, second.Terminate())
	b.wantSame()
	b.wantMoves(4 * len(b.pairs))
	second.Kill()

	for range 3 {
		b.wantSame()
	}
	b.pod.Stop()
	b.wantSameEnd()
}
