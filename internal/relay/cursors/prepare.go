package cursors

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"slices"
	"sync"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
)

// acquire reports whether it has taken one of the semaphore's places before ctx ended.
func acquire(ctx context.Context, semaphore chan<- struct{}) bool {
	select {
	case semaphore <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// preparation is how one has gone.
type preparation struct {
	// floor is a version from which cursors need no more of it, or 0.
	floor uint64
	// again means that it has to be repeated, and overtaken that this must not wait, since watches have moved meanwhile.
	again, overtaken bool
}

// prepare makes the cursors of one resource acceptable to every backend.
func (r *Refresher) prepare(api kube.API, seen []sighting) (p preparation) {
	slices.SortFunc(seen, func(a, b sighting) int { return cmp.Compare(a.version, b.version) })
	if !acquire(r.ctx, r.workers) {
		return p
	}
	defer func() { <-r.workers }()
	var steps sync.WaitGroup
	defer steps.Wait()
	steps.Go(r.confined(func() { r.compareWithEtcd(api, seen) }))

	// A suspect backend gets no offer, or has it withdrawn, and does not join when the suspicion ends.
	suspects := r.anySuspect()
	accepted, refused := r.offer(api, seen)
	suspects = suspects || r.anySuspect()
	if refused {
		p = r.raiseAll(api, seen)
	} else {
		p.floor = accepted
		r.noteRefusals(api, 0)
	}
	p.again = p.again || suspects
	return p
}

func (r *Refresher) anySuspect() bool {
	return slices.ContainsFunc(r.Cluster.Backends(), func(b *cluster.Backend) bool { return b.State() == healthcheck.Suspect })
}

// offer gives each backend the oldest cursor that it does not serve itself, which also starts its cache of a
// custom resource. Unless one refuses, it returns the version from which all have shown that they take cursors.
func (r *Refresher) offer(api kube.API, seen []sighting) (accepted uint64, refused bool) {
	var mu sync.Mutex
	var offers sync.WaitGroup
	accepted = seen[0].version
	for _, b := range r.Cluster.Backends() {
		oldest := slices.IndexFunc(seen, func(s sighting) bool { return s.backend != b })
		if b.State() != healthcheck.Healthy || oldest < 0 || b.Serves.Lacks(api) {
			continue
		}
		offers.Go(func() {
			var offered uint64
			var result sideResult
			r.confined(func() {
				// A backend that stops must not keep the watches on the others waiting.
				ctx, cancel := r.Cluster.WhileBest(r.ctx, b)
				defer cancel()
				result = r.withAnyOf(ctx, cursorsOf(seen[oldest:], b), b, func(c Cursor) sideRequest {
					offered = c.Version
					return sideRequest{target: c.sideTarget(), wait: watch.RefusalTime}
				})
			})()
			mu.Lock()
			defer mu.Unlock()
			switch code := result.code(); {
			case code == http.StatusGone:
				refused = true
			case code != http.StatusOK:
				accepted = math.MaxUint64 // Nothing is known, so the next new watch asks again.
			case offered != seen[oldest].version:
				accepted = max(accepted, offered)
			}
		})
	}
	offers.Wait()
	return accepted, refused
}
