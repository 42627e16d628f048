package h2

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// goAwayGrace is how long the second GOAWAY waits for the client to show that it has seen the first.
	goAwayGrace = 2 * time.Second
	// strangerStreams is the apiserver's default limit, which holds until Welcome.
	strangerStreams = 100
)

// Server is a connection from a client.
type Server struct {
	conn
	acceptor stream.Acceptor
	// OnExcess, if set before Serve, hears of each stream that is refused for being above the limit. It must not block.
	OnExcess func()

	// The reader only. ignoring means that the latest header block was of no use.
	ended    func(error)
	pauses   tokenBucket
	ignoring bool

	// Guarded by mu.
	goAway     *time.Timer // set once the first GOAWAY is out
	maxStreams int
}

// NewServer begins HTTP/2 on rw, which is sock or a TLS connection on it. Serve must follow.
func NewServer(sock *socket.Conn, rw net.Conn, limits *Limits) *Server {
	c := &Server{maxStreams: min(limits.Streams, strangerStreams)}
	c.init(limits, c)
	c.isServer = true
	c.cancels = newTokenBucket(2*limits.Streams, cancelsPerSecond)
	c.pauses = newTokenBucket(pauseBurst, pausesPerSecond)
	c.start(sock, rw, "", defaultFrameSize, c.streamsSetting())
	return c
}

func (c *Server) streamsSetting() http2.Setting {
	return http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: uint32(c.maxStreams)}
}

// Welcome gives a client that has authenticated all of Limits.Streams.
func (c *Server) Welcome() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.maxStreams < c.limits.Streams {
		c.maxStreams = c.limits.Streams
		c.settingsDue++
		_ = c.framer.WriteSettings(c.streamsSetting())
	}
}

// Serve hands requests to acceptor until the connection ends, and then calls ended, with nil for an orderly end.
// It may return before that, since the reader changes goroutines.
func (c *Server) Serve(acceptor stream.Acceptor, ended func(error)) {
	c.acceptor, c.ended = acceptor, ended
	c.sock.ChargeReads(&c.socketTab)
	c.readAfter(c.readPreface)
}

// readAfter is the reader. A stack that has been through TLS and the relay is the largest part of an idle connection,
// and Go shrinks stacks only a little. So when the client pauses, a new goroutine waits for it in this one's place.
func (c *Server) readAfter(wait func() error) {
	var err error
	defer func() {
		if errors.Is(err, socket.ErrWouldWait) {
			c.dropFrameBuffer()
			go c.readAfterPause()
		} else {
			c.end(err)
		}
	}()
	defer panics.Catch(c.onPanic)
	for err = wait(); err == nil; err = c.sock.Await() {
		if err = c.readFrames(); !errors.Is(err, socket.ErrWouldWait) || c.pauses.spend() {
			return
		}
	}
}

func (c *Server) readAfterPause() { c.readAfter(c.sock.Await) }

// dropFrameBuffer is for the time between two frames. A Framer keeps room for the largest that it has read.
func (c *Server) dropFrameBuffer() {
	c.releaseDecoder()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.framer = c.newFramer(defaultFrameSize)
}

func (c *Server) end(err error) {
	defer func() { c.ended(err) }()
	defer panics.Catch(func(p *panics.Error) { err = p })
	defer c.sock.ChargeReads(nil)
	err = c.finish(err)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.goAway != nil {
		c.goAway.Stop()
	}
}

func (c *Server) readPreface() error {
	_ = c.sock.SetReadDeadline(time.Now().Add(c.limits.HeaderTimeout))
	preface := make([]byte, len(http2.ClientPreface))
	if _, err := io.ReadFull(c.rw, preface); err != nil {
		return err
	}
	if string(preface) != http2.ClientPreface {
		return breach("the connection does not begin with the HTTP/2 preface")
	}
	return c.sock.SetReadDeadline(time.Now().Add(settingsTimeout))
}

// GoAway asks the client to take new requests elsewhere, and reports whether this call was the first to ask.
// Open streams go on. The first of two GOAWAYs refuses nothing, so that requests already on their way are served.
func (c *Server) GoAway() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.goAway != nil || c.draining || c.closed {
		return false
	}
	_ = c.framer.WriteGoAway(maxStreamID, http2.ErrCodeNo, nil)
	c.afterPing = c.drainLocked
	c.pingLocked()
	c.goAway = time.AfterFunc(goAwayGrace, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.drainLocked()
	})
	return true
}

