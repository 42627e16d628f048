package balancer

import (
	"slices"
	"testing"
)

func picks(policy Policy, candidates []Candidate, n int) []int {
	var p Picker
	counts := make([]int, len(candidates))
	for range n {
		counts[p.Pick(policy, candidates)]++
	}
	return counts
}

func TestPick(t *testing.T) {
	for name, c := range map[string]struct {
		policy     Policy
		candidates []Candidate
		want       []int
	}{
		"the least load":            {LeastRequest, []Candidate{{Load: 2}, {Load: 1}, {Load: 3}}, []int{0, 60, 0}},
		"turns among equals":        {LeastRequest, []Candidate{{Load: 1}, {Load: 2}, {Load: 1, Previous: true}}, []int{30, 0, 30}},
		"rank before load":          {LeastRequest, []Candidate{{Rank: 1}, {Load: 9}}, []int{0, 60}},
		"turns whatever the load":   {RoundRobin, []Candidate{{Load: 9}, {}, {Rank: 1}, {}}, []int{20, 20, 0, 20}},
		"the previous, though busy": {Sticky, []Candidate{{}, {Load: 9, Cold: 1, Previous: true}}, []int{0, 60}},
		"rank before the previous":  {Sticky, []Candidate{{Load: 1}, {Rank: 1, Previous: true}, {}}, []int{0, 0, 60}},
		"warm before idle":          {LeastRequest, []Candidate{{Cold: 1}, {Load: 9}}, []int{0, 60}},
		"cold before none":          {LeastRequest, []Candidate{{Cold: 1}, {Rank: 1}}, []int{60, 0}},
		"many candidates":           {RoundRobin, make([]Candidate, 30), slices.Repeat([]int{2}, 30)},
	} {
		if got := picks(c.policy, c.candidates, 60); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
	if got := new(Picker).Pick(LeastRequest, nil); got != -1 {
		t.Errorf("with no candidate: got %d, want -1", got)
	}
}

func TestColdCandidatePassesUpItsShareOfTurns(t *testing.T) {
	// The bounds are ten standard deviations from the 2500 that are expected.
	if got := picks(LeastRequest, []Candidate{{Cold: 0.75}, {Load: 1}}, 10000)[0]; got < 2060 || got > 2940 {
		t.Errorf("got %d of 10000 picks, want about 2500", got)
	}
}

func TestPickAllocatesNothing(t *testing.T) {
	var p Picker
	candidates := make([]Candidate, 5)
	if got := testing.AllocsPerRun(100, func() { p.Pick(LeastRequest, candidates) }); got != 0 {
		t.Errorf("got %v allocations", got)
	}
}
