package exchange

import (
	"net/http"
	"slices"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/relay/feed"
	"github.com/kproxy/kproxy/internal/relay/tunnel"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// Head implements call.Driver.
func (x *exchange) Head(a *call.Attempt, status int, fields stream.Fields, end bool) {
	switch {
	case status == http.StatusSwitchingProtocols && a.Backend.Unreachable():
		// The tunnel would be closed before the client had its answer.
		x.failed(a, stream.Cut, reason.BackendDead)
	case status < 400:
		x.respond(a, status, fields, end)
	case !x.upload.hasBody && x.call.TurnHomeward(&x.noteRefusal().Detour, a.Backend, status):
		x.failed(a, stream.Unsent, reason.RefusedAway)
	case x.mayBeUnrun(status, fields):
		x.noteRefusal().hold(a, status, fields)
		if end {
			x.Body(a, nil, true)
		}
	case x.withhold(a, status, fields):
	default:
		x.respond(a, status, fields, end)
	}
}

// respond makes a the attempt that answers the client.
func (x *exchange) respond(a *call.Attempt, status int, fields stream.Fields, end bool) {
	c := x.call
	x.dropOthersThan(a)
	x.forgetBody()
	x.endEtcdCheck()
	x.judgeError(a, status)
	a.Respond(status, fields)
	x.phase = done
	switch {
	case status == http.StatusSwitchingProtocols:
		tunnel.Start(c, a)
	case c.Watch && status == http.StatusOK && fields.Get("content-length") == "":
		if x.watch == nil {
			x.watch = feed.NewWatch(c)
		}
		c.Front.SendHeaders(status, fields, false)
		x.watch.Start(a, fields, end)
	case x.log != nil && status == http.StatusOK && fields.Get("content-encoding") == "":
		x.log.Start(a, fields, end)
	default:
		x.phase = relaying
		c.Front.SendHeaders(status, x.withPrefix(fields), end)
		if end {
			c.Finish(reason.Completed)
		}
	}
}

// dropOthersThan leaves a as the only attempt.
func (x *exchange) dropOthersThan(a *call.Attempt) {
	if a == x.hedge {
		x.drop(x.current)
		x.current, x.hedge = a, nil
	}
	x.dropHedge()
	x.phase = sent
}

// withPrefix returns fields in which a redirect leads back through the cluster's path prefix.
func (x *exchange) withPrefix(fields stream.Fields) stream.Fields {
	g := &x.call.Grant
	if g.Prefix() == "" {
		return fields
	}
	if i := slices.IndexFunc(fields, func(f stream.Field) bool { return f.Name == "location" }); i >= 0 {
		fields = slices.Clone(fields)
		fields[i].Value = kube.PrefixLocation(fields[i].Value, g.Authority(), g.Prefix())
	}
	return fields
}

// Body implements call.Driver.
func (x *exchange) Body(a *call.Attempt, p []byte, end bool) {
	if x.phase != relaying {
		x.collectRefusal(a, p, end)
		return
	}
	x.relay(p, end)
}

func (x *exchange) relay(p []byte, end bool) {
	x.call.Send(p, end)
	if end {
		x.call.Finish(reason.Completed)
		return
	}
	if x.call.Kind != cluster.Request {
		x.lastBytes = x.call.Now()
	}
	x.owed += int32(len(p))
	x.ClientRead()
}

// Trailers implements call.Driver.
func (x *exchange) Trailers(a *call.Attempt, fields stream.Fields) {
	if x.phase != relaying {
		x.collectRefusal(a, nil, true)
		return
	}
	x.call.Front.SendTrailers(fields)
	x.call.Finish(reason.Completed)
}

// ClientRead lets the backend replace the bytes that have left the client's queue.
func (x *exchange) ClientRead() {
	if queued := x.call.Queued; x.owed > queued {
		x.current.Stream.Grant(int(x.owed - queued))
		x.owed = queued
	}
}
