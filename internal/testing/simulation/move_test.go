package simulation

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/internal/testing/proxytest"
	"github.com/kproxy/kproxy/internal/testing/watchtest"
)

// crowd opens n anchored watches.
func (w *world) crowd(n int, a ask) (all []*watcher) {
	w.Helper()
	w.get(&a)
	a.query = strings.TrimSuffix(w.fromNow()+"&"+a.query, "&")
	for range n {
		all = append(all, w.open(a))
	}
	w.Sleep(soon)
	return all
}

// get makes a request that must succeed.
func (w *world) get(a *ask) {
	w.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	resp, err := w.send(ctx, a, http.MethodGet, "/version", "")
	w.Must(err)
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil || resp.StatusCode != http.StatusOK {
		w.Fatalf("GET: %s, %v", resp.Status, err)
	}
}

func TestMovesArePacedAndTheQueueIsNoTimeout(t *testing.T) {
	started(t, 2, func(w *world) {
		all := w.crowd(400, ask{})
		to := w.nodes[1]
		to.change(func(b *modelapi.Behavior) { b.Delay = 500 * time.Millisecond })
		w.nodes[0].Kill()
		w.put("a")
		w.Takes(6*time.Second, 7*time.Second, func() {
			for _, c := range all {
				c.wantAll(7 * time.Second)
			}
		})
		if peak := to.model().PeakWaiting(); peak != 16 {
			w.Errorf("%d moves awaited their headers at once, want 16", peak)
		}
	})
}

func TestALongQueueForASlowBackendIsHurried(t *testing.T) {
	started(t, 2, func(w *world) {
		all := w.crowd(1200, ask{})
		w.nodes[1].change(func(b *modelapi.Behavior) { b.Delay = 2 * time.Second })
		w.nodes[0].Kill()
		w.put("a")
		w.Sleep(14 * time.Second)
		for _, c := range all {
			c.wantAll(0)
		}
		if lines := w.Logged("have queued"); lines != 1 {
			w.Errorf("the log has %d lines about the queue", lines)
		}
	})
}

// A gate serves new connections first, so enough of them keep one that has been served at the back for good.
func TestAWatchWhoseTurnNeverComesEnds(t *testing.T) {
	started(t, 2, func(w *world) {
		w.nodes[1].SetDrained(true)
		all := w.crowd(200, ask{})
		w.nodes[1].SetDrained(false)
		var seen sync.Map
		w.nodes[1].intercept(func(rw http.ResponseWriter, r *http.Request) {
			if _, resumes := seen.LoadOrStore(r.UserAgent(), true); resumes || !strings.HasPrefix(r.UserAgent(), "newcomer") {
				neverAnswer(rw, r)
			}
			rw.Header().Set("Content-Type", "application/json")
			_ = http.NewResponseController(rw).Flush()
		})
		w.nodes[0].Kill()
		for began := time.Now(); time.Since(began) < 33*time.Second; w.Sleep(55 * time.Millisecond) {
			c := w.open(ask{program: "newcomer", query: w.fromNow(), bearer: true, client: w.newClient(proxytest.Caller{Cleartext: true}, h2)})
			c.unchecked = true
		}
		for _, c := range all {
			c.wantEnd(0, 0, 0)
		}
	})
}

func TestBusyWatchPassesTheQuietOnesInTheQueue(t *testing.T) {
	started(t, 2, func(w *world) {
		var busy []*watcher
		for range 10 {
			w.crowd(40, ask{Selector: modelapi.Selector{Name: "never"}, query: "allowWatchBookmarks=true"})
			busy = append(busy, w.crowd(2, ask{})...)
		}
		w.put("before-the-bookmarks")
		w.Sleep(65 * time.Second)
		w.put("a")
		w.Sleep(soon)
		w.nodes[1].change(func(b *modelapi.Behavior) { b.Delay = 500 * time.Millisecond })
		w.nodes[0].Kill()
		w.put("b")
		w.Within(time.Second, func() {
			for _, c := range busy {
				c.wantAll(7 * time.Second)
			}
		})
	})
}

func TestQueuedMovesLeaveADestinationThatFails(t *testing.T) {
	started(t, 3, func(w *world) {
		all := w.crowd(150, ask{})
		w.nodes[1].Freeze()
		w.nodes[0].Kill()
		w.put("a")
		w.Within(2*time.Second, func() {
			for _, c := range all {
				c.wantAll(2 * time.Second)
			}
		})
	})
}

func TestTheEndOfASuspicionCancelsMoves(t *testing.T) {
	started(t, 2, func(w *world) {
		all := w.crowd(120, ask{})
		w.nodes[1].change(func(b *modelapi.Behavior) { b.Delay = 800 * time.Millisecond })
		w.nodes[0].Freeze()
		w.nodes[0].WantState("suspect")
		w.Sleep(soon)
		w.nodes[0].Restore()
		w.Sleep(9 * time.Second) // Rebalancing begins after ten.
		if left := w.nodes[0].model().Watches(); left != 60-16 {
			w.Errorf("%d of 60 watches stayed, want all but the 16 that had begun to move", left)
		}
		w.put("a")
		for _, c := range all {
			c.wantAll(0)
		}
	})
}