// Dismiss is GoAway as the apiserver does it to a client without a good credential: it takes no further request.
func (c *Server) Dismiss() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	first := c.goAway == nil && !c.draining && !c.closed
	c.dismissed = true
	c.drainLocked()
	return first
}

func (c *Server) drainLocked() {
	if !c.draining {
		c.draining = true
		c.writeGoAwayLocked(http2.ErrCodeNo, "")
	}
}

// Close cuts the connection.
func (c *Server) Close() { c.abort(stream.Cut, nil) }

func (c *Server) onData(*Stream, int) {}

func (c *Server) onSettings() {}

func (c *Server) onStreamError(*ProtocolError) {}

func (c *Server) onGoAway(*http2.GoAwayFrame) error {
	c.GoAway()
	return nil
}

// wants looks only after a block that was ignored, which spares the others the lock.
func (c *Server) wants(id uint32) bool {
	if !c.ignoring {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return id <= c.lastID || !c.draining && len(c.streams) < c.maxStreams
}

func (c *Server) onHeaderBlock(b *headerBlock) error {
	s, isNew, err := c.streamFor(b)
	c.ignoring = s == nil
	switch {
	case err != nil:
		return err
	case s == nil:
		return c.chargeFlood()
	case !isNew:
		return c.onTrailers(s, b)
	case b.tooLarge:
		c.acceptor.Reject(s, http.StatusRequestHeaderFieldsTooLarge, "the request's headers are above limits.header_size")
		return c.chargeFlood()
	case b.problem != "":
		c.acceptor.Reject(s, http.StatusBadRequest, b.problem)
		return c.chargeFlood()
	}
	c.flood.earn(4)
	c.acceptor.Accept(s, &b.request)
	return nil
}

// streamFor finds or opens the stream of a header block. It returns nil for a block that is to be ignored.
func (c *Server) streamFor(b *headerBlock) (s *Stream, isNew bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.streams[b.id]; s != nil {
		return s, false, nil
	}
	switch {
	case b.id%2 == 0:
		return nil, false, breach("a client's stream ID is even")
	case b.id <= c.resetID, c.closed, c.draining && b.id > c.lastID:
		return nil, false, nil
	case b.id == c.lastID:
		return nil, false, &ProtocolError{http2.ErrCodeStreamClosed, "HEADERS came on a closed stream"}
	case b.id < c.lastID:
		return nil, false, breach("a stream ID went down")
	}
	if err := c.checkBacklogLocked(); err != nil {
		return nil, false, err
	}
	c.lastID = b.id
	if len(c.streams) >= c.maxStreams || b.unwanted {
		if c.OnExcess != nil {
			c.OnExcess()
		}
		c.writeResetLocked(b.id, http2.ErrCodeRefusedStream, !b.ends)
		return nil, false, nil
	}
	if b.problem == "" && !b.tooLarge {
		b.problem = b.completeRequest()
	}
	s = c.newStream()
	s.id, s.sendWindow, s.remaining, s.peerEnded = b.id, int32(c.peerWindow), b.request.Length, b.ends
	s.rejected = b.problem != "" && !b.tooLarge
	c.streams[s.id] = s
	return s, true, nil
}

// completeRequest checks what only the whole block can show, and returns the problem.
func (b *headerBlock) completeRequest() string {
	req := &b.request
	req.HasBody = !b.ends
	if req.Authority == "" {
		req.Authority = b.host
	}
	switch {
	case b.pseudo&^sawAuthority != sawMethod|sawScheme|sawPath:
		return "a request needs :method, :scheme and :path, and no :status"
	case !httpguts.ValidHeaderFieldName(req.Method) || req.Method == http.MethodConnect:
		return "the method is not one that can be relayed"
	case b.scheme != "https" && b.scheme != "http":
		return "the scheme is neither https nor http"
	case !strings.HasPrefix(req.Target, "/") && (req.Target != "*" || req.Method != http.MethodOptions):
		return "the path does not begin with a slash"
	case !httpguts.ValidHostHeader(req.Authority) || b.host != "" && !strings.EqualFold(b.host, req.Authority):
		return "the authority is invalid, or differs from Host"
	case b.ends && req.Length > 0:
		return "the body is shorter than Content-Length"
	}
	return ""
}
