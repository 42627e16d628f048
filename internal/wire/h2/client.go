package h2

import (
	"bytes"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// freshFor is how recently a backend must have sent bytes for a write to be sent without a PING first.
	freshFor = 10 * time.Millisecond
	// maxInterim bounds the informational responses to one request.
	maxInterim = 8
	// maxClientStreams bounds the streams of one connection, whatever the backend allows.
	maxClientStreams = 1000
	// backendFrameSize is larger than the default, since a long list then takes fewer frames.
	backendFrameSize = 256 << 10
)

// Observer receives a Client's events, on its reader goroutine.
type Observer interface {
	// OnReady follows the backend's first SETTINGS.
	OnReady(streamLimit, frameSize int)
	// OnGoAway comes before the streams that the GOAWAY refuses are told.
	OnGoAway()
	// OnStreamError reports a breach that ended one stream.
	OnStreamError(err *ProtocolError)
}

// Client is a connection to a backend. It takes streams even before it is dialled. They wait until the backend
// has spoken, and come back as stream.Unsent if it never does.
type Client struct {
	conn
	observer Observer
	fanOut   fanOut

	// Guarded by mu.
	expected Windows
	paused   bool
	// tickID is lastID at the previous Tick, and earlierID at the one before.
	tickID, earlierID uint32
}

// Windows are how many bytes a backend takes ahead of its handlers' reading, on a connection and on one stream.
// The zero value means that they are not known.
type Windows struct{ Conn, Stream int64 }

// NewClient returns a connection that goes by the expected limits until the backend names its own.
// Either Run or Fail must follow.
func NewClient(limits *Limits, expectedStreams int, expected Windows, observer Observer) *Client {
	c := &Client{observer: observer, expected: expected}
	c.init(limits, c)
	c.peerStreams = expectedStreams
	return c
}

func (c *Client) windowsLocked() Windows {
	if c.fullWindow == 0 {
		return c.expected
	}
	return Windows{c.fullWindow, c.peerWindow}
}

// uploadOfLocked is how much of the connection's window a request's body can fill while its handler does not read.
// It reports false if the other bodies could leave less than that, and so stall it.
func (c *Client) uploadOfLocked(req *stream.Request) (size int64, fits bool) {
	windows := c.windowsLocked()
	size = windows.Stream
	if req.Length >= 0 {
		size = min(size, req.Length)
	}
	return size, c.uploads == 0 || c.uploads+size <= windows.Conn
}

// Run speaks HTTP/2 on rw, which is sock or a TLS connection on it, until the connection ends.
// It returns nil for an orderly end.
func (c *Client) Run(sock *socket.Conn, rw net.Conn) error {
	c.start(sock, rw, http2.ClientPreface, backendFrameSize, http2.Setting{ID: http2.SettingEnablePush})
	if c.limits.ReadAhead != nil {
		sock.ChargeReads(&stream.Tab{Budget: c.limits.ReadAhead})
		defer sock.ChargeReads(nil)
	}
	sock.PaceWhile(c.fanOut.worthWaiting)
	return c.finish(c.readFrames())
}

// Fail gives back the streams of a connection that could not be dialled.
func (c *Client) Fail(err error) { _ = c.finish(err) }

// Close cuts the connection. Streams that were sent close with cause.
func (c *Client) Close(cause stream.Cause) { c.abort(cause, nil) }

// Open starts a request, or returns nil if the connection has no room. With confirm, the request leaves only
// once the backend has just shown that it is alive.
func (c *Client) Open(req *stream.Request, confirm bool, h stream.ResponseHandler) *Stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.draining || c.paused || c.out.Len() > maxOutput ||
		len(c.streams)+len(c.waiting)+c.abandoned[0]+c.abandoned[1] >= min(c.peerStreams, maxClientStreams) ||
		int(c.lastID)+2*len(c.waiting)+2 > maxStreamID {
		return nil
	}
	var upload int64
	if req.HasBody {
		var fits bool
		if upload, fits = c.uploadOfLocked(req); !fits {
			return nil
		}
		c.uploads += upload
	}
	size := RequestSize(req)
	block := encodeRequest(req, size)
	defer stream.PutBlock(block)
	s := c.newStream()
	s.handler, s.endQueued, s.upload, s.openEnded = h, !req.HasBody, int32(upload), req.OpenEnded
	if req.Method == http.MethodHead {
		s.remaining = 0
	}
	if c.gotSettings && size <= c.peerHeaderSize && (!confirm || time.Since(c.sock.Heard()) <= freshFor) {
		c.sendRequestLocked(s, block, !req.HasBody)
		return s
	}
	s.block = &pendingBlock{head: bytes.Clone(block), headSize: size, headEnds: !req.HasBody}
	c.limits.Budget.Charge(len(block))
	c.waiting = append(c.waiting, s)
	c.hasWaiting.Store(true)
	if c.gotSettings {
		c.pingLocked()
	}
	return s
}

