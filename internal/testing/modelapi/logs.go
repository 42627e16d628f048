package modelapi

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
)

// StampLayout is how a kubelet writes the time before a line.
const StampLayout = "2006-01-02T15:04:05.000000000Z07:00 "

// Entry is one line of a container's log file. Text has no newline if it is only a piece of a line.
type Entry struct {
	At     time.Time
	Stderr bool
	Text   string
}

// Pod has one container, whose log a kubelet serves as k8s.io/cri-client does. It is safe for concurrent use.
type Pod struct {
	layout string

	mu                sync.Mutex
	present, previous *run
	openings          []opening
	changed           chan struct{}
}

// run is one life of the container.
type run struct {
	entries []Entry // only ever appended to
	file    int     // the first entry that has not been rotated away
	stopped bool
	failure string // what its kubelet says to followers, if it has failed
}

// opening is where one request has begun to read.
type opening struct {
	run   *run
	from  int
	since time.Time
	agent string
}

// AddPod starts a pod, in place of any with that name. Its kubelet writes stamps in layout, and none if that is empty.
func (s *Store) AddPod(name, layout string) *Pod {
	p := &Pod{layout: layout, present: &run{}, changed: make(chan struct{})}
	if old, replaced := s.pods.Swap(name, p); replaced {
		old.(*Pod).Stop()
	}
	return p
}

func (p *Pod) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	close(p.changed)
	p.changed = make(chan struct{})
}

// Write appends to the log.
func (p *Pod) Write(entries ...Entry) {
	p.change(func() { p.present.entries = append(p.present.entries, entries...) })
}

// Rotate starts an empty file. Followers lose nothing.
func (p *Pod) Rotate() { p.change(func() { p.present.file = len(p.present.entries) }) }

// Stop ends the container, and so its log.
func (p *Pod) Stop() { p.change(func() { p.present.stopped = true }) }

// Fail has the kubelet end the log with an error.
func (p *Pod) Fail(message string) {
	p.change(func() { p.present.stopped, p.present.failure = true, message })
}

// Restart stops the container, and starts it with a new log.
func (p *Pod) Restart() {
	p.change(func() { p.present.stopped, p.previous, p.present = true, p.present, &run{} })
}

// open returns the number of a new opening, or false if there is no such log.
func (p *Pod) open(agent string, query url.Values) (number int, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	o := opening{run: p.present, agent: agent}
	if query.Get("previous") == "true" {
		o.run = p.previous
	}
	if o.run == nil {
		return 0, false
	}
	o.from = o.run.file
	if tail, err := strconv.Atoi(query.Get("tailLines")); err == nil {
		o.from = max(o.from, len(o.run.entries)-tail)
	}
	o.since, _ = time.Parse(time.RFC3339, query.Get("sinceTime"))
	if seconds, err := strconv.Atoi(query.Get("sinceSeconds")); err == nil {
		o.since = time.Now().Add(-time.Duration(seconds) * time.Second)
	}
	p.openings = append(p.openings, o)
	return len(p.openings) - 1, true
}

// reader renders a log for one request.
type reader struct {
	pod *Pod
	opening
	stamps, follow, midLine bool
	stream                  string
	left                    int // bytes, or negative for no limit
}

func (p *Pod) newReader(number int, query url.Values) *reader {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := &reader{pod: p, opening: p.openings[number], stream: query.Get("stream"), left: -1}
	r.stamps, r.follow = query.Get("timestamps") == "true" && p.layout != "", query.Get("follow") == "true"
	if limit, err := strconv.Atoi(query.Get("limitBytes")); err == nil {
		r.left = limit
	}
	return r
}

// read returns what has been written since the last call, and a channel that closes when there may be more. That is nil at the end.
func (r *reader) read() (text []byte, more <-chan struct{}) {
	r.pod.mu.Lock()
	defer r.pod.mu.Unlock()
	for _, e := range r.run.entries[r.from:] {
		if !e.At.Before(r.since) && r.stream != map[bool]string{false: "Stderr", true: "Stdout"}[e.Stderr] {
			if r.stamps && !r.midLine {
				text = e.At.AppendFormat(text, r.pod.layout)
			}
			text = append(text, e.Text...)
		}
		// Like the real one, it goes by entries that it has left out, too.
		r.midLine = !strings.HasSuffix(e.Text, "\n")
	}
	r.from = len(r.run.entries)
	if r.left >= 0 && len(text) >= r.left {
		return text[:r.left], nil
	}
	r.left -= len(text)
	if r.run.stopped || !r.follow {
		return append(text, r.run.failure...), nil
	}
	return text, r.pod.changed
}

// Openings numbers the requests with that User-Agent that have opened the log so far.
func (p *Pod) Openings(agent string) (numbers []int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for number, o := range p.openings {
		if o.agent == agent {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

// Direct returns what query would have brought so far, had it been sent in place of one of the Openings, and whether that is all.
func (p *Pod) Direct(number int, query url.Values) (text []byte, ended bool) {
	text, more := p.newReader(number, query).read()
	return text, more == nil
}

// EndLogs ends the open logs cleanly, as an apiserver does that loses its kubelets or cancels its requests.
func (s *Server) EndLogs() {
	s.locked(func() {
		for _, end := range s.logEnds {
			end()
		}
		s.logEnds = nil
	})
}

// serveLog needs etcd only to find the pod.
func (s *Server) serveLog(w http.ResponseWriter, r *http.Request, info *kube.Request, b *Behavior) {
	found, ok := s.store.pods.Load(info.Name)
	switch {
	case !ok:
		serveQuietLog(w, r)
		return
	case !s.awaitEtcd(r):
		refuse(w, http.StatusGatewayTimeout, "timeout")
		return
	}
	pod := found.(*Pod)
	number, ok := pod.open(r.UserAgent(), r.URL.Query())
	if !ok {
		refuse(w, http.StatusBadRequest, "previous terminated container not found")
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	s.locked(func() { s.logEnds = append(s.logEnds, cancel) })
	w.Header().Set("Content-Type", "text/plain")
	for reader := pod.newReader(number, r.URL.Query()); ; {
		text, more := reader.read()
		if !writeLog(w, r.WithContext(ctx), text, b.Piece) || more == nil {
			return
		}
		select {
		case <-more:
		case <-ctx.Done():
			return
		}
	}
}

// writeLog reports whether the request is still wanted.
func writeLog(w http.ResponseWriter, r *http.Request, text []byte, piece func() int) bool {
	for piece != nil && len(text) > 0 {
		n := min(piece(), len(text))
		if !writeLog(w, r, text[:n], nil) || !pause(r, time.Millisecond) {
			return false
		}
		text = text[n:]
	}
	_, err := w.Write(text)
	return err == nil && http.NewResponseController(w).Flush() == nil
}

// serveQuietLog is for any other pod. It is silent for the query's quietSeconds, and then sends one line and ends.
func serveQuietLog(w http.ResponseWriter, r *http.Request) {
	seconds, _ := strconv.Atoi(r.URL.Query().Get("quietSeconds"))
	if http.NewResponseController(w).Flush() == nil && pause(r, time.Duration(seconds)*time.Second) {
		fmt.Fprintln(w, "at last")
	}
}
