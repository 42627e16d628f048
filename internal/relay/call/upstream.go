package call

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/backend/versions"
	"github.com/kproxy/kproxy/internal/relay/cursors"
)

// endsPerSecond paces the watches that are ended for being on the wrong backend, since each comes straight back.
const endsPerSecond = 1000

// A cluster has a budget for hedging reads that are merely slow, and for retrying those that got an error.
// When all backends are slow or failing, those only add to the load.
const secondTriesPerSecond, secondTriesBurst = 50, 200

// Rules are how a cluster's requests are treated. A reload replaces them whole.
type Rules struct {
	grant.Rules
	// Resume and KeepMovable are the configuration's watch settings.
	Resume, KeepMovable bool
}

// Upstream is a cluster as calls use it. It implements grant.Cluster. A call stays with one Upstream for life.
type Upstream struct {
	*cluster.Cluster
	Versions  versions.Ledger
	Refresher *cursors.Refresher
	Freshness *freshness.Judge
	// EndedLog throttles the line about a watch that could not be moved.
	EndedLog rate.Sometimes

	relay       *Relay
	rules       atomic.Pointer[Rules]
	removed     atomic.Bool
	ends        *rate.Limiter
	secondTries *rate.Limiter
	queueLog    rate.Sometimes
	teaching    sync.Mutex // keeps an older discovery from overtaking a newer
}

// NewUpstream starts a cluster with no backends. SetRules must come before any backend or request.
func (r *Relay) NewUpstream(o cluster.Options, s *cluster.Settings) *Upstream {
	up := &Upstream{relay: r, EndedLog: rate.Sometimes{Interval: 10 * time.Second}, ends: rate.NewLimiter(endsPerSecond, endsPerSecond/8)}
	up.queueLog.Interval = 10 * time.Second
	up.secondTries = rate.NewLimiter(secondTriesPerSecond, secondTriesBurst)
	o.OnJoin = func() { up.Refresher.BackendJoined() }
	o.OnReplaced = func() {
		up.Versions.Break()
		up.leaveEra()
	}
	o.OnDiscovered = up.teachPolicies
	up.Cluster = cluster.New(o, s)
	up.Refresher = cursors.New(r.ctx, cursors.Options{Cluster: up.Cluster, Versions: &up.Versions, Budget: r.budget, OnRestore: up.leaveEra})
	up.Freshness = freshness.New(r.ctx, up.Cluster)
	return up
}

// Rules returns the rules in force.
func (up *Upstream) Rules() *Rules { return up.rules.Load() }

// Admission implements grant.Cluster.
func (up *Upstream) Admission() *grant.Rules { return &up.Rules().Rules }

// Removed implements grant.Cluster.
func (up *Upstream) Removed() bool { return up.removed.Load() }

// Remove notes that a reload takes the cluster away.
func (up *Upstream) Remove() { up.removed.Store(true) }

// SetRules applies to every later attempt. Relay.Reloaded must follow, for the streams that are open.
func (up *Upstream) SetRules(rules *Rules) {
	up.rules.Store(rules)
	up.Refresher.SetEnabled(rules.Resume && rules.KeepMovable)
	up.Freshness.SetBorrows(rules.Resume && rules.KeepMovable)
	up.teachPolicies()
}

// teachPolicies gives them the cluster's own names for its resources.
func (up *Upstream) teachPolicies() {
	up.teaching.Lock()
	defer up.teaching.Unlock()
	if policies, apis := up.Rules().Policies, up.Catalog.Discovered(); policies != nil && apis != nil {
		policies.Learn(apis)
	}
}

// ReserveEnd returns how long a watch must wait before it is ended for being on the wrong backend.
func (up *Upstream) ReserveEnd() time.Duration { return up.ends.Reserve().Delay() }

// SpendSecondTry reports whether the budget for those allows one more.
func (up *Upstream) SpendSecondTry() bool { return up.secondTries.Allow() }

// leaveEra drops all that held only before a break in the cluster's history. It does not block.
func (up *Upstream) leaveEra() {
	up.Rules().Auth.ForgetTokens()
	up.Refresher.Go(func() {
		defer up.Freshness.Forget()
		endPaced(up.relay.ctx, up.relay.Clients(), func(c *Call) bool {
			outdated := c.Up == up && c.Watch && c.Responded() && c.Era != up.Versions.Era()
			if outdated {
				c.driver.Wake()
			}
			return outdated
		})
	})
}

// OutOfHistory reports whether what the client has been given by b comes from another history than the cluster's.
func (c *Call) OutOfHistory(b *cluster.Backend) bool {
	return c.Era != c.Up.Versions.Era() || b.Foreign()
}

// Close cuts whatever is left, and waits for the cluster's goroutines.
func (up *Upstream) Close() {
	up.Freshness.Close()
	up.Refresher.Close()
	up.Rules().Auth.Close()
	up.Cluster.Close()
}
