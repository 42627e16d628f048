package simulation

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/internal/testing/proxytest"
)

const leasePath = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/leader"

func stickCache(n *node) { n.change(func(b *modelapi.Behavior) { b.Stuck = configMaps }) }
func answer500(n *node)  { n.change(func(b *modelapi.Behavior) { b.Failing = true }) }
func repairModel(n *node) {
	n.change(func(b *modelapi.Behavior) { b.Stuck, b.NoEtcd, b.Failing = "", false, false })
}

// hideFromProbes is an apiserver without anonymous access, in front of which kproxy has no credential.
func hideFromProbes(n *node) { n.AnswerProbes(http.StatusUnauthorized) }

// flow writes an event every 100 ms for the given time, and returns the longest that a watcher took to get one.
func (w *world) flow(span time.Duration, watchers []*watcher) (worst time.Duration) {
	const step = 25 * time.Millisecond
	behind := map[*watcher]time.Duration{}
	for at := time.Duration(0); at < span; at += step {
		if at%(4*step) == 0 {
			w.put("a")
		}
		w.Sleep(step)
		for _, c := range watchers {
			if behind[c] += step; c.compare().missing == 0 {
				behind[c] = 0
			}
			worst = max(worst, behind[c])
		}
	}
	return worst
}

// try sends one request on a client's own connection, and says how it went.
func (w *world) try(caller *ask, method, target string) (status int, from string, took time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	began := time.Now()
	resp, err := w.send(ctx, caller, method, target, "")
	if err != nil {
		return 0, "", time.Since(began)
	}
	defer resp.Body.Close()
	return resp.StatusCode, resp.Header.Get(nodeHeader), time.Since(began)
}

// homedOn returns a caller whose connection has its home on n.
func (w *world) homedOn(n *node, user string) *ask {
	for {
		caller := &ask{user: user, bearer: true, client: w.newClient(proxytest.Caller{Cleartext: true}, h2)}
		if _, from, _ := w.try(caller, http.MethodGet, podPath); from == n.Address {
			return caller
		}
	}
}

func (w *world) moves() int { return w.counter("kproxy_watch_moves_total", `outcome="moved"`) }

func TestBusyWatchesLeaveABackendThatFallsBehindWithinHalfASecond(t *testing.T) {
	faults := map[string]func(*node){"stuck cache": stickCache, "no etcd": loseEtcd, "frozen": (*node).Freeze, "black hole": (*node).BlackHole}
	for name, fault := range faults {
		for _, old := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", no streaming lists: ", old), func(t *testing.T) {
				kept(t, 2, func(w *world) {
					w.changeAll(func(b *modelapi.Behavior) { b.NoStreamingLists = old })
					hideFromProbes(w.nodes[0])
					all := w.crowd(10, ask{})
					w.flow(3*time.Second, all)
					fault(w.nodes[0])
					if worst := w.flow(3*time.Second, all); worst > 400*time.Millisecond {
						w.Errorf("an event took %v", worst)
					}
				})
			})
		}
	}
}

func TestAStuckCacheIsFoundWithoutAWatchOnAPeer(t *testing.T) {
	apiservers := map[string]func(*modelapi.Behavior){
		"has": func(*modelapi.Behavior) {}, "refuses": refuseStreamingLists, "ignores": ignoreStreamingLists,
	}
	for name, c := range map[string]struct{ before, limit time.Duration }{
		"busy": {2 * time.Second, 600 * time.Millisecond}, "quiet": {0, 26 * time.Second},
	} {
		for verb, behavior := range apiservers {
			t.Run(fmt.Sprint(name, ", ", verb, " streaming lists"), func(t *testing.T) {
				kept(t, 2, func(w *world) {
					w.changeAll(behavior)
					only := w.watch(ask{query: w.fromNow()})
					w.flow(c.before, nil)
					stuck := only.node()
					stickCache(stuck)
					w.put("missed")
					if verb == "has" {
						only.wantAll(c.limit)
					}
					only.wantAll(c.limit + 250*time.Millisecond) // The scout's find takes a second inquiry.
					if status := stuck.Status(); status.State != "healthy" || !slices.Equal(status.Behind, []string{"v1/configmaps"}) || status.Avoided != "" {
						w.Errorf("the status is %+v", status)
					}
				})
			})
		}
	}
}

