// Package socket is the layer below TLS. It batches system calls, notes when the peer was last heard,
// and sets the TCP options that find a dead peer.
package socket

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

// readAhead is the most that one system call reads. TLS alone would ask for one record at a time.
// shortRead takes its place while memory is short, if reads are charged.
const readAhead, shortRead = 128 << 10, 16 << 10

// Conn is a connection that holds no buffer while it is idle.
type Conn struct {
	net.Conn
	raw   syscall.RawConn // nil for a connection in memory
	born  time.Time
	heard atomic.Int64 // since born
	// writeTab is charged with the bytes that Write gathers, and readTab with those that are read ahead. Either may be nil.
	writeTab, readTab *stream.Tab

	// The reader only. Results pass through fields so that the callback is allocated once.
	ahead        []byte
	taken        int
	readErr      error
	readFD       func(fd uintptr) bool
	nonBlocking  bool
	behind       bool  // the latest read was large
	marked       bool  // the kernel reports no fewer bytes than paceMark
	readLimit    int32 // 0 for readAhead
	records      recordCutter
	worthWaiting func() bool // may be nil

	// TLS may answer a key update from the reader, so writes need a lock of their own.
	writeMu  sync.Mutex
	corked   []byte
	unsent   []byte
	writeErr error
	writeFD  func(fd uintptr) bool
}

// Wrap takes over conn.
func Wrap(conn net.Conn) *Conn {
	c := &Conn{Conn: conn, born: time.Now(), raw: rawOf(conn)}
	c.readFD, c.writeFD = c.tryRead, c.tryWrite
	return c
}

// ChargeWrites has tab pay for what a stalled write holds. It must come before WriteThrough.
func (c *Conn) ChargeWrites(tab *stream.Tab) { c.writeTab = tab }

// ChargeReads has tab pay for what has been read ahead, from now until the next call. Only the
// reader may call it, and the last call must give nil.
func (c *Conn) ChargeReads(tab *stream.Tab) {
	c.readTab.Charge(-cap(c.ahead))
	c.readTab = tab
	c.readTab.Charge(cap(c.ahead))
}

// Heard is when bytes last arrived, or the zero time.
func (c *Conn) Heard() time.Time {
	if since := c.heard.Load(); since != 0 {
		return c.born.Add(time.Duration(since - 1))
	}
	return time.Time{}
}

func (c *Conn) noteRead() { c.heard.Store(int64(time.Since(c.born)) + 1) }

// Unread reports whether the kernel holds bytes that kproxy has been too busy to read.
func (c *Conn) Unread() bool { return Unread(c.Conn) }

// Unread is Conn.Unread for a connection that may not have been wrapped yet.
func Unread(conn net.Conn) bool {
	n := 0
	if raw := rawOf(conn); raw != nil {
		_ = raw.Control(func(fd uintptr) {
			n, _, _ = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
		})
	}
	return n > 0
}

// rawOf returns nil for a connection in memory.
func rawOf(conn net.Conn) syscall.RawConn {
	if sc, ok := conn.(syscall.Conn); ok {
		if raw, err := sc.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// Undelivered is how many written bytes the peer's kernel has yet to acknowledge, or 0 where that cannot be known.
func (c *Conn) Undelivered() int { return Undelivered(c.Conn) }

// Undelivered is Conn.Undelivered for a connection whose Conn is not at hand.
func Undelivered(conn net.Conn) (n int) {
	if raw := rawOf(conn); raw != nil {
		_ = raw.Control(func(fd uintptr) { n = sendQueue(fd) })
	}
	return n
}

// Peek returns the bytes that Read would, waiting until there are at least n. It is for short preambles.
func (c *Conn) Peek(n int) ([]byte, error) {
	for len(c.ahead)-c.taken < n {
		have := append([]byte(nil), c.ahead[c.taken:]...)
		c.dropAhead()
		err := c.fill()
		if len(have) > 0 {
			joined := append(append(stream.GetBlock(len(have)+len(c.ahead)), have...), c.ahead...)
			c.dropAhead()
			c.keepAhead(joined)
		}
		if err != nil {
			return c.ahead, err
		}
	}
	return c.ahead[c.taken:], nil
}

// Await returns once Read has bytes to give.
func (c *Conn) Await() error {
	if c.ahead != nil {
		return nil
	}
	return c.fill()
}

// Pass waits for bytes without a buffer, and hands them to take. From then on, no read takes more than most from the kernel.
func (c *Conn) Pass(most int, take func([]byte) error) error {
	c.readLimit = int32(most)
	p, err := c.Peek(1)
	if err == nil {
		err = take(p)
	}
	c.dropAhead()
	return err
}

// ErrWouldWait is a temporary error, after which a TLS connection can go on reading.
var ErrWouldWait net.Error = wouldWait{}

type wouldWait struct{}

func (wouldWait) Error() string   { return "no more bytes have been read ahead" }
func (wouldWait) Timeout() bool   { return true }
func (wouldWait) Temporary() bool { return true }

// SetImpatient turns non-blocking reads on or off. While they are on, Read returns only bytes that are already
// buffered, and then ErrWouldWait. Only the reader may call it.
func (c *Conn) SetImpatient(nonBlocking bool) { c.nonBlocking = nonBlocking }

func (c *Conn) Read(p []byte) (int, error) {
	if c.ahead == nil {
		if c.nonBlocking {
			return 0, ErrWouldWait
		}
		// A one-byte read only waits for data, and non-blocking reads follow it, so it must fill the buffer for them.
		if c.raw == nil && len(p) > 1 {
			return c.readDirect(p)
		}
		if err := c.fill(); err != nil {
			return 0, err
		}
	}
	n := copy(p, c.records.take(c.ahead[c.taken:min(len(c.ahead), c.taken+len(p))]))
	c.taken += n
	if c.taken == len(c.ahead) {
		c.dropAhead()
	}
	return n, nil
}

func (c *Conn) readDirect(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.noteRead()
	}
	return n, err
}

func (c *Conn) keepAhead(block []byte) {
	c.ahead = block
	c.readTab.Charge(cap(block))
}

func (c *Conn) dropAhead() {
	if c.ahead != nil {
		c.readTab.Charge(-cap(c.ahead))
		stream.PutBlock(c.ahead)
	}
	c.ahead, c.taken = nil, 0
}

func (c *Conn) fill() error {
	if c.raw == nil {
		block := stream.GetBlock(4 << 10)
		n, err := c.readDirect(block[:cap(block)])
		if n > 0 {
			c.keepAhead(block[:n])
			return nil
		}
		return err
	}
	switch paced := c.worthWaiting != nil && c.worthWaiting(); {
	case c.behind:
		// Yield to the writers that this reader has woken. A reader that always finds data would otherwise keep
		// the processor, and their queues would grow.
		runtime.Gosched()
	case paced:
		c.awaitTick()
	}
	c.readErr = nil
	if err := c.raw.Read(c.readFD); err != nil {
		return err
	}
	return c.readErr
}

// tryRead borrows a block only for the system call, so that waiting for bytes costs no memory.
func (c *Conn) tryRead(fd uintptr) (done bool) {
	size := cmp.Or(int(c.readLimit), readAhead)
	if c.readTab != nil && c.readTab.Budget.Pressure() {
		size = shortRead
	}
	block := stream.GetBlock(size)
	n, errno := readNow(fd, block[:cap(block)])
	if errno == 0 && n > 0 {
		c.keepAhead(block[:n])
		c.behind = n >= size/2
		c.noteRead()
		return true
	}
	stream.PutBlock(block)
	switch errno {
	case syscall.EAGAIN:
		// Bytes that came just before the mark went may never be reported.
		return c.unmark(fd) && c.tryRead(fd)
	case 0:
		c.readErr = io.EOF
	default:
		c.readErr = c.opError("read", errno)
	}
	return true
}

func (c *Conn) opError(op string, errno syscall.Errno) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}

