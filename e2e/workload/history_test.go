package workload

import (
	"testing"

	"github.com/kproxy/kproxy/e2e/witness"
)

var (
	created = witness.Event{Type: "ADDED", Name: "w-1-abcde", Version: "10"}
	patched = witness.Event{Type: "MODIFIED", Name: "w-1-abcde", Version: "11"}
	deleted = witness.Event{Type: "DELETED", Name: "w-1-abcde", Version: "12"}
)

func TestEveryDifferenceFromEtcdIsCounted(t *testing.T) {
	for name, c := range map[string]struct {
		got            []witness.Event
		lost, repeated int
	}{
		"the same":  {[]witness.Event{created, patched, deleted}, 0, 0},
		"a gap":     {[]witness.Event{created, deleted}, 1, 0},
		"a repeat":  {[]witness.Event{created, patched, patched, deleted}, 0, 1},
		"reordered": {[]witness.Event{patched, created, deleted}, 0, 1},
	} {
		var r Report
		r.compareEvents(name, c.got, []witness.Event{created, patched, deleted})
		if r.EventsLost.Count != c.lost || r.EventsRepeated.Count != c.repeated {
			t.Errorf("%s: want %d lost and %d repeated, got %v", name, c.lost, c.repeated, r.BrokenPromises())
		}
	}
}

func TestWritesThatRanTwiceOrNeverAreCounted(t *testing.T) {
	twin := witness.Event{Type: "ADDED", Name: "w-1-fghij", Version: "13"}
	var r Report
	r.compareWrites(map[string]int{"w-1": 3, "w-2": 1}, []witness.Event{created, patched, patched, deleted, twin})
	if r.WritesRunTwice.Count != 2 || r.WritesLost.Count != 1 {
		t.Errorf("want 2 run twice and 1 lost, got %v", r.BrokenPromises())
	}
}
