package cursors

import (
	"context"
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

// Scout is a freshness.Scout's question, with the credentials of c's watch. It reads how far b's cache has got, and watches
// from there on peer. The versions of two caches alone would prove nothing, since only a write takes each of them forward for sure.
// It can go once Kubernetes 1.33 is no longer supported.
func (r *Refresher) Scout(ctx context.Context, c Cursor, b, peer *cluster.Backend) (owed uint64) {
	clusterScoped, _ := r.forms.of(c.API, b)
	list := sideRequest{
		target: c.nothingTarget("resourceVersion=0&timeoutSeconds=5", !clusterScoped),
		accept: metadataOnly, wait: barrierWait, wholeBody: true, compares: true,
	}
	listed, _ := r.sendNow(ctx, list, c.Watch, b, nil)
	reached := listed.answer(true).Version
	if reached == 0 {
		return 0
	}
	news, lent := r.sendNow(ctx, sideRequest{target: c.newsTarget(reached), accept: eventMetadataOnly, wait: scoutWait, compares: true}, c.Watch, peer, nil)
	outcome := freshness.Moot
	if news.event.Size > 0 && slices.Contains([]watch.EventType{watch.Added, watch.Modified, watch.Deleted, watch.Unknown}, news.event.Type) {
		// The write's own version is not needed, and a large event is not read as far as that.
		owed, outcome = reached+1, freshness.Yes
	} else if news.quiet {
		outcome = freshness.No
	}
	if lent {
		r.Cluster.Meter.SideRequest("scout", outcome.String())
	}
	return owed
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
