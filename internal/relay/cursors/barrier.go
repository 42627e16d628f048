package cursors

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
)

// sender sends one side request. It decides whose credentials go with it, and how often.
type sender func(plan func(Cursor) sideRequest) sideResult

// barrier asks b for nothing, as of version, or for 0 as of etcd's present revision. So the answer comes once b's cache of
// the resource has got there. It also returns the form of the request that was answered.
func (r *Refresher) barrier(api kube.API, b *cluster.Backend, version uint64, send sender) (freshness.Answer, form) {
	clusterScoped, known := r.forms.of(api, b)
	ask := func(side sideRequest, query string) sideResult {
		return send(func(c Cursor) sideRequest {
			side.target = c.nothingTarget(query, !clusterScoped)
			return side
		})
	}
	for form, failures := known, 0; ; {
		result := ask(form.request(version))
		switch {
		case result.status == http.StatusBadRequest && !clusterScoped:
			clusterScoped = true
			continue
		case form == untried && result.quiet:
			// Either it is slow, or it has opened a plain watch. Only one that reads the parameters can find fault with them.
			form = streamed
			if ask(sideRequest{accept: "application/json"}, invalidStreamingList).status == http.StatusOK {
				form = listed
			}
			continue
		case form != listed && result.refusesStreamingList():
			// A 500 also comes with an election in etcd, so it counts only if it is repeated.
			failures++
			if failures > 1 || result.code() != http.StatusInternalServerError {
				form = listed
			}
			continue
		}
		answer := result.answer(form == listed)
		if answer.Outcome != freshness.Yes {
			return answer, form
		}
		if clusterScoped {
			r.forms.noteClusterScoped(api)
		}
		if form == untried {
			form = streamed
		}
		// A resource that is not built in may be an extension server's, which says nothing about the backend.
		// A LIST does not renew its own note, so that streaming lists are tried again once that has expired.
		if kube.BuiltIn(api.Group) && known != listed {
			known = form
			r.forms.note(b, form)
		}
		answer.Indirect = known == listed
		return answer, form
	}
}

// refusesStreamingList also holds for an apiserver whose etcd is too old, and for one that answers as to a plain watch.
func (s sideResult) refusesStreamingList() bool {
	if s.status != http.StatusOK {
		return s.status == http.StatusUnprocessableEntity || s.status == http.StatusBadRequest
	}
	return s.code() == http.StatusInternalServerError || s.code() == http.StatusGone ||
		s.event.Type == watch.Bookmark && !s.event.EndsInitialEvents
}

func (s sideResult) answer(isList bool) freshness.Answer {
	var list struct {
		Metadata struct{ ResourceVersion string }
	}
	switch code := s.code(); {
	case code != http.StatusOK && code != http.StatusNotFound:
		return freshness.Answer{Outcome: freshness.OutcomeOfGet(code)}
	case s.event.Size > 0 && s.event.Type == watch.Bookmark:
		return freshness.Answer{Outcome: freshness.Yes, Version: s.event.Version}
	case isList && code == http.StatusOK && json.Unmarshal(s.body, &list) == nil:
		version, _ := strconv.ParseUint(list.Metadata.ResourceVersion, 10, 64)
		return freshness.Answer{Outcome: freshness.Yes, Version: version}
	}
	return freshness.Answer{}
}

// Barrier is a freshness.Asker's question, with the credentials of c's watch.
func (r *Refresher) Barrier(ctx context.Context, c Cursor, b *cluster.Backend, version uint64) freshness.Answer {
	var lent bool
	answer, form := r.barrier(c.API, b, version, func(plan func(Cursor) sideRequest) (result sideResult) {
		side := plan(c)
		side.compares = true
		result, lent = r.sendNow(ctx, side, c.Watch, b, nil)
		return result
	})
	if !lent {
		return freshness.Answer{Outcome: freshness.Unsent}
	}
	if form == listed {
		// A list may have etcd's version, which an old apiserver's cache does not reach while its resource is quiet.
		answer.Version = 0
	}
	r.Cluster.Meter.SideRequest("barrier", answer.Outcome.String())
	return answer
}

// Get is a freshness.Asker's question: a consistent GET of one object, with the credentials of a request.
func (r *Refresher) Get(ctx context.Context, l Lender, b *cluster.Backend, target string) freshness.Answer {
	result, lent := r.sendNow(ctx, sideRequest{target: target, wholeBody: true, compares: true}, l, b, nil)
	if !lent {
		return freshness.Answer{Outcome: freshness.Unsent}
	}
	outcome := freshness.OutcomeOfGet(result.status)
	r.Cluster.Meter.SideRequest("get", outcome.String())
	return freshness.Answer{Outcome: outcome}
}

// pushCache brings a backend's cache up to etcd's present revision, which is the answer's version.
// Without it, the bookmarks of a quiet resource would repeat an old version.
func (r *Refresher) pushCache(ctx context.Context, api kube.API, b *cluster.Backend, lenders []sighting) freshness.Answer {
	answer, _ := r.barrier(api, b, 0, func(plan func(Cursor) sideRequest) sideResult {
		return r.withAnyOf(ctx, cursorsOf(lenders, nil), b, plan)
	})
	r.Cluster.Meter.SideRequest("push", answer.Outcome.String())
	return answer
}
