// Package h1 serves HTTP/1.1 clients on net/http. Each request becomes a stream like one of HTTP/2, so it is
// relayed over the same pooled connections. A request to upgrade becomes a tunnel instead.
//
// Nothing that a client sent is passed on as bytes before a 101. Heads and bodies are parsed and framed anew,
// so a backend cannot see a second request where kproxy saw one.
package h1

import (
	"cmp"
	"context"
	"log"
	"net"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/kproxy/kproxy/internal/exchange"
	"github.com/kproxy/kproxy/internal/socket"
	"github.com/kproxy/kproxy/internal/stream"
)

// Options are shared by many connections.
type Options struct {
	Budget        *stream.Budget
	HeaderSize    int
	HeaderTimeout time.Duration
	// ErrorLog gets net/http's own complaints, such as a handler's panic.
	ErrorLog *log.Logger
}

// Conn is one client connection. It implements exchange.Conn.
type Conn struct {
	options *Options
	sock    *socket.Conn
	rw      net.Conn
	client  *exchange.Client

	// ctx is what each request's context derives from. It ends at Close, which a handler might not otherwise notice.
	ctx    context.Context
	cancel context.CancelFunc

	headBytes atomic.Int64 // of the request head being read
	goingAway atomic.Bool
	front     atomic.Pointer[front] // of the request being served
	idleSince atomic.Int64          // in Unix nanoseconds; 0 from a request's first byte to its end
	closed    chan struct{}
	closeOnce sync.Once
}

// NewConn prepares to serve rw, which is sock or a TLS connection on it.
func NewConn(sock *socket.Conn, rw net.Conn, options *Options) *Conn {
	c := &Conn{options: options, sock: sock, rw: rw, closed: make(chan struct{})}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.idleSince.Store(time.Now().UnixNano())
	return c
}

// Serve hands requests to client until the connection has closed.
func (c *Conn) Serve(client *exchange.Client) {
	c.client = client
	// A server of its own lets each connection have the limits that were in force when it came.
	server := &http.Server{
		Handler:                      c,
		MaxHeaderBytes:               c.options.HeaderSize,
		ReadHeaderTimeout:            c.options.HeaderTimeout,
		ErrorLog:                     c.options.ErrorLog,
		DisableGeneralOptionsHandler: true,
		Protocols:                    new(http.Protocols),
		BaseContext:                  func(net.Listener) context.Context { return c.ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateIdle:
				c.idleSince.Store(time.Now().UnixNano())
			case http.StateActive:
				c.idleSince.Store(0)
			}
		},
	}
	server.Protocols.SetHTTP1(true)
	_ = server.Serve(&oneConn{conn: served{c.rw, c}, address: c.rw.LocalAddr()})
	<-c.closed
	c.forgetHead()
}

// headCharge is what a head that is still arriving counts for in the budget. An ordinary one counts for nothing.
func headCharge(size int64) int {
	if size < 8<<10 {
		return 0
	}
	return int(size)
}

func (c *Conn) forgetHead() {
	if charge := headCharge(c.headBytes.Swap(0)); charge > 0 {
		c.options.Budget.Charge(-charge)
	}
}

// confinePanic is deferred by the goroutines that net/http does not guard.
func (c *Conn) confinePanic() {
	if v := recover(); v != nil {
		c.options.ErrorLog.Printf("panic on a client connection: %v\n%s", v, debug.Stack())
		c.Close()
	}
}

// GoAway makes the next response the connection's last.
func (c *Conn) GoAway() bool { return !c.goingAway.Swap(true) }

// Buffered is the memory that the connection holds for the client.
func (c *Conn) Buffered() int {
	if f := c.front.Load(); f != nil {
		return f.buffered()
	}
	return headCharge(c.headBytes.Load())
}

// Close cuts the connection.
func (c *Conn) Close() {
	_ = c.sock.Close()
	c.cancel()
}

// CloseIfIdleFor closes a connection that has had no request for d. HTTP/1.1 has no other way to send it away.
func (c *Conn) CloseIfIdleFor(d time.Duration) {
	if since := c.idleSince.Load(); since != 0 && time.Since(time.Unix(0, since)) >= d && time.Since(c.sock.Heard()) >= d {
		c.Close()
	}
}

