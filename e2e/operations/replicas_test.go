package operations

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/internal/app/admin"
	"github.com/kproxy/kproxy/internal/observe/inspect"
)

func TestOneCommandReachesAllReplicas(t *testing.T) {
	cp, ctx := harness.Shared(t), t.Context()
	here, there := harness.NewProxy(t, cp, harness.ProxyOptions{}), harness.NewProxy(t, cp, harness.ProxyOptions{NoWait: true})
	try := func(p *harness.Proxy, args ...string) (string, error) {
		return harness.Output(p.Command(ctx, append(args, "--admin", p.AdminSocket)...))
	}
	want := func(part string, args ...string) string {
		t.Helper()
		out, err := try(here, args...)
		if err != nil || !strings.Contains(out, part) {
			t.Fatalf("kproxy %s: want %q, got %v\n%s", args, part, err, out)
		}
		return out
	}
	for _, p := range []*harness.Proxy{here, there} {
		check(t, p.WriteConfig(p.GeneratedConfig()+fmt.Sprintf("replicas: {peers: [%q, %q], ca_file: %q}", here.Address, there.Address, cp.PKI.File("front-proxy-ca.crt"))))
		_, err := try(p, "reload")
		check(t, err)
	}
	acquainted := func() {
		for _, p := range []*harness.Proxy{here, there} {
			check(t, p.AwaitStatus(ctx, func(s inspect.Status) error {
				if len(s.Replicas) != 1 || s.Replicas[0].State != inspect.ReplicaServing {
					return fmt.Errorf("the replicas are %+v", s.Replicas)
				}
				return nil
			}))
		}
	}
	acquainted()
	drained := cp.APIServers[1]
	var watch *http.Response
	harness.Steer(t, there, drained, func() {
		var err error
		watch, err = there.HTTPClient(cp.Admin).Get(there.URL() + "/api/v1/namespaces?watch=1" + harness.MovableFrom(t, drained)) //nolint:bodyclose // closed below
		check(t, err)
	})
	defer watch.Body.Close()
	check(t, here.AwaitHealthy(ctx))

	t.Log(want(there.Address+"  serving", "status"))
	want("serving", "status", "--serving")
	want("namespaces", "streams")
	want("No open stream", "streams", "--local")
	want("127.0.0.1", "top", "--interval", "100ms")
	t.Log(want("nothing is left", "drain", drained.Address, "--wait"))
	if b, err := there.Backend(ctx, drained); err != nil || b.State != "drained" || b.Streams.Watches != 0 {
		t.Errorf("the other replica has %+v: %v", b, err)
	}

	var list admin.StreamList
	check(t, json.Unmarshal([]byte(want("", "streams", "--kind", "watch", "-o", "json")), &list))
	if len(list.Streams) != 1 {
		t.Fatalf("want the one watch to have outlived the drain, got %+v", list.Streams)
	}
	want("Ended", "streams", "end", strconv.FormatUint(list.Streams[0].ID, 10))
	_, err := io.Copy(io.Discard, watch.Body)
	check(t, err)

	there.Kill()
	harness.Eventually(t, func(context.Context) error {
		if out, err := try(here, "streams"); !strings.Contains(out, "leaves out") {
			return fmt.Errorf("the missing replica is not named: %s%w", out, err)
		}
		return nil
	})
	check(t, there.Start(ctx))
	acquainted()
	check(t, there.AwaitState(ctx, drained, "drained"))
	want("is back", "undrain", drained.Address)
	check(t, there.AwaitState(ctx, drained, "healthy"))

	check(t, there.Signal(syscall.SIGSTOP))
	defer func() { check(t, there.Signal(syscall.SIGCONT)) }()
	want("learns of this once it is back", "drain", drained.Address, "--wait")
}
