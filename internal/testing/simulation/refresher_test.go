package simulation

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

// kept is started with watch.keep_movable at its default.
func kept(t *testing.T, backends int, test func(w *world)) {
	t.Helper()
	simulate(t, backends, func(w *world) {
		w.Cluster().Watch.KeepMovable = nil
		w.Start()
		test(w)
	})
}

func of(resource string) ask { return ask{Selector: modelapi.Selector{Resource: resource}} }

// outdate restarts a backend at a revision that a quiet watch has not heard of.
func (w *world) outdate(n *node, b modelapi.Behavior) {
	w.putIn("leases", "unrelated")
	n.restart(time.Second, b)
}

func TestQuietWatchesSurviveARollingRestart(t *testing.T) {
	for name, b := range map[string]modelapi.Behavior{"streaming lists": {}, "lists": {NoStreamingLists: true}} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.changeAll(func(now *modelapi.Behavior) { *now = b })
				var all []*watcher
				for _, a := range []ask{of(secrets), {table: true}, {legacy: true, Selector: modelapi.Selector{Resource: "pods", Name: "sign-of-life"}}} {
					a.query = w.fromNow()
					all = append(all, w.watch(a), w.watch(a))
				}
				for _, n := range []*node{w.nodes[0], w.nodes[1], w.nodes[0]} {
					beginShutdown(n)
					w.Sleep(rejoin)
					w.outdate(n, b)
					w.Sleep(5 * time.Second)
				}
				for _, c := range all {
					c.wantLive(0)
				}
			})
		})
	}
}

// A Deployment stops an old apiserver as soon as a new one is ready, and so in the middle of the preparation for that one.
func TestAQuietWatchSurvivesARolloutThatSurges(t *testing.T) {
	for name, stop := range map[string]func(*node){
		"drained":     func(n *node) { n.SetDrained(true) },
		"stopping":    func(n *node) { beginShutdown(n); n.SetDrained(true) },
		"killed":      func(n *node) { n.Kill(); n.SetDrained(true) },
		"unreachable": func(n *node) { n.BlackHole(); n.SetDrained(true) },
	} {
		for overlap := time.Duration(0); overlap <= 400*time.Millisecond; overlap += 100 * time.Millisecond {
			for _, which := range []string{"its own", "the other"} {
				t.Run(fmt.Sprint(which, " is ", name, " after ", overlap), func(t *testing.T) {
					kept(t, 3, func(w *world) {
						slow := modelapi.Behavior{Delay: 60 * time.Millisecond}
						w.changeAll(func(b *modelapi.Behavior) { *b = slow })
						fresh := w.nodes[2]
						fresh.Kill()
						fresh.WantState("dead")
						c := w.watch(ask{query: w.fromNow()})
						first, second := c.node(), w.others(c.node())[0]
						if which == "the other" {
							first, second = second, first
						}
						w.Sleep(5 * time.Second)

						w.outdate(fresh, slow)
						fresh.WantState("healthy")
						w.Sleep(overlap)
						stop(first)
						w.Sleep(3 * time.Second)
						second.Kill()
						c.wantLive(time.Second)
					})
				})
			}
		}
	}
}

func TestWatchersWhoMayNotListAreNotPreparedAgainAndAgain(t *testing.T) {
	kept(t, 2, func(w *world) {
		old := w.fromNow()
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		w.watch(ask{query: old})
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.changeAll(refuseStreamingLists)
		for _, n := range w.nodes {
			divert(n, func(r *http.Request) bool { return !r.URL.Query().Has("watch") }, answer(http.StatusForbidden))
		}
		w.Sleep(10 * time.Second)
		before := w.counter("kproxy_cursor_preparations_total")
		for range 10 {
			w.watch(ask{query: w.fromNow()})
			w.Sleep(3 * time.Second)
		}
		if after := w.counter("kproxy_cursor_preparations_total"); before == 0 || after != before {
			w.Errorf("the preparations rose from %d to %d", before, after)
		}
	})
}

func TestOnlyTheCursorRefresherSavesAQuietOrCustomResource(t *testing.T) {
	for _, resource := range []string{secrets, widgets} {
		for _, keep := range []bool{true, false} {
			t.Run(fmt.Sprint(resource, "/keep_movable=", keep), func(t *testing.T) {
				simulate(t, 2, func(w *world) {
					w.Cluster().Watch.KeepMovable = &keep
					w.Start()
					w.nodes[1].Kill()
					w.nodes[1].WantState("dead")
					w.warm(w.nodes[0], widgets)
					c := w.watch(of(resource))
					w.outdate(w.nodes[1], modelapi.Behavior{})
					w.Sleep(5 * time.Second)
					w.nodes[0].Kill()
					if w.Sleep(soon); keep {
						c.wantLive(0)
						return
					}
					// A cache that is starting answers 429 before it answers 410, and the tries in between are jittered.
					c.wantEnd(0, 2*time.Second, 0)
					for _, r := range w.sideRequests() {
						// A custom resource cannot be resumed without the test of its server.
						if resource != widgets || r.Query.Get("resourceVersion") != "1" {
							w.Errorf("kproxy made a request of its own: %+v", r)
						}
					}
				})
			})
		}
	}
}

