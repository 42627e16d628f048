package freshness

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/kproxy/kproxy/internal/backend/cluster"
)

const (
	// inquiryLimit is a little more than an apiserver waits for its cache.
	inquiryLimit = 3500 * time.Millisecond
	// A timer that fires this late shows that kproxy itself has been held up, perhaps with the answer unread.
	lateTimer = 25 * time.Millisecond

	// witnesses is how many peers are asked at once.
	witnesses = 2

	mostPatience = 2 * time.Second
	paceHalfLife = 15 * time.Second
)

// pace is how slow a cluster's answers to one kind of question have lately been. Under load, patience grows with it.
type pace struct {
	least   time.Duration // patience
	slowest time.Duration
	at      time.Time
}

func (p *pace) faded(now time.Time) time.Duration {
	return time.Duration(float64(p.slowest) * math.Exp2(-float64(now.Sub(p.at))/float64(paceHalfLife)))
}

func (p *pace) note(took time.Duration, now time.Time) {
	p.slowest, p.at = max(p.faded(now), min(took, mostPatience)), now
}

// patience leaves a distant backend the round trips of a new connection.
func (p *pace) patience(b *cluster.Backend, now time.Time) time.Duration {
	_, roundTrip := b.Pool.Stats()
	return min(max(4*p.faded(now), p.least)+4*roundTrip, mostPatience)
}

// inquiry finds out whether one backend has fallen behind. Blame needs a witness: a peer that has promptly answered the same
// question, although that was sent later. It also needs a second question to go unanswered, in another caller's name if
// one is let in, since priority and fairness may keep any one caller waiting.
type inquiry struct {
	suspect       *cluster.Backend
	peers         []*cluster.Backend
	first, second Asker
	version       uint64
	patience      time.Duration
	// blame is called at most once, as soon as the suspect is found to be behind. The inquiry then waits on for its answer.
	// It is told in whose name the second question went.
	blame func(confirmer Asker)
	// heard takes every answer, on the goroutine that asked.
	heard func(Asker, Answer)
	spawn func(func())
}

// finding is how an inquiry has ended.
type finding struct {
	// answer is the suspect's Yes, if it gave one.
	answer Answer
	// took is how long an answer took that speaks of the cluster's pace, or 0.
	took time.Duration
}

type stage uint8

const (
	asked stage = iota
	witnessing
	confirming
	// decided has blamed the suspect, or has found no witness.
	decided
)

type reply struct {
	Answer
	own bool
	// confirms marks the answer to the second question.
	confirms bool
}

// progress is the state of a running inquiry.
type progress struct {
	*inquiry
	replies chan reply
	timer   *time.Timer
	due     time.Time
	stage   stage
	// These count the questions that are still open.
	own, peers int
	unasked    []*cluster.Backend
	askedPeers time.Time
	// confirmAt is the version of the second question, while that may have to be asked again.
	confirmAt *uint64
	finding   finding
}

func (q *inquiry) run(ctx context.Context) finding {
	ctx, cancel := context.WithTimeout(ctx, inquiryLimit+q.patience)
	defer cancel()
	began := time.Now()
	p := progress{inquiry: q, replies: make(chan reply, 3+len(q.peers)), timer: time.NewTimer(q.patience / 2), due: began.Add(q.patience / 2)}
	defer p.timer.Stop()
	p.ask(ctx, q.first, q.suspect, q.version)
	for p.stage != decided || p.own > 0 {
		select {
		case <-ctx.Done():
			return p.finding
		case <-p.timer.C:
			p.timedOut(ctx)
		case r := <-p.replies:
			switch {
			case !r.own:
				p.witnessed(ctx, r.Answer)
			case r.Outcome == No:
				p.own--
				p.failed(ctx)
			case r.Outcome == Yes:
				// A real fault must not teach more patience than a false alarm would.
				return finding{r.Answer, max(p.finding.took, min(time.Since(began), q.patience))}
			case r.confirms && p.confirmAt != nil:
				// A caller that is turned away must not shield the backend from the rest.
				p.own--
				p.second = q.first
				p.ask(ctx, q.first, q.suspect, *p.confirmAt)
				p.confirmAt = nil
			default:
				return p.finding
			}
		}
	}
	return p.finding
}

func (p *progress) ask(ctx context.Context, asker Asker, b *cluster.Backend, version uint64) {
	own, confirms, q, replies := b == p.suspect, p.stage == confirming, p.inquiry, p.replies
	if own {
		p.own++
	} else {
		p.peers++
	}
	q.spawn(func() {
		answer := asker.Ask(ctx, b, version)
		q.heard(asker, answer)
		replies <- reply{answer, own, confirms}
	})
}

func (p *progress) wait(d time.Duration) {
	p.due = time.Now().Add(d)
	p.timer.Reset(d)
}

func (p *progress) timedOut(ctx context.Context) {
	switch late := time.Since(p.due); {
	case late > lateTimer && p.stage == confirming:
		p.finding.took = max(p.finding.took, late)
		p.wait(p.patience / 2)
	case p.stage == witnessing:
		// All are slow, and may not recover at the same moment.
		p.stage, p.finding.took = decided, p.patience
	default:
		p.advance(ctx)
	}
}

func (p *progress) failed(ctx context.Context) {
	if p.stage == asked || p.stage == confirming && p.own == 0 {
		p.advance(ctx)
	}
}

func (p *progress) advance(ctx context.Context) {
	switch p.stage {
	case asked:
		p.stage, p.askedPeers = witnessing, time.Now()
		p.unasked = p.inquiry.peers
		p.askPeers(ctx)
		p.wait(p.patience)
	case confirming:
		p.stage = decided
		p.blame(p.second)
	case witnessing, decided:
	}
}

func (p *progress) askPeers(ctx context.Context) {
	for ; len(p.unasked) > 0 && p.peers < witnesses; p.unasked = p.unasked[1:] {
		p.ask(ctx, p.first, p.unasked[0], p.version)
	}
}

func (p *progress) witnessed(ctx context.Context, a Answer) {
	p.peers--
	switch {
	case p.stage != witnessing:
	case a.Outcome == Yes:
		// Asking for the witness's version tests the cache alone. That may be level although one read of etcd hangs.
		p.stage, p.confirmAt = confirming, new(cmp.Or(p.version, a.Version))
		p.ask(ctx, p.second, p.suspect, *p.confirmAt)
		p.wait(max(p.patience/2, 4*time.Since(p.askedPeers)))
	case len(p.unasked) > 0:
		p.askPeers(ctx)
	case p.peers == 0:
		p.stage = decided
	}
}