// An apiserver reads etcd before it answers a watch without a version, and no other request may be there to show the stall.
func TestANewWatchLeavesABackendThatNeverBeginsIt(t *testing.T) {
	for _, others := range []int{0, 1} {
		t.Run(fmt.Sprint(others, " other watches"), func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.nodes[0].SetDrained(true)
				w.crowd(others, ask{})
				w.nodes[0].SetDrained(false)
				divert(w.nodes[0], func(r *http.Request) bool { return strings.Contains(r.URL.Path, configMaps) }, neverAnswer)
				all := []*watcher{w.open(ask{}), w.open(ask{})}
				w.Sleep(3 * time.Second)
				if len(w.nodes[0].model().Requests()) == 0 {
					w.Fatal("no watch met the stall")
				}
				for _, c := range all {
					if status := c.look().status; status != http.StatusOK {
						w.Errorf("%v has status %d", c, status)
					}
				}
			})
		})
	}
}

func TestOnlyTheResourceThatIsBehindIsTakenAway(t *testing.T) {
	kept(t, 2, func(w *world) {
		a := w.nodes[0]
		busy, others := w.crowd(4, ask{}), w.crowd(4, of(secrets))
		quiet := w.crowd(4, ask{Selector: modelapi.Selector{Name: "sign-of-life"}})
		caller := w.homedOn(a, "bob")
		w.Sleep(time.Minute)
		w.flow(time.Second, nil)
		stickCache(a)
		w.flow(700*time.Millisecond, nil)
		on := func(all []*watcher) int {
			return len(slices.DeleteFunc(slices.Clone(all), func(c *watcher) bool { return c.stream().Backend != a.Address }))
		}
		if on(busy) != 0 || on(quiet) != 2 {
			w.Errorf("at the first doubt, %d busy and %d quiet watches are left", on(busy), on(quiet))
		}
		w.flow(2*time.Second, nil)
		if on(quiet) != 0 || on(others) != 2 {
			w.Errorf("%d quiet watches are left, and %d of another resource", on(quiet), on(others))
		}
		servedBy := func(path string) string { _, from, _ := w.try(caller, http.MethodGet, path); return from }
		const maps = "/api/v1/namespaces/default/configmaps?resourceVersion=0"
		if servedBy(maps) == a.Address || servedBy(podPath) != a.Address {
			w.Error("reads are not steered by their resource")
		}

		// The way back grows longer with each relapse.
		for _, probation := range []time.Duration{2 * time.Second, 4 * time.Second, 8 * time.Second} {
			repairModel(a)
			w.Takes(probation, probation+1500*time.Millisecond, func() {
				w.Eventually("the end of the doubt", func() bool { return a.Status().Behind == nil })
			})
			if servedBy(maps) != a.Address {
				w.Error("the connection has lost its home")
			}
			w.crowd(2, ask{})
			stickCache(a)
			w.flow(3*time.Second, nil)
		}
	})
}

func TestAWatchWithoutASourceTakesABackendThatIsBehindOverAnEnd(t *testing.T) {
	kept(t, 3, func(w *world) {
		lagging, forgetful := w.nodes[0], w.nodes[1]
		all := w.crowd(3, ask{})
		stickCache(lagging)
		w.flow(time.Second, nil)
		forgetful.change(func(b *modelapi.Behavior) {
			b.Intercept = func(rw http.ResponseWriter, r *http.Request) bool {
				resumes := !strings.HasPrefix(r.UserAgent(), "kproxy/")
				if resumes {
					rw.WriteHeader(http.StatusGone)
				}
				return resumes
			}
		})
		w.nodes[2].Kill()
		w.Sleep(time.Second)
		repairModel(lagging)
		w.put("a")
		for _, c := range all {
			c.wantAll(time.Second)
		}
	})
}

