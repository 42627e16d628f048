package cluster

import (
	"slices"
	"time"

	"github.com/kproxy/kproxy/balancer"
	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/policy"
)

// rampUp is how long a recovered backend takes to get its full share.
const rampUp = 10 * time.Second

// Kind is a class of streams that are counted, and balanced, apart.
type Kind uint8

// The kinds of stream.
const (
	Request Kind = iota
	Watch
	LongRunning
	Tunnel
	kindCount
)

func (k Kind) String() string { return [...]string{"request", "watch", "long_running", "tunnel"}[k] }

// Want describes the backend that a stream needs.
type Want struct {
	Kind   Kind
	Subset *policy.Subset
	// Previous is where the same client connection was sent last.
	Previous *Backend
	// Tried backends are passed over for others in the same state.
	Tried []*Backend
	// Expired backends have refused a watch's cursor, and are never picked. With any,
	// the longest-running backend goes first, since its history reaches furthest back.
	Expired []*Backend
}

func (b *Backend) within(subset *policy.Subset) bool {
	if subset == nil {
		return true
	}
	labels := *b.labels.Load()
	for _, label := range subset.Labels {
		if !slices.Contains(labels, label) {
			return false
		}
	}
	return true
}

// Best is the best state among the backends that subset allows. Dead or worse means that none can be used.
func (c *Cluster) Best(subset *policy.Subset) healthcheck.State {
	best := healthcheck.Drained
	for _, b := range c.Backends() {
		if subset == nil || subset.Fallback || b.within(subset) {
			best = min(best, b.State())
		}
	}
	return best
}

// Pick returns a backend in the best state there is, or nil.
func (c *Cluster) Pick(w *Want, now time.Time) *Backend {
	best := min(c.Best(w.Subset), healthcheck.Suspect)
	var backendRoom [8]*Backend
	var candidateRoom [8]balancer.Candidate
	backends, candidates := backendRoom[:0], candidateRoom[:0]
	for _, b := range c.Backends() {
		view, within := b.view.Load(), b.within(w.Subset)
		if view.State > best || !within && !w.Subset.Fallback || slices.Contains(w.Expired, b) {
			continue
		}
		candidate := balancer.Candidate{Load: b.load(w.Kind), Previous: b == w.Previous}
		if !within {
			candidate.Rank += 2
		}
		if slices.Contains(w.Tried, b) {
			candidate.Rank++
		}
		if warmed := now.Sub(view.recovered); warmed < rampUp {
			candidate.Cold = 0.9 * (1 - float64(warmed)/float64(rampUp))
		}
		if len(w.Expired) > 0 {
			candidate = balancer.Candidate{Rank: candidate.Rank, Load: int(view.joined.Unix())}
		}
		backends, candidates = append(backends, b), append(candidates, candidate)
	}
	how := c.Settings().Policy
	if len(w.Expired) > 0 {
		how = balancer.LeastRequest
	}
	if i := c.pickers[w.Kind].Pick(how, candidates); i >= 0 {
		return backends[i]
	}
	return nil
}

func (b *Backend) load(kind Kind) int {
	load := int(b.streams[kind].Load())
	if kind == Watch {
		load += int(b.Gate.waiting.Load())
	}
	return load
}
