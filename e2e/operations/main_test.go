// Package operations tests the kproxy process in front of real apiservers: its first start, its stop,
// maintenance of a backend, and a host that is short of time or descriptors.
package operations

import (
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }

var check = harness.Check

// sharedInParallel is for tests that break no apiserver. They run after those that do.
func sharedInParallel(t *testing.T) *harness.ControlPlane {
	cp := harness.Shared(t)
	t.Parallel()
	return cp
}

// wantNoDeath fails the test if kproxy has declared a backend dead.
func wantNoDeath(t *testing.T, proxy *harness.Proxy) {
	t.Helper()
	status, err := proxy.Status(t.Context())
	check(t, err)
	for _, change := range status.Clusters[0].Transitions {
		t.Logf("%+v", change)
		if change.To == "dead" {
			t.Errorf("false alarm: %s became %s: %s %s", change.Backend, change.To, change.Reason, change.Evidence)
		}
	}
}