func TestAWatchThatCannotLeaveAStuckCacheEnds(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.changeAll(func(b *modelapi.Behavior) { b.NoStreamingLists = true })
		w.crowd(2, ask{})
		unanchored := w.watch(ask{})
		stickCache(unanchored.node())
		unanchored.mayEnd(time.Now().Add(deadAfter))
		w.flow(deadAfter+2*time.Second, nil)
		if !unanchored.over() {
			w.Error("it hangs")
		}
	})
}

func TestWatchesKeepToAFreshCacheWhileProbesComeAndGo(t *testing.T) {
	kept(t, 2, func(w *world) {
		all := w.crowd(10, ask{})
		w.flow(time.Second, nil)
		w.nodes[1].HandleProbes(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		w.nodes[1].WantState("unready")
		w.flow(2*time.Second, nil)
		stickCache(w.nodes[0])
		if worst := w.flow(20*time.Second, all); worst > time.Second {
			w.Errorf("an event took %v", worst)
		}
		for _, c := range all {
			c.wantAll(0)
		}
	})
}

func TestAPauseOfEtcdMovesNoWatch(t *testing.T) {
	for _, apart := range []time.Duration{0, 400 * time.Millisecond, 900 * time.Millisecond} {
		t.Run(apart.String(), func(t *testing.T) {
			kept(t, 2, func(w *world) {
				all := w.crowd(40, ask{})
				w.flow(2*time.Second, nil)
				// Each apiserver's probes repeat their latest verdict for up to a second.
				w.nodes[1].AnswerProbes(http.StatusOK)
				w.changeAll(func(b *modelapi.Behavior) { b.NoEtcd = true })
				w.Sleep(apart)
				w.nodes[1].HandleProbes(func(rw http.ResponseWriter, r *http.Request) { w.nodes[1].model().ServeHTTP(rw, r) })
				w.Sleep(3 * time.Second)
				for _, n := range w.nodes {
					if state := n.Status().State; state != "unready" {
						w.Errorf("%s is %s", n.Address, state)
					}
				}
				repairModel(w.nodes[0])
				w.flow(apart, nil)
				repairModel(w.nodes[1])
				w.flow(10*time.Second, all)
				if w.moves() != 0 {
					w.Errorf("%d watches moved", w.moves())
				}
			})
		})
	}
}

func TestOneCallersSlownessBlamesNoBackend(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.crowd(4, ask{user: "tenant"})
		all := w.crowd(4, ask{})
		w.nodes[0].change(func(b *modelapi.Behavior) {
			b.Intercept = func(rw http.ResponseWriter, r *http.Request) bool {
				if strings.HasSuffix(r.Header.Get("Authorization"), "tenant") {
					time.Sleep(2 * time.Second)
				}
				return false
			}
		})
		tenant := w.homedOn(w.nodes[1], "tenant")
		for range 30 {
			w.try(tenant, http.MethodGet, "/api/v1/namespaces/default/configmaps/a")
			w.flow(time.Second, all)
			w.Sleep(time.Second)
		}
		if w.moves() != 0 || w.Logged("behind") != 0 {
			w.Errorf("%d watches moved", w.moves())
		}
	})
}

