package call

import (
	"context"
	"net/url"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/wire/panics"
)

// Question is a GET of one object of the request's resource, which kproxy sends in the caller's name. The call's lock guards it.
type Question struct {
	Asked Age
	// Ended and Outcome are set once Open is false.
	Ended   Age
	Outcome freshness.Outcome
	Open    bool

	cancel context.CancelFunc
}

// Ask sends a Question to b, and wakes the Driver when it has ended. Only etcd can answer it, unless fromCache is set.
// Stop must follow.
func (c *Call) Ask(b *cluster.Backend, fromCache bool, now Age) *Question {
	info, rules := c.Grant.Request(), c.Up.Rules()
	if !info.IsResource || !rules.Resume || !rules.KeepMovable {
		return &Question{Asked: now, Ended: now, Outcome: freshness.Unsent, cancel: func() {}}
	}
	target := questionTarget(&info)
	if fromCache {
		target += "?resourceVersion=0"
	}
	ctx, cancel := context.WithCancel(c.client.relay.ctx)
	q := &Question{Asked: now, Open: true, cancel: cancel}
	c.client.heads.Charge(questionCost)
	c.client.relay.running.Go(func() {
		defer panics.Catch(c.onPanic)
		defer c.client.heads.Charge(-questionCost)
		answer := c.Up.Refresher.Get(ctx, c, b, target)
		c.Do(func() {
			q.Open, q.Ended, q.Outcome = false, c.Now(), answer.Outcome
			c.driver.Wake()
		})
	})
	return q
}

// Stop cancels the question if it is open. It takes nil.
func (q *Question) Stop() {
	if q != nil {
		q.cancel()
	}
}

// questionTarget names an object that does not exist, since one that does is better left unread.
// A Lease is the exception, because the right to one is often for a single name.
func questionTarget(info *kube.Request) string {
	name := "kproxy-probe"
	if info.IsLease() && info.Name != "" {
		name = info.Name
	}
	return info.CollectionPath() + "/" + url.PathEscape(name)
}
