package feed

import (
	"bytes"
	"net/http"
	"strings"
	"time"
	"unique"

	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/backend/versions"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/relay/cursors"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// Watch is a feed of Kubernetes watch events, and its codec. It implements cursors.Watch.
type Watch struct {
	feed        feed
	tracker     watch.Tracker
	contentType unique.Handle[string]
	trial       *watch.Scanner
	gauge       *freshness.Gauge // of its source's backend; may be nil
	mark        kube.FlowMark    // of the latest 200
	scanner     watch.Scanner
	format      watch.Format
	honoured    bool // its server is known to honour resourceVersion
	announced   bool // to the refresher, since it came to its present backend
	restarting  bool // the next attempt repeats the first, of which nothing reached the client
}

// NewWatch prepares the feed of a watch that has not been sent yet.
func NewWatch(c *call.Call) *Watch {
	w := &Watch{honoured: !c.Extension}
	w.feed.call, w.feed.codec = c, w
	info := c.Grant.Request()
	_, query := w.splitTarget()
	w.feed.timeout, w.tracker = watch.Timeout(query), watch.NewTracker(&info, query, c.Grant.Header("accept"))
	// An upgrade that gets a plain 200 has been sent as it came, and would be sent as an upgrade again.
	if !c.Up.Rules().Resume || c.Kind == cluster.Tunnel {
		w.tracker.StopAskingForBookmarks()
		w.tracker.GiveUp()
	}
	return w
}

// Deadline is the age at which kproxy gives the watch up, or 0.
func (w *Watch) Deadline() call.Age { return w.feed.deadline() }

// FirstTarget is the client's request, plus the bookmarks that keep its cursor fresh.
func (w *Watch) FirstTarget() string {
	path, query := w.splitTarget()
	if first := w.tracker.FirstQuery(query); first != query {
		return path + "?" + first
	}
	return w.feed.call.Grant.Target
}

// Start takes the call over, once the client has been sent a's 200.
func (w *Watch) Start(a *call.Attempt, fields stream.Fields, end bool) {
	w.contentType, w.mark = unique.Make(fields.Get("content-type")), kube.FlowMarkOf(fields)
	w.format = watch.FormatOf(w.contentType.Value())
	if w.format == watch.Opaque || fields.Get("content-encoding") != "" && !a.Inflate(fields) {
		w.passThrough()
	}
	w.scanner = watch.NewScanner(w.format)
	w.feed.start(a, end)
}

func (w *Watch) splitTarget() (path, query string) {
	path, query, _ = strings.Cut(w.feed.call.Grant.Target, "?")
	return path, query
}

func (w *Watch) api() kube.API { return w.feed.call.Grant.API() }

// passThrough is for a stream in which kproxy cannot tell events apart. The client may still be able to.
func (w *Watch) passThrough() {
	w.format = watch.Opaque
	w.tracker.GiveUp()
}

func (w *Watch) next(buf []byte, opening bool) record {
	if w.format == watch.Opaque {
		return record{kind: filler, size: len(buf)}
	}
	event, err := w.scanner.Next(buf)
	switch {
	case err != nil:
		w.passThrough()
		return record{kind: filler, size: len(buf)}
	case event.Size == 0:
		return record{}
	case event.Type == watch.Error && opening:
		w.honoured = w.honoured || event.Code == http.StatusGone
		r := record{kind: refusal, status: event.Code, whole: bytes.Clone(buf[:event.Size])}
		if event.Bare {
			r.whole = append(r.whole, '\n')
		}
		return r
	}
	r := record{kind: payload, size: event.Size, newsless: event.Type == watch.Bookmark}
	switch verdict := w.tracker.Take(&event); {
	case verdict == watch.Stop:
		r.kind = broken
	case verdict == watch.Drop && event.Type == watch.Newline:
		r.kind = hiddenFiller
	case verdict == watch.Drop:
		r.kind = hidden
	case event.Type == watch.Newline:
		r.kind = filler
	case event.Type == watch.Error:
		w.tracker.GiveUp() // The end that follows is the backend's last word.
		r.kind = filler
	case event.Type != watch.Bookmark && w.gauge != nil:
		w.gauge.Show(w.tracker.Shown())
	}
	return r
}

func (w *Watch) beginTrial(fields stream.Fields, known bool) fit {
	mark := kube.FlowMarkOf(fields)
	switch {
	case fields.Get("content-type") != w.contentType.Value() || fields.Get("content-encoding") != "":
		return otherFormat
	case !known && !w.restarting && w.mark.Contradicts(mark):
		return otherCluster
	}
	w.mark, w.trial = mark, new(watch.NewScanner(w.format))
	return fits
}

func (w *Watch) first(buf []byte) record {
	event, err := w.trial.Next(buf)
	switch {
	case err != nil:
		return record{kind: broken}
	case event.Size == 0:
		return record{}
	case event.Type == watch.Newline:
		return record{kind: hiddenFiller, size: event.Size}
	case w.restarting:
	case event.Type == watch.Error:
		return record{kind: refusal, status: event.Code}
	case !w.tracker.Continues(&event):
		// The backend has ignored the cursor, which is no better than refusing it.
		return record{kind: refusal, status: http.StatusGone}
	}
	return record{kind: payload, size: event.Size}
}

func (w *Watch) splice() (glue []byte, moved bool) {
	// The refresher cannot see a watch that is between backends, so it is announced again.
	w.scanner, w.trial, w.announced = watch.NewScanner(w.format), nil, false
	if w.restarting {
		w.restarting = false
		return nil, false
	}
	w.tracker.Splice()
	return w.tracker.Terminator(), true
}

func (w *Watch) farewell(expire bool) []byte {
	last := w.tracker.Terminator()
	if expire {
		const message = "kproxy: the watch's resource version is from another cluster, or from before a restore of etcd; list again"
		last = append(last, watch.Expired(w.format, message)...)
	}
	return last
}

func (w *Watch) resumable() resumability {
	switch up := w.feed.call.Up; {
	case w.restarting:
		return resumes
	case w.tracker.Hopeless() || !up.Rules().Resume:
		return never
	case !w.tracker.Resumable():
		return unanchored
	case w.honoured:
		return resumes
	}
	switch w.feed.call.Up.Versions.Honours(w.api()) {
	case versions.Yes:
		return resumes
	case versions.No:
		return never
	default:
		return untested
	}
}

func (w *Watch) movable() bool {
	// An apiserver compacts etcd this often. Events are read from there, and their watches get no bookmarks.
	const compaction = 5 * time.Minute
	f, api := &w.feed, w.api()
	return w.resumable() == resumes && !f.call.Up.Refresher.Refuses(api, w.position()) &&
		(!w.tracker.Uncached() || f.call.Now()-f.lastEvent < compaction)
}

func (w *Watch) abandon() {
	w.restarting = false
	w.tracker.GiveUp()
}

// restart is for an apiserver whose etcd is older than 3.4.31 or 3.5.13, and which then refuses a watch that asks
// for a snapshot and bookmarks. It can go once no supported Kubernetes runs on such an etcd.
func (w *Watch) restart() bool {
	w.restarting = w.tracker.StopAskingForBookmarks()
	return w.restarting
}

func (w *Watch) position() uint64 { return w.tracker.Cursor() }

func (w *Watch) target(left time.Duration) string {
	if w.restarting {
		return w.FirstTarget()
	}
	path, query := w.splitTarget()
	return path + "?" + w.tracker.ResumeQuery(query, left, left != 0)
}

func (w *Watch) settled(b *cluster.Backend) {
	w.beGauged(b)
	refresher := w.feed.call.Up.Refresher
	if w.announced || !w.tracker.Resumable() || !refresher.Enabled() {
		return
	}
	w.announced = true
	refresher.Anchored(w.api(), w.position())
	w.honoured = w.resumable() == resumes
	if w.resumable() == untested {
		w.startTest(b)
	}
}

func (w *Watch) left(b *cluster.Backend) {
	if w.gauge != nil {
		w.gauge.Leave(w)
		w.gauge = nil
	}
	if c := w.feed.call; !b.Foreign() && w.tracker.Shown() != 0 {
		c.Up.Versions.Shown(w.api(), c.Era, w.tracker.Shown())
	}
}

func (w *Watch) doubt() { w.feed.call.Up.Refresher.Doubt(w.api()) }

func (w *Watch) startTest(b *cluster.Backend) (started bool) {
	c, ok := w.cursor(b)
	return ok && b != nil && w.feed.call.Up.Refresher.TestHonour(c)
}

func (w *Watch) underTest() bool { return w.feed.call.Up.Versions.Honours(w.api()) == versions.Testing }

func (w *Watch) cursor(b *cluster.Backend) (cursors.Cursor, bool) {
	c := w.feed.call
	return cursors.Cursor{
		Watch: w, API: w.api(), Target: c.Grant.Target, Who: c.Grant.Who(), Backend: b,
		Version: w.position(), Shown: w.tracker.Shown(), Era: c.Era,
	}, w.tracker.Resumable() && w.resumable() != never
}

// Cursor implements cursors.Watch.
func (w *Watch) Cursor() (c cursors.Cursor, ok bool) {
	w.feed.call.Do(func() { c, ok = w.feed.Cursor() })
	return c, ok
}

// Raise implements cursors.Watch. A trial that is already open from the old cursor has nothing in between to bring either.
func (w *Watch) Raise(from, to uint64) { w.feed.call.Do(func() { w.tracker.Raise(from, to) }) }

// Expire implements cursors.Watch.
func (w *Watch) Expire(version uint64) {
	w.feed.call.Do(func() {
		if w.position() == version {
			w.feed.run(event{expired, reason.HistoryBroken})
		}
	})
}
