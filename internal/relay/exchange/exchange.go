// Package exchange sees one client request as far as its response head, over as many attempts on backends as is safe.
// It relays an ordinary body itself. A watch or a followed log it hands to a feed, and an upgrade to a tunnel.
package exchange

import (
	"net/http"
	"strings"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/relay/feed"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// phase is where an exchange stands.
type phase uint8

const (
	// admitting waits for the grant's first renewal.
	admitting phase = iota
	// waiting has no attempt, and looks for a backend.
	waiting
	// sent has one attempt, and hedged a second beside it. Whichever answers first wins.
	sent
	hedged
	// relaying passes the response's body on.
	relaying
	// done has finished the call, or handed it over.
	done
)

// exchange implements call.Driver.
type exchange struct {
	call.Passive
	call *call.Call
	// watch is the feed that will take over, if the request is a watch.
	watch *feed.Watch
	// log is that of a followed log.
	log *feed.Log

	current, hedge *call.Attempt
	search         *call.Search
	refusals       *refusals
	upload         upload

	lastBytes call.Age // of a long-running response
	owed      int32    // bytes of the response for which the backend has had no credit
	runs      uint8    // failed attempts that may have run
	phase     phase
	// These are about the current attempt. mayHedge means that the budget has allowed a hedge for slowness alone.
	slowness slowness
	mayHedge bool
}

// Acceptor takes the requests of one client connection. It implements stream.Acceptor.
type Acceptor call.Client

// Accept implements stream.Acceptor.
func (a *Acceptor) Accept(s stream.Front, req *stream.Request) {
	x := newExchange(strings.Contains(req.Target, "watch"))
	x.upload = upload{declared: req.Length, open: req.HasBody, hasBody: req.HasBody, replayable: true}
	(*call.Client)(a).Start(x.call, s, x, func() {
		if !x.call.Begin(req) {
			return
		}
		if x.call.Kind == cluster.Watch {
			x.watch = feed.NewWatch(x.call)
		}
		if x.call.Kind == cluster.LongRunning && !req.HasBody {
			x.log = feed.NewLog(x.call)
		}
		x.advance(0)
	})
}

// Reject implements stream.Acceptor.
func (a *Acceptor) Reject(s stream.Front, status int, problem string) {
	x := newExchange(false)
	(*call.Client)(a).Start(x.call, s, x, func() {
		x.call.Refuse(grant.Refusal{Status: status, Reason: reason.BadRequest, Problem: problem})
	})
}

// newExchange allocates the call along with it, unless that is likely to outlive the exchange by far.
func newExchange(mayBeWatch bool) *exchange {
	if mayBeWatch {
		return &exchange{call: &call.Call{}}
	}
	both := new(struct {
		exchange exchange
		call     call.Call
	})
	both.exchange.call = &both.call
	return &both.exchange
}

// advance takes one step after another for as long as each changes the phase. After the last, something will wake the exchange.
func (x *exchange) advance(now call.Age) {
	if x.watch != nil && x.watch.Deadline() != 0 && x.phase < relaying {
		if now >= x.watch.Deadline() {
			x.call.Refuse(grant.Refusal{Status: http.StatusGatewayTimeout, Reason: reason.Timeout, Problem: "no apiserver took the watch within its timeoutSeconds"})
			return
		}
		x.call.WakeAt(x.watch.Deadline())
	}
	for before := done; x.phase != before; {
		before = x.phase
		switch x.phase {
		case admitting:
			x.admit(now)
		case waiting:
			x.retry(now)
		case sent:
			x.followSlowAttempt(now)
			if x.phase == sent {
				x.considerHedge(now)
			}
		case hedged:
			x.judgeHedge(now)
		case relaying, done:
		}
	}
}

// Wake implements call.Driver.
func (x *exchange) Wake() { x.advance(x.call.Now()) }

// End implements call.Driver. A response that has begun is reset, or the client would take a part
// of a log or a download for the whole.
func (x *exchange) End(why reason.Reason) bool {
	if x.phase == relaying {
		x.call.Front.Reset()
		x.call.Finish(why)
		return true
	}
	problem := "the request was ended (" + string(why) + "); whether it took effect is unknown"
	if x.watch != nil {
		problem = "the watch was ended before it began (" + string(why) + "); try again"
	}
	x.call.Refuse(grant.Refusal{Status: http.StatusBadGateway, Reason: why, Problem: problem})
	return true
}

// Release implements call.Driver.
func (x *exchange) Release() {
	x.dropHedge()
	x.drop(x.current)
	x.forgetBody()
	x.phase = done
}

// drop ends an attempt, which may be nil, and frees its place in the exchange.
func (x *exchange) drop(a *call.Attempt) {
	x.refusals.release(a, x.call.Budget())
	if a == x.current {
		a.Dismiss()
		x.endEtcdCheck()
		x.current = nil
	} else {
		a.Drop()
		x.hedge = nil
	}
}

func (x *exchange) dropHedge() {
	if x.hedge != nil {
		x.drop(x.hedge)
	}
	x.setSearch(nil)
}

func (x *exchange) setSearch(s *call.Search) {
	x.search.Stop()
	x.search = s
}

// Usage implements call.Driver.
func (x *exchange) Usage() call.Usage {
	u := call.Usage{BytesIn: x.upload.received, Held: x.upload.kept.Charged(), LastEvent: x.lastBytes}
	for _, a := range [...]*call.Attempt{x.hedge, x.current} {
		if a != nil {
			u.Backend = a.Backend
			u.Held += a.Stream.Queued()
		}
	}
	return u
}
