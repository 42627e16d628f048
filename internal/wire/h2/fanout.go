package h2

import "time"

// A fan-out begins with this many events, each on another stream than the one before, within fanOutSpan.
const (
	fanOutEvents = 6
	fanOutSpan   = 2 * time.Millisecond
)

// fanOut notices a backend that is sending one small event to each of many watches. Woken for each, kproxy would
// spend more on system calls than on the events. Only the reader uses it.
type fanOut struct {
	since  time.Time
	last   uint32 // the stream of the latest event
	events int32  // since that time, or since the previous read while it goes on
	goesOn bool
	// awaited means that the latest read brought part of a response for which somebody is waiting.
	awaited bool
}

// note hears of a frame on an open stream. An event is DATA on a stream that is open-ended.
func (f *fanOut) note(id uint32, isEvent bool) {
	switch {
	case !isEvent:
		f.awaited = true
	case id != f.last:
		f.last = id
		f.events++
	}
}

// worthGathering comes before each read. It ends a fan-out at the first wait that has not brought two events.
func (f *fanOut) worthGathering() bool {
	switch {
	case f.awaited:
		*f = fanOut{}
	case f.goesOn:
		f.goesOn, f.events = f.events >= 2, 0
	case f.events == 0:
	case time.Since(f.since) > fanOutSpan:
		f.since, f.events = time.Now(), 0
	case f.events >= fanOutEvents:
		f.goesOn, f.events = true, 0
	}
	return f.goesOn
}
