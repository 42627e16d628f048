package freshness

import (
	"context"
	"maps"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

const (
	// These bound the inquiries about one backend.
	urgentPerSecond, urgentBurst = 20, 60
	routinePerSecond             = 5

	// A backend that fails leastVictims callers within victimMemory is avoided for errorPause times its probation.
	leastVictims = 2
	victimMemory = 30 * time.Second
	errorPause   = 5

	// deniedPause is how long kproxy does without the store question once it has been refused that.
	deniedPause = 5 * time.Minute
	// StoreQuestion is a read that only etcd can answer, and whose answer is always "not found".
	StoreQuestion = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kproxy-probe"
)

// subject is what is known of one backend as a whole. Judge.mu guards it.
type subject struct {
	urgent, routine *rate.Limiter
	log             rate.Sometimes
	lags            map[kube.API]cluster.Lag
	// telling are the lags that speak of the backend as a whole.
	telling map[kube.API]bool

	// store is its record with the store question, of which the next may come at mayAskStore.
	store                record
	mayAskStore          time.Time
	suspected, inquiring bool

	errors  record
	victims map[grant.Who]time.Time
}

func (j *Judge) subjectLocked(b *cluster.Backend) *subject {
	s := j.subjects[b]
	if s == nil {
		s = &subject{
			urgent: rate.NewLimiter(urgentPerSecond, urgentBurst), routine: rate.NewLimiter(routinePerSecond, routinePerSecond),
			log: rate.Sometimes{Interval: 10 * time.Second}, lags: map[kube.API]cluster.Lag{}, telling: map[kube.API]bool{},
			victims: map[grant.Who]time.Time{},
		}
		j.subjects[b] = s
	}
	return s
}

func (s *subject) mayAsk(urgent bool, now time.Time) bool {
	if urgent {
		return s.urgent.AllowN(now, 1)
	}
	return s.routine.AllowN(now, 1)
}

func (s *subject) busy() bool { return s.inquiring || s.store.doubted() || s.errors.doubted() }

func (s *subject) note(g *Gauge) {
	if g.record.doubted() {
		s.lags[g.resource.api] = cluster.Lag{Since: g.record.since, Recovering: !g.record.failing()}
	} else {
		delete(s.lags, g.resource.api)
	}
	// The owner of a custom resource can stall one backend's cache with a conversion webhook.
	if g.record.failing() && g.vouched && kube.BuiltIn(g.resource.api.Group) {
		s.telling[g.resource.api] = true
	} else {
		delete(s.telling, g.resource.api)
	}
}

func (s *subject) failedFor(who grant.Who, now time.Time) {
	for victim, when := range s.victims {
		if now.Sub(when) > victimMemory {
			delete(s.victims, victim)
		}
	}
	s.victims[who] = now
	if len(s.victims) >= leastVictims {
		clear(s.victims)
		s.errors.fail(now)
	}
}

func (j *Judge) tendLocked(b *cluster.Backend, s *subject, now time.Time) {
	s.store.expire(now)
	if now.Sub(s.errors.confirmed) >= errorPause*s.errors.probation || b.State() >= healthcheck.Dead {
		s.errors.clear()
	}
	if b.State() >= healthcheck.Dead {
		s.store.clear()
	}
	if (s.suspected || s.store.doubted()) && !s.inquiring {
		j.askStoreLocked(b, s, now)
	}
	j.publishLocked(b)
	if j.cluster.Find(b.Address) != b && !s.inquiring {
		b.SetDoubts(&cluster.Doubts{})
		delete(j.subjects, b)
	}
}

func (j *Judge) askStoreLocked(b *cluster.Backend, s *subject, now time.Time) {
	peers := j.peersOf(b, kube.API{})
	s.suspected = false
	if now.Before(s.mayAskStore) || len(peers) == 0 || !b.Comparable() {
		return
	}
	wasFailing := s.store.failing()
	s.inquiring, s.mayAskStore = true, now.Add(recheckGap)
	q := &inquiry{suspect: b, peers: peers, first: AskFunc(j.askStore), second: AskFunc(j.askStore), patience: j.etcd.patience(b, now), spawn: j.spawn}
	q.heard = func(_ Asker, a Answer) {
		j.mu.Lock()
		defer j.mu.Unlock()
		if a.Outcome == Denied {
			s.mayAskStore = time.Now().Add(deniedPause)
		}
	}
	q.blame = func(Asker) {
		j.mu.Lock()
		defer j.mu.Unlock()
		if s.store.fail(time.Now()) {
			j.suspectAllLocked(b)
		}
		j.publishLocked(b)
	}
	j.spawn(func() {
		var found finding
		defer func() {
			j.mu.Lock()
			defer j.mu.Unlock()
			s.inquiring = false
			if !wasFailing {
				j.etcd.note(found.took, time.Now())
			}
			if found.answer.Outcome == Yes {
				s.store.pass(time.Now())
			}
		}()
		found = q.run(j.ctx)
	})
}

func (j *Judge) askStore(ctx context.Context, b *cluster.Backend, _ uint64) Answer {
	a := Answer{Outcome: OutcomeOfGet(b.GetAsProber(ctx, StoreQuestion))}
	j.cluster.Meter.SideRequest("store", a.Outcome.String())
	return a
}

// OutcomeOfGet reads the status of a consistent GET of one object, or 0 if there was none.
func OutcomeOfGet(status int) Outcome {
	switch status {
	case http.StatusOK, http.StatusNotFound:
		return Yes
	case http.StatusUnauthorized, http.StatusForbidden:
		return Denied
	case http.StatusInternalServerError, http.StatusGatewayTimeout:
		return No
	}
	return Moot
}

func (j *Judge) publishLocked(b *cluster.Backend) {
	s, old := j.subjectLocked(b), b.Doubts()
	d := cluster.Doubts{Resources: s.lags, LostEtcd: s.store.failing() || len(s.telling) > 1}
	switch {
	case d.LostEtcd || s.store.doubted():
		d.Avoided = reason.BackendBehind
	case s.errors.doubted():
		d.Avoided = reason.BackendError
	}
	if d.Equal(old) {
		return
	}
	switch {
	case d.Avoided != "" && old.Avoided == "":
		j.cluster.Log.Warn("backend fails where its peers succeed; new requests go elsewhere", "backend", b.Address, "reason", d.Avoided)
	case d.Avoided == "" && len(d.Resources) == 0 && (old.Avoided != "" || len(old.Resources) > 0):
		j.cluster.Log.Info("backend is no longer in doubt", "backend", b.Address)
	}
	d.Resources = maps.Clone(s.lags)
	b.SetDoubts(&d)
}
