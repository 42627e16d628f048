package live

import (
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kproxy/kproxy/e2e/bench/report"
)

func TestJournalCountsEveryKindOfHarm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		late, skipping, hung, ended := &delivery{informer: true, relists: 1}, &delivery{}, &delivery{}, &delivery{ended: start}
		j := &journal{
			written:    []time.Time{start, start},
			deliveries: []*delivery{late, skipping, hung, ended},
			calls: []*call{
				{started: start.Add(-time.Minute), finished: start.Add(-time.Second), failed: true},
				{started: start, finished: start.Add(time.Second), failed: true, write: true},
				{started: start.Add(-time.Second)},
			},
		}
		time.Sleep(3 * time.Second)
		late.arrive(0)
		late.arrive(1)
		skipping.arrive(1)
		skipping.arrive(1)
		want := report.Figures{
			"informer_delay_s": 3, "relists": 1, "watches_ended": 1, "streams_hung": 1, "events_lost": 1, "events_repeated": 1,
			"requests": 2, "reads_failed": 0, "writes_failed": 1, "slowest_request_s": 4,
		}
		if got := j.figuresSince(start); !maps.Equal(got, want) {
			t.Errorf("got  %v\nwant %v", got, want)
		}
	})
}