func (c *conn) sendRequestLocked(s *Stream, block []byte, ends bool) {
	c.lastID = (c.lastID + 1) | 1
	s.id, s.sendWindow, s.localEnded = c.lastID, int32(c.peerWindow), ends
	c.streams[s.id] = s
	c.writeBlockLocked(s.id, block, ends)
}

// admitWaiting sends the waiting requests, now that a frame has shown the backend to be alive.
func (c *conn) admitWaiting() (tell closures) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.waiting {
		switch {
		case s.block.headSize > c.peerHeaderSize:
			// A Go server would close the whole connection, under everybody else's streams.
			tell = s.closeLocked(tell, stream.Oversized)
		case c.closed || c.draining || len(c.streams) >= c.peerStreams:
			tell = s.closeLocked(tell, stream.Unsent)
		default:
			c.sendRequestLocked(s, s.block.head, s.block.headEnds)
			c.limits.Budget.Charge(-len(s.block.head))
			s.block.head = nil
			if s.block.trailers == nil {
				s.block = nil
			}
			if !s.localEnded && s.queue.Len() == 0 {
				s.writeDataLocked(nil, 0)
			}
			s.listLocked()
		}
	}
	c.waiting = nil
	c.hasWaiting.Store(false)
	return tell
}

func (c *conn) takeWaitingLocked(cause stream.Cause) (tell closures) {
	for _, s := range c.waiting {
		tell = s.closeLocked(tell, cause)
	}
	c.waiting = nil
	c.hasWaiting.Store(false)
	return tell
}

// Barred reports whether the backend allows no streams at all, so that another connection would be of no use.
func (c *Client) Barred() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peerStreams == 0
}

// Ping sends a PING, unless one is already outstanding.
func (c *Client) Ping() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.gotSettings {
		c.pingLocked()
	}
}

// GiveBack closes the streams that have not been sent with stream.Unsent, so that they can be retried elsewhere.
// It calls handlers, so the caller must hold no lock.
func (c *Client) GiveBack() {
	c.mu.Lock()
	tell := c.takeWaitingLocked(stream.Unsent)
	c.mu.Unlock()
	tell.deliver()
}

// SetPaused says whether the connection refuses new streams. Pausing includes GiveBack.
func (c *Client) SetPaused(paused bool) {
	c.mu.Lock()
	c.paused = paused
	c.mu.Unlock()
	if paused {
		c.GiveBack()
	}
}

// Retire makes the connection take no more streams, and close after its last. It includes GiveBack.
func (c *Client) Retire() {
	c.mu.Lock()
	c.draining = true
	c.wakeWriterLocked()
	c.mu.Unlock()
	c.GiveBack()
}

// ClientState is a connection at one moment.
type ClientState struct {
	Streams        int
	Ready, Retired bool
	// Used means that a stream was open at some time since the previous Tick.
	Used bool
	// PingSent is zero unless a PING is outstanding.
	PingSent  time.Time
	RoundTrip time.Duration
	Windows   Windows
	// Slow are the streams that were sent between the previous two Ticks, and whose response has not begun.
	Slow []stream.Handler
	// Starved means that kproxy has not yet written the preface or PING, so the backend cannot have answered it.
	Starved bool
}

// Tick returns the state. It also frees the places of streams that were abandoned before the previous Tick.
// Until then they count as open, because the backend may still be working on them, and closes a connection
// on which such work piles up.
func (c *Client) Tick() ClientState {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abandoned = [2]int{0, c.abandoned[0]}
	opened := c.lastID != c.tickID
	slow := c.slowLocked()
	c.earlierID, c.tickID = c.tickID, c.lastID
	return ClientState{
		Slow:      slow,
		Used:      opened || len(c.streams)+len(c.waiting) > 0,
		Streams:   len(c.streams) + len(c.waiting),
		Ready:     c.gotSettings,
		Retired:   c.draining || c.nearOverflowLocked(),
		PingSent:  c.pingSent,
		RoundTrip: c.rtt,
		Windows:   c.windowsLocked(),
		Starved:   c.starvedLocked(),
	}
}

// slowLocked costs a request no timer, and looks at no stream of a connection that has had no new one.
func (c *Client) slowLocked() (slow []stream.Handler) {
	if c.earlierID == c.tickID {
		return nil
	}
	for id, s := range c.streams {
		if !s.answered && id > c.earlierID && id <= c.tickID {
			slow = append(slow, s.handler)
		}
	}
	return slow
}

