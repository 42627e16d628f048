// Package h1 serves HTTP/1.1 clients. Each request becomes a stream like one of HTTP/2, so it is
// relayed over the same pooled connections. A request to upgrade becomes a tunnel instead,
// unless kproxy speaks the new protocol itself.
//
// net/http parses each body, and each head that is not a repeat. Nothing that a client sent is passed on as bytes before a 101,
// so a backend cannot see a second request where kproxy saw one.
//
// As in h2, one goroutine reads, and a writer exists only while there is output.
package h1

import (
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/wire/crew"
	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// A client that is still sending when its last response is out gets this long to see it, and may send this much.
// Closing with bytes unread would send a TCP reset, which can overtake the response.
const (
	lingerTimeout = time.Second
	lingerBytes   = 16 << 20
)

// doubtGrace is how long kproxy bears with a client of which it cannot tell whether it is still there.
// It is the apiserver's request timeout.
const doubtGrace = time.Minute

// Options are shared by many connections.
type Options struct {
	Budget        *stream.Budget
	Writers       *crew.Crew
	HeaderSize    int
	HeaderTimeout time.Duration
	// ErrorLog gets the panics that were confined to one connection.
	ErrorLog *log.Logger
}

// Conn is one client connection.
type Conn struct {
	options *Options
	sock    *socket.Conn
	rw      net.Conn
	in      input
	tab     stream.Tab // for what the sockets and a tunnel hold

	// wake tells the reader to look at the front and at closed again.
	wake      chan struct{}
	writer    sync.WaitGroup
	closed    atomic.Bool
	goingAway atomic.Bool
	front     atomic.Pointer[front] // until its response has been written
	tunnel    atomic.Pointer[tunnel]
	idleSince atomic.Int64 // in Unix nanoseconds; 0 from a request's first byte to its response's last
}

// NewConn prepares to serve rw, which is sock or a TLS connection on it.
func NewConn(sock *socket.Conn, rw net.Conn, options *Options) *Conn {
	c := &Conn{options: options, sock: sock, rw: rw, wake: make(chan struct{}, 1)}
	c.in.conn, c.in.budget, c.tab.Budget = rw, options.Budget, options.Budget
	sock.ChargeWrites(&c.tab)
	c.idleSince.Store(time.Now().UnixNano())
	return c
}

// Serve hands requests to client, one at a time, until the connection has closed.
func (c *Conn) Serve(client stream.Acceptor) {
	defer c.finish()
	c.sock.ChargeReads(&c.tab)
	_ = c.sock.SetReadDeadline(time.Now().Add(c.options.HeaderTimeout))
	if c.in.await() != nil {
		return
	}
	for {
		f := c.begin(client)
		if f == nil {
			return
		}
		// Waiting for the next request also shows whether the client leaves during this response.
		err := c.in.await()
		if err != nil && !f.ended() {
			return
		}
		if err == nil && c.front.Load() != nil {
			c.awaitResponseAheadOfInput(f)
		}
		if !c.awaitResponse() || err != nil {
			return
		}
		if f.isLast() {
			c.linger()
			return
		}
	}
}

// begin reads a request and hands it on. It returns nil if nothing more is to be done on the connection.
func (c *Conn) begin(client stream.Acceptor) *front {
	c.idleSince.Store(0)
	_ = c.sock.SetReadDeadline(time.Now().Add(c.options.HeaderTimeout))
	r, req, err := c.in.readHead(c.options.HeaderSize)
	_ = c.sock.SetReadDeadline(time.Time{})
	switch {
	case errors.Is(err, errHeadTooLarge):
		c.refuse(client, nil, &refusal{http.StatusRequestHeaderFieldsTooLarge, "the request's headers are above limits.header_size"})
	case err != nil && !errors.Is(err, errHeadCut):
		c.refuse(client, nil, unparsable(err))
	}
	if err != nil {
		return nil
	}
	if r != nil {
		if why := vet(r, req); why != nil {
			c.refuse(client, r, why)
			return nil
		}
		if mustBeLast(r, req) {
			c.GoAway()
		}
	}
	f := c.newFront(r)
	client.Accept(f, req)
	if req.Upgrade {
		c.awaitUpgrade(f)
		return nil
	}
	if req.HasBody {
		f.upload(r)
	}
	return f
}

// refuse ends the connection too, since there is no telling where the next request begins.
func (c *Conn) refuse(client stream.Acceptor, r *http.Request, why *refusal) {
	c.GoAway()
	client.Reject(c.newFront(r), why.status, why.problem)
	if c.awaitResponse() {
		c.linger()
	}
}

// awaitResponse reports whether the connection is still open once the response is out.
func (c *Conn) awaitResponse() bool {
	for c.front.Load() != nil && !c.closed.Load() {
		<-c.wake
	}
	return !c.closed.Load()
}

// awaitResponseAheadOfInput is for a client that has sent more before its response is out, and may yet leave.
func (c *Conn) awaitResponseAheadOfInput(f *front) {
	defer c.mind(func(stopped <-chan struct{}) {
		err := c.in.readAhead()
		if err == nil {
			select {
			case <-stopped:
				return
			case <-time.After(doubtGrace):
			}
			// The end of the connection lies behind the requests that wait, and a quiet watch may never write.
			// They have not run, and the close tells a client that stays to send them again (RFC 9112, section 9.3.2).
			f.makeLast()
			_, err = io.Copy(io.Discard, c.rw)
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) && !f.ended() {
			c.Close()
		}
	})()
	c.awaitResponse()
}

// mind runs read on a goroutine. Until stop has returned, nothing else may read from the client.
// Stop closes stopped, and makes reading fail with os.ErrDeadlineExceeded.
func (c *Conn) mind(read func(stopped <-chan struct{})) (stop func()) {
	var minder sync.WaitGroup
	stopped := make(chan struct{})
	minder.Go(func() {
		defer panics.Catch(c.onPanic)
		read(stopped)
	})
	return sync.OnceFunc(func() {
		close(stopped)
		_ = c.sock.SetReadDeadline(time.Now())
		minder.Wait()
		_ = c.sock.SetReadDeadline(time.Time{})
	})
}

// responded is the writer's word that the whole response is out.
func (c *Conn) responded(f *front) {
	if f.isLast() {
		if f.endsWithClose() {
			c.sock.SetResetOnClose(false)
		}
		c.closeWrite()
		// The reader may be waiting for bytes that will never come.
		deadline := time.Now()
		if f.awaitsBody() {
			deadline = deadline.Add(lingerTimeout)
		}
		_ = c.sock.SetReadDeadline(deadline)
	} else {
		c.idleSince.Store(time.Now().UnixNano())
	}
	c.front.Store(nil)
	c.wakeReader()
}

func (c *Conn) wakeReader() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *Conn) closeWrite() {
	if c.sock.CloseWriteThrough(c.rw) != nil {
		c.Close()
	}
}

