package h2

import (
	"slices"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// maxStreamWindow fills a gigabit link with a round trip of 60 ms.
	maxStreamWindow = 16 << 20
	// leastOpenEnded is the window of a watch or log that is in no hurry. It is what one whose client has stalled costs.
	leastOpenEnded = 32 << 10
	// A window halves if its half took this many times longer than would have made it double.
	shrinkFactor = 16
)

// Stream is one stream of a connection. The connection's lock guards it.
type Stream struct {
	conn    *conn
	handler stream.Handler
	next    *Stream // in conn.sendable

	queue stream.Buffer
	// block is an encoded header block: a waiting request's head, or trailers behind the queue.
	block *pendingBlock

	remaining  int64 // of the length that the peer declared, or -1; the response to a HEAD has 0 from the start
	credited   int64 // when credit last went out, in nanoseconds of the wall clock; it only tunes the window
	id         uint32
	sendWindow int32
	window     int32 // what the peer may have outstanding
	recvWindow int32 // what is left of that
	recvOwed   int32 // granted, but not yet announced
	upload     int32 // its part of conn.uploads

	interim    uint8 // informational responses so far
	endQueued  bool
	localEnded bool
	peerEnded  bool
	answered   bool // the final response head has passed
	rejected   bool
	openEnded  bool
	done       bool
}

type pendingBlock struct {
	head, trailers []byte
	headSize       int
	headEnds       bool
}

func (b *pendingBlock) charged() int {
	if b == nil {
		return 0
	}
	return len(b.head) + len(b.trailers)
}

func (c *conn) newStream() *Stream {
	return &Stream{conn: c, remaining: -1, window: stream.InitialWindow, recvWindow: stream.InitialWindow}
}

// Attach implements stream.Front.
func (s *Stream) Attach(h stream.Handler) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.handler = h
}

// SendHeaders implements stream.Front.
func (s *Stream) SendHeaders(status int, fields stream.Fields, end bool) {
	block := encodeResponse(status, fields)
	defer stream.PutBlock(block)
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.done || c.closed {
		return
	}
	c.writeBlockLocked(s.id, block, end)
	if status >= 200 {
		s.answered = true
		c.cancels.earn(1)
	}
	if end {
		s.endQueued = true
		s.endLocalLocked()
	}
}

// SendData implements stream.Stream.
func (s *Stream) SendData(p []byte, end bool) int {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.done || s.endQueued || c.closed {
		return 0
	}
	if end {
		s.queueEndLocked()
	}
	if s.id != 0 && s.queue.Len() == 0 && (c.sendable.head == nil || len(p) == 0) {
		p = p[s.writeDataLocked(p, len(p)):]
	}
	if len(p) > 0 {
		s.queue.Append(c.limits.Budget, p)
		s.listLocked()
	}
	return s.queue.Len()
}

// queueEndLocked lets go of a response's handler, which a client that does not read would keep alive with all that it holds.
func (s *Stream) queueEndLocked() {
	s.endQueued = true
	if s.conn.isServer {
		s.handler = nil
	}
}

// SendTrailers implements stream.Stream.
func (s *Stream) SendTrailers(fields stream.Fields) {
	trailers := appendFields([]byte{}, fields)
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.done || s.endQueued || c.closed {
		return
	}
	if s.block == nil {
		s.block = &pendingBlock{}
	}
	s.queueEndLocked()
	if len(trailers) > 0 {
		s.block.trailers = trailers
		c.limits.Budget.Charge(len(trailers))
	}
	if s.id != 0 && s.queue.Len() == 0 {
		s.writeDataLocked(nil, 0)
	}
}

// writeDataLocked frames up to limit bytes of rest, which is all that the stream has yet to send, as credit and
// the room in the output allow. It ends the stream if that is due.
func (s *Stream) writeDataLocked(rest []byte, limit int) (written int) {
	c := s.conn
	hasTrailers := s.block != nil && s.block.trailers != nil
	ended := false
	for written < limit && c.takesDataLocked() {
		n := int(min(int64(limit-written), int64(c.peerFrameSize), int64(c.outputRoomLocked()), int64(s.sendWindow), c.sendWindow))
		if n <= 0 {
			break
		}
		ended = s.endQueued && !hasTrailers && written+n == len(rest)
		c.writeFrameLocked(http2.FrameData, flagIf(ended, http2.FlagDataEndStream), s.id, rest[written:written+n])
		c.countDataLocked(1)
		s.sendWindow -= int32(n)
		c.sendWindow -= int64(n)
		written += n
	}
	if s.endQueued && written == len(rest) {
		if hasTrailers {
			c.writeBlockLocked(s.id, s.block.trailers, true)
		} else if !ended {
			c.writeFrameLocked(http2.FrameData, http2.FlagDataEndStream, s.id, nil)
		}
		s.endLocalLocked()
	}
	return written
}

// listLocked adds the stream to conn.sendable if it has queued data and credit of its own.
func (s *Stream) listLocked() {
	if s.id != 0 && s.queue.Len() > 0 && s.sendWindow > 0 && !s.conn.sendable.has(s) {
		s.conn.sendable.push(s)
		if s.conn.sendWindow > 0 {
			s.conn.wakeWriterLocked()
		}
	}
}

