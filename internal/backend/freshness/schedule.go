package freshness

import (
	"cmp"
	"slices"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
)

const (
	// The Judge looks every closeLook for as long as activeSpan after an event, and otherwise every restingLook.
	closeLook   = 25 * time.Millisecond
	activeSpan  = time.Second
	restingLook = time.Second

	// catchUp is how long a backend has to show what a peer has shown, before it is asked.
	catchUp = 50 * time.Millisecond
	// urgentGap is the least time between two inquiries about one resource on one backend.
	// routineGap is the most, which finds a stuck cache whose writes no watch sees.
	urgentGap  = 250 * time.Millisecond
	routineGap = 24 * time.Second
	// recheckGap spaces the inquiries about a resource that is in doubt.
	recheckGap = 500 * time.Millisecond
	// remindGap spaces the walks over a backend's streams that look for a lender.
	remindGap = 5 * time.Second
)

func (j *Judge) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-j.ctx.Done():
			return
		case <-j.wake:
		case <-timer.C:
		}
		// An event that comes from now on wakes it, unless this look finds that the next is soon anyway.
		j.resting.Store(true)
		remind, closely, more := j.look(time.Now())
		if !more {
			return
		}
		timer.Reset(restingLook)
		if closely {
			j.resting.Store(false)
			timer.Reset(closeLook)
		}
		for _, b := range remind {
			b.Remind()
		}
	}
}

// look starts the inquiries that are due. It returns the backends whose watches should be asked to lend their credentials.
func (j *Judge) look(now time.Time) (remind []*cluster.Backend, closely, more bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for api, r := range j.resources {
		j.followLocked(r, now)
		if len(r.gauges) == 0 {
			delete(j.resources, api)
		}
		for _, g := range r.gauges {
			if ls := &g.lenders; g.watches > 0 && len(ls.all) == 0 && ls.lost && now.Sub(ls.reminded) >= remindGap {
				ls.lost, ls.reminded = false, now
				if !slices.Contains(remind, g.backend) {
					remind = append(remind, g.backend)
				}
			}
		}
	}
	for b, s := range j.subjects {
		j.tendLocked(b, s, now)
		more = more || s.busy()
	}
	j.scheduled = more || len(j.resources) > 0
	return remind, now.Sub(j.active) < activeSpan, j.scheduled
}

func (j *Judge) followLocked(r *resource, now time.Time) {
	for _, g := range r.gauges {
		shown := g.shown.Load()
		if shown != g.flow.version {
			j.active = now
		}
		g.flow.note(shown, now)
		g.reached = max(g.reached, shown)
		if !g.backend.Foreign() {
			r.highest = max(r.highest, shown)
		}
	}
	r.gauges = slices.DeleteFunc(r.gauges, func(g *Gauge) bool {
		if g.record.doubted() {
			g.record.expire(now)
			if g.backend.State() >= healthcheck.Dead {
				g.record.clear()
			}
			j.subjectLocked(g.backend).note(g)
		}
		if g.owed <= g.reached {
			g.owed, g.owedSince = r.highest, now
		}
		j.considerLocked(g, now)
		// A record outlasts its doubt, so that a relapse is known for one.
		return g.watches == 0 && !g.inquiring && !g.record.doubted() && now.Sub(g.record.confirmed) > relapseMemory
	})
}

// considerLocked starts an inquiry about the gauge if one is due, and can be made.
func (j *Judge) considerLocked(g *Gauge, now time.Time) {
	r, watched := g.resource, g.watches > 0
	owes := g.owed > g.reached && (watched || g.record.doubted())
	gap, urgent := urgentGap, true
	switch {
	case g.inquiring:
		return
	case !r.hasLender() || !j.borrows.Load() || !g.backend.Comparable():
		g.suspected = false
		return
	case g.record.doubted():
		gap = recheckGap
	case g.suspected, watched && g.flow.stopped(now):
	case owes:
		if now.Sub(g.owedSince) < catchUp {
			return
		}
	case watched && !now.Before(g.routine):
		urgent = false
	default:
		return
	}
	peers := j.peersOf(g.backend, r.api)
	if len(peers) == 0 {
		g.suspected, g.flow.streak = false, 0
		return
	}
	if urgent {
		j.active = now
	}
	if now.Sub(g.asked) < gap || !j.subjectLocked(g.backend).mayAsk(urgent, now) {
		return
	}
	var version uint64
	if owes {
		version = r.highest
	}
	j.inquireLocked(g, peers, version, now)
}

