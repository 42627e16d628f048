package gateway

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

func TestGracefulStopBetweenProbesFailsNoRequest(t *testing.T) {
	for _, flag := range []string{"", "--shutdown-send-retry-after"} {
		t.Run("flags="+flag, func(t *testing.T) {
			cp := harness.Shared(t)
			ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
			if flag != "" {
				harness.NeedMinor(t, cp, 23, flag)
				check(t, a.Restart(ctx, flag))
			}
			proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "balancer: {policy: round_robin}\nhealth: {probe: {interval: 1m, timeout: 20s}}"})
			namespace := harness.Namespace(t, cp)
			client, url := proxy.HTTPClient(cp.Admin), proxy.URL()+"/api/v1/namespaces/"+namespace+"/configmaps"

			// With a generated name, a POST that runs twice leaves two objects.
			const writes, before = 120, 20
			var requests sync.WaitGroup
			var unknown [writes]bool
			send := func(i, want int, method, query, body string) {
				requests.Go(func() {
					switch got, err := call(ctx, client, method, url+query, strings.NewReader(body)); {
					case cp.StopsAbruptly() && method == "POST" && strings.Contains(got.body, "the outcome is unknown"):
						unknown[i] = true
					case cp.StopsAbruptly() && got.code == want:
						// Its exit may have cut off the body, and a response that has begun cannot be asked for again.
					case err != nil || got.code != want:
						t.Errorf("%s %s: %d %s %v", method, body, got.code, got.body, err)
					}
				})
			}
			for i := range writes {
				if i == before {
					requests.Wait()
					check(t, a.Terminate())
				}
				send(i, 200, "GET", "?limit=1", "")
				send(i, 201, "POST", "", fmt.Sprintf(`{"metadata":{"generateName":"post-%d-"}}`, i))
				time.Sleep(5 * time.Millisecond) // to meet each phase of the shutdown
			}
			requests.Wait()
			check(t, a.Stop(ctx))

			list, err := b.Clientset(cp.AdminToken).CoreV1().ConfigMaps(namespace).List(ctx, metav1.ListOptions{})
			check(t, err)
			runs := map[string]int{}
			for _, item := range list.Items {
				runs[item.GenerateName]++
			}
			for i := range writes {
				if n := runs[fmt.Sprintf("post-%d-", i)]; n > 1 || n == 0 && !unknown[i] {
					t.Errorf("POST %d ran %d times", i, n)
				}
			}
		})
	}
}

// Under the default policy the connection would have one home.
func TestRestartedAPIServerGetsItsShareOfAnOldConnection(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a := t.Context(), cp.APIServers[0]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "balancer: {policy: least_request}"})
	client, url := proxy.HTTPClient(cp.Admin), proxy.URL()+"/api/v1/namespaces/default/podtemplates/absent"
	connection := mustCall(t, 404, client, "GET", url, nil).connection

	check(t, a.Restart(ctx))
	check(t, proxy.AwaitHealthy(ctx))
	servedByA := func() int {
		n, err := a.Metric(ctx, "apiserver_request_total", `resource="podtemplates"`, `verb="GET"`)
		check(t, err)
		return int(n)
	}
	// Its share grows over some seconds.
	harness.Eventually(t, func(context.Context) error {
		before := servedByA()
		for range 300 {
			if mustCall(t, 404, client, "GET", url, nil).connection != connection {
				t.Fatal("the client had to reconnect")
			}
		}
		if share := servedByA() - before; share < 100 || share > 200 {
			return fmt.Errorf("the restarted apiserver served %d of 300 requests", share)
		}
		return nil
	})
}

func TestInformerStartedDuringAnOutageSyncsAfterIt(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	journal := witness.MustJournal(t, cp, a.Endpoint, witness.ConfigMaps)
	check(t, journal.Put(ctx, "old"))
	a.Kill()
	b.Kill()
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{NoWait: true})
	informer := witness.MustInformer(t, proxy.Endpoint, cp.Admin, journal, witness.Protobuf)

	// A watch must get 429, because 503 makes an informer list again.
	var refusals sync.WaitGroup
	for path, want := range map[string]int{journal.Path(): http.StatusServiceUnavailable, journal.WatchPath(): http.StatusTooManyRequests} {
		refusals.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
			defer cancel()
			got, err := call(ctx, proxy.HTTPClient(cp.Admin), "GET", proxy.URL()+path, nil)
			var status metav1.Status
			if err == nil {
				err = json.Unmarshal([]byte(got.body), &status)
			}
			if err != nil || got.code != want || int(status.Code) != want || status.Message == "" || (got.header.Get("Retry-After") != "") != (want == http.StatusTooManyRequests) {
				t.Errorf("GET %s: want a Status %d, with Retry-After only for a watch, got %+v, %v", path, want, got, err)
			}
		})
	}
	refusals.Wait()

	check(t, a.Start(ctx))
	check(t, informer.AwaitSync(ctx))
	check(t, journal.Put(ctx, "new"))
	check(t, informer.Record.Expect(ctx, journal.Events()))
}
