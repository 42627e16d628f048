package cursors

import (
	"net/http"
	"slices"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/versions"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
)

// maxLenders bounds the credentials that are tried for one comparison with etcd.
const maxLenders = 3

// TestHonour starts a side watch like c's from version 1 on c's backend, unless there is an answer or a test already.
// An extension server may ignore the version, and would then start a resumed watch from the present without a word.
// Only a server that looks at the version can find it too old.
func (r *Refresher) TestHonour(c Cursor) (started bool) {
	if !r.Versions.BeginTest(c.API) {
		return false
	}
	c.Version = 1
	r.Go(func() {
		answer := versions.Unknown
		defer func() { r.Versions.EndTest(c.API, answer) }()
		ctx, cancel := r.Cluster.WhileBest(r.ctx, c.Backend)
		defer cancel()
		result := r.withAnyOf(ctx, only(c), c.Backend, func(c Cursor) sideRequest {
			return sideRequest{target: c.sideTarget(), wait: 2 * watch.RefusalTime, asksLeave: true}
		})
		switch code := result.code(); {
		case code == http.StatusGone:
			answer = versions.Yes
		case code == http.StatusOK && (result.event.Size > 0 || result.quiet && c.Backend.State() < healthcheck.Suspect):
			answer = versions.No
		}
	})
	return true
}

// compareWithEtcd looks for a restore after a backend has joined, and after one for watches from before it.
// seen is sorted by version.
func (r *Refresher) compareWithEtcd(api kube.API, seen []sighting) {
	question, due := r.Versions.Ask(api, seen[len(seen)-1].version)
	if !due {
		return
	}
	newest := r.Cluster.Newest()
	for _, b := range r.Cluster.Backends() {
		serves := func(s sighting) bool { return s.backend == b }
		if b != newest && (!question.Stragglers || !slices.ContainsFunc(seen, serves)) {
			continue
		}
		present := r.pushCache(r.ctx, api, b, seen[max(len(seen)-maxLenders, 0):]).Version
		if r.Versions.Settle(question, present) {
			r.Cluster.Log.Warn("etcd has been restored, or the backend belongs to another cluster; ending all watches, so that clients list again",
				"backend", b.Address, "resource", api.String(), "version", present)
			r.OnRestore()
			return
		}
		for _, s := range seen {
			if question.Stragglers && serves(s) && present != 0 && s.version > present {
				s.watch.Expire(s.version)
			}
		}
	}
}