func TestQuestionsAreFewAndScanNothing(t *testing.T) {
	kept(t, 2, func(w *world) {
		const resources = 60
		for i := range resources {
			w.crowd(2, of(fmt.Sprint("kind", i, "s")))
		}
		w.Sleep(time.Minute)
		rate := func(act func()) float64 {
			before, began := len(w.questions()), time.Now()
			act()
			return float64(len(w.questions())-before) / time.Since(began).Seconds() / 2
		}
		if atRest := rate(func() { w.Sleep(2 * time.Minute) }); atRest < resources/25.0 || atRest > resources/18.0 {
			w.Errorf("at rest, a backend gets %.1f questions a second", atRest)
		}
		for i := range resources {
			w.watch(ask{Selector: modelapi.Selector{Resource: fmt.Sprint("kind", i, "s"), Name: "seen-by-one"}, query: w.fromNow()})
		}
		for _, q := range w.questions() {
			if !strings.Contains(q.Query.Get("fieldSelector"), "metadata.name=") || !strings.Contains(q.Path, "/namespaces/") {
				w.Fatalf("a question scans its collection: %+v", q)
			}
		}
	})
}

func TestQuestionsAreCappedWhenPeersSeeOtherEvents(t *testing.T) {
	kept(t, 2, func(w *world) {
		const resources, span = 30, 10
		for i := range resources {
			for _, name := range []string{"here", "there"} {
				w.watch(ask{Selector: modelapi.Selector{Resource: fmt.Sprint("kind", i, "s"), Name: name}, query: w.fromNow()})
			}
		}
		for range span * 10 {
			for i := range resources {
				w.putIn(fmt.Sprint("kind", i, "s"), "here")
			}
			w.Sleep(100 * time.Millisecond)
		}
		for _, n := range w.nodes {
			asked := slices.DeleteFunc(n.model().Requests(), func(r modelapi.Request) bool { return !strings.HasSuffix(r.Header.Get("User-Agent"), "freshness") })
			if len(asked) > 60+20*span {
				w.Errorf("%s got %d questions in %d s", n.Address, len(asked), span)
			}
		}
		if len(w.questions()) < 10*span || w.moves() != 0 {
			w.Errorf("there were %d questions and %d moves", len(w.questions()), w.moves())
		}
	})
}

func TestRequestsDoNotWaitForABackendWithoutEtcd(t *testing.T) {
	for name, prepare := range map[string]func(*world){
		"by its probes": func(*world) {},
		"by the store question": func(w *world) {
			for _, n := range w.nodes {
				n.EditFacts(func(f *proxytest.Facts) { f.AllowsStoreQuestion = true })
			}
			w.nodes[0].HandleProbes(func(rw http.ResponseWriter, r *http.Request) {
				if r.URL.Path != "/readyz" {
					w.nodes[0].model().ServeHTTP(rw, r)
				}
			})
		},
		"by barriers": func(w *world) {
			hideFromProbes(w.nodes[0])
			w.crowd(2, everywhere("pods"))
			w.crowd(2, everywhere(secrets))
		},
	} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				prepare(w)
				type want struct {
					method, path string
					status       int
					least, most  time.Duration
				}
				var calls sync.WaitGroup
				start := make(chan struct{})
				for _, c := range []want{
					{http.MethodGet, podPath, http.StatusOK, 0, 300 * time.Millisecond},
					{http.MethodGet, podsPath, http.StatusOK, time.Second, 3 * time.Second},
					{http.MethodPut, leasePath, http.StatusGatewayTimeout, 2 * time.Second, 3 * time.Second},
					{http.MethodPost, podsPath, http.StatusGatewayTimeout, 4 * time.Second, 4500 * time.Millisecond},
				} {
					caller := w.homedOn(w.nodes[0], "bob")
					calls.Go(func() {
						<-start
						if status, _, took := w.try(caller, c.method, c.path); status != c.status || took < c.least || took > c.most {
							w.Errorf("%s %s got %d after %v", c.method, c.path, status, took)
						}
						if status, _, took := w.try(caller, c.method, c.path); status/100 != 2 || took > 300*time.Millisecond {
							w.Errorf("the next %s %s got %d after %v", c.method, c.path, status, took)
						}
					})
				}
				loseEtcd(w.nodes[0])
				close(start)
				calls.Wait()
			})
		})
	}
}

