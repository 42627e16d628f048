package feed

import (
	"net/http"
	"slices"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube/logs"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// maxOpeningTries bounds the attempts at the stamped log.
const maxOpeningTries = 3

// logOpening drives a log that has been opened as its client asked. It opens it once more with stamps, and holds the first
// bytes of both back, without credit. The stamped one becomes the source only if it is proved to be the same log.
//
// The client's 200 waits for the second. Either answer is then one that its request could have got. It implements call.Driver.
type logOpening struct {
	call.Passive
	log            *Log
	call           *call.Call
	plain, stamped leg
	// head is the client's, until it has been sent.
	head stream.Fields

	// search opens the stamped log, and is nil once the head has been sent.
	search *call.Search
	tries  int
	// due ends the wait for the stamped log's head, and later that for the proof. It is 0 while both logs are empty.
	due call.Age
}

func (l *Log) open(a *call.Attempt, head stream.Fields) {
	c, now := l.feed.call, l.feed.call.Now()
	o := &logOpening{log: l, call: c, plain: leg{Attempt: a}, head: head, search: c.NewSearch("", nil, now)}
	o.search.Pace, o.due = call.Unpaced, now+o.patience()
	c.HandOver(o)
	o.Wake()
}

func (o *logOpening) patience() call.Age { return 2 * o.call.Up.Settings().Patience.SuspectAfter }

// Wake implements call.Driver. It does whatever is due.
func (o *logOpening) Wake() {
	now := o.call.Now()
	switch {
	case o.plain.ended == reason.BackendEnded && o.log.tracker.Request().Satisfied(o.plain.held.Len()):
		o.passAsIs() // It is whole, and so will never have to move.
	case o.search == nil:
		o.compare(now)
	case now < o.due && o.tendStamped(now):
		o.call.WakeAt(o.due)
	default:
		o.passAsIs()
	}
}

// tendStamped sees to it that the stamped log is being opened, and reports false if it will not be.
func (o *logOpening) tendStamped(now call.Age) bool {
	switch {
	case o.stamped.Attempt != nil:
		return true
	case o.tries == maxOpeningTries:
		return false
	case now < o.search.NotBefore:
		o.call.WakeAt(o.search.NotBefore)
		return true
	}
	allowed, refusal := o.call.Renew(now)
	if !allowed {
		return !refusal.Refuses()
	}
	// On two backends, a log that is still empty would depend on both.
	others := slices.DeleteFunc(slices.Clone(o.call.Up.Backends()), func(b *cluster.Backend) bool { return b == o.plain.Backend })
	a, found := o.search.Step(now, call.Detour{Refusers: others}, nil, call.Outline{Target: o.log.tracker.Request().Stamped(), Length: -1})
	o.stamped.Attempt = a
	return found != call.Nothing
}

// retryStamped follows an attempt that has got no 200.
func (o *logOpening) retryStamped() {
	o.search.FailedAt(o.stamped.Backend)
	o.stamped.Drop()
	o.stamped = leg{}
	o.tries++
}

func (o *logOpening) compare(now call.Age) {
	opening := logs.Opening{
		Plain: o.plain.held.Bytes(), Stamped: o.stamped.held.Bytes(),
		// A virtual kubelet may keep its 200 back until the first line, which the stamped log would then miss.
		MayBeginLater: o.stamped.accepted-o.plain.Opened < o.call.Up.Settings().Patience.DeadAfter,
	}
	if o.due == 0 && len(opening.Plain)+len(opening.Stamped) > 0 {
		o.due = now + o.patience()
	}
	switch verdict := o.log.tracker.Request().Compare(opening, o.call.Started.Add(now)); {
	case verdict == logs.Proved:
		o.handOver(&o.stamped)
	case verdict == logs.Unprovable, o.plain.endedEmpty(), o.stamped.endedEmpty(),
		o.plain.ended != "" && o.stamped.ended != "", o.due != 0 && now >= o.due:
		o.passAsIs()
	case o.due != 0:
		o.call.WakeAt(o.due)
	}
}

func (l *leg) endedEmpty() bool { return l.ended != "" && l.held.Len() == 0 }

func (o *logOpening) sendHead() {
	if o.search != nil {
		o.search.Stop()
		o.call.Front.SendHeaders(http.StatusOK, o.head, false)
		o.search, o.head, o.due = nil, nil, 0
	}
}

func (o *logOpening) passAsIs() {
	o.sendHead()
	o.log.tracker.PassAsIs()
	o.handOver(&o.plain)
}

func (o *logOpening) handOver(chosen *leg) {
	source := *chosen
	*chosen = leg{}
	o.Release()
	o.log.feed.startFrom(source)
}

// Head implements call.Driver. Only the stamped log has yet to get one.
func (o *logOpening) Head(_ *call.Attempt, status int, fields stream.Fields, end bool) {
	switch {
	case worthRetrying(status):
		o.retryStamped()
	case status != http.StatusOK || fields.Get("content-encoding") != "":
		o.passAsIs()
		return
	default:
		o.stamped.accepted = o.call.Now()
		o.stamped.receive(0, end)
		o.sendHead()
	}
	o.Wake()
}

func (o *logOpening) legOf(a *call.Attempt) *leg {
	if a == o.plain.Attempt {
		return &o.plain
	}
	return &o.stamped
}

// Body implements call.Driver.
func (o *logOpening) Body(a *call.Attempt, p []byte, end bool) {
	l := o.legOf(a)
	l.receive(len(p), end)
	l.held.Append(o.call.Budget(), p)
	o.Wake()
}

// Trailers implements call.Driver.
func (o *logOpening) Trailers(a *call.Attempt, _ stream.Fields) { o.Body(a, nil, true) }

// Broke implements call.Driver.
func (o *logOpening) Broke(a *call.Attempt, cause stream.Cause) {
	switch l := o.legOf(a); {
	case l == &o.stamped && o.search != nil:
		o.retryStamped()
	case l.ended == "":
		l.ended = call.ReasonFor(cause)
	}
	o.Wake()
}

// End implements call.Driver.
func (o *logOpening) End(why reason.Reason) bool {
	o.sendHead()
	o.call.Front.Reset()
	o.call.Finish(why)
	return true
}

// Release implements call.Driver.
func (o *logOpening) Release() {
	o.search.Stop()
	o.stamped.Drop()
	o.stamped.release(o.call.Budget())
	o.plain.Dismiss()
	o.plain.release(o.call.Budget())
}

// Usage implements call.Driver.
func (o *logOpening) Usage() call.Usage {
	u := call.Usage{Held: o.plain.held.Charged() + o.stamped.held.Charged()}
	if o.plain.Attempt != nil {
		u.Backend = o.plain.Backend
	}
	return u
}