func TestACustomResourceMovesToABackendThatNeverServedIt(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.warm(w.nodes[0], widgets)
		// A watch of something else takes the other backend's turn.
		for w.watch(of(secrets)).node() != w.nodes[1] || w.nodes[0].model().Watches() > 0 {
			w.watchers[len(w.watchers)-1].cancel()
			w.Sleep(0)
		}
		c := w.watch(of(widgets))
		w.putIn("leases", "unrelated")
		w.Sleep(3 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

// The side watch finds an event that the client has yet to get, and so proves nothing.
func TestTheCursorRefresherNeverRaisesACursorPastAnEvent(t *testing.T) {
	kept(t, 2, func(w *world) {
		a := ask{query: w.fromNow(), Selector: modelapi.Selector{Color: "red"}}
		c := w.watch(a)
		resume := c.stall()
		for range 12 {
			w.store.Put(configMaps, modelapi.Object{Name: "a", Color: "red", Padding: 30 * kib})
		}
		from := c.node()
		w.outdate(w.others(from)[0], modelapi.Behavior{})
		w.Sleep(5 * time.Second)
		from.Cut()
		resume()
		c.wantAll(time.Second)
	})
}

func TestABurstOutsideTheSelectorEndsAWatchCleanlyOrIsCaughtUp(t *testing.T) {
	for name, fault := range map[string]func(*node){"kill": func(n *node) { n.Kill() }, "drain": func(n *node) { n.SetDrained(true) }} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				c := w.watch(ask{Selector: modelapi.Selector{Name: "sign-of-life"}})
				w.Sleep(15 * time.Second)
				// The serving backend still has the history, and the other has not.
				w.others(c.node())[0].change(func(b *modelapi.Behavior) { b.History = 5 })
				w.put(strings.Split("abcdefghij", "")...)
				if fault(c.node()); name == "kill" {
					c.wantEnd(0, 0, 0)
					return
				}
				w.Sleep(10 * time.Second)
				c.wantLive(0)
			})
		})
	}
}

func TestAWatchThatComesWithAnOldCursorIsPreparedToo(t *testing.T) {
	kept(t, 2, func(w *world) {
		old := of(secrets)
		old.query = w.fromNow()
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.Sleep(rejoin)
		fresh := of(secrets)
		fresh.query = w.fromNow()
		w.watch(fresh)
		w.watch(fresh)
		w.Sleep(5 * time.Second)
		c := w.watch(old)
		w.Sleep(5 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

func TestTheCursorRefresherRemembersAWatchThatWasBetweenBackends(t *testing.T) {
	kept(t, 2, func(w *world) {
		c := w.watch(of(secrets))
		w.Sleep(15 * time.Second)
		w.changeAll(func(b *modelapi.Behavior) { b.Delay = 500 * time.Millisecond })
		c.node().model().EndWatches()
		w.Sleep(5 * time.Second)
		w.changeAll(func(b *modelapi.Behavior) { b.Delay = 0 })
		w.outdate(w.others(c.node())[0], modelapi.Behavior{})
		w.Sleep(5 * time.Second)
		c.node().Kill()
		c.wantLive(soon)
	})
}

func TestTheCursorRefresherBorrowsFromAnotherWatcherWhenRefused(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		expired := of(secrets)
		expired.user = "bob"
		w.watch(expired)
		w.putIn("leases", "unrelated")
		a := of(secrets)
		a.query = w.fromNow()
		c := w.watch(a)
		w.store.Refuse("bob", http.StatusUnauthorized)
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.Sleep(5 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

func TestTheCursorRefreshersLoadIsBounded(t *testing.T) {
	kept(t, 2, func(w *world) {
		const watches = 100
		a := ask{Selector: modelapi.Selector{Resource: secrets, Name: "sign-of-life"}}
		all := w.crowd(watches, a)
		w.Sleep(30 * time.Second)
		if got := len(w.sideRequests()); got > 2 {
			w.Errorf("%d requests while every cursor was good, want one for each backend", got)
		}

		w.nodes[0].change(func(b *modelapi.Behavior) { b.Delay = 20 * time.Millisecond })
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.Sleep(time.Minute)
		sideRequests := w.sideRequests()
		if len(sideRequests) < watches || len(sideRequests) > watches+8 {
			w.Errorf("%d requests, want one for each of %d watches and a few for the resource", len(sideRequests), watches)
		}
		for _, r := range sideRequests {
			if r.User != "alice" || r.Path != all[0].attempts()[0].Path || r.Query.Get("fieldSelector") != "metadata.name=sign-of-life" {
				w.Fatalf("a request goes beyond the watch's own rights: %+v", r)
			}
		}
		if peak, open := w.nodes[0].model().PeakWaiting(), w.nodes[0].model().Watches()+w.nodes[1].model().Watches(); peak > 16 || open != watches {
			w.Errorf("%d requests awaited their headers at once, and %d watches are open", peak, open)
		}
	})
}

// Before 1.31, an apiserver gives no answer to a watch while the cache is not ready.
func TestUnansweredSideRequestsDoNotHoldUpMoves(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].change(func(b *modelapi.Behavior) {
			b.Intercept = func(_ http.ResponseWriter, r *http.Request) bool {
				own := strings.HasPrefix(r.UserAgent(), "kproxy/")
				if own {
					<-r.Context().Done()
				}
				return own
			}
		})
		for i := range 16 {
			for w.watch(of(fmt.Sprint("resource", i))).node() != w.nodes[0] {
				continue
			}
		}
		w.Sleep(soon)
		w.nodes[0].Kill()
		w.Within(time.Second, func() {
			for _, c := range w.watchers {
				c.wantLive(time.Second)
			}
		})
	})
}

func TestOneUsersExpiredWatchesDoNotStopTheCursorRefresher(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		expired := of(secrets)
		expired.user = "bob"
		for range 5 {
			w.watch(expired)
		}
		w.putIn("leases", "unrelated")
		newer := of(secrets)
		newer.query = w.fromNow()
		c := w.watch(newer)
		w.store.Refuse("bob", http.StatusUnauthorized)
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.Sleep(20 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

func TestCursorThatCouldNotBeOfferedIsNotTakenForAccepted(t *testing.T) {
	for name, freshWatches := range map[string]int{"no offer got through": 0, "a newer one did": 2} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.nodes[1].Kill()
				w.nodes[1].WantState("dead")
				old := of(secrets)
				old.query = w.fromNow()
				expired := old
				expired.user = "bob"
				w.watch(expired)
				w.Sleep(3 * time.Second)
				w.store.Refuse("bob", http.StatusUnauthorized)
				w.outdate(w.nodes[1], modelapi.Behavior{})
				w.Sleep(rejoin)
				fresh := of(secrets)
				fresh.query = w.fromNow()
				for range freshWatches {
					w.watch(fresh)
				}
				w.Sleep(5 * time.Second)
				c := w.watch(old)
				w.Sleep(5 * time.Second)
				w.nodes[0].Kill()
				c.wantLive(soon)
			})
		})
	}
}