func TestALeaderSurvivesWithNoProbeAndNoWatchToGoBy(t *testing.T) {
	kept(t, 2, func(w *world) {
		hideFromProbes(w.nodes[0])
		leader := w.homedOn(w.nodes[0], "leader")
		loseEtcd(w.nodes[0])
		w.Within(2*time.Second, func() {
			for _, want := range []int{http.StatusGatewayTimeout, http.StatusCreated} {
				if status, _, _ := w.try(leader, http.MethodPut, leasePath); status != want {
					w.Errorf("got %d, want %d", status, want)
				}
			}
		})
	})
}

func TestASlowWriteIsFinishedByABackendThatIsNotAtFault(t *testing.T) {
	for name, happen := range map[string]func(*node){"healthy": func(*node) {}, "stopping": makeUnready, "drained": func(n *node) { n.SetDrained(true) }} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				w.crowd(2, ask{})
				leader := w.homedOn(w.nodes[0], "leader")
				time.AfterFunc(soon, func() { happen(w.nodes[0]) })
				if status, _, _ := w.try(leader, http.MethodPut, leasePath+"?slowMillis=8000"); status != http.StatusCreated {
					w.Errorf("got %d", status)
				}
			})
		})
	}
}

func TestABackendThatAnswers500LosesItsShare(t *testing.T) {
	started(t, 2, func(w *world) {
		a := w.nodes[0]
		bob, bobAgain, carol, dave := w.homedOn(a, "bob"), w.homedOn(a, "bob"), w.homedOn(a, "carol"), w.homedOn(a, "dave")
		answer500(a)
		for _, caller := range []*ask{bob, bobAgain} {
			for _, method := range []string{http.MethodGet, http.MethodPost} {
				if status, _, took := w.try(caller, method, podsPath); status/100 != 2 || took != 0 {
					w.Errorf("a %s got %d after %v", method, status, took)
				}
			}
		}
		if status := a.Status(); status.Avoided != "" || status.Answers.Errors != 2 {
			w.Errorf("one user's failures have led to %+v", status)
		}
		w.try(carol, http.MethodGet, podsPath)
		if status, _, _ := w.try(dave, http.MethodPost, podsPath); status != http.StatusCreated || a.Status().Avoided != "backend_error" {
			w.Errorf("a third user's write got %d, with %+v", status, a.Status())
		}
		repairModel(a)
		w.Sleep(12 * time.Second)
		if _, from, _ := w.try(dave, http.MethodGet, podsPath); from != a.Address {
			w.Error("the backend does not get its share back")
		}
	})
}

func TestErrorsThatAreNotABackendsFaultEjectNobody(t *testing.T) {
	for name, c := range map[string]struct {
		path             string
		status, backends int
		attempts, answer int
	}{
		"everywhere":             {podsPath, 500, 2, 2, 500},
		"a conversion webhook":   {"/apis/example.com/v1/widgets", 500, 1, 2, 200},
		"an aggregated API":      {"/apis/metrics.k8s.io/v1beta1/pods", 503, 1, 1, 503},
		"a pod":                  {podPath + "/proxy/", 500, 1, 1, 500},
		"a log":                  {podPath + "/log", 500, 1, 1, 500},
		"the client's timeout":   {podsPath + "?timeout=1ms", 504, 1, 1, 504},
		"the apiserver's health": {"/livez", 500, 1, 1, 500},
	} {
		t.Run(name, func(t *testing.T) {
			started(t, 2, func(w *world) {
				callers := []*ask{w.homedOn(w.nodes[0], "bob"), w.homedOn(w.nodes[0], "carol"), w.homedOn(w.nodes[0], "dave")}
				w.warm(w.nodes[1], widgets)
				for _, n := range w.nodes[:c.backends] {
					n.intercept(answer(c.status))
				}
				before := len(w.audit())
				for _, caller := range callers {
					if status, _, _ := w.try(caller, http.MethodGet, c.path); status != c.answer {
						w.Errorf("got %d, want %d", status, c.answer)
					}
				}
				if sent := len(w.audit()) - before; sent != c.attempts*len(callers) || w.nodes[0].Status().Avoided != "" {
					w.Errorf("%d attempts have led to %+v", sent, w.nodes[0].Status())
				}
			})
		})
	}
}

