package call

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/backend/pool"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

// shunTime is how long a connection keeps away from a backend that has failed it where a peer did not.
const shunTime = 10 * time.Second

type shunning struct {
	backend *cluster.Backend
	since   time.Time
}

// Trouble says why the request would be better off elsewhere than on b, which is in the given state, or returns "".
// A stream leaves a living backend only for one in a better state.
func (c *Call) Trouble(d Detour, b *cluster.Backend, state healthcheck.State) reason.Reason {
	if state == healthcheck.Healthy {
		return ""
	}
	// A backend that the next attempt would pass over is no better place.
	want := c.Want(d)
	if c.Up.Best(&want.Scope) >= min(state, healthcheck.Dead) || b.Excused() || b.Stalled() && !c.HasAlternative(d, b) {
		return ""
	}
	switch state {
	case healthcheck.Unready:
		return reason.BackendUnready
	case healthcheck.Suspect:
		return reason.BackendSuspect
	case healthcheck.Dead:
		return reason.BackendDead
	default:
		return reason.BackendDrained
	}
}

// Behind returns the call's age when b fell behind with its resource, if some other backend has not. The age may be negative.
func (c *Call) Behind(d Detour, b *cluster.Backend) (since Age, behind bool) {
	if !c.Up.Doubting() {
		return 0, false
	}
	api, scope := c.Grant.API(), c.Scope(d)
	began := b.Behind(api)
	return began.Sub(c.Started), !began.IsZero() && c.Up.HasFresher(b, &scope, api, (*cluster.Backend).Comparable)
}

// InDoubt is Behind for an ordinary request, which has more causes to leave than a watch that works.
func (c *Call) InDoubt(d Detour, b *cluster.Backend) bool {
	if _, behind := c.Behind(d, b); behind {
		return true
	}
	shunned := c.shunned()
	if !b.LostEtcd() && shunned != b {
		return false
	}
	scope := c.Scope(d)
	return c.Up.HasFresher(b, &scope, c.Grant.API(), func(peer *cluster.Backend) bool {
		return peer.State() == healthcheck.Healthy && !peer.LostEtcd() && peer != shunned
	})
}

// HasAlternative reports whether some healthy backend other than b could serve the request, and is not behind with it.
func (c *Call) HasAlternative(d Detour, b *cluster.Backend) bool {
	scope := c.Scope(d)
	return c.Up.HasFresher(b, &scope, c.Grant.API(), func(b *cluster.Backend) bool { return b.State() == healthcheck.Healthy })
}

// HasOther reports whether some backend other than b, in a state no worse than worst, could serve the request or may in a moment.
func (c *Call) HasOther(d Detour, b *cluster.Backend, worst healthcheck.State) bool {
	d.Refusers = append(slices.Clone(d.Refusers), b)
	scope := c.Scope(d)
	return c.Up.Best(&scope) <= worst || c.Up.Examines(&scope, worst)
}

// refuseLaggards adds to want the backends that are behind with the request's resource, unless all are.
func (c *Call) refuseLaggards(d Detour, want *cluster.Want) {
	for _, b := range c.Up.Backends() {
		if _, behind := c.Behind(d, b); behind {
			want.Refusers = append(slices.Clone(want.Refusers), b)
		}
	}
}

func (c *Call) avoids(b *cluster.Backend) bool {
	return c.shunned() == b || b.Doubts().Avoided != "" || !b.Behind(c.Grant.API()).IsZero()
}

func (c *Call) shunned() *cluster.Backend {
	s := c.client.shunning.Load()
	if s == nil {
		return nil
	}
	if time.Since(s.since) >= shunTime {
		c.client.shunning.CompareAndSwap(s, nil)
		return nil
	}
	return s.backend
}

// Blame notes that b has answered the request with an error, and a peer has not. Its connection keeps away from b for a while.
func (c *Call) Blame(b *cluster.Backend) {
	c.client.shunning.Store(&shunning{b, time.Now()})
	c.Up.Freshness.Failed(b, c.Grant.Who())
}

// Suspect has b compared with its peers, for being slow with the request or failing it.
func (c *Call) Suspect(b *cluster.Backend) { c.Up.Freshness.Suspect(b, c.Grant.API()) }

// Compare is Suspect with the request's own credentials, which are there even if no watch has any to lend.
// If b fails, the connection keeps away from it, and the Driver is woken.
func (c *Call) Compare(b *cluster.Backend) {
	info := c.Grant.Request()
	if c.shunned() == b || !info.IsResource || c.Extension {
		return
	}
	target := questionTarget(&info)
	ask := func(ctx context.Context, b *cluster.Backend, _ uint64) freshness.Answer {
		return c.Up.Refresher.Get(ctx, c, b, target)
	}
	c.Up.Freshness.Compare(b, info.API(), freshness.AskFunc(ask), func() {
		c.client.shunning.Store(&shunning{b, time.Now()})
		c.Wake()
	})
}

// Heard implements cursors.Lender. It takes the call's lock.
func (c *Call) Heard(status int, lane pool.Lane) { c.Do(func() { c.Grant.Heard(status, lane) }) }

// noteAnswer leaves out what a pod or an extension server may have said.
func (a *Attempt) noteAnswer(status int) {
	c := a.call
	if c.Proxied || c.Extension && status >= http.StatusInternalServerError {
		return
	}
	now := c.Now()
	a.Backend.Answered(c.Kind, status, now-a.Opened)
	if c.stores && status/100 == 2 {
		a.Backend.Stored(c.Started.Add(now), now-a.Opened)
	}
}
