package feed

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/backend/pool"
	"github.com/kproxy/kproxy/internal/kube/logs"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/relay/cursors"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	// A kubelet ends the log of a container that has stopped within promptEnd of its last line.
	promptEnd = time.Second
	// Ends at one position that are less than endSpan apart are believed once there have been maxEnds, whoever sent them.
	endSpan, maxEnds = 10 * time.Second, 4
)

// Log is a feed of a followed pod log, and its codec. It is a replayer.
type Log struct {
	feed     feed
	tracker  logs.Tracker
	seeker   *logs.Seeker // of the latest trial that got a 200
	found    logs.Progress
	reach    logs.Reach
	spliced  call.Age
	end      logEnd
	complete bool // the client has had all that there will be
	hopeless bool
}

// logEnd is what is known of the latest clean end. An apiserver ends a log just so when it stops, or loses the kubelet.
// So an end is put to the test by a resume.
type logEnd struct {
	position int64
	times    int
	// judgeAt is set while an end waits for its backend's state.
	judgeAt call.Age
	// open means that no source has followed it.
	open bool
	// refuted means that a resume has shown later bytes, though it could not go on with them.
	refuted bool
	// testing means that the source has followed it, and brought nothing new. Until it does, that counts as no move.
	testing bool
}

// NewLog prepares the feed of a request that has not been sent yet. It returns nil unless that follows a log which could be resumed.
func NewLog(c *call.Call) *Log {
	if !c.Up.Rules().Resume || c.Grant.Method != http.MethodGet {
		return nil
	}
	info := c.Grant.Request()
	request, ok := logs.ParseRequest(&info, c.Grant.Target)
	if !ok {
		return nil
	}
	l := &Log{tracker: logs.NewTracker(request)}
	l.feed.call, l.feed.codec, l.feed.replays = c, l, true
	return l
}

// Start passes on the 200 that a has got for the client's own request, and takes the call over.
func (l *Log) Start(a *call.Attempt, fields stream.Fields, end bool) {
	head := slices.DeleteFunc(slices.Clone(fields), func(f stream.Field) bool { return f.Name == "content-length" })
	if !end && l.tracker.Request().AddsStamps() {
		l.open(a, head)
		return
	}
	l.feed.call.Front.SendHeaders(http.StatusOK, head, false)
	l.feed.start(a, end)
}

// next sends the client its lines in one piece. As records of their own, each would cost a frame.
func (l *Log) next(buf []byte, _ bool) record {
	if f := &l.feed; l.end.testing {
		l.end.testing = false
		f.moves = max(f.moves+1, f.moves)
		f.report(reason.BackendEnded, reason.Moved, nil, f.source.Backend.Address)
	}
	size := min(len(buf), batchSize-logs.Overhang)
	out, err := l.tracker.Take(stream.GetBlock(size+logs.Overhang), buf[:size])
	l.send(out)
	switch {
	case l.tracker.Cut():
		return record{kind: final, size: size}
	case err != nil:
		l.abandon()
		return record{kind: broken}
	}
	return record{kind: hidden, size: size}
}

// send takes a block from stream.GetBlock.
func (l *Log) send(block []byte) {
	if len(block) > 0 {
		l.feed.call.Send(block, false)
		l.feed.lastEvent = l.feed.call.Now()
		l.feed.noteNews()
	}
	stream.PutBlock(block)
}

// beginTrial need not ask which cluster it is, since no other has the same bytes with the same stamps.
func (l *Log) beginTrial(fields stream.Fields, _ bool) fit {
	if fields.Get("content-encoding") != "" {
		return otherFormat
	}
	l.seeker, l.found = l.tracker.NewSeeker(l.reach), logs.Seeking
	return fits
}

func (l *Log) catchUp(buf []byte) (skipped int) {
	skipped, l.found = l.seeker.Skip(buf)
	if l.found == logs.Missed && l.seeker.SawMore() {
		l.end.refuted = true
	}
	return skipped
}

func (l *Log) progress() logs.Progress { return l.found }

func (l *Log) reachFarther(refused bool) bool {
	l.reach = l.tracker.Request().After(l.reach, refused || l.seeker.Blank())
	return l.reach != logs.Nowhere
}

func (l *Log) reachNearest() { l.reach = l.tracker.Request().Nearest() }

func (l *Log) splice() (glue []byte, moved bool) {
	l.tracker.Splice()
	l.seeker, l.spliced = nil, l.feed.call.Now()
	l.end.open, l.end.testing = false, l.end.open
	return nil, !l.end.testing
}

func (l *Log) sourceEnded(a *call.Attempt, now call.Age) (noted bool) {
	end, lasted := &l.end, now-l.spliced
	// A GOAWAY may be the first sign of a shutdown, or mean nothing. The next probe tells.
	if a.Retired() && a.Lane != pool.Anonymous && !l.tracker.Full() && !l.endInDoubt() {
		end.judgeAt = cmp.Or(end.judgeAt, now+2*l.feed.call.Up.Settings().Patience.SuspectAfter)
		if now < end.judgeAt {
			return false
		}
	}
	if end.position != l.tracker.Taken() || lasted > endSpan {
		end.position, end.times = l.tracker.Taken(), 0
	}
	end.times++
	end.open, end.refuted, end.judgeAt = true, false, 0
	l.complete = l.tracker.Full() || end.times >= maxEnds || end.times > 1 && lasted < promptEnd && !l.endInDoubt()
	l.hopeless = l.hopeless || l.complete || l.tracker.EndsInError()
	return true
}

// endInDoubt reports whether the backend that ended the log may be stopping.
func (l *Log) endInDoubt() bool { return l.feed.origin().Observed() != healthcheck.Healthy }

// whole believes an end that could not be tested, unless there is a cause to doubt it. The pod may be gone by now.
func (l *Log) whole() bool { return l.complete || l.end.open && !l.end.refuted && !l.endInDoubt() }

func (l *Log) resumable() resumability {
	switch {
	case l.hopeless || !l.feed.call.Up.Rules().Resume:
		return never
	case !l.tracker.Anchored():
		return unanchored
	}
	return resumes
}

func (l *Log) movable() bool               { return l.resumable() == resumes }
func (l *Log) abandon()                    { l.hopeless = true }
func (l *Log) target(time.Duration) string { return l.tracker.Request().Resume(l.reach) }

// The rest of a codec is about cursors and records, and a log has neither.

func (*Log) position() uint64                               { return 0 }
func (*Log) first([]byte) record                            { return record{kind: broken} }
func (*Log) farewell(bool) []byte                           { return nil }
func (*Log) restart() bool                                  { return false }
func (*Log) settled(*cluster.Backend)                       {}
func (*Log) left(*cluster.Backend)                          {}
func (*Log) doubt()                                         {}
func (*Log) startTest(*cluster.Backend) bool                { return false }
func (*Log) underTest() bool                                { return false }
func (*Log) cursor(*cluster.Backend) (cursors.Cursor, bool) { return cursors.Cursor{}, false }
