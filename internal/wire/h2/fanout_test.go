package h2

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAFanOutIsGathered(t *testing.T) {
	const reads, often = 50, 100 * time.Microsecond
	for name, c := range map[string]struct {
		gap      time.Duration
		read     func(f *fanOut, n uint32)
		from, to int // reads that are put off
	}{
		"an event for each of many watches": {often, func(f *fanOut, n uint32) { f.note(2*n, true); f.note(2*n+1, true) }, reads - fanOutEvents, reads},
		"one busy watch":                    {often, func(f *fanOut, _ uint32) { f.note(1, true); f.note(1, true) }, 0, 0},
		"many watches, at leisure":          {time.Millisecond, func(f *fanOut, n uint32) { f.note(n, true) }, 0, 0},
		"responses":                         {often, func(f *fanOut, n uint32) { f.note(2*n, false); f.note(2*n+1, false) }, 0, 0},
		"responses among the events":        {often, func(f *fanOut, n uint32) { f.note(2*n, true); f.note(2*n+1, n%2 == 0) }, 0, 0},
		"a fan-out that ends": {often, func(f *fanOut, n uint32) {
			for id := uint32(1); n < 3 && id <= fanOutEvents; id++ {
				f.note(id, true)
			}
		}, 1, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var f fanOut
				gathered := 0
				for n := range uint32(reads) {
					time.Sleep(c.gap)
					c.read(&f, n+1)
					if f.worthGathering() {
						gathered++
					}
				}
				if gathered < c.from || gathered > c.to {
					t.Errorf("%d of %d reads were put off, want %d to %d", gathered, reads, c.from, c.to)
				}
			})
		})
	}
}
