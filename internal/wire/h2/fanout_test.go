package h2

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAFanOutIsPaced(t *testing.T) {
	const reads, often, small = 50, 100 * time.Microsecond, 2 << 10
	pair := func(f *fanOut, n uint32) {
		f.noteEvent(2*n, small)
		f.noteEvent(2*n+1, small)
	}
	for name, c := range map[string]struct {
		gap      time.Duration
		read     func(f *fanOut, n uint32)
		from, to int // reads that are put off
	}{
		"an event for each of many watches": {often, pair, reads - fanOutTurns, reads},
		"one busy watch":                    {often, func(f *fanOut, _ uint32) { f.noteEvent(1, 100) }, 0, 0},
		"many watches, at leisure":          {time.Millisecond, func(f *fanOut, n uint32) { f.noteEvent(n, small) }, 0, 0},
		"responses among the events":        {often, func(f *fanOut, n uint32) { pair(f, n); f.noteResponse() }, 0, 0},
		"a streaming list among the events": {often, func(f *fanOut, n uint32) {
			pair(f, n)
			for range bulkTurn / small {
				f.noteEvent(1, small)
			}
		}, 0, 0},
		"a fan-out that ends": {often, func(f *fanOut, n uint32) {
			if n <= fanOutTurns {
				pair(f, n)
			}
		}, 1, fanOutTurns},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var f fanOut
				paced := 0
				for n := range uint32(reads) {
					time.Sleep(c.gap)
					c.read(&f, n+1)
					if f.worthWaiting() {
						paced++
					}
				}
				if paced < c.from || paced > c.to {
					t.Errorf("%d of %d reads were put off, want %d to %d", paced, reads, c.from, c.to)
				}
			})
		})
	}
}
