package feed

import (
	"slices"
	"time"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/pool"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
)

const (
	// shortLife is the age below which the end of a source earns the next one a delay.
	shortLife = 3 * time.Second
	// maxTests bounds the tests of its server that one move makes, and testPoll is how often it looks for their answer.
	maxTests = 4
	testPoll = 50 * time.Millisecond
	// A feed that has had an event within busySpan leaves at the first doubt, and passes the others in the queue.
	// They wait until the doubt has lasted.
	busySpan = 30 * time.Second
)

// move is one replacement of a feed's source, from its cause to its end.
type move struct {
	search *call.Search
	detour call.Detour
	trial  leg // has an attempt only while trying
	// endAt is when a feed that cannot leave a stale backend has its turn to end, or 0.
	endAt call.Age
	tests int
	// heard is when a replayer's trial last brought bytes.
	heard call.Age
	// diverged means that a backend seemed to belong to another cluster.
	diverged bool
	// optional marks a move for balance until its one try has been made.
	optional bool
	// fartherBack means that the trial is being refused only to make way for one that reads more.
	fartherBack bool
}

// prepareMove has the effects of entering leaving, seeking or parked.
func (f *feed) prepareMove(from phase, e event) {
	switch e.kind {
	case refused:
		f.dropTrial()
		f.pump(nil)
	case told:
		f.beginMove(e.why)
		// A backend may retire every connection, and so also the one that this move leads to.
		if e.why == reason.ConnectionRetired {
			f.countLife()
			f.delayAfterShortLives()
		}
	default:
		if from != parked {
			f.countLife()
			f.dropSource()
		}
		if e.why != reason.VersionExpired {
			f.expiry = nil // Those that refused the position may have been replaced since, along with etcd.
		}
		f.beginMove(e.why)
		f.delayAfterShortLives()
		if e.why == reason.BackendEnded {
			f.codec.doubt()
		}
	}
}

func (f *feed) countLife() {
	f.shortLives = min(f.shortLives+1, 16)
	if f.call.Now()-f.source.Opened >= shortLife {
		f.shortLives = 0
	}
}

func (f *feed) delayAfterShortLives() {
	if f.shortLives > 2 {
		f.move.search.NotBefore = f.call.Now() + f.call.Up.Backoff(int(f.shortLives))
	}
}

// dropSource also drops whatever part of a record it held.
func (f *feed) dropSource() {
	if f.source.Attempt != nil {
		f.codec.left(f.source.Backend)
		f.source.Dismiss()
		f.source.release(f.call.Budget())
	}
}

func (f *feed) beginMove(why reason.Reason) {
	f.endMove()
	f.move = &move{search: f.call.NewSearch(why, f.origin(), f.call.Now()), detour: call.Detour{NoFallback: why == reason.PolicyChanged}}
	f.move.search.Pace = call.AsMove
	if f.busy(f.call.Now()) {
		f.move.search.Pace = call.AsBusyMove
	}
	f.move.search.Unhurried = f.source.Attempt != nil && (why == reason.PolicyChanged || why == reason.ConnectionRetired)
	if f.replays {
		f.beginReplay(why)
	}
}

func (f *feed) endMove() {
	if m := f.move; m != nil {
		m.trial.Drop()
		m.trial.release(f.call.Budget())
		m.search.Stop()
		f.move = nil
	}
}

// cause says why the source should be left although it works, or returns "".
func (f *feed) cause(now call.Age) reason.Reason {
	a := f.source.Attempt
	switch why := f.call.Trouble(call.Detour{}, a.Backend, a.Backend.State()); {
	case why != "":
		return why
	case a.Silent():
		return reason.ConnectionSilent
	case !f.replays && f.awaitLag(now):
		return reason.BackendBehind
	case a.Unwanted() && a.Lane != pool.Anonymous: // An anonymous watch would retire the next connection too.
		return reason.ConnectionRetired
	case a.Misplaced():
		return reason.PolicyChanged
	case f.move != nil && f.move.optional && f.move.search.Began+f.call.Up.Settings().Patience.SuspectAfter > now:
		return reason.Rebalanced
	}
	return ""
}

// noteNews follows whatever a client acts on, which a bookmark is not.
func (f *feed) noteNews() { f.busyUntil = uint16((f.lastEvent + busySpan) / time.Second) }

func (f *feed) busy(now call.Age) bool {
	left := time.Duration(f.busyUntil-uint16(now/time.Second)) * time.Second
	return left > 0 && left <= busySpan
}

// awaitLag reports whether it is time to leave a backend that has fallen behind. If that time is yet to come, the feed is woken then.
func (f *feed) awaitLag(now call.Age) bool {
	due, behind := f.call.Behind(call.Detour{}, f.source.Backend)
	if !f.busy(now) {
		due += f.call.Up.Settings().Patience.SuspectAfter
	}
	if behind && now < due {
		f.call.WakeAt(due)
	}
	return behind && now >= due
}

// MoveTo implements call.Driver. The feed gets one try, and stays where it is if that fails.
func (f *feed) MoveTo(b *cluster.Backend) bool {
	c, now := f.call, f.call.Now()
	scope := c.Scope(call.Detour{})
	if f.phase != live || f.replays || c.Queued > 0 || f.source.Lane == pool.Anonymous || !scope.Prefers(b) || !f.codec.movable() ||
		slices.Contains(f.expiry.refusersOf(f.codec.position()), b) || f.timeout > 0 && f.timeout-now < shortLife {
		return false
	}
	f.apply(event{told, reason.Rebalanced})
	f.move.optional = true
	f.move.detour.Refusers = slices.DeleteFunc(slices.Clone(c.Up.Backends()), func(other *cluster.Backend) bool { return other == b })
	f.run(event{})
	return true
}