// starvedLocked reports whether kproxy itself holds back the preface or a PING. One that waits for a socket
// that takes no more is held back by the backend, and a connection that is closing awaits the backend's close.
func (c *Client) starvedLocked() bool {
	if !c.gotSettings {
		return c.writerDue
	}
	return c.pingPlace != pingWritten && !c.inSocket.Load() && !c.closed
}

// nearOverflowLocked reports whether the stream IDs or the window are on their way to overflowing. A Go server returns
// connection credit twice for what a handler reads after a reset, and panics once that adds up to maxWindow.
// Half of the way there is left for the streams that are still open.
func (c *Client) nearOverflowLocked() bool {
	return c.lastID > maxStreamID-2*maxClientStreams || c.sendWindow > (c.fullWindow+maxWindow)/2
}

// AppendHandlers appends the handler of every open stream.
func (c *Client) AppendHandlers(handlers []stream.Handler) []stream.Handler {
	c.mu.Lock()
	defer c.mu.Unlock()
	handlers = slices.Grow(handlers, len(c.streams)+len(c.waiting))
	for _, s := range c.streams {
		handlers = append(handlers, s.handler)
	}
	for _, s := range c.waiting {
		handlers = append(handlers, s.handler)
	}
	return handlers
}

func (c *Client) wants(uint32) bool { return true }

func (c *Client) onData(s *Stream, size int) {
	if s.openEnded {
		c.fanOut.noteEvent(s.id, size)
	} else {
		c.fanOut.noteResponse()
	}
}

func (c *Client) onSettings() {
	c.mu.Lock()
	limit, frameSize := min(c.peerStreams, maxClientStreams), c.peerFrameSize
	c.mu.Unlock()
	c.observer.OnReady(limit, frameSize)
}

func (c *Client) onStreamError(err *ProtocolError) { c.observer.OnStreamError(err) }

func (c *Client) onGoAway(f *http2.GoAwayFrame) error {
	tell := c.closeAbove(f.LastStreamID)
	c.observer.OnGoAway()
	tell.deliver()
	return nil
}

func (c *Client) closeAbove(lastID uint32) closures {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	tell := c.takeWaitingLocked(stream.Unsent)
	for id, s := range c.streams {
		if id > lastID {
			cause := stream.Unsent
			if s.began() {
				cause = stream.Malformed // the backend has begun to answer it, so it must not be sent again
			}
			tell = s.closeLocked(tell, cause)
		}
	}
	c.wakeWriterLocked()
	return tell
}

func (c *Client) onHeaderBlock(b *headerBlock) error {
	c.mu.Lock()
	s, err := c.findLocked(b.id)
	isTrailers := s != nil && s.answered
	c.mu.Unlock()
	switch {
	case s == nil:
		return err
	case isTrailers:
		return c.onTrailers(s, b)
	}
	c.flood.earn(4)
	c.fanOut.noteResponse()
	status, _ := strconv.Atoi(b.status)
	h, valid := s.acceptResponse(status, b)
	if !valid {
		return c.failStream(b.id, http2.ErrCodeProtocol, b.responseProblem(status))
	}
	if h != nil {
		h.OnHeaders(status, b.request.Fields, b.ends)
	}
	return nil
}

// began reports whether the backend has shown that a handler took the request, whatever it may claim later.
func (s *Stream) began() bool { return s.answered || s.interim > 0 }

// responseProblem explains a head that acceptResponse has refused.
func (b *headerBlock) responseProblem(status int) string {
	switch {
	case b.problem != "":
		return b.problem
	case b.tooLarge:
		return "a response's headers are too large"
	case b.pseudo != sawStatus || len(b.status) != 3 || status < 100:
		return "a response needs a valid :status, and no other pseudo-header"
	case status < 200:
		return "the informational response " + b.status + " is out of place"
	}
	return "the body is shorter than Content-Length"
}

func (s *Stream) acceptResponse(status int, b *headerBlock) (h stream.ResponseHandler, valid bool) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if b.problem != "" || b.tooLarge || b.pseudo != sawStatus || len(b.status) != 3 || status < 100 {
		return nil, false
	}
	h, _ = s.handler.(stream.ResponseHandler)
	if status < 200 {
		s.interim++
		return h, status != http.StatusSwitchingProtocols && !b.ends && s.interim <= maxInterim
	}
	askedForHead := s.remaining == 0
	bodiless := askedForHead || status == http.StatusNoContent || status == http.StatusNotModified
	s.answered, s.remaining = true, b.request.Length
	if s.openEnded {
		s.credited = time.Now().UnixNano() // One that is in a hurry from the start keeps its window.
	}
	if bodiless {
		s.remaining = 0
	}
	if b.ends && s.remaining > 0 {
		return nil, false
	}
	if b.ends && !s.done {
		s.endPeerLocked()
	}
	return h, true
}