// ServeHTTP implements http.Handler.
func (c *Conn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f := newFront(c, w, r)
	c.front.Store(f)
	defer c.front.Store(nil)
	defer f.close()
	c.forgetHead()
	if !r.ProtoAtLeast(1, 1) {
		// net/http drops a Transfer-Encoding here, which a hop in front may have obeyed (RFC 9112, section 6.1).
		c.GoAway()
	}
	req, upgrade := convert(r)
	switch {
	case r.Method == http.MethodConnect || req.Target == "":
		c.client.Reject(f, http.StatusBadRequest, "the request does not name a path")
	case upgrade && req.HasBody:
		c.client.Reject(f, http.StatusBadRequest, "a request to upgrade cannot have a body")
	case upgrade:
		// Whatever follows a refused upgrade was meant for the tunnel, and must not be read as a request.
		c.GoAway()
		if c.tunnel(f, c.client.AcceptUpgrade(f, req)) {
			return
		}
	default:
		if c.client.Accept(f, req); req.HasBody {
			f.startUpload()
		}
	}
	f.respond()
}

// convert gives a request the form that it would have in HTTP/2. An upgrade keeps the two lines that ask for it.
func convert(r *http.Request) (req *stream.Request, upgrade bool) {
	req = &stream.Request{Method: r.Method, Authority: r.Host, Target: r.RequestURI, Length: -1, HasBody: r.ContentLength != 0}
	if r.ContentLength >= 0 && r.Header["Content-Length"] != nil {
		req.Length = r.ContentLength
	}
	if !strings.HasPrefix(req.Target, "/") && (req.Target != "*" || r.Method != http.MethodOptions) {
		// The absolute form, of which net/http has already taken the host.
		_, rest, _ := strings.Cut(req.Target, "://")
		if req.Target = ""; strings.IndexAny(rest, "/?") == strings.IndexByte(rest, '/') && strings.Contains(rest, "/") {
			req.Target = rest[strings.IndexByte(rest, '/'):]
		}
	}
	connection := r.Header["Connection"]
	// An upgrade to h2c would let the client write requests of its own on kproxy's connection.
	upgrade = httpguts.HeaderValuesContainsToken(connection, "upgrade") && r.Header.Get("Upgrade") != "" &&
		!slices.ContainsFunc(r.Header["Upgrade"], namesHTTP) && r.ProtoAtLeast(1, 1)

	req.Fields = fieldsOf(r.Header, func(name string) bool {
		switch name {
		case "upgrade":
			return upgrade
		case "content-length", "expect", "host", "http2-settings": // net/http answers Expect itself
			return false
		case "te":
			return slices.Equal(r.Header["Te"], []string{"trailers"})
		}
		return !stream.ConnectionSpecific(name) && !httpguts.HeaderValuesContainsToken(connection, name)
	})
	if upgrade {
		req.Fields = append(req.Fields, stream.Field{Name: "connection", Value: "Upgrade"})
	}
	return req, upgrade
}

func namesHTTP(protocols string) bool {
	for protocol := range strings.SplitSeq(strings.ToLower(protocols), ",") {
		name, _, _ := strings.Cut(strings.TrimSpace(protocol), "/")
		if name == "h2c" || name == "h2" || name == "http" || name == "tls" {
			return true
		}
	}
	return false
}

// fieldsOf sorts by name, so that a client that repeats its headers repeats the result.
func fieldsOf(header http.Header, keep func(lowerName string) bool) stream.Fields {
	fields := make(stream.Fields, 0, len(header)+1)
	for key, values := range header {
		if name := lower(key); keep(name) {
			for _, value := range values {
				fields = append(fields, stream.Field{Name: name, Value: value})
			}
		}
	}
	slices.SortStableFunc(fields, func(a, b stream.Field) int { return cmp.Compare(a.Name, b.Name) })
	return fields
}

// served hides from net/http that TLS is in use, since the handshake is done, and tells when it closes.
type served struct {
	net.Conn
	owner *Conn
}

// Read keeps a panic from net/http, which would then wait for ever for this read to return.
func (s served) Read(p []byte) (n int, err error) {
	defer s.owner.confinePanic()
	err = net.ErrClosed //nolint:wastedassign // it is the result after a panic
	n, err = s.Conn.Read(p)
	if c := s.owner; c.front.Load() == nil {
		size := c.headBytes.Add(int64(n))
		if more := headCharge(size) - headCharge(size-int64(n)); more > 0 {
			c.options.Budget.Charge(more)
		}
	}
	return n, err
}

func (s served) Close() error {
	defer s.owner.closeOnce.Do(func() { close(s.owner.closed) })
	return s.Conn.Close()
}

func (s served) CloseWrite() error { return socket.CloseWrite(s.Conn) }

// oneConn is a listener that yields one connection.
type oneConn struct {
	conn    net.Conn
	address net.Addr
}

func (l *oneConn) Accept() (net.Conn, error) {
	conn := l.conn
	if l.conn = nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.address }
