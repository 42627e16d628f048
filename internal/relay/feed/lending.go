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

// Ask implements freshness.Asker.
func (w *Watch) Ask(ctx context.Context, b *cluster.Backend, version uint64) freshness.Answer {
	return w.lendFor(b, func(c cursors.Cursor) freshness.Answer { return w.feed.call.Up.Refresher.Barrier(ctx, c, b, version) })
}

// Scout implements freshness.Scout.
func (w *Watch) Scout(ctx context.Context, b, peer *cluster.Backend) freshness.Answer {
	return w.lendFor(b, func(c cursors.Cursor) freshness.Answer { return w.feed.call.Up.Refresher.Scout(ctx, c, b, peer) })
}

// lendFor has a question put to b in the watch's name, and notes a refusal.
func (w *Watch) lendFor(b *cluster.Backend, question func(cursors.Cursor) freshness.Answer) freshness.Answer {
	c := w.feed.call
	var cursor cursors.Cursor
	c.Do(func() { cursor, _ = w.cursor(w.feed.origin()) })
	if cursor.Watch == nil {
		return freshness.Answer{Outcome: freshness.Unsent}
	}
	answer := question(cursor)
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