func (f *feed) stepWithSource(now call.Age) event {
	if f.source.ended != "" {
		f.pump(nil)
		if f.replays && f.source.ended == reason.BackendEnded {
			return f.stepAfterCleanEnd(now)
		}
		return event{sourceEnded, f.source.ended}
	}
	changes, why := f.call.Up.Changes(), f.cause(now)
	switch {
	case why == "":
		// The mover passes over a healthy backend, although one of the policy's own may become usable.
		if !f.source.Backend.Within(f.call.Grant.Subset()) {
			f.call.WakeAtChange(changes)
		}
		return event{kind: causeGone}
	case f.phase == live:
		return event{told, why}
	}
	// An apiserver that has lost etcd keeps its watches open and silent. Better an end than that. Its logs still flow.
	stale := !f.replays && (why == reason.BackendUnready || why == reason.BackendDrained || why == reason.BackendBehind)
	if s := f.move.search; s.Why != why || stale && f.call.Started.Add(s.Began).Before(f.source.Backend.Since()) {
		f.beginMove(why)
	}
	s, patience, resumable := f.move.search, f.call.Up.Settings().Patience, f.codec.resumable()
	limit := patience.DeadAfter
	if resumable == never && why != reason.BackendBehind {
		limit = patience.SuspectAfter
	}
	if stale && s.Overdue(now, limit) {
		return f.endInTurn(now, why)
	}
	var e event
	if resumable >= untested {
		e = f.openTrial(now)
	} else {
		s.Postpone(s.NotBefore)
	}
	if stale {
		f.call.WakeAt(s.Due(limit))
	}
	return e
}

func (f *feed) endInTurn(now call.Age, why reason.Reason) event {
	m := f.move
	m.search.Stop() // A place that it got now would be lost to the others.
	if m.endAt == 0 {
		m.endAt = now + f.call.Up.ReserveEnd()
	}
	if now >= m.endAt {
		return event{givenUp, why}
	}
	f.call.WakeAt(m.endAt)
	return event{}
}

func (f *feed) stepSeeking(now call.Age) event {
	s, limit := f.move.search, f.call.Up.Settings().Patience.DeadAfter
	switch {
	case !f.mayResume(s.Why):
		return event{givenUp, s.Why}
	case s.Overdue(now, limit):
		return event{givenUp, reason.NoBackend}
	}
	e := f.openTrial(now)
	f.call.WakeAt(s.Due(limit))
	return e
}

// openTrial opens the stream anew from its position, once the grant and the search allow that.
func (f *feed) openTrial(now call.Age) event {
	m, s := f.move, f.move.search
	if now < s.NotBefore {
		f.call.WakeAt(s.NotBefore)
		return event{}
	}
	allowed, refusal := f.call.Renew(now)
	switch {
	case refusal.Refuses():
		return f.turnAway(refusal)
	case !allowed:
		return event{}
	case f.codec.resumable() == untested:
		return f.awaitTest(now)
	}
	var left time.Duration
	if f.timeout > 0 {
		left = max(f.timeout-now, 1)
	}
	position := f.codec.position()
	a, found := s.Step(now, m.detour, f.expiry.refusersOf(position), call.Outline{Target: f.codec.target(left), Length: -1})
	switch {
	case a != nil:
		m.trial = leg{Attempt: a, from: position}
		return event{kind: opened}
	case found != call.Exhausted:
	case f.phase == seeking:
		return event{givenUp, reason.VersionExpired}
	default:
		f.awaitFresherPosition(now)
	}
	return event{}
}

// awaitFresherPosition is for a source that works, while every other backend finds its position too old.
// Records or the refresher may yet bring one that is taken. Until then, looking sends nothing.
func (f *feed) awaitFresherPosition(now call.Age) {
	s, pause := f.move.search, call.RefusedPause
	if now < s.Began+call.RefusedPause {
		pause = time.Second / 2
		f.codec.doubt()
	}
	s.Postpone(now + pause)
	f.call.WakeAt(s.NotBefore)
}

func (f *feed) awaitTest(now call.Age) event {
	m, want := f.move, f.call.Want(f.move.detour)
	m.search.Postpone(now + testPoll)
	switch {
	case m.tests < maxTests:
		started := f.codec.startTest(f.call.Up.Pick(&want, f.call.Started.Add(now)))
		if started {
			m.tests++
		}
	case !f.codec.underTest():
		m.tests = 0
		return f.turnAway(grant.Refusal{Reason: reason.VersionIgnored})
	}
	f.call.WakeAt(m.search.NotBefore)
	return event{}
}

// turnAway deals with a caller who may make no further attempt. A source goes on, unless the caller has been shut out.
func (f *feed) turnAway(r grant.Refusal) event {
	switch {
	case r.Final:
		return event{stopped, r.Reason}
	case f.source.Attempt == nil:
		return event{givenUp, r.Reason}
	}
	f.move.detour.Refusers, f.move.detour.Homeward, f.move.optional = nil, false, false
	f.move.search.Postpone(f.call.Now() + call.RefusedPause)
	f.call.WakeAt(f.move.search.NotBefore)
	return event{kind: refused}
}

// reportGivingUp counts and logs the end of a feed that kproxy would rather have moved.
func (f *feed) reportGivingUp(why reason.Reason) {
	c, from, trigger := f.call, f.origin(), why
	if f.move != nil && f.source.ended == "" {
		trigger = f.move.search.Why
	}
	f.report(trigger, reason.Ended, from, "")
	what := "ended a watch"
	if f.replays {
		what = "reset a log"
	}
	c.Up.EndedLog.Do(func() {
		c.Up.Log.Info(what+" that could not be moved; the metrics count any others of the next 10 s",
			"backend", from.Address, "resource", c.Grant.API().Resource, "trigger", trigger, "reason", why)
	})
}