func TestAQuietMoveCommitsAfterASecond(t *testing.T) {
	started(t, 2, func(w *world) {
		c := w.watch(ask{query: w.fromNow()})
		from := c.node()
		from.SetDrained(true)
		w.Takes(time.Second, time.Second+soon, func() {
			w.Eventually("the old stream to close", func() bool { return from.model().Watches() == 0 })
		})
		c.wantLive(0)
	})
}

func TestARefusalAfterTheCommitIsNotTheClients(t *testing.T) {
	for _, code := range []int{410, 500} {
		t.Run(fmt.Sprint(code), func(t *testing.T) {
			started(t, 2, func(w *world) {
				c := w.watch(ask{query: w.fromNow()})
				w.others(c.node())[0].intercept(func(rw http.ResponseWriter, r *http.Request) {
					rw.Header().Set("Content-Type", "application/json")
					_ = http.NewResponseController(rw).Flush()
					time.Sleep(2 * time.Second)
					errorEvent(code)(rw, r)
				})
				c.node().Cut()
				c.wantLive(2*time.Second + soon)
			})
		})
	}
}

func TestWatchesLeaveRetiredConnectionsOnlyOnceThoseAreMany(t *testing.T) {
	started(t, 1, func(w *world) {
		const tolerated = 256
		n, all := w.nodes[0], w.crowd(1, ask{})
		w.get(&ask{})
		for range tolerated + 10 {
			all = append(all, w.watch(ask{query: w.fromNow()}))
			n.change(func(b *modelapi.Behavior) { b.GoAway = true })
			w.get(&ask{})
			n.change(func(b *modelapi.Behavior) { b.GoAway = false })
			w.Sleep(200 * time.Millisecond)
		}
		w.Sleep(3 * time.Second)
		w.put("a")
		for _, c := range all {
			c.wantAll(0)
		}
		all[tolerated].wantAttempts(1)
		if after := n.Status(); after.Connections > tolerated+3 || after.State != "healthy" || w.counter("kproxy_watch_moves_total", "retired") == 0 {
			w.Errorf("the backend is left with %+v", after)
		}
	})
}

// A move is over at its first event, and a stalled client leaves that one to be fetched again.
func TestABackendThatRetiresEveryConnectionCausesNoStormOfMoves(t *testing.T) {
	started(t, 1, func(w *world) {
		n, c := w.nodes[0], w.crowd(1, ask{format: watch.Protobuf})[0]
		resume := c.stall()
		w.putLarge(configMaps, 8, 30*kib)
		n.SetDelay(time.Millisecond)
		n.change(func(b *modelapi.Behavior) { b.GoAway = true })
		w.get(&ask{})
		w.Sleep(3 * time.Second)
		if got := len(c.attempts()); got > 20 {
			w.Errorf("%d attempts in 3 s", got)
		}
		resume()
		c.wantLive(2 * time.Second)
	})
}

// The watch has a source that works, so an overloaded apiserver need not hear from it twice a second.
func TestAMoveThatCanWaitBacksOffFurther(t *testing.T) {
	started(t, 1, func(w *world) {
		n, c := w.nodes[0], w.crowd(1, ask{})[0]
		n.change(func(b *modelapi.Behavior) {
			b.GoAway = true
			b.Intercept = func(w http.ResponseWriter, r *http.Request) bool {
				if r.URL.Query().Has("watch") {
					w.WriteHeader(http.StatusTooManyRequests)
				}
				return r.URL.Query().Has("watch")
			}
		})
		w.get(&ask{})
		w.Sleep(time.Minute)
		if got := len(c.attempts()); got > 20 {
			w.Errorf("%d attempts in a minute", got)
		}
		c.wantLive(time.Second)
	})
}

// The apiserver retires the connection of every anonymous request, and so of every move as well.
func TestAnAnonymousWatchDoesNotMoveForEver(t *testing.T) {
	started(t, 2, func(w *world) {
		c := w.watch(ask{user: modelapi.Anonymous, query: w.fromNow()})
		w.Sleep(20 * time.Second)
		c.wantAttempts(1)
		c.node().Kill()
		c.wantLive(soon)
	})
}

func TestWatchesLeaveABackendThatAReloadRemoves(t *testing.T) {
	started(t, 2, func(w *world) {
		all := w.crowd(4, ask{})
		w.Cluster().Backends = w.Cluster().Backends[1:]
		w.Reload()
		w.Sleep(2 * time.Second)
		w.put("a")
		for _, c := range all {
			c.wantAll(0)
		}
		if open, _ := w.nodes[0].Open(); open != 0 {
			w.Errorf("%d connections to the removed backend are open", open)
		}
	})
}

