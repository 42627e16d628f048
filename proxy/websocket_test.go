package proxy_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/proxy"
)

const (
	firstEvent = `{"type":"ADDED","object":{"metadata":{"resourceVersion":"8"}}}` + "\n"
	// The client's frames have a mask of zeros.
	pingFrame, pongFrame    = "\x89\x82\x00\x00\x00\x00hi", "\x8a\x02hi"
	clientClose, closeFrame = "\x88\x80\x00\x00\x00\x00", "\x88\x02"
)

var firstMessage = "\x81" + string(rune(len(firstEvent))) + firstEvent

func webSocket(target string, lines ...string) string {
	return head("GET", target, append(lines, "Connection: Upgrade", "Upgrade: websocket", "Origin: https://console.test",
		"Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==")...)
}

func offering(token string) string {
	return "Sec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io." + base64.RawURLEncoding.EncodeToString([]byte(token)) + ", chat"
}

const podWatch = pods + "?watch=1&resourceVersion=7"

// serveWatches takes any token but "junk" for a user of that name. It tells in X-Seen what credentials a request came with.
func serveWatches(r *rig, body string) {
	r.Serving(func(w http.ResponseWriter, req *http.Request) {
		token := strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("X-Seen", token+"|"+req.Header.Get("Sec-WebSocket-Protocol"))
		switch {
		case token == "junk":
			w.WriteHeader(http.StatusUnauthorized)
		case strings.HasSuffix(req.URL.Path, "/selfsubjectreviews"):
			w.WriteHeader(http.StatusCreated)
			fmt.Fprintf(w, `{"kind":"SelfSubjectReview","status":{"userInfo":{"username":%q}}}`, token)
		case req.Header.Get("Upgrade") != "":
			w.WriteHeader(http.StatusTeapot)
		default:
			_, _ = io.WriteString(w, body)
			_ = http.NewResponseController(w).Flush()
			<-req.Context().Done()
		}
	})
}

func TestWebSocketWatchAnswersItsClient(t *testing.T) {
	for name, c := range map[string]struct{ sent, status string }{
		"a close":           {clientClose, "\x03\xe8"},
		"an unmasked frame": {"\x81\x00", "\x03\xea"},
		"a flood":           {"\x82\xff\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00" + strings.Repeat("x", 1<<20), "\x03\xf0"},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(r *rig) {
				serveWatches(r, firstEvent)
				r.Start()
				client := dialWire(r, caller{}).send(webSocket(podWatch, offering("alice")))
				header := client.wantHead(101)
				equal(r, "the proof", header.Get("Sec-WebSocket-Accept"), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=")
				equal(r, "the subprotocol", header.Get("Sec-WebSocket-Protocol"), "chat")
				equal(r, "the backend's credentials", header.Get("X-Seen"), "alice|")
				client.want(firstMessage)
				r.Sleep(3 * time.Minute)
				client.send("\x81\x81\x00\x00\x00\x00x" + pingFrame).want(pongFrame)
				equal(r, "the last bytes", client.send(c.sent).rest(), closeFrame+c.status)
			})
		})
	}
}

func TestWebSocketWatchReadsFramesThatCameBeforeIts101(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, "")
		r.Start()
		client := dialWire(r, caller{}).send(webSocket(podWatch) + pingFrame)
		client.wantHead(101)
		client.want(pongFrame)
	})
}

func TestWebSocketWatchClosesAtBytesThatAreNoEvent(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, firstEvent+"nonsense")
		r.Start()
		client := dialWire(r, caller{}).send(webSocket(podWatch))
		client.wantHead(101)
		equal(r, "the frames", client.rest(), firstMessage+closeFrame+"\x03\xf3")
	})
}

func TestOtherUpgradesAreLeftToTheBackend(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, "")
		r.Start()
		for _, request := range []string{
			webSocket(pods + "/p/proxy/?watch=1"),
			webSocket(podWatch, "Origin: null"),
			webSocket(podWatch, "Sec-WebSocket-Version: 8"),
			webSocket(podWatch, "Sec-WebSocket-Protocol: one, two"),
			webSocket(podWatch, "Sec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io.YWxpY2U"),
			webSocket(podWatch, offering("alice and more")),
			upgrade(podWatch),
		} {
			dialWire(r, caller{}).send(request).wantHead(http.StatusTeapot)
		}
	})
}

func TestAnExtensionsOwnSubprotocolIsLeftToIt(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, "")
		r.Start()
		seen := func(status int, lines ...string) string {
			return dialWire(r, caller{}).send(webSocket(widgets+"?watch=1", lines...)).wantHead(status).Get("X-Seen")
		}
		equal(r, "its own", seen(http.StatusTeapot, "Sec-WebSocket-Protocol: feed.example.com"), "|feed.example.com")
		equal(r, "beside a token", seen(http.StatusTeapot, offering("bob")), "|"+strings.TrimPrefix(offering("bob"), "Sec-WebSocket-Protocol: "))
		equal(r, "none", seen(http.StatusSwitchingProtocols), "|")
		equal(r, "a console's", seen(http.StatusSwitchingProtocols, strings.Replace(offering("bob"), "chat", "base64.binary.k8s.io", 1)), "bob|")
	})
}

func TestOfTwoTokensOnlyTheOneThatCountsGoesOn(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, "")
		r.Start()
		seen := func(target, first string, status int) string {
			return dialWire(r, caller{}).send(webSocket(target, "Authorization: Bearer "+first, offering("bob"))).wantHead(status).Get("X-Seen")
		}
		equal(r, "exec with a good first token", seen(podExec, "alice", http.StatusTeapot), "alice|chat")
		equal(r, "exec with junk", seen(podExec, "junk", http.StatusTeapot), "|"+strings.TrimPrefix(offering("bob"), "Sec-WebSocket-Protocol: "))
		equal(r, "a watch with a good first token", seen(podWatch, "alice", http.StatusBadRequest), "")
		equal(r, "a watch with junk", seen(podWatch, "junk", http.StatusSwitchingProtocols), "bob|")
	})
}

func TestJunkBesideASubprotocolsTokenEscapesNoRefusal(t *testing.T) {
	run(t, func(r *rig) {
		serveWatches(r, "")
		r.Start()
		open := func(target string) *wire {
			return dialWire(r, caller{}).send(webSocket(target, "Authorization: Bearer junk", offering("mallory")))
		}
		early := open(podWatch)
		early.wantHead(101)
		r.Cluster().Policies = []proxy.Policy{{Name: "out", Match: proxy.Match{Users: []string{"mallory"}}, Refuse: true}}
		r.Must(r.Server.Reload(r.Config))
		equal(r, "the open watch's last bytes", early.rest(), closeFrame+"\x03\xe8")
		open(podWatch).wantHead(http.StatusForbidden)
		open(podExec).wantHead(http.StatusForbidden)
	})
}
