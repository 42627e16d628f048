package h1

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/kproxy/kproxy/internal/exchange"
	"github.com/kproxy/kproxy/internal/reason"
	"github.com/kproxy/kproxy/internal/socket"
	"github.com/kproxy/kproxy/internal/stream"
)

// spliceBatch is the most that one write of a tunnel carries.
const spliceBatch = 63 << 10

// tunnel reports whether it has dealt with the client. Otherwise the exchange has an answer on the front.
func (c *Conn) tunnel(r *http.Request, t *exchange.Tunnel) bool {
	// A client may half-close right behind its request, so the end of its input says nothing here.
	// The exchange bounds the wait for a connection, and the backend's health the wait for its answer.
	select {
	case <-t.Dialled():
	case <-t.Context().Done():
		return false
	}
	if c.tunnelEnd.Store(t.Sock); c.closed.Load() {
		return true
	}
	head := &io.LimitedReader{R: t.Conn, N: int64(c.options.HeaderSize)}
	backend := bufio.NewReader(head)
	stopMinding := c.mind(func(<-chan struct{}) {
		// A client that has stopped sending, or sent more than is read ahead, may be gone; only a write would tell.
		if err := c.in.readAhead(); !errors.Is(err, os.ErrDeadlineExceeded) {
			_ = t.Sock.SetReadDeadline(time.Now().Add(doubtGrace))
		}
	})
	defer stopMinding()
	resp, why := roundTrip(t, backend, r)
	if resp == nil {
		t.Failed(why)
		return false
	}
	defer resp.Body.Close()
	head.N = math.MaxInt64
	if !t.Answered(resp.StatusCode, fieldsOf(resp.Header, func(string) bool { return true })) {
		return false
	}
	why = reason.ConnectionLost
	defer func() { t.Finish(why) }()
	defer context.AfterFunc(t.Context(), c.Close)()
	if resp.StatusCode == http.StatusSwitchingProtocols {
		stopMinding()
		_ = t.Sock.SetReadDeadline(time.Time{})
		why = c.splice(t, resp, backend)
	} else if c.relayRefusal(r, t, resp) {
		why = reason.Completed
		stopMinding()
		c.closeWrite()
		c.linger()
	}
	return true
}

// roundTrip sends the request and reads the final response's head, or says why it could not.
func roundTrip(t *exchange.Tunnel, backend *bufio.Reader, r *http.Request) (*http.Response, reason.Reason) {
	var head strings.Builder
	head.WriteString(t.Request.Method + " " + t.Request.Target + " HTTP/1.1\r\nHost: " + t.Request.Authority + "\r\n")
	for _, f := range t.Request.Fields {
		if !httpguts.ValidHeaderFieldValue(f.Value) {
			return nil, reason.BadRequest
		}
		head.WriteString(canonical(f.Name) + ": " + f.Value + "\r\n")
	}
	if _, err := io.WriteString(t.Conn, head.String()+"\r\n"); err != nil {
		return nil, reason.ConnectionLost
	}
	for {
		resp, err := http.ReadResponse(backend, r)
		var broken *net.OpError
		switch {
		case errors.Is(err, io.ErrUnexpectedEOF) || errors.As(err, &broken):
			return nil, reason.ConnectionLost
		case err != nil || resp.StatusCode < 100:
			return nil, reason.BadResponse
		case resp.StatusCode == http.StatusSwitchingProtocols && !offered(r, resp.Header.Get("Upgrade")):
			return nil, reason.BadResponse
		case resp.StatusCode == http.StatusSwitchingProtocols || resp.StatusCode >= 200:
			return resp, ""
		}
	}
}

// offered takes no empty member of the client's list for a protocol (RFC 9110, section 5.6.1).
func offered(r *http.Request, protocol string) bool {
	return protocol != "" && httpguts.HeaderValuesContainsToken(r.Header["Upgrade"], protocol)
}

