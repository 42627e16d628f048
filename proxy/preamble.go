package proxy

import (
	"bufio"
	"bytes"
	"io"

	"github.com/pires/go-proxyproto"

	"github.com/kproxy/kproxy/internal/socket"
)

// beginsWith waits for no more bytes than it takes to tell.
func beginsWith(sock *socket.Conn, prefix string) (bool, error) {
	for n := 1; ; {
		have, err := sock.Peek(n)
		if err != nil {
			return false, err
		}
		if n = min(len(have), len(prefix)); !bytes.Equal(have[:n], []byte(prefix[:n])) {
			return false, nil
		}
		if n == len(prefix) {
			return true, nil
		}
		n++
	}
}

// readProxyHeader lets a trusted source leave the header out, as its health checks may.
func (c *clientConn) readProxyHeader(sock *socket.Conn) error {
	const longestV1, fixedV2 = 107, 16
	size := 0
	v1, err := beginsWith(sock, string(proxyproto.SIGV1)+" ")
	for v1 && err == nil && size < longestV1 {
		var have []byte
		if have, err = sock.Peek(size + 1); bytes.IndexByte(have, '\n') >= 0 {
			size = bytes.IndexByte(have, '\n') + 1
			break
		}
		size = len(have)
	}
	if !v1 && err == nil {
		var v2 bool
		if v2, err = beginsWith(sock, string(proxyproto.SIGV2)); !v2 {
			return err
		}
		var have []byte
		if have, err = sock.Peek(fixedV2); err == nil {
			size = fixedV2 + int(have[14])<<8 + int(have[15])
		}
	}
	if err != nil {
		return err
	}
	// The parser gets the header alone, so that it cannot read ahead into what follows.
	raw := make([]byte, size)
	if _, err := io.ReadFull(sock, raw); err != nil {
		return err
	}
	header, err := proxyproto.Read(bufio.NewReaderSize(bytes.NewReader(raw), size))
	if err != nil {
		return err
	}
	if source, _, ok := header.TCPAddrs(); ok && header.Command.IsProxy() {
		c.source = addressOf(source)
	}
	return nil
}
