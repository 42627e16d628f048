// Package h2 is one HTTP/2 connection, in either role. It knows nothing of Kubernetes.
//
// One goroutine reads frames and calls the streams' handlers. Whoever sends on a stream appends frames to the
// connection's output, and a writer, which exists only while there is output, hands them to the socket.
// So no stream has a goroutine, and nobody but the writer ever waits for the peer.
//
// A stream's data waits in its own queue while the peer grants no credit or the output is full.
// Connection credit is returned on receipt, so a stalled stream never holds up another.
package h2

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/kproxy/kproxy/internal/wire/crew"
	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	defaultWindow    = 65535
	defaultFrameSize = 16 << 10
	maxWindow        = 1<<31 - 1
	maxStreamID      = 1<<31 - 1
	headerTableSize  = 4096

	// connWindow is large because streams do the limiting.
	connWindow = 1 << 30
	// settingsTimeout is how long a peer has for its SETTINGS once the preface is through.
	settingsTimeout = 2 * time.Second
	// lingerTimeout is how long a peer has to read our last frames and close. One that has been dismissed has briefLinger.
	lingerTimeout = 5 * time.Second
	briefLinger   = time.Second
)

// Limits bound what a peer can make a connection hold.
type Limits struct {
	Budget  *stream.Budget
	Writers *crew.Crew
	// ReadAhead is charged with what has been read from backends and not yet relayed; under its Pressure, reads are short.
	// It is not Budget, since no client is to blame for those bytes. It may be nil.
	ReadAhead *stream.Budget
	// HeaderSize bounds one header list, counted as RFC 9113 does.
	HeaderSize int
	// HeaderTimeout bounds the wait for the preface, and for the rest of a frame or a header block.
	HeaderTimeout time.Duration
	// Streams bounds a client's open streams, once it has been welcomed.
	Streams int
}

// role is what differs between the two ends. Its methods run on the reader, without the lock.
type role interface {
	// wants reports whether the fields of a header block that is about to come could be of any use.
	wants(id uint32) bool
	onHeaderBlock(b *headerBlock) error
	onData(s *Stream, size int)
	onGoAway(f *http2.GoAwayFrame) error
	onSettings()
	onStreamError(err *ProtocolError)
}

// conn is what Server and Client share.
type conn struct {
	limits   *Limits
	role     role
	isServer bool

	// Set once, under mu, when the transport is there.
	sock *socket.Conn
	rw   net.Conn

	// The reader only.
	in        input
	framer    *http2.Framer
	decoder   *hpack.Decoder
	block     *headerBlock
	flood     tokenBucket
	validated string // the latest long header value that passed, so that a repeated token is checked once

	hasWaiting atomic.Bool // len(waiting) > 0, readable without the lock
	inSocket   atomic.Bool // the writer is handing a batch to the socket, so only the peer can hold it up
	headerTab  stream.Tab  // for the header block that is being read
	socketTab  stream.Tab

	// Never hold mu across I/O or a callback.
	mu      sync.Mutex
	streams map[uint32]*Stream
	waiting []*Stream // requests that have no ID yet
	lastID  uint32    // the highest stream ID in use, or used
	resetID uint32    // the highest that we reset while the peer could still send on it

	out          stream.Buffer
	sendable     streamList // streams with data and stream credit, which wait for the connection
	control      int        // replies to the peer's frames in out
	withWriter   int        // the memory of the batch that is being written
	writing      bool
	writerDue    bool // the writer has been started but has not had the processor yet
	writer       sync.WaitGroup
	writeLoop    func()
	tableResized bool

	sendWindow     int64
	fullWindow     int64 // the size that the peer's first credit gave sendWindow, or 0
	recvOwed       int
	peerWindow     int64
	peerFrameSize  int
	peerStreams    int
	peerHeaderSize int
	gotSettings    bool
	settingsDue    uint8     // acknowledgements
	settingsSent   time.Time // of the first; zero once acknowledged
	uploads        int64     // the part of the peer's connection window that open requests' bodies may fill

	pingSent  time.Time // zero unless one is outstanding
	pingPlace pingPlace
	pingCount uint64
	afterPing func() // runs, locked, at the acknowledgement
	rtt       time.Duration

	// unconfirmed counts the DATA frames that a backend is not yet known to have read. A PING acknowledgement
	// confirms the frames sent before that PING, and confirming is their number for the outstanding one.
	unconfirmed, confirming int32

	cancels   tokenBucket // of a client's streams, before their response
	abandoned [2]int      // streams that we reset before their response, in this and the last period

	dismissed bool
	draining  bool // takes no more streams, and closes after its last
	closed    bool
	cause     stream.Cause
	closeErr  error
}

func (c *conn) init(limits *Limits, r role) {
	c.limits, c.role = limits, r
	c.headerTab.Budget, c.socketTab.Budget = limits.Budget, limits.Budget
	c.streams = map[uint32]*Stream{}
	c.sendWindow, c.peerWindow, c.peerFrameSize = defaultWindow, defaultWindow, defaultFrameSize
	c.peerStreams, c.peerHeaderSize = maxStreamID, maxWindow
	c.flood = newTokenBucket(floodBurst, floodPerSecond)
	c.writeLoop = c.write
}

