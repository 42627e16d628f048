package call

import (
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/admit/source"
	"github.com/kproxy/kproxy/internal/backend/cluster"
)

// Half a million watches take over half a minute to move. The last of them must not be ended for that.
func TestAMoveOutlastsALongQueueThatIsDraining(t *testing.T) {
	const crowd, slowestDrain = 40_000, 40 * time.Second
	b := &cluster.Backend{Moves: source.NewGate(1), BusyMoves: source.NewGate(1)}
	turns := make([]*source.Turn, crowd)
	for i := range turns {
		turns[i] = b.Moves.Enter(nil, func() {})
	}
	s := &Search{Pace: AsMove, queued: place{turn: turns[crowd-1], at: b}}
	if s.Overdue(0, time.Second) {
		t.Fatal("it is overdue at once")
	}
	for _, turn := range turns[:crowd-2] {
		turn.Leave()
	}
	if s.Overdue(hurryAfter+slowestDrain, time.Second) {
		t.Error("it is overdue when its turn is next")
	}
	if !s.Overdue(10*time.Minute, time.Second) {
		t.Error("it would wait for ever")
	}
}
