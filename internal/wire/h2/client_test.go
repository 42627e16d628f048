package h2

import (
	"net"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// heldUp keeps a connection's reader from going on, as a busy machine does.
type heldUp struct{ reached, released chan struct{} }

func (h heldUp) OnReady(int, int) {
	h.reached <- struct{}{}
	<-h.released
}
func (heldUp) OnGoAway()                    {}
func (heldUp) OnStreamError(*ProtocolError) {}

func TestReadersThatAreHeldUpShareOneAllowance(t *testing.T) {
	const conns, allowance, long, short = 20, 1 << 20, 128 << 10, 16 << 10
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer listener.Close()
	limits := &Limits{Budget: stream.NewBudget(1 << 30), ReadAhead: stream.NewBudget(allowance), HeaderSize: 1 << 10, HeaderTimeout: time.Minute}
	observer := heldUp{make(chan struct{}), make(chan struct{})}
	var running sync.WaitGroup
	var clients []*Client
	for range conns {
		near, err := net.Dial("tcp", listener.Addr().String())
		check(err)
		far, err := listener.Accept()
		check(err)
		defer far.Close()
		// The PING stays unread behind the SETTINGS, so the reader keeps its block.
		_, err = far.Write([]byte{0, 0, 0, byte(http2.FrameSettings), 0, 0, 0, 0, 0, 0, 0, 8, byte(http2.FramePing)})
		check(err)
		client, sock := NewClient(limits, 1, Windows{}, observer), socket.Wrap(near)
		clients = append(clients, client)
		running.Go(func() { _ = client.Run(sock, sock) })
		<-observer.reached
	}
	if held := limits.ReadAhead.Used(); held < conns*short || held > allowance/2+long+conns*short {
		t.Errorf("%d readers hold %d bytes", conns, held)
	}
	close(observer.released)
	for _, client := range clients {
		client.Close(stream.Cut)
	}
	running.Wait()
	if held := limits.ReadAhead.Used(); held != 0 {
		t.Errorf("%d bytes are still charged", held)
	}
}
