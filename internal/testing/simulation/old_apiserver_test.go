package simulation

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/internal/testing/proxytest"
	"github.com/kproxy/kproxy/internal/testing/watchtest"
)

func ignoreStreamingLists(b *modelapi.Behavior) { b.IgnoresStreamingLists = true }
func refuseStreamingLists(b *modelapi.Behavior) { b.NoStreamingLists = true }

func TestWatchesLeaveAStuckCacheThatIgnoresStreamingLists(t *testing.T) {
	for name, before := range map[string]time.Duration{"at the first barrier": time.Second, "at a later one": 30 * time.Second} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.changeAll(ignoreStreamingLists)
				all := w.crowd(10, ask{})
				w.flow(before, all)
				stickCache(w.nodes[0])
				if worst := w.flow(3*time.Second, all); worst > 600*time.Millisecond {
					w.Errorf("an event took %v", worst)
				}
			})
		})
	}
}

func TestAStuckCacheIsScoutedWithTheWidestWatch(t *testing.T) {
	for name, users := range map[string][]string{"of the same user": {"alice"}, "of other users": {"bob", "carol", "dave"}} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.changeAll(refuseStreamingLists)
				w.nodes[1].SetDrained(true)
				for _, user := range users {
					w.watch(ask{user: user, Selector: modelapi.Selector{Name: "quiet"}, query: w.fromNow()})
				}
				wide := w.watch(ask{query: w.fromNow()})
				w.nodes[1].SetDrained(false)
				stickCache(w.nodes[0])
				wide.wantLive(26 * time.Second)
			})
		})
	}
}

func TestAUserWhoMayNotListIsNotTheOnlyScout(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(func(b *modelapi.Behavior) {
			b.NoStreamingLists = true
			b.Intercept = func(rw http.ResponseWriter, r *http.Request) bool {
				refused := strings.HasSuffix(r.Header.Get("Authorization"), "bob") && !r.URL.Query().Has("watch")
				if refused {
					rw.WriteHeader(http.StatusForbidden)
				}
				return refused
			}
		})
		w.nodes[1].SetDrained(true)
		carol := w.newClient(proxytest.Caller{Cert: w.ClientCA.Client(w.T, "carol")}, h2)
		narrow := w.watch(ask{user: "carol", client: carol, Selector: modelapi.Selector{Name: "sign-of-life"}, query: w.fromNow()})
		w.watch(ask{user: "bob", bearer: true, client: w.newClient(proxytest.Caller{Cleartext: true}, h2), query: w.fromNow()})
		w.nodes[1].SetDrained(false)
		w.Sleep(30 * time.Second)
		stickCache(w.nodes[0])
		narrow.wantLive(26 * time.Second)
	})
}

func TestACacheThatStuckBeforeAPeersHistoryIsFound(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(func(b *modelapi.Behavior) { b.NoStreamingLists, b.History = true, 2 })
		stickCache(w.nodes[0])
		w.flow(time.Second, nil)
		w.nodes[1].SetDrained(true)
		w.watch(ask{query: w.fromNow()}).unchecked = true
		w.nodes[1].SetDrained(false)
		w.flow(26*time.Second, nil)
		if w.Logged("fallen behind") == 0 {
			w.Error("it was not found")
		}
	})
}

// This peer has not been restarted after a restore of etcd, so it has writes that etcd has lost.
func TestAPeerThatIsAheadOfEtcdIsNoWitnessOfAMissedWrite(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(ignoreStreamingLists)
		only := w.watch(ask{query: w.fromNow()})
		w.put("a")
		w.Sleep(5 * time.Second)
		plain := func(r *http.Request) bool {
			return isQuestion(r) && (!r.URL.Query().Has("watch") || !r.URL.Query().Has("resourceVersionMatch"))
		}
		divert(w.others(only.node())[0], plain, func(rw http.ResponseWriter, r *http.Request) {
			rw.Header().Set("Content-Type", "application/json")
			if r.URL.Query().Has("watch") {
				_, _ = rw.Write(watchtest.Encode(watch.JSON, watchtest.Spec{Type: watch.Added, Version: "1000"}))
				return
			}
			_, _ = io.WriteString(rw, `{"kind":"List","metadata":{"resourceVersion":"1000"},"items":[]}`)
		})
		w.Sleep(time.Minute)
		if w.Logged("fallen behind") != 0 {
			w.Error("the backend that is right was blamed")
		}
	})
}

// Such a peer's cache starts at a revision that the other's never reaches.
func TestARestartedPeerMakesNoQuietCacheSeemStuck(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(ignoreStreamingLists)
		only := w.watch(ask{query: w.fromNow()})
		w.put("a")
		w.putIn("leases", "unrelated")
		w.others(only.node())[0].restart(time.Second, modelapi.Behavior{IgnoresStreamingLists: true})
		w.Sleep(2 * time.Minute)
		scouts := w.counter("kproxy_side_requests_total", `question="scout"`)
		if scouts < 4 || scouts > 8 || w.Logged("fallen behind") != 0 {
			w.Errorf("after %d scouts, a backend was blamed %d times", scouts, w.Logged("fallen behind"))
		}
	})
}

func TestARestoreIsNoticedByApiserversThatIgnoreStreamingLists(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(ignoreStreamingLists)
		c := w.watch(ask{query: w.fromNow()})
		w.put("a", "b", "c")
		w.restore(time.Second)
		w.changeAll(ignoreStreamingLists)
		c.wantExpired(4 * time.Second)
	})
}

// The cache of a quiet resource never reaches the revision that a witness has read from etcd, so that would be no fair question.
func TestOneSlowListBlamesNoBackendThatIgnoresStreamingLists(t *testing.T) {
	for _, resource := range []string{configMaps, widgets} {
		t.Run(resource, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.changeAll(ignoreStreamingLists)
				for _, n := range w.nodes {
					w.warm(n, widgets)
				}
				w.crowd(2, of(resource))
				// A custom resource is compared from its first event after the test of whether it honours versions.
				w.Sleep(5 * time.Second)
				w.putIn(resource, "a")
				w.putIn("leases", "unrelated")
				var delayed atomic.Bool
				divert(w.nodes[0], func(r *http.Request) bool {
					return strings.HasSuffix(r.UserAgent(), "freshness") && !r.URL.Query().Has("watch") && !delayed.Swap(true)
				}, neverAnswer)
				w.Sleep(time.Minute)
				if !delayed.Load() || w.Logged("fallen behind") != 0 {
					w.Errorf("a LIST hung: %v; a backend was blamed %d times", delayed.Load(), w.Logged("fallen behind"))
				}
			})
		})
	}
}

func TestASlowEndOfASnapshotIsNotTakenForAnOldApiserver(t *testing.T) {
	kept(t, 2, func(w *world) {
		// A bookmark then takes longer than kproxy first waits for it.
		w.changeAll(func(b *modelapi.Behavior) { b.Piece = func() int { return 1 } })
		w.crowd(2, ask{})
		w.Sleep(2 * time.Minute)
		count := func(matches func(modelapi.Request) bool) int {
			return len(slices.DeleteFunc(w.questions(), func(r modelapi.Request) bool { return !matches(r) }))
		}
		lists := count(func(r modelapi.Request) bool { return !r.Query.Has("watch") })
		tests := count(func(r modelapi.Request) bool { return r.Query.Has("watch") && !r.Query.Has("sendInitialEvents") })
		if lists != 0 || tests == 0 || tests > 2*len(w.nodes) {
			w.Errorf("there were %d lists and %d invalid watches, want none, and a few at first", lists, tests)
		}
	})
}
