package exchange

import (
	"net/http"
	"strings"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// compareAfter is how long a request waits before its backend is asked a question in its caller's name.
	compareAfter = time.Second
	// mostSlowAttempts bounds those of a GET that stays slow. While an etcd member is frozen, any one may hang.
	mostSlowAttempts = 8
	// Each hedge gets hedgeStep longer than the one before, so that a peer that is merely slow gets to answer.
	hedgeStep = 250 * time.Millisecond
	stuckPoll = 500 * time.Millisecond
)

// slowness is how far an exchange has got with an attempt that its backend is slow to answer.
type slowness uint8

const (
	prompt slowness = iota
	noticed
	compared
)

// Slow implements call.Driver.
func (x *exchange) Slow(a *call.Attempt) {
	c := x.call
	if x.phase != sent || c.Kind > cluster.Watch || c.Proxied || x.upload.open || x.slowness != prompt {
		return
	}
	x.slowness = noticed
	info := c.Grant.Request()
	// These take their time on a healthy backend too.
	if info.Verb != "list" && info.Verb != "deletecollection" && !c.Watch {
		c.Suspect(a.Backend)
	}
	x.mayHedge = x.spendOnSlowGet(a)
	x.advance(c.Now())
}

// replaceSlowHedge gives up a hedge that has had its time, in favour of another.
func (x *exchange) replaceSlowHedge(now call.Age) {
	c := x.call
	switch due := x.hedge.Opened + call.Age(c.Attempts)*hedgeStep; {
	case now < due:
		c.WakeAt(due)
	case x.spendOnSlowGet(x.hedge):
		x.dropHedge()
		x.phase, x.mayHedge = sent, true
	case x.hedgesWhenSlow():
		c.WakeAt(now + stuckPoll) // The budget refills, and backends come back.
	}
}

// hedgesWhenSlow reports whether the request is of the kind, and has attempts left. A read of any version is not,
// since a peer's cache may be older than what its home has shown the client.
func (x *exchange) hedgesWhenSlow() bool {
	c, info := x.call, x.call.Grant.Request()
	_, query, _ := strings.Cut(c.Grant.Target, "?")
	return getsOneObject(&info) && info.ConsistentRead(query) && c.Kind == cluster.Request && !c.Proxied && !c.Extension &&
		c.Attempts < mostSlowAttempts && x.runs+1 < maxRuns
}

// spendOnSlowGet reports whether a GET of one object may be hedged for slowness alone. The hedge may go to a backend that
// is no better, or to the same one: while an etcd member is frozen all are in trouble, and the next read may go to another member.
func (x *exchange) spendOnSlowGet(a *call.Attempt) bool {
	return x.hedgesWhenSlow() && x.call.HasOther(x.refusals.detour(), a.Backend, healthcheck.Unready) && x.call.Up.SpendSecondTry()
}

func getsOneObject(info *kube.Request) bool { return info.IsResource && info.Verb == "get" }

// followSlowAttempt finds out whether the backend is at fault, and gives up a write that is stuck on one that is.
func (x *exchange) followSlowAttempt(now call.Age) {
	c, a := x.call, x.current
	switch waited := now - a.Opened; {
	case x.slowness == prompt:
	case waited < compareAfter:
		c.WakeAt(a.Opened + compareAfter)
	case x.slowness == noticed:
		x.slowness = compared
		c.Suspect(a.Backend)
		c.Compare(a.Backend)
		c.WakeAt(now)
	case !c.Repeatable:
		x.followSlowWrite(now)
	}
}

// awaitDoubt is awaitTrouble for a backend that passes its probes. Only a GET of one object is
// hedged at the first doubt. A LIST is dear, and waits until the doubt has lasted.
func (x *exchange) awaitDoubt(a *call.Attempt, now call.Age) reason.Reason {
	c, d := x.call, x.refusals.detour()
	if !c.InDoubt(d, a.Backend) {
		if x.mayHedge && a == x.current {
			return reason.BackendSlow
		}
		return ""
	}
	if info := c.Grant.Request(); !getsOneObject(&info) {
		since, behind := c.Behind(d, a.Backend)
		if !behind {
			since = 0
		}
		if due := max(since, a.Opened) + c.Up.Settings().Patience.SuspectAfter; now < due {
			c.WakeAt(due)
			return ""
		}
	}
	return reason.BackendBehind
}

// withhold keeps an error from the client if another attempt may do better. It reports whether it has.
func (x *exchange) withhold(a *call.Attempt, status int, fields stream.Fields) bool {
	if x.retryError(a, status, fields) {
		return true
	}
	// A first attempt that is merely slow would have succeeded without the hedge.
	if a != x.hedge || status != http.StatusTooManyRequests && status < http.StatusInternalServerError || x.awaitTrouble(x.current, x.call.Now()) != "" {
		return false
	}
	x.failed(a, stream.Reset, reason.BackendError)
	return true
}

// retryError sends a read that has got a server's error to one other backend. It reports whether it has.
func (x *exchange) retryError(a *call.Attempt, status int, fields stream.Fields) bool {
	c := x.call
	// A 504 comes from the client's own timeout or version, or after so long that a second try would double a heavy load.
	if status != http.StatusInternalServerError && status != http.StatusBadGateway && status != http.StatusServiceUnavailable ||
		c.Proxied || c.Kind > cluster.Watch && !c.Watch || c.Extension && (status != http.StatusInternalServerError || kube.Forwarded(fields)) {
		return false
	}
	info := c.Grant.Request()
	if !info.IsResource && !info.DescribesAPIs() && info.Path != "/version" {
		return false // The rest describe one process, or its health.
	}
	c.Suspect(a.Backend)
	d := x.refusals.detour()
	if !c.Repeatable && !c.Watch || x.upload.hasBody || d.Failing != nil && d.Failing != a.Backend || x.runs+1 >= maxRuns ||
		!c.HasOther(d, a.Backend, healthcheck.Suspect) || !c.Up.SpendSecondTry() {
		return false
	}
	x.noteRefusal().Failing = a.Backend
	cause := stream.Reset
	if !c.Repeatable {
		cause = stream.Unsent // An upgrade is never repeated, but that of a watch that was refused has done nothing.
	}
	x.failed(a, cause, reason.BackendError)
	return true
}

// judgeError blames the backend whose error a peer has not repeated. The owner of a custom resource can arrange that.
func (x *exchange) judgeError(a *call.Attempt, status int) {
	failing := x.refusals.detour().Failing
	if failing != nil && failing != a.Backend && !x.call.Extension && (status < http.StatusBadRequest || status == http.StatusNotFound) {
		x.call.Blame(failing)
	}
}
