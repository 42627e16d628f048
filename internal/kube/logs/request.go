// Package logs keeps the position in a followed pod log, so that the log can go on from another apiserver. It does no I/O.
//
// A log has no cursor. So kproxy asks for the kubelet's timestamps, which it calls stamps, and removes them unless the
// client has asked too. The position is an anchor, which is the first line with the highest stamp so far, and a hash of
// every byte from there on. A resume reads the end of the log again, and goes on only behind those very bytes.
//
// A resume never adds sinceTime. The kubelet would apply that to lines yet to be written, and so drop those of a clock that is set back.
package logs

import (
	"strconv"
	"strings"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
)

// recentLines is how far back the first try of a resume reads.
const recentLines = 1000

// Request is a client's request to follow a log.
type Request struct {
	path, query string
	limit       int64 // 0 for none
	tail        int64 // -1 for none
	// stamps means that the client has asked for them itself, and oneStream for stdout or stderr alone.
	stamps, oneStream, previous bool
	sinceSeconds                bool
	sinceTime                   time.Time // zero for none
}

// ParseRequest reports false for a request that should be relayed as it is.
func ParseRequest(info *kube.Request, target string) (r Request, ok bool) {
	r.path, r.query, _ = strings.Cut(target, "?")
	follow, _ := kube.QueryBool(r.query, "follow")
	if !follow || info.Verb != "get" || info.Group != "" || info.Resource != "pods" || info.Subresource != "log" {
		return r, false
	}
	r.stamps, _ = kube.QueryBool(r.query, "timestamps")
	r.previous, _ = kube.QueryBool(r.query, "previous")
	since, _ := kube.QueryValue(r.query, "sinceTime")
	r.sinceTime, _ = time.Parse(time.RFC3339, since) // The apiserver refuses any other form.
	_, r.sinceSeconds = kube.QueryValue(r.query, "sinceSeconds")
	name, named := kube.QueryValue(r.query, "stream")
	r.oneStream = named && name != "All"
	limit, limitOK := number(r.query, "limitBytes", 1)
	tail, tailOK := number(r.query, "tailLines", 0)
	r.limit, r.tail = limit, tail
	// The kubelet stamps a piece if the one before it in the file ended a line, even if that was the other stream's.
	// With one stream left out, its stamps cannot be told from the text.
	return r, limitOK && tailOK && (r.stamps || !r.oneStream)
}

// number returns least-1 for a key that is absent, and reports false for a value that the apiserver will refuse.
func number(query, key string, least int64) (n int64, ok bool) {
	text, present := kube.QueryValue(query, key)
	if !present {
		return least - 1, true
	}
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil && n >= least
}

// AddsStamps reports whether a position takes stamps that the client has not asked for.
func (r *Request) AddsStamps() bool { return !r.stamps }

// OnlyNew reports whether the client wants no line from before its request.
func (r *Request) OnlyNew() bool { return r.tail == 0 }

// Satisfied reports whether size bytes are all that the client has asked for.
func (r *Request) Satisfied(size int) bool { return r.limit > 0 && int64(size) >= r.limit }

func (r *Request) hasTail() bool  { return r.tail >= 0 }
func (r *Request) hasSince() bool { return !r.sinceTime.IsZero() || r.sinceSeconds }

// Stamped is the client's target with stamps. It has no limitBytes, since that would count them.
func (r *Request) Stamped() string { return r.with("&timestamps=true", "timestamps", "limitBytes") }

func (r *Request) with(added string, without ...string) string {
	return r.path + "?" + strings.TrimPrefix(kube.QueryWithout(r.query, without...)+added, "&")
}

// Reach is where a resume looks for its position.
type Reach uint8

const (
	// Recent is the log's last lines, and Whole all of its present file.
	Recent Reach = iota
	Whole
	// Previous is the log of the container's run before the present one.
	Previous
	// Nowhere follows the last of them.
	Nowhere
)

// Nearest is where to look first. The apiserver refuses a tail of one stream.
func (r *Request) Nearest() Reach {
	if r.oneStream {
		return Whole
	}
	return Recent
}

// After is where to look next. blank means that there was nothing to read, so that reading more of the same is no use.
func (r *Request) After(missed Reach, blank bool) Reach {
	switch {
	case missed == Recent && !blank:
		return Whole
	case missed < Previous && !r.previous:
		return Previous
	}
	return Nowhere
}

// Resume is the target that reads the log again. A Tracker does the work of the options that it leaves out.
func (r *Request) Resume(reach Reach) string {
	added, without := "&timestamps=true", []string{"timestamps", "limitBytes", "tailLines", "sinceSeconds"}
	switch reach {
	case Recent:
		added += "&tailLines=" + strconv.Itoa(recentLines)
	case Previous:
		added, without = added+"&previous=true", append(without, "previous")
	case Whole, Nowhere:
	}
	return r.with(added, without...)
}
