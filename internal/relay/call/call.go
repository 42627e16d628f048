// Package call holds what one client request needs from its first byte to its last: its stream, its grant, its
// timer, its attempts on backends and its accounts. What happens to the request is up to its Driver: first an exchange,
// and after the response head perhaps a feed or a tunnel.
//
// A call has no goroutine. Connections, its timer and its cluster's mover call in; the Call takes its one mutex,
// drops what comes late, and tells the Driver. So a Driver always runs under that mutex, and so do the methods
// of Call, Attempt and Search that it uses.
//
// Take a call's mutex before that of a client, gate, backend, pool or connection, and never hold two.
package call

import (
	"context"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/admit/source"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/observe/telemetry"
	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// Age is a moment in a call's life, as the time since it started. It is a third the size of a time.Time.
type Age = time.Duration

// Call is one client request. It implements stream.Handler for the client's stream.
type Call struct {
	// Fixed by Begin, but for Front, which Attempt.Inflate wraps under mu.
	Front   stream.Front
	Up      *Upstream // nil if it has no route
	Started time.Time
	client  *Client
	id      uint64
	home    *cluster.Home // nil under a policy that keeps none

	// Guarded by client.mu.
	previous, next *Call

	mu     sync.Mutex
	Grant  grant.Grant
	driver Driver
	timer  *time.Timer // nil until it is needed, and while the client's alarm stands in for it
	wakeAt Age         // 0 unless one of the two is set
	extra  *extra

	// Backend is that of the latest attempt to have served the client and ended.
	Backend  *cluster.Backend
	bytesOut int64
	waited   time.Duration // for the apiserver
	// Queued is how many bytes waited in the client's stream when that was last looked at. It is never too low.
	Queued int32
	// Era is that of the cluster's history when the request was last sent before its response began.
	Era      uint32
	Attempts uint16
	status   uint16 // 0 until the response has begun
	local    bool   // kproxy gave that answer
	waiter   bool   // the cluster's waiters may list it
	charged  bool   // with waitingCost
	done     bool

	Traits
}

// Traits are what the request's line says about it. They are fixed by Begin.
type Traits struct {
	Kind cluster.Kind
	// Watch also holds for one whose upgrade is left to the backend, and whose Kind is therefore Tunnel.
	Watch bool
	// Repeatable means that running the request twice does no harm.
	Repeatable bool
	// Proxied and Extension mean that a pod or an extension server may answer, in the apiserver's place.
	Proxied, Extension bool
	// roams means that it is a consistent read, which may leave a busy home.
	roams bool
	// stores means that it is a write, whose success shows that its backend reaches etcd.
	stores bool
}

// extra is what few calls need.
type extra struct {
	span    *telemetry.Span
	auditID string
	// stopAsking is set while one of the grant's questions is with the apiserver.
	stopAsking context.CancelFunc
}

func (c *Call) writeExtra() *extra {
	if c.extra == nil {
		c.extra = &extra{}
	}
	return c.extra
}

// Span is nil unless the request is traced.
func (c *Call) Span() *telemetry.Span {
	if c.extra == nil {
		return nil
	}
	return c.extra.span
}

// HandOver makes d the one that hears of all that happens from now on.
func (c *Call) HandOver(d Driver) { c.driver = d }

// Do runs f under the call's lock unless the call has finished. It is for a Driver's own goroutines.
func (c *Call) Do(f func()) {
	defer panics.Catch(c.onPanic)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.done {
		f()
	}
}

// onPanic catches wherever a call runs on a goroutine that is not its client's. A fault then ends
// that client's connection, and not a backend connection that others share, or the process.
func (c *Call) onPanic(p *panics.Error) {
	c.client.relay.log.Error("panic while relaying; closing the client's connection",
		"source", c.client.claim().Address, "panic", p.Value, "stack", p.Stack)
	c.client.conn.Close()
}

// Now is the call's present age.
func (c *Call) Now() Age { return time.Since(c.Started) }

// Budget is charged with whatever the call buffers.
func (c *Call) Budget() *stream.Budget { return c.client.relay.budget }

// QueueForLargeEvent is for a stream that has to assemble a large record while the budget is under pressure.
// The Driver is woken if the turn is granted later.
func (c *Call) QueueForLargeEvent() *source.Turn {
	return c.client.relay.largeEvents.Enter(c.client.claim(), c.Wake)
}

// WakeAtChange makes sure that the Driver is woken once the cluster's Changes have moved on from seen.
func (c *Call) WakeAtChange(seen uint64) {
	c.waiter = true
	if !c.Up.WaitForChange(c, seen) {
		c.WakeAt(c.Now())
	}
}

// Wake has the Driver look at its situation again. The caller must not hold the call's lock.
func (c *Call) Wake() { c.Do(func() { c.driver.Wake() }) }

// OnData implements stream.Handler.
func (c *Call) OnData(p []byte, end bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.done {
		c.driver.ClientSent(p, end)
	}
}

// OnTrailers implements stream.Handler. A request's trailers go no further (RFC 9110, section 6.5.1). The apiserver
// reads none, and closes the whole connection, under everybody else's streams, if they cross its response.
func (c *Call) OnTrailers(stream.Fields) { c.OnData(nil, true) }

// OnSent implements stream.Handler.
func (c *Call) OnSent() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.done {
		c.Queued = int32(c.Front.Queued())
		c.driver.ClientRead()
	}
}