func TestNoWatchStaysOnAnUnreadyBackend(t *testing.T) {
	for name, c := range map[string]struct {
		ask       ask
		elsewhere http.HandlerFunc
		after     time.Duration
	}{
		"it can never move":    {ask{opaque: true}, nil, time.Second},
		"it has no anchor yet": {ask{legacy: true}, nil, 5 * time.Second},
		"410 elsewhere":        {ask{}, errorEvent(410), 5 * time.Second},
		"401 elsewhere":        {ask{}, answer(401), 5 * time.Second},
		"429 elsewhere":        {ask{}, answer(429), 5 * time.Second},
		"no answer elsewhere":  {ask{}, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, 6 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			started(t, 2, func(w *world) {
				watcher := w.watch(c.ask)
				from := watcher.node()
				if c.elsewhere != nil {
					w.others(from)[0].intercept(c.elsewhere)
				}
				// Out of step with the monitor, as any real answer is.
				w.others(from)[0].SetDelay(3 * time.Millisecond)
				loseEtcd(from)
				from.WantState("unready")
				watcher.wantEnd(c.after-soon, c.after+soon, 0)
			})
		})
	}
}

func TestAWatchInATunnelEndsOnAnUnreadyBackendAndIsNotReplayed(t *testing.T) {
	started(t, 2, func(w *world) {
		var serving atomic.Pointer[node]
		for _, n := range w.nodes {
			n.intercept(func(rw http.ResponseWriter, _ *http.Request) {
				serving.Store(n)
				conn, _, err := http.NewResponseController(rw).Hijack()
				if err != nil {
					w.Error(err)
					return
				}
				defer conn.Close()
				fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
				_, _ = io.Copy(io.Discard, conn)
			})
		}
		resp, err := w.send(w.Context(), &ask{protocol: h1}, http.MethodGet, "/api/v1/configmaps?watch=true&resourceVersion=2", "",
			"Connection", "Upgrade", "Upgrade", "websocket")
		w.Must(err)
		defer resp.Body.Close()
		defer time.AfterFunc(time.Minute, func() { resp.Body.Close() }).Stop()
		makeUnready(serving.Load())
		serving.Load().WantState("unready")
		w.Takes(time.Second-soon, time.Second+soon, func() { _, _ = io.Copy(io.Discard, resp.Body) })
		if audit := w.audit(); len(audit) != 1 || audit[0].Query.Has("allowWatchBookmarks") {
			w.Errorf("backends had %+v", audit)
		}
	})
}

func TestWatchesStayWhileNoBackendIsBetter(t *testing.T) {
	for name, c := range map[string]struct{ fault, repair func(*node) }{
		"all unready": {makeUnready, func(*node) {}},
		"all silent":  {func(n *node) { n.Freeze() }, func(n *node) { n.Restore() }},
	} {
		t.Run(name, func(t *testing.T) {
			started(t, 2, func(w *world) {
				all := append(w.crowd(2, ask{}), w.watch(ask{opaque: true}), w.watch(ask{legacy: true}))
				for _, n := range w.nodes {
					c.fault(n)
				}
				w.Sleep(30 * time.Second)
				for _, n := range w.nodes {
					c.repair(n)
				}
				w.Sleep(10 * time.Second)
				w.put("a")
				for _, watcher := range all {
					watcher.wantAll(0)
				}
			})
		})
	}
}

func TestShutdownEndsWatchesCleanlyEvenInMidMove(t *testing.T) {
	started(t, 2, func(w *world) {
		all := w.everyKind()
		w.nodes[1].intercept(streamOf([]watchtest.Spec{}))
		w.nodes[0].Kill()
		w.Sleep(soon)
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		w.Must(w.Server.Shutdown(ctx))
		for _, c := range all {
			c.wantEnd(0, 0, 0)
		}
	})
}

func TestAReadOutlastsTwoBackendsThatLoseEtcdInTurn(t *testing.T) {
	started(t, 3, func(w *world) {
		var tries atomic.Int32
		for _, n := range w.nodes {
			n.intercept(func(_ http.ResponseWriter, r *http.Request) {
				if tries.Add(1) <= 2 {
					loseEtcd(n)
					<-r.Context().Done()
				}
			})
		}
		w.Within(5*time.Second, func() { w.get(&ask{}) })
	})
}

// A drain lets reads finish, which must not hide that the backend has failed since.
func TestAReadLeavesADrainedBackendThatFails(t *testing.T) {
	for name, fault := range map[string]func(*node){"no etcd": loseEtcd, "freeze": func(n *node) { n.Freeze() }} {
		t.Run(name, func(t *testing.T) {
			started(t, 2, func(w *world) {
				for i, n := range w.nodes {
					n.intercept(func(_ http.ResponseWriter, r *http.Request) {
						w.nodes[1-i].stopIntercepting()
						n.SetDrained(true)
						fault(n)
						<-r.Context().Done()
					})
				}
				w.Within(3*time.Second, func() { w.get(&ask{}) })
			})
		})
	}
}

func TestAnEarlierDrainDoesNotUseUpAWatchsTimeToMove(t *testing.T) {
	started(t, 2, func(w *world) {
		w.put("a")
		c := w.watch(ask{legacy: true})
		from := c.node()
		from.SetDrained(true)
		w.Sleep(time.Second)
		from.SetDrained(false)
		w.put("a") // this anchors it
		w.Sleep(time.Minute)
		from.SetDrained(true)
		w.Sleep(2 * time.Second)
		if c.wantLive(0); c.node() == from {
			w.Error("the watch has not moved")
		}
	})
}
