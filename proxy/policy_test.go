package proxy_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/proxy"
)

func TestSecondTokenCannotSlipPastAPolicy(t *testing.T) {
	run(t, func(r *rig) {
		r.Cluster().Policies = []proxy.Policy{{Name: "each", Rate: proxy.Rate{PerSecond: 1, Per: "user"}}}
		r.StartScripted(1)
		dialWire(r, caller{}).send(head("GET", podExec, "Connection: Upgrade", "Upgrade: websocket", "Authorization: Bearer first",
			"Sec-WebSocket-Protocol: v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.Z29vZA")).wantHead(http.StatusBadRequest)
	})
}

// The apiserver ignores white space inside a JWT, so its user has any number of spellings.
func TestTokenThatCannotBeNamedCannotSlipPastAPolicy(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		spellings := []string{"head.claims.sig\tnature", "head.claims.sig" + strings.Repeat("\u00a0", 16<<10) + "nature"}
		for _, token := range spellings {
			roundTrip(r, r.Connect(caller{Token: token}))
		}
		r.Cluster().Policies = []proxy.Policy{{Name: "each", Rate: proxy.Rate{PerSecond: 1, Per: "user"}}}
		r.Reload()
		for _, token := range spellings {
			r.Connect(caller{Token: token}).Get(pods).WantRefusal(400, "cannot learn its user")
		}
		r.WantNoRequest()
	})
}

// The apiserver serves custom resources by the verb alone, and spares every watch verb its timeout.
func TestWatchByAnyMethodCountsAsAWatch(t *testing.T) {
	for method, target := range map[string]string{
		"POST":  "/apis/example.com/v1/watch/widgets",
		"HEAD":  "/apis/example.com/v1/widgets?watch=true",
		"GET":   "/apis/example.com/v1/watch/widgets/one/status",
		"WATCH": "/openapi/v2",
	} {
		runCase(t, method, func(r *rig) {
			r.Cluster().Policies = []proxy.Policy{{Name: "few", Watches: proxy.Quota{Max: 1}}}
			r.StartScripted(1)
			client := r.Client()
			client.Open(true, client.Head(method, target)...)
			r.WantRequest()
			client.Open(true, client.Head(method, target)...).WantStatus(429)
		})
	}
}
