package socket

import "time"

const (
	// paceTick is the least that Go's timers can do in a process that is otherwise idle. They may take twice as long.
	paceTick = time.Millisecond
	// paceMark is how many bytes may arrive between two ticks before the kernel wakes the process in vain.
	paceMark = 32 << 10
)

// PaceWhile puts a read off until the next tick whenever worthWaiting says so, unless the previous read was large.
// The ticks are the same for all connections, so that what they bring for one client shares a write.
// Only the reader may call it, and worthWaiting runs on the reader.
func (c *Conn) PaceWhile(worthWaiting func() bool) { c.worthWaiting = worthWaiting }

func (c *Conn) awaitTick() {
	if !c.marked {
		c.marked = true
		_ = c.raw.Control(func(fd uintptr) { setWakeMark(fd, paceMark) })
	}
	time.Sleep(paceTick - time.Duration(time.Now().UnixNano())%paceTick)
}

// unmark must come before every wait for bytes, or a few of them would not end it. It reports whether there was a mark.
func (c *Conn) unmark(fd uintptr) (wasMarked bool) {
	wasMarked, c.marked = c.marked, false
	if wasMarked {
		setWakeMark(fd, 1)
	}
	return wasMarked
}
