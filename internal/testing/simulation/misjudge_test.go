package simulation

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

func fromTenant(r *http.Request) bool {
	return strings.HasSuffix(r.Header.Get("Authorization"), "tenant")
}
func isQuestion(r *http.Request) bool { return strings.HasSuffix(r.UserAgent(), "freshness") }

// divert has handler answer the requests that match.
func divert(n *node, matches func(*http.Request) bool, handler http.HandlerFunc) {
	n.change(func(b *modelapi.Behavior) {
		b.Intercept = func(rw http.ResponseWriter, r *http.Request) bool {
			if !matches(r) {
				return false
			}
			handler(rw, r)
			return true
		}
	})
}

func neverAnswer(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// everywhere is a watch of all namespaces, which no tenant may have.
func everywhere(resource string) ask {
	return ask{Selector: modelapi.Selector{Resource: resource}, allNamespaces: true}
}

func TestATenantCannotHaveABackendAvoided(t *testing.T) {
	kept(t, 2, func(w *world) {
		for _, resource := range []string{"podtemplates", "replicationcontrollers"} {
			w.crowd(2, ask{Selector: modelapi.Selector{Resource: resource}, user: "tenant"})
		}
		divert(w.nodes[0], fromTenant, neverAnswer)
		w.Sleep(time.Minute)
		if status := w.nodes[0].Status(); status.Avoided != "" || len(status.Behind) != 2 {
			w.Errorf("it is avoided for %q, and behind with %v", status.Avoided, status.Behind)
		}
	})
}

func TestAThrottledCallerDoesNotShieldAStuckCache(t *testing.T) {
	kept(t, 2, func(w *world) {
		all := w.crowd(4, ask{})
		w.crowd(2, ask{user: "tenant"})
		w.flow(time.Second, nil)
		divert(w.nodes[0], fromTenant, answer(http.StatusTooManyRequests))
		stickCache(w.nodes[0])
		if worst := w.flow(5*time.Second, all); worst > 2*time.Second {
			w.Errorf("an event took %v", worst)
		}
	})
}

func TestOneErrorDoesNotEndStreamingBarriers(t *testing.T) {
	kept(t, 2, func(w *world) {
		only := w.watch(ask{query: w.fromNow()})
		var failed atomic.Bool
		divert(only.node(), func(r *http.Request) bool { return isQuestion(r) && !failed.Swap(true) }, func(rw http.ResponseWriter, _ *http.Request) {
			rw.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(rw, `{"type":"ERROR","object":{"kind":"Status","metadata":{},"message":"etcdserver: leader changed","code":500}}`+"\n")
		})
		w.Sleep(25 * time.Second)
		stickCache(only.node())
		w.put("missed")
		w.Sleep(30 * time.Second)
		if !failed.Load() || only.compare().missing > 0 {
			w.Errorf("the error was sent: %t; events missing: %d", failed.Load(), only.compare().missing)
		}
	})
}

func TestAHedgesErrorDoesNotBeatASlowSuccess(t *testing.T) {
	for _, code := range []int{http.StatusTooManyRequests, http.StatusInternalServerError, http.StatusGatewayTimeout} {
		t.Run(fmt.Sprint(code), func(t *testing.T) {
			started(t, 2, func(w *world) {
				bob := w.homedOn(w.nodes[0], "bob")
				w.nodes[0].change(func(b *modelapi.Behavior) { b.Delay = 600 * time.Millisecond })
				w.nodes[1].intercept(answer(code))
				if status, _, took := w.try(bob, http.MethodGet, podPath); status != http.StatusOK {
					w.Errorf("got %d after %v", status, took)
				}
			})
		})
	}
}

func TestAHedgeGetsTimeToAnswer(t *testing.T) {
	started(t, 2, func(w *world) {
		bob := w.homedOn(w.nodes[0], "bob")
		w.nodes[0].intercept(neverAnswer)
		w.nodes[1].change(func(b *modelapi.Behavior) { b.Delay = 300 * time.Millisecond })
		if status, _, took := w.try(bob, http.MethodGet, podPath); status != http.StatusOK || took > 600*time.Millisecond {
			w.Errorf("got %d after %v", status, took)
		}
	})
}

func TestBackendsThatAreAllInDoubtServeAsIfNoneWere(t *testing.T) {
	kept(t, 2, func(w *world) {
		var getHangs atomic.Bool
		for i, n := range w.nodes {
			prefix := fmt.Sprint("stuck", i)
			w.crowd(2, everywhere(prefix+"things"))
			w.crowd(2, everywhere(prefix+"others"))
			divert(n, func(r *http.Request) bool {
				return isQuestion(r) && strings.Contains(r.URL.Path, prefix) || i == 0 && r.URL.Path == podPath && getHangs.Load()
			}, neverAnswer)
		}
		bob := w.homedOn(w.nodes[0], "bob")
		w.Sleep(time.Minute)
		if w.nodes[0].Status().Avoided == "" || w.nodes[1].Status().Avoided == "" {
			w.Fatal("they are not both in doubt")
		}
		if w.try(bob, http.MethodGet, podPath); w.counter("kproxy_retries_total") != 0 {
			w.Error("a prompt GET was sent again")
		}
		getHangs.Store(true)
		if status, _, took := w.try(bob, http.MethodGet, podPath); status != http.StatusOK {
			w.Errorf("a GET that hangs on one got %d after %v", status, took)
		}
	})
}

func TestAWatchInATunnelIsTriedAgainAfterAnError(t *testing.T) {
	started(t, 2, func(w *world) {
		answer500(w.nodes[0])
		for _, c := range w.crowd(4, ask{tunnel: true, protocol: h1}) {
			if c.node() != w.nodes[1] {
				w.Error("a watch is not on the backend that works")
			}
		}
	})
}

func TestAGetIsHedgedAgainWhenItsHedgeIsLost(t *testing.T) {
	started(t, 3, func(w *world) {
		bob := w.homedOn(w.nodes[0], "bob")
		w.nodes[0].intercept(neverAnswer)
		var lost atomic.Bool
		for _, n := range w.nodes[1:] {
			divert(n, func(r *http.Request) bool { return r.URL.Path == podPath && !lost.Swap(true) }, func(http.ResponseWriter, *http.Request) {
				panic(http.ErrAbortHandler)
			})
		}
		if status, _, took := w.try(bob, http.MethodGet, podPath); status != http.StatusOK || took > time.Second {
			w.Errorf("got %d after %v", status, took)
		}
	})
}

func TestABackendThatHasFailedAReadIsNoCauseToLeaveTheOthers(t *testing.T) {
	for _, recovers := range []int{1, 2} {
		t.Run(fmt.Sprint("backend ", recovers, " recovers"), func(t *testing.T) {
			started(t, 3, func(w *world) {
				answer500(w.nodes[0])
				for _, n := range w.nodes[1:] {
					n.Freeze()
				}
				w.nodes[1].WantState("suspect")
				w.nodes[2].WantState("suspect")
				defer time.AfterFunc(time.Second, w.nodes[recovers].Restore).Stop()
				if status, _, took := w.try(&ask{}, http.MethodGet, podsPath); status != http.StatusOK || took > 1500*time.Millisecond {
					w.Errorf("got %d after %v", status, took)
				}
			})
		})
	}
}

func TestOneSlowProbeMovesNoWatchFromABackendThatTakesWrites(t *testing.T) {
	kept(t, 2, func(w *world) {
		all, bob := w.crowd(40, ask{}), w.homedOn(w.nodes[0], "bob")
		w.flow(2*time.Second, nil)
		var once atomic.Bool
		w.nodes[0].HandleProbes(func(rw http.ResponseWriter, r *http.Request) {
			if !once.Swap(true) {
				neverAnswer(rw, r)
			}
		})
		for range 20 {
			w.try(bob, http.MethodPost, podsPath)
			w.flow(250*time.Millisecond, all)
		}
		if w.Logged("reason=probe_timeout") != 1 || w.moves() != 0 {
			w.Errorf("%d watches moved", w.moves())
		}
	})
}

func TestASlowReadOfAnyVersionIsNotAnsweredFromAPeersCache(t *testing.T) {
	started(t, 2, func(w *world) {
		bob := w.homedOn(w.nodes[0], "bob")
		w.nodes[0].change(func(b *modelapi.Behavior) { b.Delay = 600 * time.Millisecond })
		if _, from, _ := w.try(bob, http.MethodGet, podPath+"?resourceVersion=0"); from != w.nodes[0].Address {
			w.Errorf("the answer came from %q", from)
		}
	})
}
