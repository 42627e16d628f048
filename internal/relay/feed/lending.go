package feed

import (
	"context"
	"strings"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/backend/pool"
	"github.com/kproxy/kproxy/internal/relay/cursors"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// beGauged lets the cluster's Judge compare the source with its peers. Versions mean nothing on a server that ignores them.
func (w *Watch) beGauged(b *cluster.Backend) {
	switch c := w.feed.call; {
	case w.gauge == nil && (w.honoured || w.resumable() == resumes) && c.Up.Refresher.Enabled():
		w.gauge = c.Up.Freshness.Join(w.api(), b, w.lender())
	case w.gauge != nil && w.gauge.WantsLender():
		if l := w.lender(); l.Merit != grant.NoMerit {
			w.gauge.Enlist(l)
		}
	}
}

func (w *Watch) lender() freshness.Lender {
	g := &w.feed.call.Grant
	l := freshness.Lender{Asker: w, Who: g.Who(), Merit: g.Merit(), Tenant: g.MayBeTenant(), Breadth: freshness.Everything}
	_, query := w.splitTarget()
	switch info := g.Request(); {
	case info.Name != "" || strings.Contains(query, "fieldSelector="):
		l.Breadth = freshness.SomeFields
	case info.Namespace != "":
		l.Breadth = freshness.OneNamespace
	}
	return l
}

// lendCursor reports false once the watch has ended.
func (w *Watch) lendCursor() (cursor cursors.Cursor, open bool) {
	w.feed.call.Do(func() { cursor, _ = w.cursor(w.feed.origin()) })
	return cursor, cursor.Watch != nil
}

// Scout implements freshness.Scout.
func (w *Watch) Scout(ctx context.Context, b, peer *cluster.Backend) uint64 {
	cursor, open := w.lendCursor()
	if !open {
		return 0
	}
	return w.feed.call.Up.Refresher.Scout(ctx, cursor, b, peer)
}

// Ask implements freshness.Asker.
func (w *Watch) Ask(ctx context.Context, b *cluster.Backend, version uint64) freshness.Answer {
	c := w.feed.call
	cursor, open := w.lendCursor()
	if !open {
		return freshness.Answer{Outcome: freshness.Unsent}
	}
	answer := c.Up.Refresher.Barrier(ctx, cursor, b, version)
	if answer.Outcome == freshness.Unsent && b == cursor.Backend {
		answer.Outcome = freshness.Denied // Its certificate has expired, as a rule.
	}
	if answer.Outcome == freshness.Denied {
		c.Do(c.Grant.LoseMerit)
	}
	return answer
}

// Lend implements cursors.Watch.
func (w *Watch) Lend(ctx context.Context, b *cluster.Backend, asksLeave bool) (stream.Request, pool.Via, bool) {
	return w.feed.call.Lend(ctx, b, asksLeave)
}

// Heard implements cursors.Watch.
func (w *Watch) Heard(status int, lane pool.Lane) { w.feed.call.Heard(status, lane) }
