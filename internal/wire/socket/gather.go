package socket

import "time"

const (
	// gatherTick is the longest that a read is put off. Go's timers can do no less in a process that is otherwise idle.
	gatherTick = time.Millisecond
	// gatherMark is how many bytes may arrive meanwhile before the kernel wakes the process in vain.
	// A higher mark would make Linux resize the socket's buffer.
	gatherMark = 32 << 10
)

// GatherWhile puts a read off until the next tick whenever worthIt says so, unless the previous read was large.
// The ticks are the same for all connections, so that what they bring for one client shares a write.
// Only the reader may call it, and worthIt runs on the reader.
func (c *Conn) GatherWhile(worthIt func() bool) { c.worthGathering = worthIt }

func (c *Conn) gather() {
	if !c.marked {
		c.marked = true
		_ = c.raw.Control(func(fd uintptr) { setWakeMark(fd, gatherMark) })
	}
	time.Sleep(gatherTick - time.Duration(time.Now().UnixNano())%gatherTick)
}

// unmark must come before every wait for bytes, or a few of them would not end it. It reports whether there was a mark.
func (c *Conn) unmark(fd uintptr) (wasMarked bool) {
	wasMarked, c.marked = c.marked, false
	if wasMarked {
		setWakeMark(fd, 1)
	}
	return wasMarked
}
