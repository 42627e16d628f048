package exchange

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// holdLimit is how long a request waits for some backend to take it.
	holdLimit = 5 * time.Second
	// briefHold takes its place when it is known why none can. That is time enough to read the
	// backends' discovery, or to test them, once more.
	briefHold = 1500 * time.Millisecond
	// maxRuns bounds the attempts of a read that may have run and failed, so that one bad request cannot
	// go round the backends for ever. maxAttempts bounds all.
	maxRuns     = 4
	maxAttempts = 40
	// triesAtHome is how often a request goes to a home that keeps retiring the connection under it.
	triesAtHome = 3
)

// renew reports whether the grant allows an attempt, and refuses the request if it never will.
func (x *exchange) renew(now call.Age) bool {
	allowed, refusal := x.call.Renew(now)
	if refusal.Refuses() {
		x.call.Refuse(refusal)
	}
	return allowed
}

func (x *exchange) outline() call.Outline {
	o := call.Outline{Target: x.call.Grant.Target, Length: x.upload.declared, HasBody: x.upload.hasBody}
	if x.watch != nil {
		o.Target = x.watch.FirstTarget()
	}
	return o
}

// admit makes the first attempt, which needs no search if all goes well.
func (x *exchange) admit(now call.Age) {
	if !x.renew(now) {
		return
	}
	c := x.call
	want := c.Want(call.Detour{})
	c.Up.CountSteering(&want.Scope)
	if !c.Backlogged() {
		if b := c.Up.Pick(&want, c.Started.Add(now)); b != nil {
			x.begin(c.Open(b, nil, x.outline()))
		}
	}
	if x.current == nil {
		x.searchUnpaced(reason.Unsent, nil, now)
		x.phase = waiting
	}
}

// begin makes a, unless it is nil, the current attempt.
func (x *exchange) begin(a *call.Attempt) {
	if a == nil {
		return
	}
	x.current, x.phase, x.slowness, x.mayHedge = a, sent, prompt, false
	if x.upload.hasBody {
		x.replayBody()
	}
}

func (x *exchange) searchUnpaced(why reason.Reason, from *cluster.Backend, now call.Age) {
	x.setSearch(x.call.NewSearch(why, from, now))
	x.search.Pace = call.Unpaced
}

func (x *exchange) retry(now call.Age) {
	s := x.search
	switch {
	case s.RefuseIfSwamped() || !x.renew(now):
		return
	case s.Overdue(now, holdLimit) || x.call.Attempts >= maxAttempts:
		x.refuseForNoBackend(x.obstacle())
		return
	}
	a, found := x.searchStep(now)
	x.begin(a)
	if a == nil && !s.Queued() {
		x.call.WakeAt(s.Began + holdLimit)
	}
	if found == call.Nothing {
		x.considerObstacle(now)
	}
}

func (x *exchange) searchStep(now call.Age) (*call.Attempt, call.Found) {
	s := x.search
	if now < s.NotBefore {
		x.call.WakeAt(s.NotBefore)
		return nil, call.Later
	}
	a, found := s.Step(now, x.refusals.detour(), nil, x.outline())
	if a != nil && s.From != nil && s.Why != reason.APINotServed && s.Why != reason.RefusedAway {
		x.call.Up.Meter.Retry(s.Why)
		s.From.Departed(cluster.RequestResent)
	}
	return a, found
}

// considerObstacle deals with a request that has found no backend although some work.
func (x *exchange) considerObstacle(now call.Age) {
	c, d := x.call, x.refusals.detour()
	if c.Up.Best(nil) >= healthcheck.Dead || c.MayFind(d, healthcheck.Suspect) {
		return
	}
	if d.Refusers != nil && len(c.Up.Servers(c.Grant.API(), d.Refusers)) == 0 {
		if b := x.unmetServer(); b != nil {
			problem := fmt.Sprintf("no apiserver in use serves %.200s, but %s may, and kproxy has not reached it since its own start", c.Grant.API(), b.Address)
			x.refuseForNoBackend(cluster.Obstacle{Reason: reason.APIAbsent, Problem: problem})
			return
		}
		// The backend that was still to be asked has gone, and nothing says that it served the API.
		x.refusals.Refusers, x.refusals.takesNotFound = nil, true
		c.WakeAt(now)
		return
	}
	o := x.obstacle()
	if (o.Definite || o.Reason == reason.APIAbsent) && x.search.Overdue(now, briefHold) {
		x.refuseForNoBackend(o)
		return
	}
	// Each look has the obstacle examined again.
	c.WakeAt(now + briefHold/3)
}

func (x *exchange) obstacle() cluster.Obstacle {
	scope := x.call.Scope(x.refusals.detour())
	return x.call.Up.Obstacle(&scope, x.call.Grant.API())
}

func (x *exchange) refuseForNoBackend(o cluster.Obstacle) {
	r := grant.Refusal{Status: http.StatusServiceUnavailable, RetryAfter: 1, Reason: o.Reason, Problem: o.Problem}
	// client-go would try ten times before it showed the cause. A kubelet makes several such calls, one after
	// the other, before it starts the static pods, so that would keep the apiservers themselves down for minutes.
	if o.Definite || o.Lasting {
		r.RetryAfter = 0
	}
	if o.Reason == reason.NoBackend {
		x.call.GoAway(reason.NoBackend)
	}
	x.call.Refuse(r)
}