func (c *Conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.corked == nil {
		return c.writeLocked(p)
	}
	if len(c.corked)+len(p) > cap(c.corked) {
		if _, err := c.writeLocked(c.corked); err != nil {
			return 0, err
		}
		c.corked = c.corked[:0]
		if len(p) > cap(c.corked) {
			return c.writeLocked(p)
		}
	}
	c.corked = append(c.corked, p...)
	return len(p), nil
}

func (c *Conn) writeLocked(p []byte) (int, error) {
	if c.raw == nil {
		return c.Conn.Write(p)
	}
	c.unsent, c.writeErr = p, nil
	err := c.raw.Write(c.writeFD)
	n := len(p) - len(c.unsent)
	c.unsent = nil
	if err == nil {
		err = c.writeErr
	}
	return n, err
}

func (c *Conn) tryWrite(fd uintptr) (done bool) {
	for len(c.unsent) > 0 {
		n, errno := writeNow(fd, c.unsent)
		if errno == syscall.EAGAIN {
			return false
		}
		if errno != 0 {
			c.writeErr = c.opError("write", errno)
			break
		}
		c.unsent = c.unsent[n:]
	}
	return true
}

// WriteThrough writes p to upper, which is c or a TLS connection on c. The records that TLS makes of it
// share system calls.
func (c *Conn) WriteThrough(upper net.Conn, p []byte) error {
	const recordSize, recordOverhead, maxBatch = 16 << 10, 32, 256 << 10
	// Gathering is a second copy, which a stalled reader would pin.
	if upper == net.Conn(c) || len(p) <= recordSize || c.writeTab != nil && c.writeTab.Budget.Pressure() {
		_, err := upper.Write(p)
		return err
	}
	c.cork(min(len(p)+(len(p)/recordSize+1)*recordOverhead, maxBatch))
	_, err := upper.Write(p)
	return c.uncork(err)
}

// CloseWriteThrough half-closes upper, which is c or a TLS connection on c. It waits for a stalled reader as
// a write does. TLS alone would drop its closing alert after 5 s, and the peer would never learn of the end.
func (c *Conn) CloseWriteThrough(upper net.Conn) error {
	if upper == net.Conn(c) {
		return c.CloseWrite()
	}
	const roomForAlert = 128
	c.cork(roomForAlert)
	err := CloseWrite(upper)
	_ = c.SetWriteDeadline(time.Time{})
	return c.uncork(err)
}

// cork makes Write gather up to size bytes.
func (c *Conn) cork(size int) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.corked = stream.GetBlock(size)
	c.writeTab.Charge(cap(c.corked))
}

// uncork sends what has been gathered, unless gathering it ended in err.
func (c *Conn) uncork(err error) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if err == nil {
		_, err = c.writeLocked(c.corked)
	}
	c.writeTab.Charge(-cap(c.corked))
	stream.PutBlock(c.corked)
	c.corked = nil
	return err
}

// SetResetOnClose says whether closing the connection resets it, and drops what the peer has not yet received.
func (c *Conn) SetResetOnClose(reset bool) {
	seconds := -1
	if reset {
		seconds = 0
	}
	if tcp, ok := c.Conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(seconds)
	}
}

// CloseWrite half-closes the connection.
func (c *Conn) CloseWrite() error { return CloseWrite(c.Conn) }

// CloseWrite tells the peer of conn that nothing more will come, and leaves the other direction open.
func CloseWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
