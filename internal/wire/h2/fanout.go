package h2

import "time"

const (
	// A fan-out begins once the backend has turned from one watch to another fanOutTurns times within fanOutSpan.
	fanOutTurns = 6
	fanOutSpan  = 2 * time.Millisecond
	// A stream that brings bulkTurn bytes in a row may be a list or a log, which must not get one window for each tick.
	bulkTurn = 8 << 10
)

// fanOut notices a backend that is sending one small event to each of many watches. Woken for each, kproxy would
// spend more on system calls than on the events. Only the reader uses it.
type fanOut struct {
	since  time.Time
	stream uint32 // whose turn it is
	bytes  int    // of that turn
	turns  int    // since that time, or since the previous read while the fan-out goes on
	goesOn bool
	// urgent means that the latest read brought something other than small events.
	urgent bool
}

// noteResponse hears of headers, and of DATA on a stream that is not open-ended.
func (f *fanOut) noteResponse() { f.urgent = true }

func (f *fanOut) noteEvent(stream uint32, size int) {
	if stream != f.stream {
		f.stream, f.bytes = stream, 0
		f.turns++
	}
	f.bytes += size
	f.urgent = f.urgent || f.bytes >= bulkTurn
}

// worthWaiting comes before each read. It ends a fan-out at the first wait that has not brought two turns.
func (f *fanOut) worthWaiting() bool {
	switch {
	case f.urgent:
		*f = fanOut{}
	case f.goesOn:
		f.goesOn, f.turns = f.turns >= 2, 0
	case f.turns == 0:
	case time.Since(f.since) > fanOutSpan:
		f.since, f.turns = time.Now(), 0
	case f.turns >= fanOutTurns:
		f.goesOn, f.turns = true, 0
	}
	return f.goesOn
}