// considerHedge gives a read on a failing backend a second attempt.
func (x *exchange) considerHedge(now call.Age) {
	c, from := x.call, x.current.Backend
	if !c.Repeatable || x.upload.hasBody || x.runs+1 >= maxRuns || c.Attempts >= maxAttempts {
		return
	}
	why := x.awaitTrouble(x.current, now)
	if why == "" {
		// The search for a backend that takes the request at all keeps its deadline, since this one may yet give it back.
		if x.search != nil && x.search.Pace == call.AsResend {
			x.setSearch(nil)
		}
		return
	}
	if x.search == nil || x.search.From != from || x.search.Pace != call.AsResend {
		x.setSearch(c.NewSearch(why, from, now))
	}
	if now < x.search.NotBefore {
		c.WakeAt(x.search.NotBefore)
		return
	}
	switch allowed, refusal := c.Renew(now); {
	case refusal.Refuses():
		// The attempt that is under way runs its course.
		x.search.Postpone(now + call.RefusedPause)
		c.WakeAt(x.search.NotBefore)
	case allowed:
		x.hedge, _ = x.searchStep(now)
	}
	if x.hedge != nil {
		x.phase, x.mayHedge = hedged, false
	}
}

// judgeHedge lets a second try that has fared no better than the first make way for a third.
func (x *exchange) judgeHedge(now call.Age) {
	// Doubt may pass from one backend to the next while a GET waits. Following it at once would use up the budget.
	if why := x.awaitTrouble(x.hedge, now); why == "" || why == reason.BackendBehind && x.hedgesWhenSlow() {
		x.replaceSlowHedge(now)
		return
	}
	x.dropHedge()
	x.runs++
	x.phase, x.mayHedge = sent, x.spendOnSlowGet(x.current)
}

// awaitTrouble says why an attempt of a read is unlikely to be answered, or returns "". A backend that is merely
// unready gets a moment to answer, at whose end the exchange is woken.
func (x *exchange) awaitTrouble(a *call.Attempt, now call.Age) reason.Reason {
	// A drain lets the read finish, unless the backend has failed as well.
	why := x.call.Trouble(x.refusals.detour(), a.Backend, a.Backend.Observed())
	if why == reason.BackendUnready {
		if due := a.Opened + x.call.Up.Settings().Patience.SuspectAfter; now < due {
			x.call.WakeAt(due)
			why = ""
		}
	}
	if why == "" && a.Silent() {
		return reason.ConnectionSilent
	}
	if why == "" {
		return x.awaitDoubt(a, now)
	}
	return why
}

// Broke implements call.Driver.
func (x *exchange) Broke(a *call.Attempt, cause stream.Cause) {
	x.failed(a, cause, call.ReasonFor(cause))
}

// failed decides what follows an attempt that has ended without a whole response.
func (x *exchange) failed(a *call.Attempt, cause stream.Cause, why reason.Reason) {
	c, from, now := x.call, a.Backend, x.call.Now()
	if x.phase == relaying {
		x.End(why)
		return
	}
	wasHedge := a == x.hedge
	x.drop(a)
	if cause != stream.Unsent {
		x.runs++
	}
	switch {
	case x.phase == hedged:
		x.current, x.hedge, x.phase = cmp.Or(x.current, x.hedge), nil, sent
		x.search.FailedAt(from)
		x.mayHedge = wasHedge && why != reason.BackendError && x.spendOnSlowGet(x.current)
	case cause == stream.Oversized:
		c.Refuse(grant.Refusal{Status: http.StatusRequestHeaderFieldsTooLarge, Reason: reason.BadRequest, Problem: "the request's headers are larger than the apiserver takes"})
	case cause == stream.Unsent && !x.upload.replayable:
		problem := fmt.Sprintf("apiserver %s did not run the request, and its body was too large to keep; send it again", from.Address)
		c.Refuse(grant.Refusal{Status: http.StatusTooManyRequests, RetryAfter: 1, Reason: why, Problem: problem})
	case cause == stream.Unsent:
		x.searchAgain(a, why, now)
		x.phase = waiting
	case c.Repeatable && x.upload.replayable && x.runs < maxRuns:
		x.setSearch(c.NewSearch(why, from, now))
		x.phase = waiting
	default:
		x.refuseAsUnknown(from, cause, why)
	}
	x.advance(now)
}

// searchAgain goes on looking after an attempt that did not run.
func (x *exchange) searchAgain(a *call.Attempt, why reason.Reason, now call.Age) {
	// A backend that sat on the request for so long has not used up the wait for one.
	if x.search == nil || now-a.Opened > holdLimit {
		x.searchUnpaced(why, a.Backend, now)
	}
	x.search.Why, x.search.From = why, a.Backend
	x.search.FailedAt(a.Backend)
	// An apiserver retires connections for reasons that say nothing about its health.
	if why == reason.Unsent && a.Retired() && x.call.KeepsTo(a.Backend) && x.call.Attempts < triesAtHome {
		x.search.Forgive()
	}
}

// refuseAsUnknown carries no Retry-After, since client-go would then send a write again.
func (x *exchange) refuseAsUnknown(b *cluster.Backend, cause stream.Cause, why reason.Reason) {
	r := grant.Refusal{Status: http.StatusBadGateway, Reason: why, Problem: fmt.Sprintf("apiserver %s gave no answer (%s)", b.Address, why)}
	if cause == stream.Silent {
		r.Status = http.StatusGatewayTimeout
	}
	if !x.call.Repeatable {
		r.Problem += "; the outcome is unknown: the request may or may not have taken effect, and was not sent again"
		x.call.Up.Meter.UnknownOutcome()
	}
	x.call.Refuse(r)
}