// linger follows closeWrite, and waits for the client to close in turn.
func (c *Conn) linger() {
	_ = c.sock.SetReadDeadline(time.Now().Add(lingerTimeout))
	_, _ = io.CopyN(io.Discard, c.sock, lingerBytes)
}

func (c *Conn) finish() {
	c.Close()
	f := c.front.Swap(nil)
	if f != nil {
		f.abandon(stream.Cut)
	}
	c.writer.Wait()
	c.in.release()
	c.sock.ChargeReads(nil)
}

// onPanic catches on every goroutine that the connection starts.
func (c *Conn) onPanic(p *panics.Error) {
	c.options.ErrorLog.Printf("panic on a client connection: %s\n%s", p.Value, p.Stack)
	c.Close()
}

// GoAway makes the next response the connection's last.
func (c *Conn) GoAway() bool { return !c.goingAway.Swap(true) }

// Dismiss does nothing, since the apiserver keeps an anonymous HTTP/1.1 connection.
func (c *Conn) Dismiss() bool { return false }

// Welcome does nothing, since HTTP/1.1 has one request at a time for everybody.
func (c *Conn) Welcome() {}

// Buffered is the memory that the connection holds for the client.
func (c *Conn) Buffered() stream.Buffered {
	paused := c.tab.Held()
	if f := c.front.Load(); f != nil {
		paused += f.buffered()
	}
	return stream.Buffered{Total: paused + int(c.in.charged.Load()), Paused: paused}
}

// Close cuts the connection. It does not go through TLS, whose Close can block.
func (c *Conn) Close() {
	c.closed.Store(true)
	_ = c.sock.Close()
	if t := c.tunnel.Load(); t != nil {
		t.backend.Reset()
	}
	c.wakeReader()
}

// CloseIfIdleFor closes a connection that has had no request for d. HTTP/1.1 has no other way to send it away.
func (c *Conn) CloseIfIdleFor(d time.Duration) {
	if since := c.idleSince.Load(); since != 0 && time.Since(time.Unix(0, since)) >= d && time.Since(c.sock.Heard()) >= d {
		c.Close()
	}
}
