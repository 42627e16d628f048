package gateway

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestBodiesPassWholeUpToTheAPIServersLimit(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	direct, path := cp.APIServers[0], "/api/v1/namespaces/"+harness.Namespace(t, cp)+"/configmaps"
	largest, data := configMapOfSize(3 << 20)
	tooLarge, _ := configMapOfSize(4 << 20)
	refusal := mustCall(t, 413, direct.HTTPClient(cp.Admin), "POST", direct.URL()+path, strings.NewReader(tooLarge)).body

	for protocol, client := range map[string]*http.Client{"HTTP2": proxy.HTTPClient(cp.Admin), "HTTP1": proxy.HTTP1Client(cp.Admin)} {
		for framing, reader := range map[string]func(string) io.Reader{
			"with a length": func(body string) io.Reader { return strings.NewReader(body) },
			"chunked":       func(body string) io.Reader { return io.MultiReader(strings.NewReader(body)) },
		} {
			t.Run(protocol+" "+framing, func(t *testing.T) {
				var created corev1.ConfigMap
				check(t, json.Unmarshal([]byte(mustCall(t, 201, client, "POST", proxy.URL()+path, reader(largest)).body), &created))
				if !maps.Equal(created.Data, data) {
					t.Error("the stored object differs from the one sent")
				}
				if got := mustCall(t, 413, client, "POST", proxy.URL()+path, reader(tooLarge)).body; got != refusal {
					t.Errorf("got %s, want the apiserver's own %s", got, refusal)
				}
			})
		}
	}
}

// configMapOfSize spreads random data evenly through white space, because etcd stores far less than a request may hold.
func configMapOfSize(size int) (body string, data map[string]string) {
	const stride, end = 4096, `"last":""}}`
	data = map[string]string{"last": ""}
	var b strings.Builder
	b.WriteString(`{"metadata":{"generateName":"large-"},"data":{`)
	for b.Len()+stride+len(end) <= size {
		key := rand.Text()
		data[key] = rand.Text()
		fmt.Fprintf(&b, "%-*s", stride, fmt.Sprintf("%q:%q,", key, data[key]))
	}
	fmt.Fprintf(&b, "%*s", size-b.Len(), end)
	return b.String(), data
}
