package cursors

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/support/chore"
)

const (
	// departurePoll is how often a preparation looks whether its watches are still on their backend.
	departurePoll = 100 * time.Millisecond
	// arrivalWait is how long it gives them to leave one that is no longer healthy, so that it can be repeated at once.
	arrivalWait = time.Second
)

// raiseAll brings the cursors forward, each on the backend that serves it.
func (r *Refresher) raiseAll(api kube.API, seen []sighting) (p preparation) {
	byBackend := map[*cluster.Backend][]sighting{}
	for _, s := range seen {
		byBackend[s.backend] = append(byBackend[s.backend], s)
	}
	var mu sync.Mutex
	var backends sync.WaitGroup
	var failed bool
	pushed := func(a freshness.Answer) {
		mu.Lock()
		defer mu.Unlock()
		if a.Version == 0 {
			failed = failed || a.Outcome != freshness.Denied
			return
		}
		p.floor = min(cmp.Or(p.floor, a.Version), a.Version)
		r.noteRefusals(api, p.floor)
	}
	for b, served := range byBackend {
		backends.Go(r.confined(func() {
			silent := r.raiseOn(b, api, served, pushed)
			mu.Lock()
			defer mu.Unlock()
			p.again = p.again || silent
		}))
	}
	backends.Wait()
	if p.floor == 0 && failed {
		p.floor = math.MaxUint64 // Nothing is known, so the next watch to arrive asks again.
	}
	p.overtaken = slices.ContainsFunc(seen, func(s sighting) bool {
		c, open := s.watch.Cursor()
		return open && c.Backend != s.backend && c.Version < p.floor
	})
	return p
}

// raiseOn stops when the watches have left b, or b has fallen silent, which it reports. In a rollout, an old backend
// stops just as a new one joins, and to wait for its answers would use up the time until the next stops.
func (r *Refresher) raiseOn(b *cluster.Backend, api kube.API, served []sighting, pushed func(freshness.Answer)) (silent bool) {
	var lookout, sides sync.WaitGroup
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	lookout.Go(r.confined(func() { silent = awaitDeparture(ctx, b, served); cancel() }))

	push := r.pushCache(ctx, api, b, served)
	pushed(push)
	if push.Version == 0 {
		r.Cluster.Log.Debug("cannot keep watches movable", "backend", b.Address, "resource", api.String())
	}
	for _, s := range served {
		if s.version >= push.Version || !acquire(ctx, r.sides) {
			break
		}
		sides.Go(r.confined(func() {
			defer func() { <-r.sides }()
			r.refresh(ctx, s, push.Version)
		}))
	}
	sides.Wait()
	cancel()
	lookout.Wait()
	if b.State() != healthcheck.Healthy {
		awaitArrival(r.ctx, served)
	}
	return silent
}

// awaitArrival gives the watches arrivalWait to settle on another backend.
func awaitArrival(ctx context.Context, seen []sighting) {
	ctx, cancel := context.WithTimeout(ctx, arrivalWait)
	defer cancel()
	for _, s := range seen {
		for c, open := s.watch.Cursor(); !open || c.Backend == s.backend; c, open = s.watch.Cursor() {
			if !chore.Sleep(ctx, departurePoll) {
				return
			}
		}
	}
}

// awaitDeparture returns once none of the watches is on b, ctx has ended, or b is silent, which it reports.
func awaitDeparture(ctx context.Context, b *cluster.Backend, seen []sighting) (silent bool) {
	for _, s := range seen {
		for c, open := s.watch.Cursor(); open && c.Backend == b; c, open = s.watch.Cursor() {
			if !chore.Sleep(ctx, departurePoll) {
				return false
			}
			if b.Observed() >= healthcheck.Suspect {
				return true
			}
		}
	}
	return false
}

// refresh watches what the sighted watch does, from its cursor. If a bookmark comes first, nothing matched up to there.
func (r *Refresher) refresh(ctx context.Context, s sighting, revision uint64) {
	// After a LIST, an apiserver before 1.31 catches up only at etcd's next progress notice.
	for deadline := time.Now().Add(stepTimeout); time.Now().Before(deadline); {
		// Another backend's cache has not been brought to the revision.
		c, ok := s.watch.Cursor()
		if !ok || c.Version >= revision || c.Backend != s.backend {
			return
		}
		result := r.withAnyOf(ctx, only(c), c.Backend, func(c Cursor) sideRequest {
			return sideRequest{target: c.sideTarget(), wait: sideTimeout + time.Second}
		})
		switch {
		case result.event.Size > 0 && result.event.Type == watch.Bookmark:
			s.watch.Raise(c.Version, result.event.Version)
			if result.event.Version > c.Version {
				r.Cluster.Meter.CursorRaised()
			}
		case result.event.Size > 0 || result.status != http.StatusOK:
			return
		}
		if result.event.Version >= revision || !chore.Sleep(ctx, time.Second) {
			return
		}
	}
}
