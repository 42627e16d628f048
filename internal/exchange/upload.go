package exchange

import (
	"strings"

	"github.com/kproxy/kproxy/internal/stream"
)

// maxKeptBody is the largest body that the apiserver's API takes.
const maxKeptBody = 3 << 20

// upload is the request's body on its way to a backend.
type upload struct {
	// kept is the body so far, for another attempt. While no attempt is open the client gets no credit,
	// so its window bounds this.
	kept       stream.Buffer
	declared   int64
	received   int64
	owed       int32 // bytes for which the client has had no credit
	hasBody    bool
	open       bool // more may come
	replayable bool // kept lacks nothing
}

// OnData implements stream.Handler.
func (x *exchange) OnData(p []byte, end bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.done {
		return
	}
	u := &x.upload
	u.open = !end
	u.received += int64(len(p))
	u.owed += int32(len(p))
	if size := u.kept.Len() + len(p); x.current != nil && (size > maxKeptBody || size > stream.InitialWindow && x.budget().Pressure()) {
		x.forgetBodyLocked()
	}
	if u.replayable {
		u.kept.Append(x.budget(), p)
	}
	if x.current != nil {
		x.creditUploadLocked(x.current.stream.SendData(p, end))
	}
}

// OnTrailers implements stream.Handler.
func (x *exchange) OnTrailers(fields stream.Fields) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.done {
		return
	}
	x.upload.open = false
	e, auth := x.rare(), x.up.Rules().Auth
	for _, f := range fields {
		// Nothing that says who is asking belongs in a trailer, whatever the backend would make of it.
		if !forged(f.Name, auth) && f.Name != "authorization" && !strings.HasPrefix(f.Name, "impersonate-") {
			e.trailers = append(e.trailers, f)
		}
	}
	size := e.trailers.Size()
	x.headerCharge += int32(size)
	x.budget().Charge(size)
	if x.current != nil {
		x.current.stream.SendTrailers(e.trailers)
	}
}

func (x *exchange) replayBodyLocked(a *attempt) {
	u, trailers := &x.upload, x.extras().trailers
	queued := a.stream.SendData(u.kept.Bytes(), !u.open && trailers == nil)
	if trailers != nil {
		a.stream.SendTrailers(trailers)
	}
	x.creditUploadLocked(queued)
}

// creditUploadLocked lets the client replace the bytes that have left the backend's queue.
func (x *exchange) creditUploadLocked(queued int) {
	if u := &x.upload; int(u.owed) > queued && u.open {
		x.front.Grant(int(u.owed) - queued)
		u.owed = int32(queued)
	}
}

func (x *exchange) forgetBodyLocked() {
	x.upload.kept.Release(x.budget())
	x.upload.replayable = false
}
