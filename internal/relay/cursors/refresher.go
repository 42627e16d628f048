// Package cursors keeps a cluster's watches movable, in the background and with their own credentials.
//
// An apiserver refuses a cursor that is older than its cache of the resource. That cache starts with the apiserver,
// or for a custom resource at its first request. So a quiet watch would meet 410 on a backend that has restarted, and
// a custom resource on any other backend. The Refresher finds that out beforehand, and brings the cursors forward.
// It also tests whether a resource's server honours cursors at all, and whether etcd has been restored.
package cursors

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/versions"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/support/chore"
	"github.com/kproxy/kproxy/internal/support/confine"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// These bound the load that the Refresher adds.
const (
	maxResources = 4096
	// resourceWorkers is how many resources are prepared at once, and sideWatches how many cursors are refreshed.
	resourceWorkers = 64
	sideWatches     = 2048
	// roundGap is the least time between two rounds.
	roundGap = 100 * time.Millisecond

	// The least time between two preparations of one resource, by what asks for it.
	afterOldCursor = 2 * time.Second
	afterDoubt     = 10 * time.Second
	afterNewWatch  = 10 * time.Minute

	jobName = "cursor refresher"
)

// Options are fixed for a Refresher's life.
type Options struct {
	Cluster  *cluster.Cluster
	Versions *versions.Ledger
	Budget   *stream.Budget
	// OnRestore is called, and must not block, once Versions has begun a new era.
	OnRestore func()
}

// Refresher serves one cluster. It has a goroutine only while it has work.
type Refresher struct {
	Options
	enabled        atomic.Bool
	ctx            context.Context
	stop           context.CancelFunc
	running        sync.WaitGroup
	workers, sides chan struct{}
	forms          forms

	// Take mu after a call's or a backend's.
	mu        sync.Mutex
	resources map[kube.API]*resource
	scheduled bool
}

type resource struct {
	prepared time.Time
	// floor is a version that every backend is known to take.
	floor uint64
	// refusedBelow is a version below which some backend has been found to refuse cursors, or 0.
	refusedBelow uint64
	// missed is the oldest cursor that has been announced since the latest preparation looked, or 0.
	missed    uint64
	due, busy bool
}

// New returns a Refresher that does nothing until SetEnabled.
func New(ctx context.Context, o Options) *Refresher {
	r := &Refresher{Options: o, resources: map[kube.API]*resource{}}
	r.ctx, r.stop = context.WithCancel(ctx)
	r.workers, r.sides = make(chan struct{}, resourceWorkers), make(chan struct{}, sideWatches)
	return r
}

// SetEnabled says whether resources are prepared.
func (r *Refresher) SetEnabled(enabled bool) { r.enabled.Store(enabled) }

// Enabled reports whether they are.
func (r *Refresher) Enabled() bool { return r.enabled.Load() }

// Close waits for all that the Refresher has started.
func (r *Refresher) Close() {
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	r.running.Wait()
}

// Go runs job on a goroutine that Close waits for, unless that has been called.
func (r *Refresher) Go(job func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() == nil {
		r.running.Go(r.confined(job))
	}
}

func (r *Refresher) confined(job func()) func() {
	return func() { confine.Run(r.Cluster.Log, jobName, job) }
}

// Anchored hears of each watch that gets a cursor, or comes to another backend with one.
func (r *Refresher) Anchored(api kube.API, cursor uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	state := r.resources[api]
	if state == nil {
		if len(r.resources) >= maxResources {
			return
		}
		state = &resource{}
		r.resources[api.Clone()] = state
	}
	if state.missed == 0 || cursor < state.missed {
		state.missed = cursor
	}
	if time.Since(state.prepared) >= afterNewWatch || cursor < state.floor || r.Versions.Due(api, cursor) {
		r.scheduleLocked(state)
	}
}

// Refuses reports whether a backend is likely to find a cursor too old.
func (r *Refresher) Refuses(api kube.API, cursor uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	state := r.resources[api]
	return state != nil && cursor < state.refusedBelow
}

func (r *Refresher) noteRefusals(api kube.API, below uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if state := r.resources[api]; state != nil {
		state.refusedBelow = below
	}
}

// Doubt hears of a sign that some backend's cache of a resource has started afresh.
func (r *Refresher) Doubt(api kube.API) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if state := r.resources[api]; state != nil && time.Since(state.prepared) >= afterDoubt {
		r.scheduleLocked(state)
	}
}

// BackendJoined hears of a backend that may have restarted, and is healthy.
func (r *Refresher) BackendJoined() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.Versions.Doubt(slices.Collect(maps.Keys(r.resources)))
	for _, state := range r.resources {
		state.prepared = time.Time{}
		r.scheduleLocked(state)
	}
}

func (r *Refresher) scheduleLocked(state *resource) {
	state.due = true
	if !r.scheduled && r.ctx.Err() == nil {
		r.scheduled = true
		r.running.Go(func() { confine.Restarting(r.ctx, r.Cluster.Log, jobName, r.run) })
	}
}

func (r *Refresher) run() {
	for more := true; more && chore.Sleep(r.ctx, roundGap); {
		var due map[kube.API]*resource
		due, more = r.takeDue()
		if len(due) > 0 {
			r.prepareAll(due)
		}
	}
}

// takeDue returns the resources to prepare now, and whether others have to wait.
func (r *Refresher) takeDue() (due map[kube.API]*resource, more bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	due = map[kube.API]*resource{}
	for api, state := range r.resources {
		switch {
		case !state.due:
		case state.busy || time.Since(state.prepared) < afterOldCursor:
			more = true
		default:
			state.due, state.busy, state.prepared, state.missed = false, true, time.Now(), 0
			due[api] = state
		}
	}
	r.scheduled = more
	return due, more
}

// prepareAll ends every preparation with a note, also one that panics: that one is then due again.
func (r *Refresher) prepareAll(due map[kube.API]*resource) {
	var seen map[kube.API][]sighting
	found := confine.Run(r.Cluster.Log, jobName, func() { seen = r.survey(due) })
	for api, state := range due {
		r.running.Go(func() {
			var p preparation
			finished := found && confine.Run(r.Cluster.Log, jobName, func() {
				if r.Enabled() && len(seen[api]) > 0 {
					p = r.prepare(api, seen[api])
					r.Cluster.Meter.Prepared()
				}
			})
			p.again = p.again || !finished
			r.notePrepared(api, state, len(seen[api]) > 0, p)
		})
	}
}

func (r *Refresher) notePrepared(api kube.API, state *resource, watched bool, p preparation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	state.busy, state.floor = false, cmp.Or(p.floor, state.floor)
	if p.overtaken {
		state.prepared = time.Time{}
	}
	if p.again || p.overtaken || state.missed != 0 && (!watched || state.missed < state.floor) {
		r.scheduleLocked(state)
	}
	if !watched && !state.due {
		delete(r.resources, api)
	}
}
