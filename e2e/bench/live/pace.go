package live

import (
	"context"
	"sync"
	"time"
)

// pause returns false if ctx ended before d had passed.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// every starts f at each interval until ctx ends, and then waits for the calls. A slow call does not
// hold back the next, so a stall shows in as many calls as it would in production.
func every(ctx context.Context, interval time.Duration, f func(n int)) {
	var calls sync.WaitGroup
	defer calls.Wait()
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for n := 0; ; n++ {
		select {
		case <-ticker.C:
			calls.Go(func() { f(n) })
		case <-ctx.Done():
			return
		}
	}
}