// addCreditLocked reports false, and changes nothing, if the window would overflow.
func (s *Stream) addCreditLocked(n int64) bool {
	window := int64(s.sendWindow) + n
	if window > maxWindow {
		return false
	}
	s.sendWindow = int32(window)
	s.listLocked()
	return true
}

func (s *Stream) endLocalLocked() {
	s.localEnded = true
	switch {
	case s.rejected:
		s.resetLocked(http2.ErrCodeProtocol)
	case s.peerEnded:
		s.removeLocked()
	case s.conn.isServer:
		// The response is complete, so the rest of the request is of no use (RFC 9113, section 8.1).
		s.resetLocked(http2.ErrCodeNo)
	}
}

func (s *Stream) endPeerLocked() {
	s.peerEnded = true
	switch {
	case s.localEnded:
		s.removeLocked()
	case !s.conn.isServer:
		s.resetLocked(http2.ErrCodeCancel)
	}
}

// Queued implements stream.Stream.
func (s *Stream) Queued() int {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.queue.Len()
}

// Grant implements stream.Stream.
func (s *Stream) Grant(n int) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.grantLocked(n)
}

// grantLocked announces credit half a window at a time. If half a window was passed on within two round trips,
// the window is what limits the stream, and it doubles as far as the budget has room. If it took far longer, the window halves.
func (s *Stream) grantLocked(n int) {
	c := s.conn
	if s.done || s.peerEnded || c.closed {
		return
	}
	s.recvOwed += int32(n)
	if s.recvOwed < s.window/2 {
		return
	}
	now := time.Now().UnixNano()
	budget, took := c.limits.Budget, time.Duration(now-s.credited)
	switch brisk := max(2*c.rtt, time.Millisecond) * time.Duration(2*s.recvOwed/s.window); {
	case s.window > stream.InitialWindow && (took > shrinkFactor*brisk || budget.Pressure()):
		budget.Unreserve(int(s.window / 2))
		fallthrough
	case s.window > leastOpenEnded && s.openEnded && took > shrinkFactor*brisk:
		s.window /= 2
		s.recvOwed -= s.window
	case took < brisk && s.window < maxStreamWindow && (s.window < stream.InitialWindow || budget.Reserve(int(s.window), s.openEnded)):
		s.recvOwed += s.window
		s.window *= 2
	}
	s.credited = now
	if s.recvOwed > 0 {
		_ = c.framer.WriteWindowUpdate(s.id, uint32(s.recvOwed))
		s.recvWindow += s.recvOwed
		s.recvOwed = 0
	}
}

// Reset implements stream.Stream.
func (s *Stream) Reset() {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case s.done:
	case c.isServer:
		// Go clients send a request again after REFUSED_STREAM or PROTOCOL_ERROR, but not after this.
		s.resetLocked(http2.ErrCodeInternal)
	case s.id == 0:
		c.waiting = slices.DeleteFunc(c.waiting, func(w *Stream) bool { return w == s })
		s.removeLocked()
	default:
		if !s.answered {
			c.abandoned[0]++
		}
		s.resetLocked(http2.ErrCodeCancel)
	}
}

func (s *Stream) resetLocked(code http2.ErrCode) {
	s.conn.writeResetLocked(s.id, code, !s.peerEnded)
	s.removeLocked()
}

// closeLocked removes the stream, and adds its handler to those that must be told.
func (s *Stream) closeLocked(tell closures, cause stream.Cause) closures {
	if s.handler != nil && !s.done {
		tell = append(tell, closure{s.handler, cause})
	}
	s.removeLocked()
	return tell
}

func (s *Stream) removeLocked() {
	c := s.conn
	if s.block != nil {
		c.limits.Budget.Charge(-s.block.charged())
	}
	if s.window > stream.InitialWindow {
		c.limits.Budget.Unreserve(int(s.window - stream.InitialWindow))
	}
	c.uploads -= int64(s.upload)
	s.done, s.handler, s.block, s.window, s.upload = true, nil, nil, stream.InitialWindow, 0
	s.queue.Release(c.limits.Budget)
	delete(c.streams, s.id)
	if c.sendable.has(s) {
		c.sendable.remove(s)
	}
	if c.draining && len(c.streams) == 0 {
		c.wakeWriterLocked()
	}
}

// streamList is a queue of streams that allocates nothing.
type streamList struct{ head, tail *Stream }

func (l *streamList) has(s *Stream) bool { return s.next != nil || l.tail == s }

func (l *streamList) push(s *Stream) {
	if l.tail == nil {
		l.head = s
	} else {
		l.tail.next = s
	}
	l.tail = s
}

func (l *streamList) remove(s *Stream) {
	var before *Stream
	link := &l.head
	for *link != s {
		before, link = *link, &(*link).next
	}
	*link, s.next = s.next, nil
	if l.tail == s {
		l.tail = before
	}
}
