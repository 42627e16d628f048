package socket

import (
	"io"
	"net"
	"testing"
	"time"
)

func TestOneByteEndsTheWaitThatFollowsGathering(t *testing.T) {
	eachKind(t, func(t *testing.T, c *Conn, peer *net.TCPConn) {
		must(t, c.SetReadDeadline(time.Now().Add(10*time.Second)))
		gathers := true
		c.GatherWhile(func() bool { return gathers })
		for _, late := range []time.Duration{0, 20 * gatherTick, 0, 20 * gatherTick} {
			time.AfterFunc(late, func() { _, _ = io.WriteString(peer, "x") })
			_, err := io.ReadFull(c, make([]byte, 1))
			must(t, err)
			gathers = gathers && late == 0
		}
	})
}
