package doctor

import (
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestSkewIsShownAndIsNoFailure(t *testing.T) {
	s := newSetUp(t)
	harness.NeedMinor(t, s.cp, 27, "aggregated discovery")
	wantPass(t, s.command(t), "2 backends serve the same APIs")
	older := s.cp.APIServers[1]
	harness.Check(t, older.Restart(t.Context(), "--runtime-config=batch/v1=false,apps/v1/daemonsets=false"))
	wantPass(t, s.command(t), "note  served by other backends but not by "+older.Address+": apps/v1/daemonsets, batch/v1\n")
}

func TestServiceAccountKeysThatDiffer(t *testing.T) {
	s := newSetUp(t)
	harness.NeedMinor(t, s.cp, 20, "/openid/v1/jwks")
	wantPass(t, s.command(t), "2 backends have the same service-account keys")
	key := write(t, string(s.cp.PKI.CA.User("another").KeyPEM))
	harness.Check(t, s.cp.APIServers[1].Restart(t.Context(), "--service-account-key-file="+key, "--service-account-signing-key-file="+key))
	wantFail(t, s.command(t), "FAIL  the service-account keys differ", "--service-account-key-file")

	s.identity = ""
	wantPass(t, s.command(t), "cannot compare the service-account keys", "cannot tell which APIs")
}