func TestManyExpiredCredentialsDoNotStopTheCursorRefresher(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		for i := range 40 {
			expired := of(secrets)
			expired.user = fmt.Sprint("user-", i)
			w.watch(expired)
		}
		w.putIn("leases", "unrelated")
		newer := of(secrets)
		newer.query = w.fromNow()
		c := w.watch(newer)
		for i := range 40 {
			w.store.Refuse(fmt.Sprint("user-", i), http.StatusUnauthorized)
		}
		w.outdate(w.nodes[1], modelapi.Behavior{})
		w.Sleep(20 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

func TestAUserWhoLosesOneRightStillLendsTheOthers(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		w.watch(ask{Selector: modelapi.Selector{Resource: secrets, Name: "revoked"}})
		w.putIn("leases", "unrelated")
		newer := of(secrets)
		newer.query = w.fromNow()
		c := w.watch(newer)
		forbid := func(rw http.ResponseWriter, r *http.Request) bool {
			revoked := strings.Contains(r.URL.RawQuery, "revoked")
			if revoked {
				rw.WriteHeader(http.StatusForbidden)
			}
			return revoked
		}
		w.nodes[0].change(func(b *modelapi.Behavior) { b.Intercept = forbid })
		w.outdate(w.nodes[1], modelapi.Behavior{Intercept: forbid})
		w.Sleep(20 * time.Second)
		w.nodes[0].Kill()
		c.wantLive(soon)
	})
}

func TestTheCursorRefresherGivesUpOnABackendThatRefusesEveryone(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.nodes[1].Kill()
		w.nodes[1].WantState("dead")
		for i := range 500 {
			a := of(secrets)
			a.user = fmt.Sprint("user-", i)
			w.watch(a)
		}
		w.Sleep(5 * time.Second)
		w.nodes[1].intercept(answer(http.StatusForbidden))
		w.nodes[1].Restore()
		w.Sleep(time.Minute)
		sideRequests := w.sideRequests()
		if took := sideRequests[len(sideRequests)-1].At.Sub(sideRequests[0].At); len(sideRequests) > 410 || took > 8*time.Second+soon {
			w.Errorf("%d requests in %v", len(sideRequests), took)
		}
	})
}

// The end of a suspicion is no join, so nothing else would start that backend's cache.
func TestABackendThatWasSuspectIsPreparedAfterwards(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.warm(w.nodes[0], widgets)
		w.crowd(2, of(secrets))
		w.Sleep(3 * time.Second)
		w.nodes[1].Freeze()
		w.nodes[1].WantState("suspect")
		c := w.watch(of(widgets))
		w.Sleep(soon)
		w.nodes[1].Restore()
		w.putIn("leases", "unrelated")
		w.Sleep(10 * time.Second)
		w.putIn("leases", "unrelated")
		w.nodes[0].Kill()
		c.wantLive(time.Second)
	})
}
