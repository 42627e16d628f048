package gateway

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// This is the incident that kproxy was built for. An idle timeout would cure the informer and cut the session.
func TestInformerLeavesABlackHoleWhileAQuietExecLivesOn(t *testing.T) {
	harness.Need(t, harness.CanDropPackets())
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	_, pod := newPod(t, cp)
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)

	var session *witness.Program
	harness.Steer(t, proxy, b, func() {
		session = witness.MustProgram(t, proxy.Kubectl(ctx, cp.Admin, "-n", pod.Namespace, "exec", "-i", pod.Name, "--", "cat"))
		say(t, session, "before\n")
		session.Want(t, "^before\n")
	})
	var informer *witness.Informer
	harness.Steer(t, proxy, a, func() {
		informer = witness.MustInformer(t, proxy.Endpoint, cp.Admin, journal, witness.Protobuf)
		check(t, informer.AwaitSync(ctx))
	})

	check(t, a.BlackHole())
	check(t, journal.Cycle(ctx, "during"))
	check(t, informer.Expect(ctx, journal.Events()))
	check(t, proxy.AwaitState(ctx, a, "dead"))
	check(t, journal.Cycle(ctx, "after"))
	check(t, informer.Expect(ctx, journal.Events()))
	say(t, session, "after\n")
	session.Want(t, "^before\nafter\n")
}

func TestClientCarriesOnWhenItsAPIServerFails(t *testing.T) {
	for _, fault := range []struct {
		name         string
		apply        func(*harness.APIServer) error
		dropsPackets bool
		state        string
	}{
		{"etcd cut", (*harness.APIServer).CutEtcd, true, "unready"},
		{"freeze", (*harness.APIServer).Freeze, false, "dead"},
		{"kill", func(s *harness.APIServer) error { s.Kill(); return nil }, false, "dead"},
	} {
		t.Run(fault.name, func(t *testing.T) {
			if fault.dropsPackets {
				harness.Need(t, harness.CanDropPackets())
			}
			cp := harness.Shared(t)
			ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
			proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
			journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
			client, bystander := proxy.HTTPClient(cp.Admin), proxy.HTTPClient(cp.Admin)
			connectionOf := func(c *http.Client) string {
				return mustCall(t, 200, c, "GET", proxy.URL()+journal.Path(), nil).connection
			}
			var watch *witness.Watch
			harness.Steer(t, proxy, a, func() { watch = witness.MustWatch(t, client, proxy.URL()+journal.WatchPath(), witness.JSON) })
			first, bystanders := connectionOf(client), connectionOf(bystander)

			check(t, fault.apply(a))
			check(t, journal.Put(ctx, "through-b"))
			for range 10 {
				connectionOf(client) // Some of these set out for the failed apiserver.
			}
			check(t, watch.Expect(ctx, journal.Events()))
			check(t, proxy.AwaitState(ctx, a, fault.state))

			if fault.state == "dead" {
				// Only GOAWAY makes a Go client dial while its old connection still works.
				harness.Eventually(t, func(context.Context) error {
					if connectionOf(client) == first {
						return errors.New("the client got no GOAWAY")
					}
					return nil
				})
			}
			journal.Via(proxy.Endpoint)
			for i := range 5 {
				check(t, journal.Cycle(ctx, fmt.Sprint("through-kproxy-", i)))
			}
			check(t, watch.Expect(ctx, journal.Events()))
			if connectionOf(bystander) != bystanders {
				t.Error("a client with no stream on the failed apiserver lost its connection")
			}
		})
	}
}

func TestCurlAndNghttpSeeGoAwayAndKeepTheirWatch(t *testing.T) {
	curl, nghttp := harness.NeedProgram(t, "curl"), harness.NeedProgram(t, "nghttp")
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	url, authorization := proxy.URL()+journal.WatchPath(), "Authorization: Bearer "+cp.AdminToken.Token

	var viaCurl, viaNghttp *witness.Program
	check(t, journal.Put(ctx, "before"))
	harness.Steer(t, proxy, a, func() {
		viaCurl = witness.MustProgram(t, exec.Command(curl, "-q", "-sSNv", "--http2", "--noproxy", "*", "--cacert", cp.PKI.File("ca.crt"), "-H", authorization, url))
		viaNghttp = witness.MustProgram(t, exec.Command(nghttp, "-v", "-H", authorization, url))
		viaCurl.Want(t, `"name":"before"`)
		viaNghttp.Want(t, `"name":"before"`)
	})

	a.Kill()
	// The first GOAWAY allows every stream, and the second names the last one.
	viaNghttp.Want(t, `(?s)recv GOAWAY.*last_stream_id=2147483647, error_code=NO_ERROR.*recv GOAWAY.*last_stream_id=\d\d?, error_code=NO_ERROR`)
	viaCurl.Want(t, `GOAWAY, error=0`)
	check(t, journal.Put(ctx, "after"))
	for _, client := range []*witness.Program{viaCurl, viaNghttp} {
		client.Want(t, `"name":"after"`)
		if n := strings.Count(client.Stdout(), `"type":"ADDED"`); n != 2 {
			t.Errorf("got %d events, want 2:\n%s", n, client.Stdout())
		}
	}
}
