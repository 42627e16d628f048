package call

import (
	"net/http"
	"slices"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/admit/source"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/pool"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

// RefusedPause spaces the tries to replace an attempt that still works, once its caller has been refused.
const RefusedPause = 30 * time.Second

// roundsBeforeFallback are about half a second of refusals by a policy's own backends.
const roundsBeforeFallback = 7

// unvouchedAtOnce is how many of one connection's requests without a proven credential go ahead without a queue.
const unvouchedAtOnce = 4

// Pace says at which of its backend's gates an attempt queues.
type Pace uint8

const (
	// AsResend is for a read that may have run elsewhere, and AsMove for a stream that continues.
	AsResend Pace = iota
	AsMove
	// AsBusyMove is for such a stream if it has lately had an event.
	AsBusyMove
	// Unpaced is for a request that no backend has run, and which so adds no load to any.
	Unpaced
	// AsBacklog is for such a request if it is Backlogged.
	AsBacklog
)

// Backlogged reports whether the attempt that Renew has just allowed has no proven credential, and is one of many.
func (c *Call) Backlogged() bool {
	return c.client.unvouched.Load() >= unvouchedAtOnce && c.Grant.Lane() >= pool.Unproven
}

// Search looks for the backend of an attempt after the first.
type Search struct {
	Why  reason.Reason
	From *cluster.Backend // may be nil
	// Began moves forward by any time spent in a gate's queue, which is no backend's fault.
	Began Age
	// NotBefore is the earliest time for the next attempt.
	NotBefore Age
	Pace      Pace
	// Unhurried means that a sound attempt serves the client meanwhile, so the pauses between rounds may grow long.
	Unhurried bool

	call   *Call
	tried  []*cluster.Backend // in this round
	rounds int
	queued place
	waited time.Duration // in queues that it has left
	crowd  int           // the most moves that it has seen queued
}

// NewSearch begins a search that is paced AsResend. Stop must follow.
func (c *Call) NewSearch(why reason.Reason, from *cluster.Backend, now Age) *Search {
	s := &Search{Why: why, From: from, Began: now, call: c}
	s.FailedAt(from)
	return s
}

// Stop gives up the search's place at a gate. It takes nil.
func (s *Search) Stop() {
	if s != nil {
		s.Postpone(0)
	}
}

// FailedAt puts b, which may be nil, behind the backends that have not been tried in this round.
func (s *Search) FailedAt(b *cluster.Backend) {
	if b != nil && !slices.Contains(s.tried, b) {
		s.tried = append(s.tried, b)
	}
}

// Forgive lets every backend be tried as if it were the first.
func (s *Search) Forgive() { s.tried = nil }

// Postpone leaves any queue, and allows no attempt before until.
func (s *Search) Postpone(until Age) {
	if s.Queued() {
		s.queued.turn.Leave()
		s.dequeue(s.call.Now())
	}
	s.NotBefore = until
}

// RefuseIfSwamped ends a backlogged request whose connection has been sent away, if a flood of others waits behind it.
// The apiserver would not have taken it either, since it takes no request after its GOAWAY.
func (s *Search) RefuseIfSwamped() (refused bool) {
	const flood = 100
	c := s.call
	if s.Pace != AsBacklog || !s.Queued() || !c.client.Dismissed() || s.queued.at.Backlog.Waiting() < flood {
		return false
	}
	c.client.relay.gaveWay(c.client.claim(), reason.BacklogFull)
	c.Refuse(grant.Refusal{
		Status: http.StatusTooManyRequests, RetryAfter: 1, Reason: reason.BacklogFull,
		Problem: "too many requests without a good credential are waiting; authenticate, or send fewer at once",
	})
	return true
}

// Found is how one step of a search went.
type Found uint8

const (
	// Opened means that there is an attempt.
	Opened Found = iota
	// Later means that the Driver will be woken for another step.
	Later
	// Nothing means that no backend can take the request. The Driver will be woken if that may have changed.
	Nothing
	// Exhausted means that every backend that could be used is among the expired.
	Exhausted
)

// Step makes the attempt that Renew has just allowed, if a backend can be had now. expired have refused a watch's cursor.
func (s *Search) Step(now Age, d Detour, expired []*cluster.Backend, o Outline) (*Attempt, Found) {
	c, want := s.call, s.call.Want(d)
	if c.Watch && s.Why == reason.BackendBehind {
		c.refuseLaggards(d, &want)
	}
	// Its state is as good as any, so nothing else would keep the search from going back there.
	if s.Why == reason.BackendBehind || s.Why == reason.BackendSlow {
		if c.HasAlternative(d, s.From) {
			want.Refusers = append(slices.Clone(want.Refusers), s.From)
		} else if s.Why == reason.BackendSlow && s.rounds == 0 {
			s.tried, s.rounds = nil, 1
		}
	}
	b, turn, found := s.takeTurn(now, &want)
	if found == Nothing {
		want.Tried, want.Expired = s.tried, expired
		want.Widely = s.rounds >= roundsBeforeFallback && !s.Unhurried && c.Watch
		b, turn, found = s.choose(now, &want)
	}
	if b == nil {
		return nil, found
	}
	o.Why = s.Why
	a := c.Open(b, turn, o)
	if a == nil {
		s.FailedAt(b)
		c.WakeAt(now + c.Up.Backoff(s.rounds))
		return nil, Later
	}
	s.hurryIfLate(b, turn)
	return a, Opened
}

// takeTurn returns the place that the search has queued for, or Nothing if it has none that is still of use.
func (s *Search) takeTurn(now Age, want *cluster.Want) (*cluster.Backend, *source.Turn, Found) {
	q := s.queued
	if q.turn == nil {
		return nil, nil, Nothing
	}
	usable := q.at.State() <= min(s.call.Up.Best(&want.Scope), healthcheck.Suspect) && want.Allows(q.at)
	if usable && !q.turn.Granted() {
		return nil, nil, Later
	}
	s.dequeue(now)
	s.Began += now - q.since
	if !usable {
		q.turn.Leave()
		return nil, nil, Nothing
	}
	return q.at, q.turn, Opened
}

func (s *Search) pause() time.Duration {
	if s.Unhurried {
		return s.call.Up.BackoffUpTo(s.rounds-2, RefusedPause)
	}
	return s.call.Up.Backoff(s.rounds - 2)
}

func (s *Search) choose(now Age, want *cluster.Want) (*cluster.Backend, *source.Turn, Found) {
	c, changes := s.call, s.call.Up.Changes()
	b := c.Up.Pick(want, c.Started.Add(now))
	if b == nil {
		c.WakeAtChange(changes)
		scope := &want.Scope
		if len(want.Expired) > 0 && c.Up.Best(scope) < healthcheck.Dead && !c.Up.Holds(scope) && !c.Up.AwaitsHeaders(scope) {
			return nil, nil, Exhausted
		}
		return nil, nil, Nothing
	}
	if slices.Contains(s.tried, b) {
		// Everyone has had a try. The second round starts at once, since a retired connection is no cause to wait.
		s.tried = s.tried[:0]
		s.rounds++
		if s.rounds > 1 {
			s.NotBefore = now + s.pause()
			c.WakeAt(s.NotBefore)
			return nil, nil, Later
		}
	}
	gate := b.Resends
	switch s.Pace {
	case AsResend:
	case AsMove:
		gate = b.Moves
	case AsBusyMove:
		gate = b.BusyMoves
	case Unpaced, AsBacklog:
		if s.Pace == Unpaced && !c.Backlogged() || c.Grant.Lane() < pool.Unproven {
			return b, nil, Opened
		}
		s.Pace, gate = AsBacklog, b.Backlog
	}
	turn := gate.Enter(c.client.claim(), c.Wake)
	if !turn.Granted() {
		s.queued = place{turn, b, now}
		return nil, nil, Later
	}
	return b, turn, Opened
}
