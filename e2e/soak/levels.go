package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"regexp"
	"strconv"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/internal/observe/inspect"
)

// levels are what kproxy holds while it has no client.
type levels struct {
	goroutines, descriptors, buffered, heap float64
	// pooled is the number of backend connections, which are opened on demand and then kept.
	pooled float64
}

func (l levels) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f descriptors, %.0f pooled connections, %.0f bytes buffered, %.0f KiB of heap",
		l.goroutines, l.descriptors, l.pooled, l.buffered, l.heap/(1<<10))
}

// heapRoom is for the metric series and the recent transitions that faults add, and for Go's records of goroutines,
// which stay at their highest number.
const heapRoom = 256 << 10

// exceeds leaves out each pooled connection's goroutine and descriptor, since their number follows the
// latest load. One more goroutine remembers for five minutes which backends have been in doubt.
func (l levels) exceeds(start levels) bool {
	more := l.pooled - start.pooled
	return l.goroutines > start.goroutines+more+1 || l.descriptors > start.descriptors+more ||
		l.buffered > start.buffered || l.heap > start.heap+heapRoom
}

func (s *soak) levels(ctx context.Context) (l levels, err error) {
	if err := s.proxy.AwaitStatus(ctx, func(status inspect.Status) error {
		if n := status.Listeners[0].Connections; n > 0 {
			return fmt.Errorf("kproxy still has %d client connections", n)
		}
		l.pooled = 0
		for _, b := range status.Clusters[0].Backends {
			if b.Streams != (inspect.Streams{}) {
				return fmt.Errorf("kproxy has no client, but %+v on %s", b.Streams, b.Address)
			}
			l.pooled += float64(b.Connections)
		}
		return nil
	}); err != nil {
		return l, err
	}
	// A sync.Pool takes two collections to empty, and a probe that is under way holds buffers. A leak raises the least sample.
	l.heap = math.Inf(1)
	for range 8 {
		heap, err := s.liveHeap(ctx)
		if err != nil {
			return l, err
		}
		l.heap = min(l.heap, heap)
	}
	read := func(name string) float64 {
		value, readErr := s.proxy.Metric(ctx, name)
		err = errors.Join(err, readErr)
		return value
	}
	l.goroutines, l.descriptors, l.buffered = read("go_goroutines"), read("process_open_fds"), read("kproxy_buffer_usage_bytes")
	return l, err
}

var heapAlloc = regexp.MustCompile(`(?m)^# HeapAlloc = (\d+)$`)

// liveHeap takes the figure that the profile notes right after its collection. A metric, read later,
// would include the garbage of writing that profile, which grows with the age of the process.
func (s *soak) liveHeap(ctx context.Context) (float64, error) {
	profile, err := s.proxy.AdminGet(ctx, "/debug/pprof/heap?gc=1&debug=1")
	if err != nil {
		return 0, err
	}
	match := heapAlloc.FindSubmatch(profile)
	if match == nil {
		return 0, errors.New("the heap profile has no HeapAlloc")
	}
	return strconv.ParseFloat(string(match[1]), 64)
}

// startingLevels are taken after a short load, which fills the pools and whatever is built at first use.
// The controllers are part of it, since kproxy keeps a little for each resource that has been watched.
func (s *soak) startingLevels(ctx context.Context) (levels, error) {
	load, err := s.startLoad(ctx)
	if err != nil {
		return levels{}, err
	}
	defer load.Close()
	controllers, err := s.startControllers(ctx)
	if err != nil {
		return levels{}, err
	}
	sleepUntil(ctx, time.Now().Add(15*time.Second))
	controllers.close()
	if err := s.deleteControllerLeases(ctx); err != nil {
		return levels{}, err
	}
	report, err := load.Finish(ctx)
	if err := errors.Join(err, report.BrokenPromises()); err != nil {
		return levels{}, fmt.Errorf("before any fault: %w", err)
	}
	return s.levels(ctx)
}

func (s *soak) awaitReturn(ctx context.Context, start levels) (end levels, err error) {
	log.Print("the clients have gone")
	err = harness.Await(ctx, func(ctx context.Context) error {
		now, err := s.levels(ctx)
		if err != nil {
			return err
		}
		if end = now; end.exceeds(start) {
			log.Printf("  not yet at rest: %s", end)
			sleepUntil(ctx, time.Now().Add(5*time.Second))
			return fmt.Errorf("kproxy began with %s, and is left with %s", start, end)
		}
		return nil
	})
	return end, err
}
