package h1

import (
	"net/http"
	"sync"

	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// front implements stream.Front for one request.
type front struct {
	conn *Conn

	mu         sync.Mutex
	handler    stream.Handler // nil once the response is out, or abandoned
	out        response
	withWriter int // bytes that have left out, and not yet reached the socket
	writing    bool
	credit     int
	bodyUnread bool
	switched   bool // by SwitchHere
}

// newFront takes a nil request for a plain GET, or one that could not be parsed.
func (c *Conn) newFront(r *http.Request) *front {
	f := &front{conn: c, credit: stream.InitialWindow, out: response{budget: c.options.Budget}}
	if r != nil {
		f.bodyUnread, f.out.bodiless, f.out.noChunks = r.ContentLength != 0, r.Method == http.MethodHead, !r.ProtoAtLeast(1, 1)
	}
	c.front.Store(f)
	return f
}

// Attach implements stream.Front.
func (f *front) Attach(h stream.Handler) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.handler = h
}

func (f *front) openLocked() bool { return f.handler != nil && !f.out.ended }

// SendHeaders implements stream.Front. Informational responses are left out, since upload sends its own.
func (f *front) SendHeaders(status int, fields stream.Fields, end bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if status >= 200 && f.openLocked() {
		// What is left of an unread body must not be taken for the next request.
		f.out.last = f.out.last || f.conn.goingAway.Load() || f.bodyUnread
		f.out.head(status, fields, end)
		if f.out.endsWithClose {
			// An ordinary close would pass for the end of the body, whoever makes it, and even if the process dies.
			f.conn.sock.SetResetOnClose(true)
		}
		f.wakeWriterLocked()
	}
}

// SendData implements stream.Stream.
func (f *front) SendData(p []byte, end bool) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.openLocked() {
		return 0
	}
	f.out.data(p)
	if end {
		f.endLocked(nil)
	}
	f.wakeWriterLocked()
	return f.out.bytes.Len() + f.withWriter
}

// SendTrailers implements stream.Stream.
func (f *front) SendTrailers(fields stream.Fields) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.openLocked() {
		f.endLocked(fields)
		f.wakeWriterLocked()
	}
}

// endLocked lets go of the handler, which a client that does not read would keep alive with all that it holds.
func (f *front) endLocked(trailers stream.Fields) {
	f.out.end(trailers)
	f.handler = finished{}
}

// finished stands in for the handler of a response that has ended.
type finished struct{}

func (finished) OnData([]byte, bool)      {}
func (finished) OnTrailers(stream.Fields) {}
func (finished) OnSent()                  {}
func (finished) OnClosed(stream.Cause)    {}

// Queued implements stream.Stream.
func (f *front) Queued() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.out.bytes.Len() + f.withWriter
}

func (f *front) buffered() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.out.bytes.Charged() + f.withWriter
}

func (f *front) ended() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.out.ended
}

func (f *front) isLast() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.out.last
}

func (f *front) endsWithClose() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.out.endsWithClose
}

func (f *front) makeLast() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.out.last = true
}

func (f *front) awaitsBody() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.bodyUnread
}

// Grant implements stream.Stream.
func (f *front) Grant(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.credit += n
	f.conn.wakeReader()
}

// Reset implements stream.Stream. The client must see that the response is incomplete, and only the end
// of the connection can tell it.
func (f *front) Reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.handler != nil {
		f.conn.Close()
	}
}

// abandon gives up a response that has not been written, and tells the handler.
func (f *front) abandon(cause stream.Cause) {
	h := f.detach()
	if h != nil {
		h.OnClosed(cause)
	}
}

func (f *front) detach() (h stream.Handler) {
	f.mu.Lock()
	defer f.mu.Unlock()
	h, f.handler = f.handler, nil
	f.out.bytes.Release(f.out.budget)
	return h
}

func (f *front) wakeWriterLocked() {
	if !f.writing {
		f.writing = true
		f.conn.writer.Add(1)
		f.conn.options.Writers.Go(f.write)
	}
}

// write is the writer. Whatever is sent while it waits for the processor or the socket shares its next write.
func (f *front) write() {
	c := f.conn
	defer c.writer.Done()
	defer panics.Catch(c.onPanic)
	var batch stream.Buffer
	defer batch.Release(c.options.Budget) // after a panic
	for {
		var ends bool
		batch, ends = f.nextBatch()
		if batch.Len() == 0 && !ends {
			return
		}
		err := c.sock.WriteThrough(c.rw, batch.Bytes())
		batch.Release(c.options.Budget)
		h := f.written()
		switch {
		case err != nil || h == nil:
			c.Close()
			return
		case ends:
			f.detach()
			c.responded(f)
			return
		}
		h.OnSent()
	}
}

// nextBatch takes the output. If there is none and the response goes on, the writer must return.
func (f *front) nextBatch() (batch stream.Buffer, ends bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	batch, f.out.bytes = f.out.bytes, stream.Buffer{}
	f.withWriter = batch.Len()
	f.writing = batch.Len() > 0 || f.out.ended
	return batch, f.out.ended
}

func (f *front) written() stream.Handler {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.withWriter = 0
	return f.handler
}
