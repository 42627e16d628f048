package feed

import (
	"net/http"
	"slices"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube/logs"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// maxOpeningTries bounds the attempts at one second leg, and maxReopenings the changes of backend.
	maxOpeningTries, maxReopenings = 3, 2
	// A 200 that took lateHead, and has bytes within withHead behind it, seems to have waited for them.
	lateHead, withHead = 500 * time.Millisecond, 10 * time.Millisecond
	// troublePoll is how often an opening looks for a backend once its patience has run out.
	troublePoll = 250 * time.Millisecond
)

// openingPhase is where a logOpening stands.
type openingPhase uint8

const (
	// stamping opens the stamped log on the backend that has the plain one.
	stamping openingPhase = iota
	// reopening follows a backend that has not given it, and opens the plain log on another.
	reopening
	// comparing has both heads.
	comparing
)

// logOpening drives a log that has been opened as its client asked. It opens it once more with stamps, and holds the first
// bytes of both back, without credit. The stamped one becomes the source only if it is proved to be the same log.
//
// The client's 200 waits for the second. Either answer is then one that its request could have got. It implements call.Driver.
type logOpening struct {
	call.Passive
	log   *Log
	call  *call.Call
	phase openingPhase
	// second is the stamped log, or while reopening the next plain one.
	plain, second leg
	// head is the client's. It waits for the proof unless the log is empty, so that the opening can still begin again.
	head     stream.Fields
	headSent bool
	// asked is when the request was sent that got it.
	asked call.Age
	// headAwaitedLine means that any later request has missed a line which the client has been waiting for.
	headAwaitedLine bool

	// search opens the second leg, and is nil while comparing.
	search            *call.Search
	tries, reopenings int
	// due ends the wait for the second leg's head, and later that for the proof. It is 0 while both logs are empty.
	due call.Age
}

func (l *Log) open(a *call.Attempt, head stream.Fields) {
	o := &logOpening{log: l, call: l.feed.call, plain: leg{Attempt: a, accepted: l.feed.call.Now()}, head: head, asked: a.Opened}
	o.begin(stamping)
	o.call.HandOver(o)
	o.Wake()
}

// begin starts the search for a new second leg.
func (o *logOpening) begin(phase openingPhase) {
	now := o.call.Now()
	o.search.Stop()
	o.second.Drop()
	o.second.release(o.call.Budget())
	o.phase, o.search, o.tries, o.due = phase, o.call.NewSearch("", nil, now), 0, now+o.patience()
	o.search.Pace = call.Unpaced
}

func (o *logOpening) patience() call.Age { return 2 * o.call.Up.Settings().Patience.SuspectAfter }

// Wake implements call.Driver. It does whatever is due.
func (o *logOpening) Wake() {
	now := o.call.Now()
	switch {
	case o.plain.ended == reason.BackendEnded && o.log.tracker.Request().Satisfied(o.plain.held.Len()):
		o.passAsIs() // It is whole, and so will never have to move.
	case o.phase == comparing:
		o.compare(now)
	case now < o.due && o.tendSecond(now):
		o.call.WakeAt(o.due)
	case o.phase == stamping && o.mayReopen(now):
		o.reopen(now)
	case o.mayBeginLater(now) && (o.tries < maxOpeningTries || o.plain.Backend.Observed() != healthcheck.Healthy || o.plain.broke()):
		// No other backend is at hand. A stall may yet pass, and to give up now would cost the log its moves for good.
		o.due = max(o.due, now+troublePoll)
		o.tendSecond(now)
		o.call.WakeAt(now + troublePoll)
	default:
		o.passAsIs()
	}
}

func (o *logOpening) mayReopen(now call.Age) bool {
	return !o.headSent && o.reopenings < maxReopenings && o.mayBeginLater(now) && o.call.HasAlternative(call.Detour{}, o.plain.Backend)
}

// reopen is for a backend that may have just failed, which a log without stamps could never leave.
func (o *logOpening) reopen(now call.Age) {
	o.reopenings++
	o.begin(reopening)
	o.call.WakeAt(now)
}

// mayBeginLater reports whether an answer that begins at the given time may stand in for the first.
func (o *logOpening) mayBeginLater(at call.Age) bool {
	return !o.headAwaitedLine && at-o.asked < o.call.Up.Settings().Patience.DeadAfter
}

// noteFirstBytes looks for a 200 that was kept back until a new line came, as a virtual kubelet's may be.
func (o *logOpening) noteFirstBytes(now call.Age) {
	late := o.plain.accepted-o.plain.Opened >= lateHead && now-o.plain.accepted < withHead
	o.headAwaitedLine = late && o.log.tracker.Request().OnlyNew()
}