// peersOf returns the backends that could be witnesses against b.
func (j *Judge) peersOf(b *cluster.Backend, api kube.API) (peers []*cluster.Backend) {
	for _, peer := range j.cluster.Backends() {
		if peer != b && peer.Comparable() && peer.InCluster() && !peer.Serves.Lacks(api) && peer.Behind(api).IsZero() {
			peers = append(peers, peer)
		}
	}
	if len(peers) > 1 {
		at := int(j.cluster.Jitter(time.Duration(len(peers))))
		peers = slices.Concat(peers[at:], peers[:at])
	}
	return peers
}

func (j *Judge) inquireLocked(g *Gauge, peers []*cluster.Backend, version uint64, now time.Time) {
	r, pace, wasFailing := g.resource, &j.cache, g.record.failing()
	g.inquiring, g.suspected, g.asked = true, false, now
	if version == 0 {
		pace, g.routine, g.flow.streak = &j.etcd, now.Add(routineGap-j.cluster.Jitter(routineGap/4)), 0
	}
	q := &inquiry{suspect: g.backend, peers: peers, version: version, patience: pace.patience(g.backend, now), spawn: j.spawn}
	first, second := g.askers()
	q.first, q.second = first.Asker, second.Asker
	q.blame = func(confirmer Asker) { j.blame(g, !first.Tenant || confirmer == second.Asker && !second.Tenant) }
	q.heard = func(asker Asker, a Answer) { j.heard(r, asker, a) }
	j.spawn(func() {
		var found finding
		defer func() {
			j.mu.Lock()
			defer j.mu.Unlock()
			now := time.Now()
			g.inquiring = false
			g.fruitless++
			if !wasFailing {
				pace.note(found.took, now)
			}
			if found.answer.Outcome == Yes {
				g.reached, g.fruitless = max(g.reached, version), 0
				g.record.pass(now)
				j.subjectLocked(g.backend).note(g)
				j.publishLocked(g.backend)
				if version == 0 && found.answer.Indirect {
					j.scoutLocked(g, peers[0])
				}
			} else if !g.record.doubted() {
				g.asked = now.Add(time.Second) // A backend that refuses, or is as slow as the rest, gets a rest.
			}
			j.rouse()
		}()
		found = q.run(j.ctx)
	})
}

// scoutLocked looks on peer for a write that the gauge's backend lacks. One that it finds is owed like any that a watch has shown.
func (j *Judge) scoutLocked(g *Gauge, peer *cluster.Backend) {
	if len(g.lenders.all) == 0 {
		return
	}
	widest, era := slices.MaxFunc(g.lenders.all, func(a, b Lender) int { return cmp.Compare(a.Breadth, b.Breadth) }), j.era
	j.spawn(func() {
		found := widest.Asker.Scout(j.ctx, g.backend, peer)
		j.heard(g.resource, widest.Asker, found)
		j.mu.Lock()
		defer j.mu.Unlock()
		if era == j.era && found.Version > g.resource.highest {
			g.resource.highest, j.active = found.Version, time.Now()
			j.rouse()
		}
	})
}

func (j *Judge) heard(r *resource, asker Asker, a Answer) {
	if a.Outcome != Denied {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, g := range r.gauges {
		g.lenders.dismiss(asker)
	}
}

// blame also has the backend's other resources looked at, since the cause may be common to them all.
func (j *Judge) blame(g *Gauge, vouched bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	s := j.subjectLocked(g.backend)
	g.vouched = vouched || g.vouched && g.record.failing()
	if g.record.fail(time.Now()) {
		s.log.Do(func() {
			j.cluster.Log.Warn("backend has fallen behind a peer; kproxy status lists any further resources",
				"backend", g.backend.Address, "resource", g.resource.api.String())
		})
		if kube.BuiltIn(g.resource.api.Group) && len(s.telling) == 0 {
			s.suspected = true
			j.suspectAllLocked(g.backend)
		}
	}
	s.note(g)
	j.publishLocked(g.backend)
}

func (j *Judge) suspectAllLocked(b *cluster.Backend) {
	for _, r := range j.resources {
		for _, g := range r.gauges {
			g.suspected = g.suspected || g.backend == b && g.watches > 0 && !g.record.failing()
		}
	}
	j.rouse()
}
