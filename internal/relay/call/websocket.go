package call

import (
	"net/http"

	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/wire/stream"
	"github.com/kproxy/kproxy/internal/wire/ws"
)

// endWebSocket makes an ordinary watch of a request to upgrade, behind a front that speaks WebSocket to the client.
// It reports false for any other upgrade, for an extension's own subprotocol, and for a handshake that an apiserver would refuse.
// Those go to a backend as they came, so that the client gets the server's own answer, after its own authentication and authorisation.
func (c *Call) endWebSocket(info *kube.Request) bool {
	if !info.IsWatch() || c.Grant.Method != http.MethodGet {
		return false
	}
	handshake, ok := c.Grant.EndWebSocket()
	if ok {
		c.Front = ws.NewFront(c.Front.(stream.Switcher), handshake, new(watch.Messages), c.Budget())
		c.Front.Attach(c)
	}
	return ok
}
