// Package gateway tests that real clients reach real apiservers through kproxy, as who they are,
// and that no failure of an apiserver hangs them.
package gateway

import (
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }

var check = harness.Check

// answer is a whole response.
type answer struct {
	code   int
	header http.Header
	body   string
	// connection is the client's own address, which tells its connections apart.
	connection string
}

// call sends a JSON request. Each header is "Name: value".
func call(ctx context.Context, client *http.Client, method, url string, body io.Reader, headers ...string) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, harness.Patience)
	defer cancel()
	connections := make(chan string, 16)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { connections <- info.Conn.LocalAddr().String() },
	})
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return answer{}, err
	}
	req.Header.Set("Content-Type", "application/json")
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Add(name, value)
	}
	resp, err := client.Do(req)
	if err != nil {
		return answer{}, err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	a := answer{code: resp.StatusCode, header: resp.Header, body: string(text)}
	for len(connections) > 0 {
		a.connection = <-connections
	}
	return a, err
}

// mustCall is call for a request that must get a certain status.
func mustCall(t *testing.T, want int, client *http.Client, method, url string, body io.Reader, headers ...string) answer {
	t.Helper()
	a, err := call(t.Context(), client, method, url, body, headers...)
	check(t, err)
	if a.code != want {
		t.Fatalf("%s %s: got %d, want %d: %.500s", method, url, a.code, want, a.body)
	}
	return a
}

func newPod(t *testing.T, cp *harness.ControlPlane) (*harness.Kubelet, *harness.Pod) {
	t.Helper()
	kubelet := harness.NewKubelet(t, cp)
	pod, err := kubelet.AddPod(t.Context(), harness.Namespace(t, cp), "pod")
	check(t, err)
	return kubelet, pod
}
