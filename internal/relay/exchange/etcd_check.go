package exchange

import (
	"time"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/relay/call"
)

// checkGap is the pause between the end of one read of an etcdCheck and the next.
const checkGap = time.Second

// finding is what an etcdCheck knows of a backend's way to etcd.
type finding uint8

const (
	// pending has a read under way that still has time.
	pending finding = iota
	reachesEtcd
	// cutOff leaves a read of etcd unanswered, and answers the same read from its cache.
	cutOff
	// unclear has refused or failed the read, or keeps all of this caller's requests waiting.
	unclear
)

// etcdCheck finds out whether etcd is what a slow write waits for. A doubt about its backend does not show that:
// an apiserver with a stuck cache, or one that has failed some other request, completes its writes.
//
// The check reads the write's resource on the same backend and as the same user, so that the read takes the same
// connection to etcd and the same queue in priority and fairness. It passes no admission webhook.
type etcdCheck struct {
	read, cached *call.Question
}

// look sends whichever question is due, and gives a read the time that patience says. The exchange is woken when the finding may change.
func (e *etcdCheck) look(c *call.Call, b *cluster.Backend, now call.Age, patience time.Duration) finding {
	if e.read == nil || e.mayRepeat(now) {
		e.reset()
		e.read = c.Ask(b, false, now)
	}
	switch due := e.read.Asked + patience; {
	case e.read.Outcome == freshness.Yes:
		return reachesEtcd
	case !e.read.Open:
		return unclear
	case now < due:
		c.WakeAt(due)
		return pending
	case e.cached != nil && e.cached.Outcome == freshness.Yes && e.cached.Ended-e.cached.Asked <= patience/4:
		// A later answer may only mean that the caller's queue has begun to move.
		return cutOff
	}
	return unclear
}

// compareWithCache follows a read that has used half of its patience with one that needs no etcd.
func (e *etcdCheck) compareWithCache(c *call.Call, b *cluster.Backend, now call.Age, patience time.Duration) {
	switch due := e.read.Asked + patience/2; {
	case !e.read.Open || e.cached != nil:
	case now < due:
		c.WakeAt(due)
	default:
		e.cached = c.Ask(b, true, now)
	}
}

func (e *etcdCheck) mayRepeat(now call.Age) bool {
	return !e.read.Open && e.read.Outcome != freshness.Denied && now >= e.read.Ended+checkGap
}

func (e *etcdCheck) reset() {
	e.read.Stop()
	e.cached.Stop()
	*e = etcdCheck{}
}