func TestAGetIsHedgedAgainWhileAnyAttemptMayHang(t *testing.T) {
	started(t, 2, func(w *world) {
		w.changeAll(func(b *modelapi.Behavior) {
			b.Intercept = func(_ http.ResponseWriter, r *http.Request) bool {
				if len(w.audit()) <= 4 {
					<-r.Context().Done()
				}
				return false
			}
		})
		if status, _, took := w.try(&ask{}, http.MethodGet, podPath); status != http.StatusOK || took > 2500*time.Millisecond {
			w.Errorf("got %d after %v", status, took)
		}
	})
}

func TestSecondTriesHaveABudget(t *testing.T) {
	started(t, 2, func(w *world) {
		const reads = 1000
		w.changeAll(func(b *modelapi.Behavior) { b.Failing = true })
		for range reads {
			w.try(&ask{}, http.MethodGet, podPath)
		}
		if retries := len(w.audit()) - reads; retries != 200 {
			w.Errorf("%d reads were tried again", retries)
		}
	})
}

func TestQuickRefusalsCountAsLoad(t *testing.T) {
	simulate(t, 2, func(w *world) {
		w.Cluster().Balancer.Policy = "least_request"
		w.Start()
		w.nodes[0].intercept(answer(http.StatusTooManyRequests))
		w.nodes[1].change(func(b *modelapi.Behavior) { b.Delay = 50 * time.Millisecond })
		var calls sync.WaitGroup
		for range 200 {
			calls.Go(func() { w.try(&ask{}, http.MethodGet, podsPath) })
			w.Sleep(10 * time.Millisecond)
		}
		calls.Wait()
		if refused := len(w.nodes[0].model().Requests()); refused > 60 {
			w.Errorf("%d of 200 reads went to the backend that refuses them", refused)
		}
	})
}

func TestALeaseWriteThatAFrozenEtcdMemberHasIsGivenUpInASecond(t *testing.T) {
	started(t, 2, func(w *world) {
		for _, n := range w.nodes {
			n.HandleProbes(neverAnswer)
			divert(n, func(r *http.Request) bool { return r.URL.Path == leasePath && r.Method == http.MethodPut }, neverAnswer)
		}
		w.nodes[0].WantState("unready")
		defer time.AfterFunc(500*time.Millisecond, func() { w.try(&ask{}, http.MethodPost, podsPath) }).Stop()
		if status, _, took := w.try(&ask{}, http.MethodPut, leasePath); status != http.StatusGatewayTimeout || took > 1100*time.Millisecond {
			w.Errorf("got %d after %v", status, took)
		}
		// While no write gets through, another try would fare no better.
		if status, _, took := w.try(&ask{}, http.MethodPut, leasePath); status != 0 {
			w.Errorf("with all of etcd paused, got %d after %v", status, took)
		}
	})
}

func TestALeaseWriteIsLeftAloneWhileAllWritesAreSlow(t *testing.T) {
	started(t, 2, func(w *world) {
		for _, n := range w.nodes {
			n.HandleProbes(neverAnswer)
			divert(n, func(r *http.Request) bool { return r.Method != http.MethodGet }, func(_ http.ResponseWriter, r *http.Request) {
				time.Sleep(map[string]time.Duration{http.MethodPut: 3 * time.Second, http.MethodPost: 600 * time.Millisecond}[r.Method])
			})
		}
		w.nodes[0].WantState("unready")
		defer time.AfterFunc(500*time.Millisecond, func() { w.try(&ask{}, http.MethodPost, podsPath) }).Stop()
		if status, _, took := w.try(&ask{}, http.MethodPut, leasePath); status != http.StatusOK {
			w.Errorf("got %d after %v", status, took)
		}
	})
}
