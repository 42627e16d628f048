package exchange

import (
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// A write on a backend that has lost etcd is given up after stuckAfter. A leader has ten seconds to renew its
	// Lease, and the apiserver would take longer than that to give up by itself. leaseStuckAfter leaves time for several tries.
	stuckAfter      = 4 * time.Second
	leaseStuckAfter = 2 * time.Second
	// These are how long the read of an etcdCheck may take.
	checkPatience      = 2 * time.Second
	leaseCheckPatience = 500 * time.Millisecond
)

// followSlowWrite gives up a write that waits for an etcd which its backend does not reach. That never applies to
// a backend that is merely stopping or drained, which finishes its requests.
func (x *exchange) followSlowWrite(now call.Age) {
	c, a, info := x.call, x.current, x.call.Grant.Request()
	var stuck bool
	switch {
	case !info.IsLease():
		stuck = x.checkWrite(now)
	case a.Backend.Comparable() && c.Up.Patchy(c.Started.Add(a.Opened)):
		// This needs no better backend, since none is. Each try may hang, so a leader needs as many as it can get.
		x.refuseAsUnknown(a.Backend, stream.Silent, reason.BackendSlow)
		return
	default:
		stuck = x.checkLease(now)
	}
	if stuck {
		x.refuseAsUnknown(a.Backend, stream.Silent, reason.BackendBehind)
		return
	}
	c.WakeAt(now + stuckPoll)
}

// checkWrite reports whether the write is stuck. It wants proof, since an end cancels whatever the apiserver has yet to do.
func (x *exchange) checkWrite(now call.Age) (stuck bool) {
	c, b := x.call, x.current.Backend
	due := max(x.current.Opened, b.LastStored().Sub(c.Started)) + stuckAfter
	// A silent backend may have run the write, and has until it is dead to say so.
	if b.Observed() >= healthcheck.Suspect || !c.InDoubt(x.refusals.detour(), b) {
		return false
	}
	if now < due-checkPatience {
		c.WakeAt(due - checkPatience)
		return false
	}
	check := &x.noteRefusal().etcd
	found := check.look(c, b, now, checkPatience)
	check.compareWithCache(c, b, now, checkPatience)
	if now < due {
		c.WakeAt(due)
		return false
	}
	// Probes need no right to the resource, and wait in no queue.
	return found == cutOff || found == unclear && b.Stalled() && !b.Excused()
}

// checkLease reports whether the write of a Lease is stuck. It wants proof of the opposite, since
// a needless end costs a leader one try, and a needless wait its leadership.
func (x *exchange) checkLease(now call.Age) (stuck bool) {
	c, b, d := x.call, x.current.Backend, x.refusals.detour()
	switch silent := b.Observed() >= healthcheck.Suspect; {
	case !c.InDoubt(d, b) && (!silent && b.Doubts().Avoided != reason.BackendBehind || !c.HasAlternative(d, b)):
		return false
	case silent:
		stuck = true
	default:
		found := x.noteRefusal().etcd.look(c, b, now, leaseCheckPatience)
		stuck = found != reachesEtcd && found != pending
	}
	if due := x.current.Opened + leaseStuckAfter; now < due {
		c.WakeAt(due)
		return false
	}
	return stuck
}

func (x *exchange) endEtcdCheck() {
	if x.refusals != nil {
		x.refusals.etcd.reset()
	}
}
