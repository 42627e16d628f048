package h1

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

// largeHead is the size from which a head that is still arriving is charged to the budget.
const largeHead = 8 << 10

var (
	errHeadTooLarge = errors.New("the head is too large")
	errHeadCut      = errors.New("the head did not arrive whole")
)

var readers = sync.Pool{New: func() any { return bufio.NewReader(nil) }}

// input is what the client sends. It holds a buffer only while a request is being read.
type input struct {
	conn   io.Reader
	budget *stream.Budget
	reader *bufio.Reader // reads from the input itself

	first    [1]byte // what await has read
	hasFirst bool

	latestGet repeatable

	// While a head is being read, headLimit is not 0.
	headSize, headLimit int
	headErr             error
	charged             atomic.Int64
}

// await returns once there is a byte to read.
func (in *input) await() error {
	if in.hasFirst || in.reader != nil && in.reader.Buffered() > 0 {
		return nil
	}
	in.release()
	_, err := io.ReadFull(in.conn, in.first[:])
	in.hasFirst = err == nil
	return err
}

// readAhead reads until the connection fails, or the buffer is full.
func (in *input) readAhead() error {
	if err := in.await(); err != nil {
		return err
	}
	in.acquire()
	_, err := in.reader.Peek(in.reader.Size())
	return err
}

// readHead returns a request as net/http has parsed it, and as it is relayed. The body reads from the input,
// until the next await. A repeat of the latest plain GET is not parsed, and comes only in the second form.
func (in *input) readHead(limit int) (*http.Request, *stream.Request, error) {
	in.acquire()
	in.headSize, in.headLimit, in.headErr = in.reader.Buffered(), limit, nil
	defer func() {
		in.headLimit = 0
		in.charge(0)
	}()
	// Some clients end a body with an empty line (RFC 9112, section 2.2).
	for next, _ := in.reader.Peek(1); len(next) > 0 && (next[0] == '\r' || next[0] == '\n'); next, _ = in.reader.Peek(1) {
		_, _ = in.reader.Discard(1)
	}
	_, _ = in.reader.Peek(2) // The first byte has come by itself.
	arrived, _ := in.reader.Peek(min(in.reader.Buffered(), limit))
	if req, size := in.latestGet.match(arrived); req != nil {
		_, err := in.reader.Discard(size)
		return nil, req, err
	}
	start := in.headSize - in.reader.Buffered()
	lines, size := linesOfGet(arrived)
	r, err := http.ReadRequest(in.reader)
	// The parser takes what came before an error for a whole line, and would report that line.
	if err = cmp.Or(in.headErr, err); err != nil {
		return nil, nil, err
	}
	req := convert(r)
	// If net/http found the head to end elsewhere, as at a bare line feed, a repeat would swallow another request.
	if in.headSize-in.reader.Buffered()-start == size {
		in.latestGet.remember(lines, r, req)
	}
	return r, req, nil
}

// Read is for the input's own reader.
func (in *input) Read(p []byte) (int, error) {
	if in.headLimit == 0 {
		return in.read(p)
	}
	if in.headErr == nil && in.headSize >= in.headLimit {
		in.headErr = errHeadTooLarge
	}
	if in.headErr != nil {
		return 0, in.headErr
	}
	n, err := in.read(p[:min(len(p), in.headLimit-in.headSize)])
	if n == 0 && err != nil {
		in.headErr = errHeadCut
	}
	in.headSize += n
	if in.headSize >= largeHead {
		in.charge(in.headSize)
	}
	return n, in.headErr
}

func (in *input) read(p []byte) (int, error) {
	if in.hasFirst {
		p[0], in.hasFirst = in.first[0], false
		return 1, nil
	}
	return in.conn.Read(p)
}

func (in *input) charge(size int) {
	old := int(in.charged.Swap(int64(size)))
	if old != size {
		in.budget.Charge(size - old)
	}
}

// takeBuffered returns what readAhead has read, for a caller that goes on with the bare connection.
func (in *input) takeBuffered() (taken []byte) {
	if in.reader != nil {
		buffered, _ := in.reader.Peek(in.reader.Buffered())
		taken = append(taken, buffered...)
	}
	in.release()
	return taken
}

func (in *input) acquire() {
	if in.reader == nil {
		in.reader = readers.Get().(*bufio.Reader)
		in.reader.Reset(in)
	}
}

func (in *input) release() {
	if in.reader != nil {
		in.reader.Reset(nil)
		readers.Put(in.reader)
		in.reader = nil
	}
}
