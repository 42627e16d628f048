package healthcheck

import (
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func answer(status int, body string) transport {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(body))}, nil
	}
}

func failWith(err error) transport {
	return func(*http.Request) (*http.Response, error) { return nil, err }
}

// hang notices its deadline late by the given time.
func hang(late time.Duration) transport {
	return func(r *http.Request) (*http.Response, error) {
		<-r.Context().Done()
		time.Sleep(late)
		return nil, r.Context().Err()
	}
}

func TestProbe(t *testing.T) {
	for name, c := range map[string]struct {
		backend  transport
		want     Outcome
		evidence string
	}{
		"200":                {answer(200, "ok"), Passed, ""},
		"401":                {answer(401, ""), Unauthorized, "401"},
		"403":                {answer(403, ""), Unauthorized, "403"},
		"a redirect":         {answer(302, ""), Failed, "302"},
		"failed checks":      {answer(500, "[+]ping ok\n[-]etcd failed: withheld\n[-]shutdown failed\n"), Failed, "500; failing: etcd, shutdown"},
		"a long body":        {answer(500, strings.Repeat("[-]é failed\n", 100000)), Failed, "failing: é"},
		"refused":            {failWith(syscall.ECONNREFUSED), Failed, "refused"},
		"no answer":          {hang(0), TimedOut, "within 1s"},
		"kproxy was stopped": {hang(10 * time.Second), Inconclusive, ""},
		"no descriptors":     {failWith(syscall.EMFILE), Inconclusive, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			calls := 0
			got := Probe(t.Context(), transport(func(r *http.Request) (*http.Response, error) {
				if calls++; !strings.HasPrefix(r.UserAgent(), "kproxy/") {
					t.Errorf("User-Agent is %q", r.UserAgent())
				}
				return c.backend(r)
			}), "https://backend/readyz", time.Second)
			if got.Outcome != c.want || !strings.Contains(got.Evidence, c.evidence) || len(got.Evidence) > 300 || calls != 1 {
				t.Errorf("%s: got %+v after %d calls, want %v with %q", name, got, calls, c.want, c.evidence)
			}
		})
	}
}
