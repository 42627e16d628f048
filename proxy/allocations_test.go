//go:build !race

// The race detector empties pools at random, so these counts mean something only without it.

package proxy_test

import (
	"runtime"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/internal/testing/proxytest"
)

// allocatedByKproxy counts the objects that kproxy's own code, or a library on its behalf, has allocated so far.
// It leaves out TLS and the Framer, whose few objects depend on how the peer cuts its writes and its credit.
func allocatedByKproxy() (objects int64) {
	runtime.GC()
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, n+1000)
	n, _ = runtime.MemProfile(records, true)
	for _, record := range records[:n] {
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			if strings.HasPrefix(frame.Function, "crypto/tls.") || strings.HasPrefix(frame.Function, "golang.org/x/net/http2.") {
				break
			}
			if name, ours := strings.CutPrefix(frame.Function, "github.com/kproxy/kproxy/"); ours {
				if !strings.HasPrefix(name, "internal/testing/proxytest.") && !strings.HasPrefix(name, "proxy_test.") {
					objects += record.AllocObjects
				}
				break
			}
		}
	}
	return objects
}

func TestHotPathsAllocateLittle(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection empties the pools
	piece := pattern(16 << 10)
	for _, c := range []struct {
		name    string
		most    int
		prepare func(r *rig) (step func())
	}{
		{"a GET with a token", 5, func(r *rig) func() {
			client := r.Connect(caller{Token: pattern(900)})
			return func() { roundTrip(r, client) }
		}},
		{"a GET with a certificate", 5, func(r *rig) func() {
			client := r.Connect(caller{Cert: r.ClientCA.Client(r, "alice", "dev")})
			return func() { roundTrip(r, client) }
		}},
		{"a GET in HTTP/1.1", 9, func(r *rig) func() {
			client := dialWire(r, caller{})
			return func() {
				client.send(head("GET", pods))
				r.WantRequest().Respond(200, "ok")
				client.wantAnswer(200)
			}
		}},
		{"a watch event", 0, func(r *rig) func() {
			watch, feed := openWatch(r, r.Client())
			version := 10
			return func() {
				version++
				feed.Send(event(version))
				watch.WantData(event(version))
			}
		}},
		{"16 KiB of a response", 0, func(r *rig) func() {
			get := r.Client().Get(pods)
			seen := r.WantRequest().Begin(200)
			return func() { seen.Send(piece); get.WantData(piece) }
		}},
		{"16 KiB of a tunnel", 0, func(r *rig) func() {
			r.Config.Clusters[0].Backends = nil
			r.Serving(echoTunnel)
			r.Reload()
			r.Backends[1].WantState("healthy")
			tunnel := openTunnel(r, caller{}, podExec)
			return func() { tunnel.send(piece).want(piece) }
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			proxytest.Run(t, func(r *rig) {
				const steps = 200
				r.StartScripted(1)
				step := c.prepare(r)
				step()
				before := allocatedByKproxy()
				for range steps {
					step()
				}
				between(r, "allocations for each", int(allocatedByKproxy()-before)/steps, 0, c.most)
			})
		})
	}
}
