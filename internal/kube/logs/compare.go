package logs

import (
	"bytes"
	"time"
)

const (
	// maxCompared bounds what is compared of each answer. It is less than a stream's window, so neither needs credit meanwhile.
	maxCompared = 48 << 10
	// telling is how much of a long line stands for the whole.
	telling = 4 * maxStamp
	// maxStarts bounds the equal lines that are tried as the start of the stamped answer.
	maxStarts = 16
	// clockSkew is how far a node's clock may be behind kproxy's.
	clockSkew = time.Minute
)

// Verdict is what the first bytes of two answers show.
type Verdict uint8

const (
	// Undecided needs more bytes.
	Undecided Verdict = iota
	// Proved means that the stamped answer is the plain one once its stamps are removed.
	Proved
	// Unprovable means that the client must get the plain one.
	Unprovable
)

// Opening is the first bytes of the answers to the client's own request and to Stamped, which was sent after it.
type Opening struct {
	Plain, Stamped []byte
	// MayBeginLater allows Stamped to begin at a later line, as the tail of a busy log does.
	MayBeginLater bool
}

// Compare finds out whether the stamps are the kubelet's, and each at the start of a line. Their look alone would not do:
// a virtual kubelet may ignore the option, and a container may write stamps of its own.
func (r *Request) Compare(o Opening, now time.Time) Verdict {
	plain, stamped := o.Plain[:min(len(o.Plain), maxCompared)], o.Stamped[:min(len(o.Stamped), maxCompared)]
	size, first := readStamp(stamped)
	switch {
	case size == 0:
		return Unprovable
	case len(stamped) > 0 && bytes.Equal(stamped, plain), size > 0 && len(stamped) > size && fromLine(plain, firstLine(stamped)) != nil:
		return Unprovable // The container has written that.
	}
	cutoff := first // That of a sinceSeconds lies before it.
	if !r.sinceTime.IsZero() {
		cutoff = r.sinceTime
	}
	text, calm := strip(stamped, cutoff.Add(disorder))
	rest, agree := o.align(plain, text)
	common := min(len(rest), len(text))
	// Nothing more can be compared of an answer that is full, and has been matched to its end.
	exhausted := len(plain) == maxCompared && common == len(rest) || len(stamped) == maxCompared && common == len(text)
	level := len(rest) == len(text) || exhausted
	switch {
	case !agree && len(text) > 0 && (len(plain) == maxCompared || !o.MayBeginLater):
		return Unprovable
	case !agree, common == 0, !level && common < telling && !bytes.Contains(text[:common], newline):
		return Undecided
	case !r.hasSince(), common > calm:
		return Proved
	// A kubelet misplaces its stamps in a line whose pieces lie on both sides of the cutoff. So all lines near that must match.
	case !level:
		return Undecided
	case now.Sub(r.sinceTime) < clockSkew:
		return Unprovable // More of them may be on their way.
	}
	return Proved
}

// align returns plain from the line with which text begins, if the two agree for as far as both go.
func (o *Opening) align(plain, text []byte) (rest []byte, agree bool) {
	start := firstLine(text)
	whole := len(start) == telling || bytes.HasSuffix(start, newline)
	for tries := 0; tries < maxStarts; tries++ {
		if bytes.HasPrefix(plain, text) || bytes.HasPrefix(text, plain) {
			return plain, true
		}
		if !o.MayBeginLater || !whole {
			break
		}
		_, plain, _ = bytes.Cut(plain, newline)
		if plain = fromLine(plain, start); plain == nil {
			break
		}
	}
	return nil, false
}

// strip removes the stamps. calm is where the first line begins that is not older than from, or else the end of text.
func strip(stamped []byte, from time.Time) (text []byte, calm int) {
	var l lines
	calm = len(stamped)
	for len(stamped) > 0 {
		p := l.next(stamped)
		switch p.kind {
		case stamp:
			if !p.at.Before(from) {
				calm = min(calm, len(text))
			}
		case pending:
		default:
			text = append(append(text, p.head...), stamped[:p.size]...)
		}
		stamped = stamped[p.size:]
	}
	return text, min(calm, len(text))
}

var newline = []byte{'\n'}

// firstLine returns no more of it than is telling.
func firstLine(log []byte) []byte {
	for line := range bytes.Lines(log[:min(len(log), telling)]) {
		return line
	}
	return nil
}

// fromLine returns log from the first line that begins with start, or nil.
func fromLine(log, start []byte) []byte {
	for len(log) > 0 {
		if bytes.HasPrefix(log, start) {
			return log
		}
		_, log, _ = bytes.Cut(log, newline)
	}
	return nil
}
