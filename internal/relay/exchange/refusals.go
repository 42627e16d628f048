package exchange

import (
	"net/http"
	"slices"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// refusals is what an exchange keeps once a backend has answered with an error, or is about to be given up. Its methods take nil.
type refusals struct {
	call.Detour
	// takesNotFound lets the next "not served" 404 through.
	takesNotFound bool
	held          []*heldResponse // at most one for each attempt
	// etcd is for a slow write. In the exchange itself, it would put every request into a larger size class.
	etcd etcdCheck
}

// heldResponse is kept from the client until its body shows whether any handler ran.
type heldResponse struct {
	attempt *call.Attempt
	status  int
	fields  stream.Fields
	body    stream.Buffer
}

func (x *exchange) noteRefusal() *refusals {
	if x.refusals == nil {
		x.refusals = &refusals{}
	}
	return x.refusals
}

func (r *refusals) detour() call.Detour {
	if r == nil {
		return call.Detour{}
	}
	return r.Detour
}

func (r *refusals) hold(a *call.Attempt, status int, fields stream.Fields) {
	r.held = append(r.held, &heldResponse{attempt: a, status: status, fields: slices.Clone(fields)})
}

func (r *refusals) index(a *call.Attempt) int {
	if r == nil {
		return -1
	}
	return slices.IndexFunc(r.held, func(h *heldResponse) bool { return h.attempt == a })
}

func (r *refusals) release(a *call.Attempt, budget *stream.Budget) {
	if i := r.index(a); i >= 0 {
		r.held[i].body.Release(budget)
		r.held = slices.Delete(r.held, i, i+1)
	}
}

// mayBeUnrun reports whether a response's body could show that it came before any handler. That rules out what a pod or
// an extension server has said, which is the same through every backend.
func (x *exchange) mayBeUnrun(status int, fields stream.Fields) bool {
	switch c := x.call; {
	case c.Proxied:
		return false
	case status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests:
		return !c.Extension || !kube.PassedFilters(fields)
	case status == http.StatusNotFound && (x.refusals == nil || !x.refusals.takesNotFound):
		return (!c.Extension || !kube.Forwarded(fields)) && c.Grant.API() != kube.API{}
	}
	return false
}

// collectRefusal takes the body of a held response, and decides what follows once it is whole or too long for a refusal.
func (x *exchange) collectRefusal(a *call.Attempt, p []byte, end bool) {
	budget, i := x.call.Budget(), x.refusals.index(a)
	h := x.refusals.held[i]
	h.body.Append(budget, p)
	if !end && h.body.Len() <= kube.MaxRefusal {
		return
	}
	x.refusals.held = slices.Delete(x.refusals.held, i, i+1)
	defer h.body.Release(budget)
	// A group's own documents name no object, so any 404 for them means that the group is not served.
	notServed := h.status == http.StatusNotFound && (kube.IsNotServed(h.body.Bytes()) || x.call.Grant.API().Resource == "")
	switch {
	case end && kube.IsShutdownRefusal(h.status, h.body.Bytes()):
		x.failed(a, stream.Unsent, reason.ShutdownRefusal)
	case end && notServed && x.passOver(a.Backend):
		x.failed(a, stream.Unsent, reason.APINotServed)
	case x.withhold(a, h.status, h.fields):
	default:
		x.respond(a, h.status, h.fields, false)
		x.relay(h.body.Bytes(), end)
	}
}

// passOver takes a backend's word that it does not serve the request's API. It reports whether the request
// should go on: to a backend that may serve it, or to a refusal that no client takes for a missing object.
func (x *exchange) passOver(b *cluster.Backend) bool {
	c, r, api := x.call, x.refusals, x.call.Grant.API()
	b.Serves.Refused(api)
	r.Refusers = append(r.Refusers, b)
	served := len(c.Up.Servers(api, r.Refusers)) > 0
	if served || c.Extension {
		c.Up.RereadDiscovery()
	}
	if !served && x.unmetServer() == nil && (!x.upload.replayable || !c.MayFind(r.Detour, healthcheck.Unready)) {
		return false
	}
	c.Up.Meter.Rerouted(reason.APINotServed)
	return true
}

// unmetServer returns a backend that may serve the request's API, for all that kproxy knows just after its start, or nil.
// That is only a guess, so it is kept to where a 404 does harm: the GET of one object, which then seems deleted.
// Only built-in APIs differ between apiservers.
func (x *exchange) unmetServer() *cluster.Backend {
	c, info := x.call, x.call.Grant.Request()
	if !getsOneObject(&info) || info.Subresource != "" || c.Extension || len(c.Up.Servers(info.API(), nil)) > 0 {
		return nil
	}
	return c.Up.Unmet(x.refusals.Refusers)
}
