package gateway

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestWebSocketExecKeepsItsSubprotocolAndExitStatus(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	_, pod := newPod(t, cp)
	// The kubelet serves version 4 itself; the apiserver translates version 5.
	for protocol, minor := range map[string]int{"v4.channel.k8s.io": 0, "v5.channel.k8s.io": 30} {
		t.Run(protocol, func(t *testing.T) {
			harness.NeedMinor(t, cp, minor, protocol)
			url := proxy.URL() + "/api/v1/namespaces/" + pod.Namespace + "/pods/pod/exec?stdout=true&command=sh&command=-c&command=echo+out%3B+exit+3"
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
			check(t, err)
			req.Header = http.Header{
				"Connection":             {"keep-alive, Upgrade"}, // as Firefox sends it
				"Upgrade":                {"websocket"},
				"Sec-Websocket-Version":  {"13"},
				"Sec-Websocket-Key":      {"MDEyMzQ1Njc4OWFiY2RlZg=="},
				"Sec-Websocket-Protocol": {protocol},
			}
			resp, err := proxy.HTTP1Client(cp.Admin).Do(req)
			check(t, err)
			defer resp.Body.Close()
			if got := resp.Header.Get("Sec-Websocket-Protocol"); resp.StatusCode != http.StatusSwitchingProtocols || got != protocol {
				t.Fatalf("got %s with subprotocol %q", resp.Status, got)
			}

			const stdout, result = 1, 3
			channels := readChannels(t, bufio.NewReader(resp.Body))
			var status metav1.Status
			if err := json.Unmarshal(channels[result], &status); err != nil || status.Details == nil ||
				len(status.Details.Causes) != 1 || status.Details.Causes[0].Message != "3" {
				t.Errorf("the status before the close is %q, want exit code 3", channels[result])
			}
			if got := string(channels[stdout]); got != "out\n" {
				t.Errorf("the output is %q", got)
			}
		})
	}
}

// readChannels reads a server's short WebSocket messages up to its close frame, and sorts them by their first byte.
func readChannels(t *testing.T, r io.Reader) map[byte][]byte {
	t.Helper()
	const closeFrame, longLength = 0x88, 126
	channels := map[byte][]byte{}
	for {
		var head struct{ Kind, Length uint8 }
		check(t, binary.Read(r, binary.BigEndian, &head))
		if head.Kind == closeFrame {
			return channels
		}
		length := uint16(head.Length)
		if length == longLength {
			check(t, binary.Read(r, binary.BigEndian, &length))
		}
		message := make([]byte, length)
		_, err := io.ReadFull(r, message)
		check(t, err)
		if length > 0 {
			channels[message[0]] = append(channels[message[0]], message[1:]...)
		}
	}
}
