package modelapi

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/testing/watchtest"
)

const (
	bookmarkEvery = time.Minute
	// lastBookmark is how long before its timeout a watch gets one more.
	lastBookmark = 2 * time.Second
)

// watchOptions are a watch's query, defaulted as the apiserver does.
type watchOptions struct {
	selector Selector
	version  uint64
	// present is etcd's revision, if the watch is to start from that.
	present                     uint64
	snapshot, marker, bookmarks bool
	timeout                     time.Duration
}

func parseWatch(query url.Values, info *kube.Request, b *Behavior) (o watchOptions, valid bool) {
	isTrue := func(key string) bool { return query.Has(key) && query.Get(key) != "false" && query.Get(key) != "0" }
	o.selector = Selector{
		Resource: info.Resource,
		Name:     cmp.Or(info.Name, strings.TrimPrefix(query.Get("fieldSelector"), "metadata.name=")),
		// Any other label is on no object.
		Color: strings.TrimPrefix(query.Get("labelSelector"), "color="),
	}
	seconds, _ := strconv.Atoi(query.Get("timeoutSeconds"))
	if b.IgnoresTimeout {
		seconds = 0
	}
	o.timeout, o.bookmarks = cmp.Or(time.Duration(seconds)*time.Second, b.WatchLimit, 40*time.Minute), isTrue("allowWatchBookmarks")
	var err error
	o.version, err = strconv.ParseUint(cmp.Or(query.Get("resourceVersion"), "0"), 10, 64)
	if query.Has("sendInitialEvents") || query.Has("resourceVersionMatch") {
		o.snapshot = isTrue("sendInitialEvents")
		o.marker = o.snapshot && o.bookmarks
		return o, err == nil && !b.NoStreamingLists && query.Has("sendInitialEvents") && query.Get("resourceVersionMatch") == "NotOlderThan"
	}
	o.snapshot = o.version == 0
	o.marker = o.snapshot && o.bookmarks && b.streamsLists() && isTrue("watch")
	return o, err == nil
}

func (s *Server) serveWatch(w http.ResponseWriter, r *http.Request, info *kube.Request, b *Behavior) {
	query := r.URL.Query()
	if b.IgnoresStreamingLists {
		query.Del("sendInitialEvents")
		query.Del("resourceVersionMatch")
	}
	o, valid := parseWatch(query, info, b)
	if !valid {
		refuse(w, http.StatusUnprocessableEntity, "invalid list options")
		return
	}
	if !s.look(info).ready {
		refuse(w, http.StatusTooManyRequests, "storage is (re)initializing")
		return
	}
	if query.Get("resourceVersion") == "" && query.Get("sendInitialEvents") == "true" && !s.awaitEtcd(r) {
		refuse(w, http.StatusGatewayTimeout, "timeout")
		return
	}
	if query.Get("resourceVersion") == "" && s.hasEtcd() && b.streamsLists() {
		o.present = s.catchUp(info)
	}
	caughtUp := !o.marker || s.awaitCache(r, info, max(o.version, o.present))
	s.locked(func() { s.watches++ })
	defer s.locked(func() { s.watches-- })

	v, start := s.look(info), o.version
	if o.snapshot || start == 0 || b.IgnoresVersion || b.Versionless == info.Resource {
		start = v.newest
	}
	if o.marker && caughtUp {
		start = max(start, o.version, o.present)
	}
	out := newEventWriter(w, r, b)
	if o.marker && b.Compresses && r.Header.Get("Accept-Encoding") == "gzip" {
		out.gzip = true
		w.Header().Set("Content-Encoding", "gzip")
	}
	w.Header().Set(StartHeader, strconv.FormatUint(start, 10))
	out.flush()
	switch {
	case o.marker && b.OldEtcd:
		out.send(watchtest.Spec{Type: watch.Error, Code: http.StatusInternalServerError})
		return
	case !caughtUp || o.snapshot && !o.marker && o.version > start:
		out.send(watchtest.Spec{Type: watch.Error, Code: http.StatusGatewayTimeout})
		return
	case !o.snapshot && o.version > 0 && start < v.oldest:
		s.locked(func() { s.tooOld = append(s.tooOld, r.UserAgent()) })
		out.send(watchtest.Spec{Type: watch.Error, Code: http.StatusGone})
		return
	case o.snapshot:
		out.send(s.store.Snapshot(o.selector, start)...)
	}
	if o.marker {
		out.send(bookmark(start, true))
	}
	s.follow(out, info, &o, start, v.endings)
}

