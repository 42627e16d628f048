// Package balancer picks a backend for one request from a snapshot of the candidates.
// It does no I/O and knows nothing of health beyond each candidate's rank.
package balancer

import (
	"math/rand/v2"
	"sync/atomic"
)

// Policy is a way to spread requests.
type Policy string

const (
	// LeastRequest picks the candidate with the smallest load, and takes turns among equals.
	LeastRequest Policy = "least_request"
	// RoundRobin takes turns.
	RoundRobin Policy = "round_robin"
	// Sticky keeps to the previous candidate while none ranks better, and is otherwise LeastRequest.
	Sticky Policy = "sticky"
)

// Candidate is one backend at one moment.
type Candidate struct {
	// Rank comes before all else: only candidates of the lowest rank are considered.
	Rank int
	// Load counts the open streams of the same kind as the request.
	Load int
	// Cold is the share of its turns, from 0 to 1, that a backend passes up while it warms after a recovery.
	Cold float64
	// Previous marks the backend that the same client connection used last.
	Previous bool
}

// Picker remembers whose turn it is. Its zero value is ready, and it is safe for concurrent use.
type Picker struct{ turn atomic.Uint32 }

// Pick returns the index of the chosen candidate, or -1 if there is none.
func (p *Picker) Pick(policy Policy, candidates []Candidate) int {
	var room [16]int
	best := lowest(indices(room[:0], len(candidates)), func(i int) int { return candidates[i].Rank })
	if len(best) == 0 {
		return -1
	}
	if policy == Sticky {
		for _, i := range best {
			if candidates[i].Previous {
				return i
			}
		}
	}
	best = lowest(best, func(i int) int {
		if cold := candidates[i].Cold; cold > 0 && rand.Float64() < cold {
			return 1
		}
		return 0
	})
	if policy != RoundRobin {
		best = lowest(best, func(i int) int { return candidates[i].Load })
	}
	if len(best) == 1 {
		return best[0]
	}
	return best[p.turn.Add(1)%uint32(len(best))]
}

func indices(room []int, n int) []int {
	for i := range n {
		room = append(room, i)
	}
	return room
}

// lowest keeps, in place, the members with the lowest score. It scores each once.
func lowest(members []int, score func(int) int) []int {
	kept, low := 0, 0
	for _, m := range members {
		s := score(m)
		if kept == 0 || s < low {
			kept, low = 0, s
		}
		if s == low {
			members[kept] = m
			kept++
		}
	}
	return members[:kept]
}
