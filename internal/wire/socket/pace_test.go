package socket

import (
	"io"
	"net"
	"testing"
	"time"
)

func TestOneByteEndsTheWaitThatFollowsPacing(t *testing.T) {
	eachKind(t, func(t *testing.T, c *Conn, peer *net.TCPConn) {
		must(t, c.SetReadDeadline(time.Now().Add(10*time.Second)))
		paced := true
		c.PaceWhile(func() bool { return paced })
		for _, late := range []time.Duration{0, 20 * paceTick, 0, 20 * paceTick} {
			time.AfterFunc(late, func() { _, _ = io.WriteString(peer, "x") })
			_, err := io.ReadFull(c, make([]byte, 1))
			must(t, err)
			paced = paced && late == 0
		}
	})
}
