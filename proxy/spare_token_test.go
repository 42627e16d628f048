package proxy_test

import (
	"net/http"
	"testing"

	"github.com/kproxy/kproxy/proxy"
)

func TestSecondTokenCannotSlipPastAPolicy(t *testing.T) {
	run(t, func(r *rig) {
		r.Cluster().Policies = []proxy.Policy{{Name: "each", Rate: proxy.Rate{PerSecond: 1, Per: "user"}}}
		r.StartScripted(1)
		dialWire(r, caller{}).send(head("GET", podExec, "Connection: Upgrade", "Upgrade: websocket", "Authorization: Bearer un\treviewable",
			"Sec-WebSocket-Protocol: v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.Z29vZA")).wantHead(http.StatusBadRequest)
	})
}
