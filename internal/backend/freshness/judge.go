// Package freshness finds the apiserver that passes its probes but is wrong: its cache of a resource is stuck, it has lost
// etcd, or it fails what its peers serve.
//
// It judges only by comparison, since a timer alone blames a healthy backend under load. Watches show how far each
// backend has got with each resource. One that may be behind gets a question that it can answer only once it has caught up,
// and is blamed if a peer answers and it does not. The verdicts go to the backend as cluster.Doubts.
package freshness

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/support/confine"
)

const (
	maxResources = 4096
	jobName      = "freshness"

	// The least patience for a question with a version, and for one that takes a read of etcd and a progress notice.
	cachePatience = 150 * time.Millisecond
	etcdPatience  = 300 * time.Millisecond
)

// Judge serves one cluster. It has a goroutine only while a watch is open or a backend is in doubt.
type Judge struct {
	cluster *cluster.Cluster
	borrows atomic.Bool
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	resting atomic.Bool
	wake    chan struct{}
	// requestInquiries bounds those made with the credentials of a slow request.
	requestInquiries *rate.Limiter

	// Take mu after a call's.
	mu          sync.Mutex
	resources   map[kube.API]*resource
	subjects    map[*cluster.Backend]*subject
	cache, etcd pace
	scheduled   bool
	// era counts the calls of Forget.
	era int
	// active is when there was last something to follow closely.
	active time.Time
}

// New returns a Judge that borrows no credentials until SetBorrows.
func New(ctx context.Context, c *cluster.Cluster) *Judge {
	j := &Judge{
		cluster: c, wake: make(chan struct{}, 1), requestInquiries: rate.NewLimiter(routinePerSecond, urgentBurst),
		resources: map[kube.API]*resource{}, subjects: map[*cluster.Backend]*subject{},
		cache: pace{least: cachePatience}, etcd: pace{least: etcdPatience},
	}
	j.ctx, j.stop = context.WithCancel(ctx)
	return j
}

// SetBorrows says whether questions may be asked in clients' names.
func (j *Judge) SetBorrows(borrows bool) { j.borrows.Store(borrows) }

// Close waits for all that the Judge has started.
func (j *Judge) Close() {
	j.mu.Lock()
	j.stop()
	j.mu.Unlock()
	j.running.Wait()
}

// spawn is for a caller that holds mu and has checked ctx, or that runs on a goroutine of the Judge's.
func (j *Judge) spawn(job func()) {
	j.running.Go(func() { confine.Run(j.cluster.Log, jobName, job) })
}

// Join counts a watch of api on b until Gauge.Leave. It returns nil if too many resources are followed already.
func (j *Judge) Join(api kube.API, b *cluster.Backend, l Lender) *Gauge {
	j.mu.Lock()
	defer j.mu.Unlock()
	r := j.resources[api]
	if r == nil {
		if len(j.resources) >= maxResources {
			return nil
		}
		r = &resource{api: api.Clone()}
		j.resources[r.api] = r
	}
	g := j.gaugeLocked(r, b)
	g.lenders.enlist(l)
	g.watches++
	j.scheduleLocked()
	return g
}

func (j *Judge) gaugeLocked(r *resource, b *cluster.Backend) *Gauge {
	if i := slices.IndexFunc(r.gauges, func(g *Gauge) bool { return g.backend == b }); i >= 0 {
		return r.gauges[i]
	}
	g := &Gauge{judge: j, resource: r, backend: b, routine: time.Now().Add(routineGap/2 + j.cluster.Jitter(routineGap/2))}
	r.gauges = append(r.gauges, g)
	return g
}

// Suspect hears that b has been slow with a request for api, or has failed one. That is no evidence, since
// anybody can make a slow request, but it is cause to ask.
func (j *Judge) Suspect(b *cluster.Backend, api kube.API) {
	api.Subresource = ""
	j.mu.Lock()
	defer j.mu.Unlock()
	if r := j.resources[api]; r != nil {
		j.gaugeLocked(r, b).suspected = true
	}
	j.subjectLocked(b).suspected = true
	j.scheduleLocked()
	j.rouse()
}

// Failed hears that b has answered one of who's requests with an error, and that a peer has then served it.
func (j *Judge) Failed(b *cluster.Backend, who grant.Who) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.subjectLocked(b).failedFor(who, time.Now())
	j.publishLocked(b)
	j.scheduleLocked()
}

// Compare asks b and its peers a question in the name of one client, and calls blame if only b fails it. The result
// concerns that client alone, whose own load may be the cause. It does not block, and does nothing if it is called too often.
func (j *Judge) Compare(b *cluster.Backend, api kube.API, asker Asker, blame func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	peers := j.peersOf(b, api)
	if j.ctx.Err() != nil || !j.borrows.Load() || len(peers) == 0 || !j.requestInquiries.Allow() {
		return
	}
	q := &inquiry{
		suspect: b, peers: peers, first: asker, second: asker, patience: j.etcd.patience(b, time.Now()),
		blame: func(Asker) { blame() }, heard: func(Asker, Answer) {}, spawn: j.spawn,
	}
	j.spawn(func() { q.run(j.ctx) })
}

// Forget drops every version, which meant something only before a break in the cluster's history.
func (j *Judge) Forget() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.era++
	for _, r := range j.resources {
		r.highest = 0
		for _, g := range r.gauges {
			g.shown.Store(0)
			g.reached, g.owed, g.flow = 0, 0, flow{}
		}
	}
}

func (j *Judge) scheduleLocked() {
	if !j.scheduled && j.ctx.Err() == nil {
		j.scheduled = true
		j.running.Go(func() { confine.Restarting(j.ctx, j.cluster.Log, jobName, j.run) })
	}
}

func (j *Judge) rouse() {
	if j.resting.Load() && j.resting.Swap(false) {
		select {
		case j.wake <- struct{}{}:
		default:
		}
	}
}