// tendSecond sees to it that the second leg is being opened, and reports false if it will not be.
func (o *logOpening) tendSecond(now call.Age) bool {
	switch {
	case o.second.Attempt != nil:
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
	refusers := slices.DeleteFunc(slices.Clone(o.call.Up.Backends()), func(b *cluster.Backend) bool { return b == o.plain.Backend })
	target := o.log.tracker.Request().Stamped()
	if o.phase == reopening {
		refusers, target = []*cluster.Backend{o.plain.Backend}, o.call.Grant.Target
	}
	a, found := o.search.Step(now, call.Detour{Refusers: refusers}, nil, call.Outline{Target: target, Length: -1})
	o.second.Attempt = a
	return found != call.Nothing
}

// retrySecond follows an attempt that has got no 200.
func (o *logOpening) retrySecond() {
	o.search.FailedAt(o.second.Backend)
	o.second.Drop()
	o.second = leg{}
	o.tries++
}

func (o *logOpening) compare(now call.Age) {
	opening := logs.Opening{Plain: o.plain.held.Bytes(), Stamped: o.second.held.Bytes(), MayBeginLater: o.mayBeginLater(o.second.accepted)}
	if o.due == 0 && len(opening.Plain)+len(opening.Stamped) > 0 {
		o.due = now + o.patience()
	}
	switch verdict := o.log.tracker.Request().Compare(opening, o.call.Started.Add(now)); {
	case verdict == logs.Proved:
		o.handOver(&o.second)
	case (o.plain.broke() || o.second.broke() || o.due != 0 && now >= o.due && o.second.held.Len() == 0) && o.mayReopen(now):
		o.reopen(now)
	case verdict == logs.Unprovable, o.plain.endedEmpty(), o.second.endedEmpty(),
		o.plain.ended != "" && o.second.ended != "", o.due != 0 && now >= o.due:
		o.passAsIs()
	case o.due != 0:
		o.call.WakeAt(o.due)
	}
}

func (l *leg) broke() bool { return l.ended != "" && l.ended != reason.BackendEnded }

func (l *leg) endedEmpty() bool { return l.ended != "" && l.held.Len() == 0 }

func (o *logOpening) sendHead() {
	if !o.headSent {
		o.call.Front.SendHeaders(http.StatusOK, o.head, false)
		o.head, o.headSent = nil, true
	}
}

func (o *logOpening) passAsIs() {
	o.log.tracker.PassAsIs()
	o.handOver(&o.plain)
}

func (o *logOpening) handOver(chosen *leg) {
	o.sendHead()
	source := *chosen
	*chosen = leg{}
	o.Release()
	o.log.feed.startFrom(source)
}

// Head implements call.Driver. Only the second leg has yet to get one.
func (o *logOpening) Head(_ *call.Attempt, status int, fields stream.Fields, end bool) {
	switch {
	case worthRetrying(status):
		o.retrySecond()
	case status != http.StatusOK || fields.Get("content-encoding") != "":
		o.passAsIs()
		return
	case o.phase == reopening:
		o.plain.Dismiss()
		o.plain.release(o.call.Budget())
		o.plain, o.second = o.second, leg{}
		o.plain.accepted = o.call.Now()
		o.plain.receive(0, end)
		o.begin(stamping)
	default:
		o.second.accepted = o.call.Now()
		o.second.receive(0, end)
		o.search.Stop()
		o.phase, o.search, o.due = comparing, nil, 0
		if o.plain.held.Len() == 0 {
			o.sendHead()
		}
	}
	o.Wake()
}

func (o *logOpening) legOf(a *call.Attempt) *leg {
	if a == o.plain.Attempt {
		return &o.plain
	}
	return &o.second
}

// Body implements call.Driver.
func (o *logOpening) Body(a *call.Attempt, p []byte, end bool) {
	l := o.legOf(a)
	if l == &o.plain && l.held.Len() == 0 && len(p) > 0 {
		o.noteFirstBytes(o.call.Now())
	}
	l.receive(len(p), end)
	l.held.Append(o.call.Budget(), p)
	o.Wake()
}

// Trailers implements call.Driver.
func (o *logOpening) Trailers(a *call.Attempt, _ stream.Fields) { o.Body(a, nil, true) }

// Broke implements call.Driver.
func (o *logOpening) Broke(a *call.Attempt, cause stream.Cause) {
	switch l := o.legOf(a); {
	case l == &o.second && o.phase != comparing:
		o.retrySecond()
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
	o.second.Drop()
	o.second.release(o.call.Budget())
	o.plain.Dismiss()
	o.plain.release(o.call.Budget())
}

// Usage implements call.Driver.
func (o *logOpening) Usage() call.Usage {
	u := call.Usage{Held: o.plain.held.Charged() + o.second.held.Charged()}
	if o.plain.Attempt != nil {
		u.Backend = o.plain.Backend
	}
	return u
}
