package witness

import (
	"net/http"
	"os/exec"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// MustJournal is NewJournal in a fresh namespace, for one test.
func MustJournal(t testing.TB, cp *harness.ControlPlane, via harness.Endpoint, kind Kind) *Journal {
	t.Helper()
	j, err := NewJournal(t.Context(), via, cp.AdminToken, kind, harness.Namespace(t, cp))
	harness.Check(t, err)
	return j
}

// MustWatch is Open for one test.
func MustWatch(t testing.TB, client *http.Client, url, accept string) *Watch {
	t.Helper()
	w, err := Open(t.Context(), client, url, accept)
	harness.Check(t, err)
	t.Cleanup(w.Close)
	return w
}

// MustInformer is StartInformer on a journal's namespace, for one test.
func MustInformer(t testing.TB, via harness.Endpoint, c harness.Credential, j *Journal, contentType string) *Informer {
	t.Helper()
	i, err := StartInformer(t.Context(), via.RESTConfig(c), j.Namespace, contentType)
	harness.Check(t, err)
	t.Cleanup(i.Close)
	return i
}

// MustProgram is Start for one test.
func MustProgram(t testing.TB, cmd *exec.Cmd) *Program {
	t.Helper()
	p, err := Start(cmd)
	harness.Check(t, err)
	t.Cleanup(p.Kill)
	return p
}

// Want ends the test unless AwaitOutput succeeds.
func (p *Program) Want(t testing.TB, pattern string) []string {
	t.Helper()
	match, err := p.AwaitOutput(t.Context(), pattern)
	harness.Check(t, err)
	return match
}
