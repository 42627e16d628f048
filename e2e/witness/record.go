// Package witness holds clients that remember what they saw, so that a test can compare it with the truth.
//
// A [Journal] changes objects directly on an apiserver and lists the events that must follow.
// A [Watch] is one HTTP response that is never reopened, an [Informer] is client-go's, and a
// [Program] is any other client. Nothing here shares code with kproxy's own event scanner.
package witness

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Event is a watch event. In an expected Event, an empty Version matches any.
type Event struct {
	Type, Name, UID, Version string
}

// Record is what one client has seen so far.
type Record struct {
	mu     sync.Mutex
	events []Event
	end    error
}

func (r *Record) add(e Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

func (r *Record) finish(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.end = err
}

// Seen returns the events so far, and why the stream ended: nil if it has not,
// and io.EOF for a clean end between events.
func (r *Record) Seen() (events []Event, end error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.events), r.end
}

// await polls until done holds or the stream ends.
func (r *Record) await(ctx context.Context, done func([]Event) bool) (events []Event, end, err error) {
	err = harness.Await(ctx, func(context.Context) error {
		if events, end = r.Seen(); end == nil && !done(events) {
			return fmt.Errorf("still waiting after %d events, the last being %v", len(events), events[max(0, len(events)-1):])
		}
		return nil
	})
	return events, end, err
}

// Expect waits for as many events as want has. They must be exactly want, and the stream still open.
func (r *Record) Expect(ctx context.Context, want []Event) error {
	got, end, err := r.await(ctx, func(got []Event) bool { return len(got) >= len(want) })
	if end != nil {
		return fmt.Errorf("the watch ended after %d of %d events, the last being %v: %w", len(got), len(want), got[max(0, len(got)-1):], end)
	}
	if err != nil {
		return err
	}
	return Compare(got, want)
}

// AwaitVersion waits for the event with that resourceVersion, and returns the events up to it.
func (r *Record) AwaitVersion(ctx context.Context, version string) ([]Event, error) {
	find := func(events []Event) int {
		return slices.IndexFunc(events, func(e Event) bool { return e.Version == version })
	}
	got, end, err := r.await(ctx, func(got []Event) bool { return find(got) >= 0 })
	if end != nil {
		return nil, fmt.Errorf("the watch ended after %v, waiting for version %s: %w", got[max(0, len(got)-1):], version, end)
	}
	return got[:find(got)+1], err
}

// AwaitEnd waits for the stream to end, and then returns what Seen does.
func (r *Record) AwaitEnd(ctx context.Context) (events []Event, end error) {
	events, end, err := r.await(ctx, func([]Event) bool { return false })
	if err != nil {
		return events, err
	}
	return events, end
}

// Compare describes the first difference between two histories.
func Compare(got, want []Event) error {
	for i, w := range want {
		if i == len(got) {
			return fmt.Errorf("event %d is missing: %v", i+1, w)
		}
		if w.Version == "" {
			w.Version = got[i].Version
		}
		if got[i] != w {
			return fmt.Errorf("event %d is %v, want %v", i+1, got[i], want[i])
		}
	}
	if len(got) > len(want) {
		return fmt.Errorf("event %d should not exist: %v", len(want)+1, got[len(want)])
	}
	return nil
}
