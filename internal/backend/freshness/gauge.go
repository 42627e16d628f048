package freshness

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
)

// mostLenders is how many callers' credentials a gauge keeps at hand.
const mostLenders = 3

// Lender is an open watch, whose credentials barriers may borrow.
type Lender struct {
	Asker Scout // comparable
	Who   grant.Who
	// Merit decides who makes way for whom.
	Merit grant.Merit
	// Tenant marks a token that watches one namespace. Its owner can fill its own queue on one backend, so its word
	// takes no more than that resource away.
	Tenant bool
	// Breadth is how much of the resource it may watch, and so scout.
	Breadth Breadth
}

// Breadth orders watches by the writes that their rights let them see.
type Breadth uint8

// A label selector does not count, since a scout leaves it out.
const (
	SomeFields Breadth = iota
	OneNamespace
	Everything
)

// compareLenders puts the better first.
func compareLenders(a, b Lender) int {
	return cmp.Or(cmp.Compare(b.Merit, a.Merit), cmp.Compare(b.Breadth, a.Breadth))
}

// resource is what is known of one, across the backends. Judge.mu guards it.
type resource struct {
	api    kube.API
	gauges []*Gauge
	// highest is the latest version that any backend has shown in an event, to a watch or to a scout.
	highest uint64
}

func (r *resource) hasLender() bool {
	return slices.ContainsFunc(r.gauges, func(g *Gauge) bool { return len(g.lenders.all) > 0 })
}

// lenders are some of the watches of one gauge, the best first. Policies may keep another gauge's from its backend.
type lenders struct {
	all []Lender
	// wanting means that there is none. It can be read without the lock.
	wanting atomic.Bool
	// reminded is when the watches were last asked to lend, and lost whether a lender has gone since then.
	reminded time.Time
	lost     bool
}

func (ls *lenders) enlist(l Lender) {
	switch same := slices.IndexFunc(ls.all, func(other Lender) bool { return other.Who == l.Who }); {
	case l.Merit == grant.NoMerit:
	case same >= 0:
		if l.Breadth > ls.all[same].Breadth {
			ls.all[same] = l
		}
	case len(ls.all) < mostLenders:
		ls.all = append(ls.all, l)
	case compareLenders(l, ls.all[mostLenders-1]) < 0:
		ls.all[mostLenders-1] = l
	}
	slices.SortStableFunc(ls.all, compareLenders)
	ls.wanting.Store(len(ls.all) == 0)
}

func (ls *lenders) dismiss(asker Asker) {
	if i := slices.IndexFunc(ls.all, func(l Lender) bool { return l.Asker == asker }); i >= 0 {
		ls.all, ls.lost = slices.Delete(ls.all, i, i+1), true
		ls.wanting.Store(len(ls.all) == 0)
	}
}

// askers returns a lender, and one that is another caller if there is any. The resource must have one.
func (g *Gauge) askers() (first, second Lender) {
	all := slices.Clone(g.lenders.all)
	for _, other := range g.resource.gauges {
		if other != g {
			all = append(all, other.lenders.all...)
		}
	}
	at := g.fruitless % len(all)
	for _, l := range slices.Concat(all[at:], all[:at]) {
		if l.Who != all[at].Who {
			return all[at], l
		}
	}
	return all[at], all[at]
}

// Gauge follows one resource on one backend.
type Gauge struct {
	judge    *Judge
	resource *resource
	backend  *cluster.Backend
	// shown is the highest version that the backend has sent in an event.
	shown atomic.Uint64

	// Guarded by judge.mu.
	watches int
	lenders lenders
	// fruitless counts the inquiries since its latest Yes. Each has the next lender, so that any of them can clear the backend.
	fruitless int
	// reached is the highest version that it is known to have, by an event or a barrier. owed is one that a peer has
	// shown at owedSince, and it has not.
	reached, owed uint64
	owedSince     time.Time
	flow          flow
	// asked is when the latest inquiry began, and routine when the next is due in any case.
	asked, routine time.Time
	// suspected means that something else calls for one.
	suspected, inquiring bool
	record               record
	// vouched means that a caller other than a tenant has seen it fail.
	vouched bool
}

// Show notes the version of an event as it arrives. Only the first watch to get an event pays more than one load.
func (g *Gauge) Show(version uint64) {
	for shown := g.shown.Load(); version > shown; shown = g.shown.Load() {
		if g.shown.CompareAndSwap(shown, version) {
			g.judge.rouse()
		}
	}
}

// WantsLender reports whether a watch should call Enlist.
func (g *Gauge) WantsLender() bool { return g.lenders.wanting.Load() }

// Enlist offers the credentials of a watch that has joined.
func (g *Gauge) Enlist(l Lender) {
	g.judge.mu.Lock()
	defer g.judge.mu.Unlock()
	g.lenders.enlist(l)
}

// Leave undoes Judge.Join.
func (g *Gauge) Leave(asker Asker) {
	g.judge.mu.Lock()
	defer g.judge.mu.Unlock()
	g.watches--
	g.lenders.dismiss(asker)
}

// flow is the rhythm of a gauge's events. One that stops calls for a barrier, since no peer may be watching the resource.
type flow struct {
	version uint64
	at      time.Time
	gap     time.Duration
	streak  int
}

const (
	// Events are a flow once leastStreak of them have come within longestGap of one another.
	leastStreak = 4
	longestGap  = 500 * time.Millisecond
	leastLull   = 200 * time.Millisecond
)

func (f *flow) note(version uint64, now time.Time) {
	if version == f.version {
		return
	}
	gap := now.Sub(f.at)
	if gap > longestGap {
		f.streak, f.gap, gap = 0, 0, 0
	}
	f.version, f.at, f.gap, f.streak = version, now, max(gap, f.gap*3/4), f.streak+1
}

func (f *flow) stopped(now time.Time) bool {
	return f.streak >= leastStreak && now.Sub(f.at) >= max(leastLull, f.gap*3/2)
}
