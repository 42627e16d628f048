package cursors

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/kube/watch"
)

const (
	// scoutWait is ample, since a cache sends the events that it already has right behind the response head.
	scoutWait = 500 * time.Millisecond

	eventMetadataOnly = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
)

// Scout is a freshness.Scout's question, with the credentials of c's watch. It can go once Kubernetes 1.33 is no longer supported.
func (r *Refresher) Scout(ctx context.Context, c Cursor, b, peer *cluster.Backend) freshness.Answer {
	answer := scout{r, c}.compare(ctx, b, peer)
	r.Cluster.Meter.SideRequest("scout", answer.Outcome.String())
	return answer
}

// scout makes the requests of one such question.
type scout struct {
	refresher *Refresher
	cursor    Cursor
}

func (s scout) compare(ctx context.Context, b, peer *cluster.Backend) freshness.Answer {
	const ofCache, ofEtcd = "resourceVersion=0&timeoutSeconds=5", "timeoutSeconds=5"
	own := s.list(ctx, b, ofCache)
	if own.Outcome == freshness.Denied {
		return own
	}
	theirs := s.list(ctx, peer, ofCache).Version
	switch {
	case own.Version == 0 || theirs == 0:
		return freshness.Answer{}
	case theirs <= own.Version:
		return freshness.Answer{Outcome: freshness.No}
	}
	// A higher version proves nothing yet, since a restart or a progress notice raises only one cache's. A write raises all.
	from := own.Version
	news := s.watch(ctx, peer, from)
	if news.code() == http.StatusGone {
		from = theirs
		news = s.watch(ctx, peer, from)
	}
	switch {
	case news.quiet:
		return freshness.Answer{Outcome: freshness.No}
	case news.event.Size == 0 || !slices.Contains([]watch.EventType{watch.Added, watch.Modified, watch.Deleted, watch.Unknown}, news.event.Type):
		return freshness.Answer{}
	case s.list(ctx, b, ofEtcd).Version < theirs:
		return freshness.Answer{} // The peer's cache may be from before a restore of etcd.
	}
	// The write's own version is not needed, and a large event is not read as far as that.
	return freshness.Answer{Outcome: freshness.Yes, Version: from + 1}
}

func (s scout) list(ctx context.Context, b *cluster.Backend, query string) freshness.Answer {
	clusterScoped, _ := s.refresher.forms.of(s.cursor.API, b)
	side := sideRequest{target: s.cursor.nothingTarget(query, !clusterScoped), accept: metadataOnly, wait: barrierWait, wholeBody: true, compares: true}
	result, _ := s.refresher.sendNow(ctx, side, s.cursor.Watch, b, nil)
	return result.answer(true)
}

func (s scout) watch(ctx context.Context, b *cluster.Backend, from uint64) sideResult {
	side := sideRequest{target: s.cursor.newsTarget(from), accept: eventMetadataOnly, wait: scoutWait, compares: true}
	result, _ := s.refresher.sendNow(ctx, side, s.cursor.Watch, b, nil)
	return result
}

// newsTarget watches all that the watch's rights are known to cover, from version on.
func (c Cursor) newsTarget(version uint64) string {
	_, path, selector := c.collection()
	query := url.Values{"watch": {"true"}, "resourceVersion": {strconv.FormatUint(version, 10)}, "timeoutSeconds": {"5"}}
	if selector != "" {
		query.Set("fieldSelector", selector)
	}
	return path + "?" + query.Encode()
}
