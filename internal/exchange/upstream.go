package exchange

import (
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kproxy/kproxy/internal/cluster"
	"github.com/kproxy/kproxy/internal/identity"
	"github.com/kproxy/kproxy/internal/policy"
)

// Rules are how a cluster's requests are treated. A reload replaces them whole.
type Rules struct {
	Auth     *identity.Authenticator
	Policies *policy.Set // nil for none
	// Resume and KeepMovable are the configuration's watch settings.
	Resume, KeepMovable bool
}

// Upstream is a cluster as exchanges use it. An exchange stays with one Upstream for life,
// which is why a watch cannot resume in another cluster.
type Upstream struct {
	*cluster.Cluster
	rules    atomic.Pointer[Rules]
	keeper   keeper
	endedLog rate.Sometimes
}

// NewUpstream starts a cluster with no backends. SetRules must come before any backend or request.
func (r *Relay) NewUpstream(o cluster.Options, s *cluster.Settings) *Upstream {
	up := &Upstream{endedLog: rate.Sometimes{Interval: 10 * time.Second}}
	up.keeper.init(r, up)
	o.OnJoin = up.keeper.backendJoined
	up.Cluster = cluster.New(o, s)
	return up
}

// Rules returns the rules in force.
func (up *Upstream) Rules() *Rules { return up.rules.Load() }

// SetRules applies to every later attempt, also of requests that are already open.
func (up *Upstream) SetRules(rules *Rules) { up.rules.Store(rules) }

// Close cuts whatever is left, and waits for the cluster's goroutines.
func (up *Upstream) Close() {
	up.keeper.close()
	up.Rules().Auth.Close()
	up.Cluster.Close()
}
