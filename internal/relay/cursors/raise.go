package cursors

import (
	"context"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/support/chore"
)

const (
	// departurePoll is how often a preparation looks whether its watches are still on their backend.
	departurePoll = 100 * time.Millisecond
	// departureWait is how long it gives them to leave one that is no longer healthy, so that it can be repeated at once.
	departureWait = time.Second
)

// raiseAll brings the cursors forward, each on the backend that serves it. It returns the lowest revision that a backend has
// been brought to, and whether some watch has left its backend before its turn was over. Without any such revision, the floor
// is so high that the next watch to arrive asks again.
func (r *Refresher) raiseAll(api kube.API, seen []sighting) (floor uint64, overtaken bool) {
	byBackend := map[*cluster.Backend][]sighting{}
	for _, s := range seen {
		byBackend[s.backend] = append(byBackend[s.backend], s)
	}
	var mu sync.Mutex
	var backends sync.WaitGroup
	floor = math.MaxUint64
	reached := func(revision uint64) {
		mu.Lock()
		defer mu.Unlock()
		floor = min(floor, revision)
		r.noteRefusals(api, floor)
	}
	for b, served := range byBackend {
		backends.Go(r.confined(func() { r.raiseOn(b, api, served, reached) }))
	}
	backends.Wait()
	return floor, slices.ContainsFunc(seen, func(s sighting) bool {
		c, open := s.watch.Cursor()
		return open && c.Backend != s.backend && c.Version < floor
	})
}

// awaitDeparture returns once none of the watches is where it was seen, or ctx has ended.
func awaitDeparture(ctx context.Context, seen []sighting) {
	for _, s := range seen {
		for c, open := s.watch.Cursor(); open && c.Backend == s.backend; c, open = s.watch.Cursor() {
			if !chore.Sleep(ctx, departurePoll) {
				return
			}
		}
	}
}

// raiseOn stops when the watches have left b. In a rollout, an old backend stops just as a new one joins, and to wait
// for its answers would use up the time until the next stops.
func (r *Refresher) raiseOn(b *cluster.Backend, api kube.API, served []sighting, reached func(revision uint64)) {
	var lookout, sides sync.WaitGroup
	defer lookout.Wait()
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	lookout.Go(r.confined(func() { awaitDeparture(ctx, served); cancel() }))

	revision := r.pushCache(ctx, api, b, served)
	if revision == 0 {
		r.Cluster.Log.Debug("cannot keep watches movable", "backend", b.Address, "resource", api.String())
	} else {
		reached(revision)
	}
	for _, s := range served {
		if s.version >= revision || !acquire(ctx, r.sides) {
			break
		}
		sides.Go(r.confined(func() {
			defer func() { <-r.sides }()
			r.refresh(ctx, s, revision)
		}))
	}
	sides.Wait()
	if b.State() != healthcheck.Healthy {
		chore.Sleep(ctx, departureWait)
	}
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