// relayRefusal passes on any answer but a 101, and reports whether all of it got through.
func (c *Conn) relayRefusal(r *http.Request, t *exchange.Tunnel, resp *http.Response) bool {
	out := response{budget: c.options.Budget, bodiless: r.Method == http.MethodHead, last: true}
	defer out.bytes.Release(out.budget)
	passable := func(name string) bool { return httpguts.ValidHeaderFieldName(name) && !stream.ConnectionSpecific(name) }
	out.head(resp.StatusCode, fieldsOf(resp.Header, passable), false)
	piece := make([]byte, 4<<10)
	for {
		err := c.sock.WriteThrough(c.rw, out.bytes.Bytes())
		if out.bytes.Release(out.budget); err != nil || out.ended {
			return err == nil
		}
		n, err := resp.Body.Read(piece)
		t.BytesOut.Add(int64(n))
		if out.data(piece[:n]); errors.Is(err, io.EOF) {
			out.end(nil)
		} else if err != nil {
			return false
		}
	}
}

// splice joins the two connections until both directions have ended.
func (c *Conn) splice(t *exchange.Tunnel, resp *http.Response, backend *bufio.Reader) reason.Reason {
	var head strings.Builder
	head.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = resp.Header.Write(&head)
	head.WriteString("\r\n")

	// Either side may have sent payload right behind its head.
	fromClient := c.in.takeBuffered()
	fromBackend, _ := backend.Peek(backend.Buffered())
	clientEnd, backendEnd := end{c.sock, c.rw}, end{t.Sock, t.Conn}
	upward := make(chan error, 1)
	go func() {
		// After a failed read or a panic, the other direction has nobody to serve.
		err := errRead
		defer func() {
			if upward <- err; errors.Is(err, errRead) {
				_ = t.Sock.Close()
			}
		}()
		defer c.confinePanic()
		err = pipe(backendEnd, clientEnd, fromClient, &t.BytesIn)
	}()
	downErr := pipe(clientEnd, backendEnd, append([]byte(head.String()), fromBackend...), &t.BytesOut)
	// A failed read in one direction makes the other fail too, so only the order tells which side broke.
	upwardEndedFirst := len(upward) > 0
	if downErr != nil {
		// What was written still reaches the client.
		_ = socket.CloseWrite(c.rw)
		_ = c.sock.SetReadDeadline(time.Now().Add(time.Second))
		_ = t.Sock.Close()
	}
	upErr := <-upward
	switch {
	case errors.Is(upErr, errRead) && (downErr == nil || upwardEndedFirst), errors.Is(downErr, errWrite):
		return reason.ClientGone
	case downErr != nil:
		return reason.ConnectionLost
	}
	return reason.Completed
}

// end is one side of a tunnel.
type end struct {
	sock *socket.Conn
	conn net.Conn
}

var errRead, errWrite = errors.New("read failed"), errors.New("write failed")

// pipe copies until src ends, and passes a half-close on. A stalled reader stalls it, and so the sender.
func pipe(dst, src end, first []byte, count *atomic.Int64) error {
	write := func(p []byte) bool {
		count.Add(int64(len(p)))
		return len(p) == 0 || dst.sock.WriteThrough(dst.conn, p) == nil
	}
	if !write(first) {
		return errWrite
	}
	for {
		batch, err := src.readBatch()
		written := write(batch)
		stream.PutBlock(batch)
		switch {
		case !written:
			return errWrite
		case errors.Is(err, io.EOF):
			_ = dst.sock.CloseWriteThrough(dst.conn)
			return nil
		case err != nil:
			return errRead
		}
	}
}

// readBatch returns a pooled block with whatever has arrived. It waits for one byte without a block,
// so that a quiet session holds none.
func (e end) readBatch() ([]byte, error) {
	var first [1]byte
	n, err := e.conn.Read(first[:])
	batch := append(stream.GetBlock(spliceBatch), first[:n]...)
	if err != nil {
		return batch, err
	}
	e.sock.SetImpatient(true)
	defer e.sock.SetImpatient(false)
	for err == nil && len(batch) < spliceBatch {
		n, err = e.conn.Read(batch[len(batch):spliceBatch])
		batch = batch[:len(batch)+n]
	}
	if errors.Is(err, socket.ErrWouldWait) {
		err = nil
	}
	return batch, err
}