// start sends our side of the handshake.
func (c *conn) start(sock *socket.Conn, rw net.Conn, preface string, frameSize uint32, settings ...http2.Setting) {
	c.in = input{conn: c, timed: true}
	sock.ChargeWrites(&c.socketTab)
	c.framer = c.newFramer(frameSize)
	c.decoder = hpack.NewDecoder(headerTableSize, c.onField)
	c.decoder.SetMaxStringLength(2 * c.limits.HeaderSize)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.sock, c.rw = sock, rw
	if c.closed {
		_ = sock.Close()
		return
	}
	c.out.Append(c.limits.Budget, []byte(preface))
	_ = c.framer.WriteSettings(append(settings,
		http2.Setting{ID: http2.SettingMaxFrameSize, Val: frameSize},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: stream.InitialWindow},
		http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: uint32(c.limits.HeaderSize)})...)
	_ = c.framer.WriteWindowUpdate(0, connWindow-defaultWindow)
	c.settingsSent = time.Now()
	c.settingsDue++
}

func (c *conn) newFramer(frameSize uint32) *http2.Framer {
	framer := http2.NewFramer((*controlWriter)(c), &c.in)
	framer.SetMaxReadFrameSize(frameSize)
	return framer
}

// ProtocolError is a peer's breach of the protocol, or of a limit, that ended the connection or a stream.
type ProtocolError struct {
	Code   http2.ErrCode
	Detail string
}

func (e *ProtocolError) Error() string { return fmt.Sprintf("HTTP/2 %v: %s", e.Code, e.Detail) }

// onPanic ends the connection. Each of its goroutines defers panics.Catch with it.
func (c *conn) onPanic(err *panics.Error) { c.abort(stream.Cut, err) }

// abort closes the socket, which makes the reader tell the streams. It does not go through TLS,
// whose Close can block.
func (c *conn) abort(cause stream.Cause, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abortLocked(cause, err)
}

func (c *conn) abortLocked(cause stream.Cause, err error) {
	c.markClosedLocked(cause, err)
	if c.sock != nil {
		_ = c.sock.Close()
	}
}

func (c *conn) markClosedLocked(cause stream.Cause, err error) {
	if !c.closed {
		c.closed, c.cause, c.closeErr = true, cause, err
	}
}

// finish runs once, after the reader. It returns why the connection ended, or nil for an orderly close.
func (c *conn) finish(readErr error) error {
	var breach *ProtocolError
	c.mu.Lock()
	sendGoAway := errors.As(readErr, &breach) && !c.closed
	switch {
	case sendGoAway:
		c.writeGoAwayLocked(breach.Code, breach.Detail)
		c.markClosedLocked(stream.Malformed, readErr)
	case len(c.streams) == 0 && (c.draining || c.isServer && errors.Is(readErr, io.EOF)):
		c.abortLocked(stream.Cut, nil)
	default:
		c.abortLocked(stream.Cut, readErr)
	}
	orphans := c.takeWaitingLocked(stream.Unsent)
	for _, s := range c.streams {
		orphans = s.closeLocked(orphans, c.cause)
	}
	c.mu.Unlock()

	c.dropBlock()
	for i := range orphans {
		func() {
			defer panics.Catch(c.onPanic)
			orphans[i : i+1].deliver()
		}()
	}
	if sendGoAway {
		// Closing with bytes unread would send a TCP reset, which can overtake the GOAWAY.
		_ = c.sock.SetDeadline(time.Now().Add(time.Second))
		c.writer.Wait()
		_ = c.sock.CloseWrite()
		_, _ = io.CopyN(io.Discard, c.sock, 1<<20)
		_ = c.sock.Close()
	}
	c.writer.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.out.Release(c.limits.Budget)
	return c.closeErr
}

func (c *conn) writeGoAwayLocked(code http2.ErrCode, detail string) {
	last := uint32(0)
	if c.isServer {
		// Go clients send again whatever lies above this ID, so it covers all that may have run.
		last = c.lastID
	}
	_ = c.framer.WriteGoAway(last, code, []byte(detail))
}

// Buffered is the memory that the connection holds for its peer.
func (c *conn) Buffered() stream.Buffered {
	c.mu.Lock()
	defer c.mu.Unlock()
	output, queues, longest := c.out.Charged()+c.withWriter+c.socketTab.Held(), 0, 0
	for _, s := range c.streams {
		queues, longest = queues+s.queue.Charged()+s.block.charged(), max(longest, s.queue.Charged())
	}
	// Only frames that flow control does not cover can make the output larger.
	paused := min(output, 4*outputHighWater) + longest
	return stream.Buffered{Total: output + queues + c.headerTab.Held(), Paused: paused}
}

// closures are handlers to be told, once the lock is released, that their streams have closed.
type closures []closure

type closure struct {
	handler stream.Handler
	cause   stream.Cause
}

func (cs closures) deliver() {
	for _, c := range cs {
		c.handler.OnClosed(c.cause)
	}
}
