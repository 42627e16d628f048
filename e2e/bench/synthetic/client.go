package synthetic

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
)

// tokenSize is that of a service account's token.
const tokenSize = 900

// clientOptions describe a client. The zero value is like client-go with a token.
type clientOptions struct {
	host         string // default: localhost
	http1        bool
	certificate  bool // in place of the token
	streamWindow int  // default: 4 MiB
	events       *format
	adjustTLS    func(*tls.Config)
}

// client is one connection with a credential of its own. It never reconnects or retries.
type client struct {
	conn   *http.ClientConn
	socket *freezableConn
	url    string
	header http.Header
	events *format
}

// freezableConn, once frozen, is never read again, like the socket of a stopped process.
type freezableConn struct {
	net.Conn
	frozen atomic.Bool
}

func (c *freezableConn) Read(p []byte) (int, error) {
	if c.frozen.Load() {
		select {}
	}
	return c.Conn.Read(p)
}

func (t *trial) connect(address string, o clientOptions) (*client, error) {
	socket, err := net.Dial("tcp", address)
	if err != nil {
		return nil, err
	}
	_, port, _ := net.SplitHostPort(address)
	authority := net.JoinHostPort(cmp.Or(o.host, "localhost"), port)
	c := &client{socket: &freezableConn{Conn: socket}, url: "https://" + authority, events: cmp.Or(o.events, jsonEvents)}
	c.header = http.Header{
		"Accept":          {c.events.contentType},
		"Accept-Encoding": {"gzip"},
		"User-Agent":      {"kube-controller-manager/v1.37.2 (linux/amd64) kubernetes/0a1b2c3/shared-informers"},
	}
	config := &tls.Config{RootCAs: t.roots}
	if o.certificate {
		config.Certificates = []tls.Certificate{t.user}
	} else {
		c.header.Set("Authorization", "Bearer "+newToken())
	}
	if o.adjustTLS != nil {
		o.adjustTLS(config)
	}
	transport := &http.Transport{
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return c.socket, nil },
		TLSClientConfig: config,
		HTTP2:           &http.HTTP2Config{MaxReceiveBufferPerStream: o.streamWindow},
		Protocols:       new(http.Protocols),
	}
	transport.Protocols.SetHTTP1(o.http1)
	transport.Protocols.SetHTTP2(!o.http1)
	if c.conn, err = transport.NewClientConn(context.Background(), "https", authority); err != nil {
		socket.Close()
		return nil, err
	}
	return c, nil
}

func newToken() string {
	var b strings.Builder
	for b.Len() < tokenSize {
		b.WriteString(rand.Text())
	}
	return b.String()[:tokenSize]
}

func (t *trial) client(address string, o clientOptions) *client {
	c, err := t.connect(address, o)
	t.check(err)
	return c
}

// clients connects n clients to the proxy.
func (t *trial) clients(n int, o clientOptions) []*client {
	clients := make([]*client, n)
	each(n, 16, func(i int) { clients[i] = t.client(t.Listen, o) })
	return clients
}

// open returns the body of a response that has the wanted status.
func (c *client) open(method, path string, body io.Reader, status int) (io.ReadCloser, error) {
	req, err := http.NewRequest(method, c.url+path, body)
	if err != nil {
		return nil, err
	}
	req.Header = c.header
	resp, err := c.conn.RoundTrip(req)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", method, path, err)
	}
	if resp.StatusCode != status {
		defer resp.Body.Close()
		text, _ := io.ReadAll(io.LimitReader(resp.Body, 300)) // Whatever arrives helps to explain.
		return nil, fmt.Errorf("%s %s: %s: %q", method, path, resp.Status, text)
	}
	return resp.Body, nil
}

// exchange makes a request and compares every byte of the answer, which it reads through buf.
func (c *client) exchange(method, path string, body io.Reader, want, buf []byte) error {
	answer, err := c.open(method, path, body, http.StatusOK)
	if err != nil {
		return err
	}
	defer answer.Close()
	if err := expect(answer, want, buf); err != nil {
		return fmt.Errorf("%s %s: %w", method, path, err)
	}
	return nil
}

// expect reads r to its end, and returns an error unless it held exactly want.
func expect(r io.Reader, want, buf []byte) error {
	for {
		n, err := r.Read(buf)
		rest, same := bytes.CutPrefix(want, buf[:n])
		if !same {
			return fmt.Errorf("wrong bytes, %d before the end", len(want))
		}
		want = rest
		if errors.Is(err, io.EOF) && len(want) == 0 {
			return nil
		}
		if err != nil {
			return fmt.Errorf("%d bytes are missing: %w", len(want), err)
		}
	}
}

func (c *client) getPod(n int, buf []byte) error {
	return c.exchange(http.MethodGet, podPath+"shop-"+strconv.Itoa(n), nil, podJSON, buf)
}

func (c *client) list(mib string, buf []byte) error {
	return c.exchange(http.MethodGet, podsPath+"?mib="+mib, nil, lists[mib](), buf)
}

func (t *trial) watch(c *client, version int) io.Reader {
	events, err := c.open(http.MethodGet, podsPath+"?watch=true&resourceVersion="+strconv.Itoa(version), nil, http.StatusOK)
	t.check(err)
	return events
}

// follow opens a watch, and from then on fails the trial unless exactly the events after version arrive.
func (t *trial) follow(c *client, version int, delivered func()) {
	events := t.watch(c, version)
	go func() {
		got := make([]byte, len(c.events.event))
		var want []byte
		for {
			version++
			if _, err := io.ReadFull(events, got); err != nil {
				t.check(fmt.Errorf("a watch ended before version %d: %w", version, err))
			}
			if want = c.events.appendEvent(want[:0], version); !bytes.Equal(got, want) {
				t.check(fmt.Errorf("a watch got a wrong event in place of version %d", version))
			}
			delivered()
		}
	}()
}
