package crew

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func wantIdle(t *testing.T, c *Crew, want int) {
	t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.idle) != want {
		t.Errorf("%d goroutines wait for a job, want %d", len(c.idle), want)
	}
}

// A goroutine that is left behind fails each of these, since its bubble then cannot end.

func TestNoJobWaitsForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const jobs = 3 * maxIdle
		var c Crew
		for range 2 {
			var started atomic.Int32
			release := make(chan struct{})
			for range jobs {
				c.Go(func() {
					started.Add(1)
					<-release
				})
			}
			wantIdle(t, &c, 0)
			if started.Load() != jobs {
				t.Errorf("%d of %d jobs have started", started.Load(), jobs)
			}
			close(release)
			wantIdle(t, &c, maxIdle)
		}
		time.Sleep(patience)
		wantIdle(t, &c, 0)
	})
}

func TestJobsInTurnShareOneGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Crew
		defer c.Close()
		for range 10 {
			c.Go(func() {})
			wantIdle(t, &c, 1)
		}
	})
}

func TestAClosedOrMissingCrewStillRunsJobs(t *testing.T) {
	synctest.Test(t, func(*testing.T) {
		var closed Crew
		closed.Close()
		var done sync.WaitGroup
		for _, c := range []*Crew{&closed, nil} {
			done.Add(1)
			c.Go(done.Done)
		}
		done.Wait()
	})
}
