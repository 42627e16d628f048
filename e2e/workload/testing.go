package workload

import (
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Must is Start for one test.
func Must(t testing.TB, cp *harness.ControlPlane, via harness.Endpoint, o Options) *Load {
	t.Helper()
	l, err := Start(t.Context(), cp, via, o)
	harness.Check(t, err)
	t.Cleanup(l.Close)
	return l
}

// WantUndisturbed finishes the load, and fails the test if any client has noticed anything.
func (l *Load) WantUndisturbed(t testing.TB) {
	t.Helper()
	report, err := l.Finish(t.Context())
	if err != nil {
		t.Error(err)
	}
	if err := report.Disturbance(); err != nil {
		t.Error(err)
	}
}
