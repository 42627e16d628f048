// Package watches tests that a watch through kproxy outlives its apiserver: one stream,
// with no lost, repeated or partial event.
package watches

import (
	"context"
	"fmt"
	"io"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }

var check = harness.Check

func needWatchList(t *testing.T, s *harness.APIServer) {
	t.Helper()
	if !harness.HasWatchList(t, s) {
		t.Skip("the apiserver has no WatchList")
	}
}

const streamingList = "?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"

// restartAll gives every apiserver more flags.
func restartAll(t *testing.T, cp *harness.ControlPlane, flags ...string) {
	t.Helper()
	results := make(chan error, len(cp.APIServers))
	for _, s := range cp.APIServers {
		go func() { results <- s.Restart(t.Context(), flags...) }()
	}
	for range cp.APIServers {
		if err := <-results; err != nil {
			defer t.Fatal(err)
		}
	}
}

// wantMoves guards against a test that passes because its fault hit no watch.
func wantMoves(t *testing.T, proxy *harness.Proxy, atLeast int) {
	t.Helper()
	harness.Eventually(t, func(context.Context) error {
		if moved := harness.WatchesMoved(t, proxy); moved < atLeast {
			return fmt.Errorf("kproxy moved %d watches, want at least %d", moved, atLeast)
		}
		return nil
	})
}

func wantCleanEnd(t *testing.T, watch *witness.Watch, want []witness.Event) {
	t.Helper()
	got, end := watch.AwaitEnd(t.Context())
	if end != io.EOF { //nolint:errorlint // Only the bare value means an end between events.
		t.Fatalf("want a clean end, got: %v", end)
	}
	check(t, witness.Compare(got, want))
}
