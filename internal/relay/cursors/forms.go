package cursors

import (
	"strconv"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/kube"
)

const (
	// barrierWait is more than the 3 s for which an apiserver waits for its cache.
	barrierWait = 4 * time.Second
	// markerWait is ample for the end of an empty snapshot, since an apiserver waits for its cache before it sends the
	// response head. It leaves time for a LIST within a freshness.Judge's patience.
	markerWait = 50 * time.Millisecond
	// formLife is how long a backend's form is remembered. It may restart as another version.
	formLife = time.Minute

	metadataOnly = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
	// invalidStreamingList gets 422 from Kubernetes 1.19 on, with or without streaming lists. 1.18 ignores the parameter.
	invalidStreamingList = "watch=true&resourceVersionMatch=NotOlderThan&timeoutSeconds=1"
)

// form is the kind of request that serves as a barrier on one backend.
type form uint8

const (
	// untried is a streaming list that is given little time, because the backend may take it for a plain watch.
	untried form = iota
	streamed
	// listed is a LIST. This fallback can go once Kubernetes 1.33 is no longer supported.
	listed
)

// request returns a barrier for version, without its target, and the query for that.
func (f form) request(version uint64) (side sideRequest, query string) {
	side = sideRequest{accept: "application/json", wait: barrierWait}
	query = "watch=true&sendInitialEvents=true&allowWatchBookmarks=true&timeoutSeconds=5"
	switch f {
	case untried:
		side.wait = markerWait
	case listed:
		side.accept, side.wholeBody, query = metadataOnly, true, "timeoutSeconds=5"
	case streamed:
	}
	if f != listed || version != 0 {
		query += "&resourceVersionMatch=NotOlderThan"
	}
	if version != 0 {
		query += "&resourceVersion=" + strconv.FormatUint(version, 10)
	}
	return side, query
}

// forms remembers which barriers have been answered. Its zero value is ready.
type forms struct {
	mu sync.Mutex
	// clusterScoped are the resources that refuse a selector on the namespace.
	clusterScoped map[kube.API]bool
	byAddress     map[string]notedForm
}

type notedForm struct {
	form form
	at   time.Time
}

func (f *forms) of(api kube.API, b *cluster.Backend) (clusterScoped bool, known form) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if noted := f.byAddress[b.Address]; time.Since(noted.at) < formLife {
		known = noted.form
	}
	return f.clusterScoped[api], known
}

func (f *forms) noteClusterScoped(api kube.API) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.clusterScoped == nil || len(f.clusterScoped) >= maxResources {
		f.clusterScoped = map[kube.API]bool{}
	}
	f.clusterScoped[api.Clone()] = true
}

func (f *forms) note(b *cluster.Backend, answered form) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.byAddress == nil || len(f.byAddress) >= maxResources {
		f.byAddress = map[string]notedForm{}
	}
	f.byAddress[b.Address] = notedForm{answered, time.Now()}
}
