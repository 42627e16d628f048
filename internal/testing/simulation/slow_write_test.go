package simulation

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

const configMapsPath = "/api/v1/namespaces/default/configmaps"

func isPodQuestion(r *http.Request) bool {
	return isQuestion(r) && strings.HasPrefix(r.URL.Path, podsPath)
}

func isCachedRead(r *http.Request) bool { return r.URL.Query().Get("resourceVersion") == "0" }

// stickAllCaches has n miss a change and leave every barrier unanswered, while etcd works.
func stickAllCaches(w *world, n *node) {
	divert(n, func(r *http.Request) bool { return isQuestion(r) && r.URL.Query().Has("fieldSelector") }, neverAnswer)
	stickCache(n)
	w.store.Put(configMaps, modelapi.Object{Name: "missed"})
}

func TestASlowWriteIsFinishedByABackendInDoubtThatReachesEtcd(t *testing.T) {
	faults := map[string]func(w *world, caller *ask){
		"stuck caches": func(w *world, _ *ask) { stickAllCaches(w, w.nodes[0]) },
		"an error for another request": func(w *world, caller *ask) {
			divert(w.nodes[0], func(r *http.Request) bool { return r.URL.Path == podPath }, answer(http.StatusInternalServerError))
			w.try(caller, http.MethodGet, podPath)
		},
	}
	for name, fault := range faults {
		for method, path := range map[string]string{http.MethodPost: podsPath, http.MethodPut: leasePath} {
			t.Run(name+"/"+method, func(t *testing.T) {
				kept(t, 2, func(w *world) {
					w.crowd(2, everywhere(configMaps))
					w.crowd(2, everywhere(secrets))
					bob := w.homedOn(w.nodes[0], "bob")
					time.AfterFunc(soon, func() { fault(w, bob) })
					if status, _, took := w.try(bob, method, path+"?slowMillis=9000"); status != http.StatusCreated {
						w.Errorf("got %d after %v", status, took)
					}
				})
			})
		}
	}
}

func TestAWriteIsGivenUpOnlyIfEtcdIsWhatItWaitsFor(t *testing.T) {
	for name, c := range map[string]struct {
		hangs  func(*http.Request) bool
		status int
	}{
		"only reads of etcd hang":    {func(r *http.Request) bool { return !isCachedRead(r) }, http.StatusGatewayTimeout},
		"the caller's queue is full": {func(*http.Request) bool { return true }, http.StatusCreated},
	} {
		t.Run(name, func(t *testing.T) {
			kept(t, 2, func(w *world) {
				bob := w.homedOn(w.nodes[0], "bob")
				divert(w.nodes[0], func(r *http.Request) bool { return isPodQuestion(r) && c.hangs(r) }, neverAnswer)
				if status, _, took := w.try(bob, http.MethodPost, podsPath+"?slowMillis=9000"); status != c.status {
					w.Errorf("got %d after %v", status, took)
				}
			})
		})
	}
}

func TestProbesSpeakForAWriterWhoMayNotRead(t *testing.T) {
	kept(t, 2, func(w *world) {
		bob := w.homedOn(w.nodes[0], "bob")
		for _, n := range w.nodes {
			divert(n, isPodQuestion, answer(http.StatusForbidden))
		}
		loseEtcd(w.nodes[0])
		if status, _, took := w.try(bob, http.MethodPost, podsPath); status != http.StatusGatewayTimeout || took > 5*time.Second {
			w.Errorf("got %d after %v", status, took)
		}
		if asked := len(w.questions()); asked > 2 {
			w.Errorf("a caller who may not read was made to ask %d times", asked)
		}
	})
}

func TestALeaseWriteIsGivenUpWhenEtcdIsLostAfterItsBackendHasAnswered(t *testing.T) {
	kept(t, 2, func(w *world) {
		w.crowd(2, everywhere(configMaps))
		w.crowd(2, everywhere(secrets))
		leader := w.homedOn(w.nodes[0], "leader")
		time.AfterFunc(soon, func() { stickAllCaches(w, w.nodes[0]) })
		time.AfterFunc(3*time.Second, func() { loseEtcd(w.nodes[0]) })
		status, _, took := w.try(leader, http.MethodPut, leasePath+"?slowMillis=9000")
		if status != http.StatusGatewayTimeout || took < 3*time.Second || took > 5*time.Second {
			w.Errorf("got %d after %v", status, took)
		}
	})
}
