package h1

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/stream"
)

const uploadPiece = 32 << 10

// front implements stream.Front for one request. Its methods only leave notes for the handler's goroutine,
// which does the writing, and for a second goroutine that reads the body, if there is one.
type front struct {
	conn    *Conn
	w       http.ResponseWriter
	r       *http.Request
	handler stream.Handler

	news     chan struct{} // for the handler's goroutine
	credited chan struct{} // for the body's
	stop     chan struct{}
	uploaded chan struct{}
	bodyRead atomic.Bool

	mu       sync.Mutex
	status   int
	header   http.Header
	queue    stream.Buffer
	writing  int // bytes that have left the queue, and not yet reached the socket
	trailers stream.Fields
	ended    bool
	reset    bool
	closed   bool
	credit   int
}

func newFront(c *Conn, w http.ResponseWriter, r *http.Request) *front {
	return &front{conn: c, w: w, r: r, header: w.Header(), news: make(chan struct{}, 1), credit: stream.InitialWindow}
}

func notify(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Attach implements stream.Front.
func (f *front) Attach(h stream.Handler) { f.handler = h }

// SendHeaders implements stream.Front. Informational responses are left out, since net/http sends its own.
func (f *front) SendHeaders(status int, fields stream.Fields, end bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if status >= 200 && !f.closed {
		addFields(f.header, "", fields)
		f.status, f.ended = status, end
		notify(f.news)
	}
}

func addFields(header http.Header, prefix string, fields stream.Fields) {
	values := make([]string, len(fields))
	for i, field := range fields {
		key := prefix + canonical(field.Name)
		if values[i] = field.Value; header[key] == nil {
			header[key] = values[i : i+1 : i+1]
		} else {
			header[key] = append(header[key], field.Value)
		}
	}
}

// SendData implements stream.Stream.
func (f *front) SendData(p []byte, end bool) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return 0
	}
	f.queue.Append(f.conn.options.Budget, p)
	f.ended = end
	notify(f.news)
	return f.queue.Len() + f.writing
}

// SendTrailers implements stream.Stream.
func (f *front) SendTrailers(fields stream.Fields) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.trailers, f.ended = append(f.trailers, fields...), true
	notify(f.news)
}

// Queued implements stream.Stream.
func (f *front) Queued() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.queue.Len() + f.writing
}

func (f *front) buffered() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.queue.Charged() + f.writing
}

// Grant implements stream.Stream.
func (f *front) Grant(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.credit += n
	notify(f.credited)
}

// Reset implements stream.Stream. The client must see that the response is incomplete, and only the end
// of the connection can tell it.
func (f *front) Reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed {
		f.reset = true
		f.conn.Close()
		notify(f.news)
	}
}

// respond writes the response as it comes, until it has ended or the client has gone.
func (f *front) respond() {
	for begun, ended := false, false; !ended; {
		select {
		case <-f.news:
		case <-f.r.Context().Done():
			if len(f.news) == 0 {
				f.abort()
			}
			<-f.news // a client that has only half-closed can still read
		}
		f.mu.Lock()
		batch, status, reset := f.queue, f.status, f.reset
		f.queue, f.writing, ended = stream.Buffer{}, batch.Len(), f.ended
		f.mu.Unlock()

		if !begun && status != 0 {
			begun = true
			f.writeHeader(status)
		}
		var err error
		if batch.Len() > 0 {
			_, err = f.w.Write(batch.Bytes())
			batch.Release(f.conn.options.Budget)
		}
		if err == nil && begun && !reset && (!ended || f.trailers != nil) {
			err = http.NewResponseController(f.w).Flush()
		}
		if err != nil || reset {
			f.abort()
		}
		f.mu.Lock()
		sent := f.writing > 0
		f.writing = 0
		f.mu.Unlock()
		if sent && !ended {
			f.handler.OnSent()
		}
	}
	addFields(f.header, http.TrailerPrefix, f.trailers)
}

func (f *front) writeHeader(status int) {
	// A present key keeps net/http from making up a value.
	for _, key := range [...]string{"Content-Type", "Date"} {
		if f.header[key] == nil {
			f.header[key] = nil
		}
	}
	// What is left of an unread body must not be taken for the next request.
	if f.conn.goingAway.Load() || f.r.ContentLength != 0 && !f.bodyRead.Load() {
		f.header["Connection"] = []string{"close"}
	}
	f.w.WriteHeader(status)
}

// abort does not return. It makes net/http close the connection without ending the response.
func (f *front) abort() {
	f.conn.Close() // first, or a flush on the way out would begin a response with net/http's default 200
	f.handler.OnClosed(stream.Cut)
	panic(http.ErrAbortHandler)
}

func (f *front) startUpload() {
	_ = http.NewResponseController(f.w).EnableFullDuplex()
	f.mu.Lock()
	f.credited, f.stop, f.uploaded = make(chan struct{}, 1), make(chan struct{}), make(chan struct{})
	f.mu.Unlock()
	go f.upload()
}

// upload reads the body as far as it has credit.
func (f *front) upload() {
	defer close(f.uploaded)
	defer f.conn.confinePanic()
	block := stream.GetBlock(uploadPiece)
	defer stream.PutBlock(block)
	for {
		f.mu.Lock()
		credit := f.credit
		f.mu.Unlock()
		if credit == 0 {
			select {
			case <-f.credited:
				continue
			case <-f.stop:
				return
			}
		}
		n, err := f.r.Body.Read(block[:min(credit, uploadPiece)])
		f.mu.Lock()
		f.credit -= n
		f.mu.Unlock()
		whole := errors.Is(err, io.EOF)
		if whole {
			f.bodyRead.Store(true)
		}
		if n > 0 || whole {
			f.handler.OnData(block[:n], whole)
		}
		if err != nil && !whole {
			f.handler.OnClosed(stream.Malformed)
			f.Reset()
		}
		if err != nil {
			return
		}
	}
}

// close runs when the handler is about to return, after which nothing may touch the request.
func (f *front) close() {
	f.mu.Lock()
	f.closed = true
	f.queue.Release(f.conn.options.Budget)
	f.mu.Unlock()
	if f.r.ContentLength != 0 && !f.bodyRead.Load() {
		// The response has overtaken the body. It goes out, and the client gets a moment to see it and stop sending.
		_ = http.NewResponseController(f.w).Flush()
		_ = f.conn.sock.SetReadDeadline(time.Now().Add(time.Second))
	}
	if f.uploaded != nil {
		close(f.stop)
		<-f.uploaded
	}
}