func bookmark(revision uint64, marker bool) watchtest.Spec {
	return watchtest.Spec{Type: watch.Bookmark, Version: strconv.FormatUint(revision, 10), EndsInitialEvents: marker}
}

// follow sends the changes after start, and bookmarks once the cache is past it.
func (s *Server) follow(out *eventWriter, info *kube.Request, o *watchOptions, start uint64, endings int) {
	deadline := time.Now().Add(o.timeout)
	end := time.After(o.timeout)
	nextBookmark := func() <-chan time.Time {
		if wait := min(bookmarkEvery, time.Until(deadline)-lastBookmark); wait > 0 && o.bookmarks && !uncached(info.Resource) {
			return time.After(wait)
		}
		return nil
	}
	for sent, due, owed := 0, nextBookmark(), false; out.err == nil; {
		v := s.look(info)
		if v.endings != endings {
			return
		}
		for ; sent < len(v.log); sent++ {
			if event, seen := v.log[sent].seenBy(o.selector); seen && v.log[sent].revision > start {
				out.send(event)
			}
		}
		if owed && v.newest > start && sent == len(v.log) {
			out.send(bookmark(v.newest, false))
		}
		owed = false
		select {
		case <-v.changed:
		case <-v.next:
		case <-due:
			due, owed = nextBookmark(), true
		case <-end:
			return
		case <-out.r.Context().Done():
			return
		}
	}
}

type eventWriter struct {
	w      http.ResponseWriter
	r      *http.Request
	format watch.Format
	table  bool
	gzip   bool
	piece  func() int
	err    error
}

func newEventWriter(w http.ResponseWriter, r *http.Request, b *Behavior) *eventWriter {
	accept := r.Header.Get("Accept")
	out := &eventWriter{w: w, r: r, format: watch.JSON, table: strings.Contains(accept, "as=Table"), piece: b.Piece}
	switch {
	case strings.Contains(accept, "protobuf"):
		out.format = watch.Protobuf
	case strings.Contains(accept, "cbor"):
		out.format = watch.CBOR
	case strings.Contains(accept, "octet-stream"):
		out.format = watch.Opaque
	}
	w.Header().Set("Content-Type", watchtest.ContentType(out.format))
	return out
}

func (out *eventWriter) flush() {
	if out.err == nil {
		out.err = http.NewResponseController(out.w).Flush()
	}
}

// send puts all of its events into one gzip member, as the apiserver does with those that come in a rush.
func (out *eventWriter) send(events ...watchtest.Spec) {
	var member []byte
	for _, event := range events {
		event.Table = out.table
		if encoded := watchtest.Encode(out.format, event); out.gzip {
			member = append(member, encoded...)
		} else {
			out.write(encoded)
		}
	}
	if len(member) > 0 {
		out.write(watchtest.Gzip(member))
	}
}

func (out *eventWriter) write(rest []byte) {
	for len(rest) > 0 && out.err == nil {
		n := len(rest)
		if out.piece != nil {
			n = min(n, out.piece())
		}
		_, out.err = out.w.Write(rest[:n])
		rest = rest[n:]
		if out.flush(); out.piece != nil && !pause(out.r, time.Millisecond) {
			out.err = out.r.Context().Err()
		}
	}
}
