// Package clusters tests routing, discovery and policies against two real control planes with
// different CAs: prod, which has two apiservers and an audit log, and dev, which has one.
package clusters

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

var check = harness.Check

// planes start together at first use. Tests may break them, so they do not run in parallel.
var planes struct {
	prod, dev *harness.ControlPlane
}

var (
	reporter = harness.TokenUser{Token: "reporter-token", Name: "reporter", Groups: []string{"system:masters", "batch"}}
	intern   = harness.TokenUser{Token: "intern-token", Name: "intern", Groups: []string{"system:masters", "interns"}}
)

func TestMain(m *testing.M) {
	_ = harness.Isolate() // Without a namespace, the tests that need one skip and say why.
	code := m.Run()
	for _, cp := range []*harness.ControlPlane{planes.prod, planes.dev} {
		if cp != nil {
			cp.Close()
		}
	}
	os.Exit(code)
}

func startPlanes(t *testing.T) {
	t.Helper()
	if planes.prod != nil && planes.dev != nil {
		return
	}
	policy, err := filepath.Abs("testdata/audit.yaml")
	check(t, err)
	var (
		started         sync.WaitGroup
		prodErr, devErr error
	)
	if planes.prod == nil {
		started.Go(func() {
			planes.prod, prodErr = harness.StartControlPlane(t.Context(), harness.Options{
				Flags:  []string{"--audit-policy-file=" + policy, "--audit-log-path=-"},
				Tokens: []harness.TokenUser{reporter, intern},
			})
		})
	}
	if planes.dev == nil {
		planes.dev, devErr = harness.StartControlPlane(t.Context(), harness.Options{APIServers: 1})
	}
	started.Wait()
	check(t, prodErr)
	check(t, devErr)
}

func prodPlane(t *testing.T) *harness.ControlPlane {
	t.Helper()
	startPlanes(t)
	check(t, planes.prod.Repair(t.Context()))
	return planes.prod
}

func devPlane(t *testing.T) *harness.ControlPlane {
	t.Helper()
	startPlanes(t)
	check(t, planes.dev.Repair(t.Context()))
	return planes.dev
}

// answer is a whole response.
type answer struct {
	code   int
	header http.Header
	body   string
}

// message returns what client-go would show of a Status.
func (a answer) message() string {
	var status metav1.Status
	if json.Unmarshal([]byte(a.body), &status) != nil || status.Kind != "Status" || int(status.Code) != a.code {
		return ""
	}
	return status.Message
}

// get takes each header as "Name: value".
func get(t *testing.T, client *http.Client, url string, headers ...string) answer {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	check(t, err)
	for _, header := range headers {
		if name, value, _ := strings.Cut(header, ": "); name == "Host" {
			req.Host = value
		} else {
			req.Header.Add(name, value)
		}
	}
	resp, err := client.Do(req)
	check(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	check(t, err)
	return answer{resp.StatusCode, resp.Header, string(body)}
}

func want(t *testing.T, code int, client *http.Client, url string, headers ...string) answer {
	t.Helper()
	a := get(t, client, url, headers...)
	if a.code != code {
		t.Fatalf("GET %s %v: got %d, want %d: %.500s", url, headers, a.code, code, a.body)
	}
	return a
}

func writeFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
