package logs

import (
	"errors"
	"hash/maphash"
	"time"
)

// ErrUndecidable is for a line that may or may not be too old for the client's sinceSeconds. Only the kubelet
// that took the first request knew the moment that it meant.
var ErrUndecidable = errors.New("a line of the resumed log is older than all that the client has had")

// Tracker turns a log's bytes into the client's, and keeps the position. Its size is fixed. Do not copy one that is in use.
type Tracker struct {
	request Request
	lines   lines
	shown   int   // pending bytes that the client has been given
	sent    int64 // all that it has been given
	taken   int64

	anchor, first, earliest time.Time
	// firstLine is zero until that has ended.
	firstLine ending
	// span counts the bytes from the start of the anchor's line on, and sum hashes them. It is 0 before the first stamp.
	span int64
	sum  maphash.Hash
	// preceded means that the anchor is not the first line that has come.
	preceded bool

	inBareLine, resumed, asIs bool
	// untouched means that not even the limit is applied.
	untouched bool
}

// NewTracker is for an answer with stamps, unless PassAsIs follows.
func NewTracker(r Request) Tracker { return Tracker{request: r} }

// Request returns what the Tracker was made for.
func (t *Tracker) Request() *Request { return &t.request }

// PassAsIs is for the answer to the client's own request, without stamps. It has no position, and its kubelet applies any limit.
func (t *Tracker) PassAsIs() { t.asIs, t.untouched = true, true }

// Take appends to out what the client gets for raw, which is at most Overhang more. After an error the log cannot go on.
func (t *Tracker) Take(out, raw []byte) ([]byte, error) {
	t.taken += int64(len(raw))
	guarded := t.resumed && t.request.sinceSeconds
	for len(raw) > 0 && !t.asIs {
		p := t.lines.next(raw)
		t.span += int64(p.size) * min(t.span, 1)
		_, _ = t.sum.Write(raw[:p.size]) // It never fails.
		switch p.kind {
		case text:
			out = t.give(out, raw[:p.size])
			if p.endsLine && t.firstLine.length == 0 {
				t.firstLine = t.lines.ending
			}
		case pending:
			if t.request.stamps && !guarded {
				out, t.shown = t.give(out, raw[:p.size]), t.shown+p.size
			}
		case bare:
			// A kubelet that stamps leaves at most the first line bare, if a since has dropped its beginning.
			t.asIs = t.inBareLine && t.span == 0
			out, t.shown, t.inBareLine = t.give(out, p.head[t.shown:]), 0, true
		case stamp:
			if guarded && p.at.Before(t.earliest) {
				return out, ErrUndecidable
			}
			if t.request.stamps {
				out = t.give(out, p.head[t.shown:])
			}
			t.note(p)
		}
		raw = raw[p.size:]
	}
	return t.give(out, raw), nil
}

// Overhang is how many bytes a Tracker may keep back from one Take to the next.
const Overhang = maxStamp

func (t *Tracker) note(p piece) {
	first := t.span == 0
	if first {
		t.first = p.at
	}
	if first || p.at.Before(t.earliest) {
		t.earliest = p.at
	}
	if first || p.at.After(t.anchor) {
		t.anchor, t.span, t.preceded = p.at, int64(len(p.head)), !first
		t.sum.Reset()
		_, _ = t.sum.Write(p.head) // It never fails.
	}
	t.shown, t.inBareLine = 0, false
}

// give applies the client's limitBytes.
func (t *Tracker) give(out, p []byte) []byte {
	if limit := t.request.limit; limit > 0 && !t.untouched {
		p = p[:min(int64(len(p)), limit-t.sent)]
	}
	t.sent += int64(len(p))
	return append(out, p...)
}

// Taken counts the bytes that have come, stamps included.
func (t *Tracker) Taken() int64 { return t.taken }

// Full reports whether the client has had all of its limitBytes.
func (t *Tracker) Full() bool { return t.request.limit > 0 && t.sent == t.request.limit }

// Cut reports whether it is Full, and the Tracker would drop whatever followed.
func (t *Tracker) Cut() bool { return t.Full() && !t.untouched }

// EndsInError reports whether the last line has neither a stamp nor a newline, as when a kubelet has failed after its 200.
func (t *Tracker) EndsInError() bool { return t.inBareLine && t.lines.inText && !t.asIs }

// Anchored reports whether there is a position that a resume could find.
func (t *Tracker) Anchored() bool {
	return t.span > 0 && t.span < MaxReread && (!t.mayBeginAmidLine() || t.firstLine.length > 0)
}

// nearTail reports whether the client's tail may have left out a line with the anchor's stamp.
func (t *Tracker) nearTail() bool { return t.request.hasTail() && t.anchor.Sub(t.first) < disorder }

// mayBeginAmidLine reports whether the anchor may be a later piece of a line, which only the first line of a tail can be.
// No other request would show its stamp.
func (t *Tracker) mayBeginAmidLine() bool { return t.request.hasTail() && !t.preceded }

// Splice notes that the next bytes come from a resume, from where its Seeker has stopped.
func (t *Tracker) Splice() { t.resumed = true }
