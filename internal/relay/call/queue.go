package call

import (
	"time"

	"github.com/kproxy/kproxy/internal/admit/source"
	"github.com/kproxy/kproxy/internal/backend/cluster"
)

const (
	// A backend that is slow to answer lets only 16 moves a second through its gate. So a move that has queued for
	// hurryAfter keeps its place for no more than hurriedStay, which makes that 1,000. A quick backend notices nothing.
	hurryAfter  = 10 * time.Second
	hurriedStay = 16 * time.Millisecond
	// longestQueue ends the wait of a move whose turn does not come even so. It grows by perWaiter for each move in
	// the queue, which is twice what that needs, so that a long queue that is making its way ends no watch.
	longestQueue = 30 * time.Second
	perWaiter    = 2 * time.Millisecond
)

// place is a turn in the queue at a backend's gate.
type place struct {
	turn  *source.Turn
	at    *cluster.Backend
	since Age
}

// Queued reports whether the search waits at a gate. Its clock stands still meanwhile.
func (s *Search) Queued() bool { return s.queued.turn != nil }

// dequeue forgets the search's place, without giving it up.
func (s *Search) dequeue(now Age) {
	s.waited += now - s.queued.since
	s.queued = place{}
}

func (s *Search) isMove() bool { return s.Pace == AsMove || s.Pace == AsBusyMove }

// Due is when a move will have gone on for limit, or have queued for too long.
func (s *Search) Due(limit time.Duration) Age {
	if s.Queued() {
		s.crowd = max(s.crowd, queuedMoves(s.queued.at))
	}
	switch longest := longestQueue + time.Duration(s.crowd)*perWaiter; {
	case s.Queued():
		return s.queued.since + longest - s.waited
	case s.waited >= longest:
		return 0
	}
	return s.Began + limit
}

// Overdue reports whether the search has gone on for limit, or is a move that has queued for too long.
func (s *Search) Overdue(now Age, limit time.Duration) bool {
	if s.isMove() {
		return now >= s.Due(limit)
	}
	return !s.Queued() && now >= s.Began+limit
}

// hurryIfLate frees the place of a move that has just been opened on b early, for the sake of those behind it.
func (s *Search) hurryIfLate(b *cluster.Backend, turn *source.Turn) {
	if !s.isMove() || s.waited < hurryAfter {
		return
	}
	time.AfterFunc(hurriedStay, turn.Leave)
	s.call.Up.queueLog.Do(func() {
		s.call.Up.Log.Warn("streams have queued for 10 s to move to a backend, and are now sent without waiting for its answers; check its load",
			"backend", b.Address, "queued", queuedMoves(b))
	})
}

func queuedMoves(b *cluster.Backend) int { return b.Moves.Waiting() + b.BusyMoves.Waiting() }