// OnClosed implements stream.Handler.
func (c *Call) OnClosed(cause stream.Cause) {
	if cause == stream.Malformed {
		c.abandon(reason.BadRequest)
	} else {
		c.abandon(reason.ClientGone)
	}
}

// abandon finishes a call whose client is no longer there.
func (c *Call) abandon(why reason.Reason) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Finish(why)
}

// Responded reports whether the response has begun.
func (c *Call) Responded() bool { return c.status != 0 }

// SentBytes reports whether the client has been given any of the response's body.
func (c *Call) SentBytes() bool { return c.bytesOut > 0 }

// Send gives the client the next bytes of the response.
func (c *Call) Send(p []byte, end bool) {
	c.Queued = int32(c.Front.SendData(p, end))
	c.bytesOut += int64(len(p))
}

// Refuse answers in kproxy's own name, and finishes the call. A watch gets 429 in place of a 5xx,
// after which an informer would list again.
func (c *Call) Refuse(r grant.Refusal) {
	if c.Kind == cluster.Watch && r.Status >= 500 {
		r.Status, r.RetryAfter = http.StatusTooManyRequests, 1
	}
	body := kube.Status(r.Status, "kproxy: "+r.Problem, r.RetryAfter)
	fields := stream.Fields{
		{Name: "content-type", Value: "application/json"},
		{Name: "content-length", Value: strconv.Itoa(len(body))},
		{Name: "cache-control", Value: "no-cache, private"},
		{Name: "x-content-type-options", Value: "nosniff"},
		{Name: "date", Value: time.Now().UTC().Format(http.TimeFormat)},
	}
	if r.RetryAfter > 0 {
		fields = append(fields, stream.Field{Name: "retry-after", Value: strconv.Itoa(r.RetryAfter)})
	}
	if r.Status == http.StatusUnauthorized {
		c.turnAwayGuesser()
	}
	c.status, c.local = uint16(r.Status), true
	c.client.answered.Store(true)
	bodiless := c.Grant.Method == http.MethodHead
	c.Front.SendHeaders(r.Status, fields, bodiless)
	if !bodiless {
		c.Send(body, true)
	}
	c.Finish(r.Reason)
}

// GoAway sends the client's next request to a new connection.
func (c *Call) GoAway(why reason.Reason) {
	if c.client.conn.GoAway() {
		c.meter().GoAway(why)
	}
}

// turnAwayGuesser follows a 401. The apiserver does the same, so that guessing at credentials costs a handshake each time.
func (c *Call) turnAwayGuesser() {
	if !c.client.claim().Known() {
		c.dismiss()
	}
	c.GoAway(reason.Unauthorized)
}

func (c *Call) dismiss() {
	if c.client.conn.Dismiss() {
		c.client.dismissed.Store(true)
		c.meter().GoAway(reason.Unauthorized)
	}
}

// Finish releases everything, and records the call. The client's stream has been ended or is gone.
func (c *Call) Finish(why reason.Reason) {
	if c.done {
		return
	}
	c.done = true
	c.client.unlist(c)
	c.leaveHome()
	c.driver.Release()
	c.Grant.Release()
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.waiter {
		c.Up.StopWaiting(c)
	}
	c.stopWaiting()
	c.client.heads.Charge(-c.Grant.DropHead())
	if c.extra != nil && c.extra.stopAsking != nil {
		c.extra.stopAsking()
	}
	c.record(why)
}
