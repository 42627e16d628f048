package synthetic

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/kproxy/kproxy/e2e/bench/report"
)

const requestsInFlight = 160

// requests spreads requestsInFlight over some connections.
func (t *trial) requests(connections int, o clientOptions, request func(c *client, n int, buf []byte) error) {
	t.Certificates = o.certificate
	t.start()
	clients := t.clients(connections, o)
	buffers := make([][2 * eventSize]byte, requestsInFlight)
	t.measure(requestsInFlight, 1, func(worker, n int) error { return request(clients[worker%connections], n, buffers[worker][:]) })
}

func (t *trial) gets() { t.requests(16, clientOptions{}, (*client).getPod) }

func (t *trial) certificateGets() { t.requests(16, clientOptions{certificate: true}, (*client).getPod) }

func (t *trial) http1Gets() {
	t.requests(requestsInFlight, clientOptions{http1: true}, (*client).getPod)
}

func (t *trial) writes() {
	t.requests(16, clientOptions{}, func(c *client, n int, buf []byte) error {
		return c.exchange(http.MethodPut, podPath+"shop-"+strconv.Itoa(n), bytes.NewReader(podJSON), podJSON, buf)
	})
}

// latency compares single requests through the proxy with direct ones.
func (t *trial) latency() {
	t.start()
	sample := func(address string, d time.Duration) (microseconds []float64) {
		c, buf := t.client(address, clientOptions{}), newBuffer()
		defer c.conn.Close()
		t.repeat(d/4, 1, func(_, n int) error { return c.getPod(n, buf) })
		t.repeat(d, 1, func(_, n int) error {
			begin := time.Now()
			err := c.getPod(n, buf)
			microseconds = append(microseconds, time.Since(begin).Seconds()*1e6)
			return err
		})
		return microseconds
	}
	direct := sample(t.Backends[0], t.Duration/2)
	var relayed []float64
	t.timed(func() { relayed = sample(t.Listen, t.Duration) })
	t.record("direct_p50_us", report.Quantile(direct, 0.5))
	t.record("added_p50_us", report.Quantile(relayed, 0.5)-report.Quantile(direct, 0.5))
	t.record("added_p99_us", report.Quantile(relayed, 0.99)-report.Quantile(direct, 0.99))
}

func (t *trial) largeLists() {
	t.start()
	c, buf := t.client(t.Listen, clientOptions{}), make([]byte, 64<<10)
	t.measure(1, 1, func(_, _ int) error { return c.list("20", buf) })
}

// idleConnections uses each connection before the measurement, and after it to prove that it stayed open.
func (t *trial) idleConnections() {
	const connections = 2000
	t.start()
	before := t.heldKiB()
	clients := t.clients(connections, clientOptions{})
	use := func(i int) { t.check(clients[i].getPod(i, newBuffer())) }
	each(connections, 16, use)
	time.Sleep(time.Second)
	t.record("each_kib", (t.heldKiB()-before)/connections)
	each(connections, 16, use)
}

// tunnel sends bytes through an upgraded connection and gets them back. Its unit is a MiB in either direction.
func (t *trial) tunnel() {
	const mib = 4
	t.start()
	c := t.client(t.Listen, clientOptions{http1: true})
	c.header.Set("Connection", "Upgrade")
	c.header.Set("Upgrade", "websocket")
	c.header.Set("Sec-WebSocket-Version", "13")
	c.header.Set("Sec-WebSocket-Key", "a3Byb3h5IGJlbmNobWFyaw==")
	stream, err := c.open(http.MethodGet, podPath+"shop/exec?command=cat&stdin=true&stdout=true", nil, http.StatusSwitchingProtocols)
	t.check(err)
	payload, buf := make([]byte, mib<<20), make([]byte, 64<<10)
	rand.Read(payload)
	t.measure(1, 2*mib, func(_, _ int) error {
		go func() {
			_, err := stream.(io.Writer).Write(payload)
			t.check(err)
		}()
		return expect(io.LimitReader(stream, int64(len(payload))), payload, buf)
	})
}

// handshakes opens connections that each carry one request.
func (t *trial) handshakes(resume bool) {
	const workers = 8
	t.start()
	var sessions [workers]tls.ClientSessionCache
	visit := func(worker int) (resumed bool, err error) {
		c, err := t.connect(t.Listen, clientOptions{adjustTLS: func(config *tls.Config) {
			// Left to choose, only some proxies would add a post-quantum key exchange.
			config.CurvePreferences = []tls.CurveID{tls.X25519}
			config.ClientSessionCache = sessions[worker]
			config.VerifyConnection = func(state tls.ConnectionState) error {
				resumed = state.DidResume
				return nil
			}
		}})
		if err != nil {
			return false, err
		}
		defer c.conn.Close()
		return resumed, c.getPod(worker, newBuffer())
	}
	if resume {
		for worker := range workers {
			sessions[worker] = tls.NewLRUClientSessionCache(1)
			_, err := visit(worker)
			t.check(err)
		}
	}
	t.measure(workers, 1, func(worker, _ int) error {
		resumed, err := visit(worker)
		if err == nil && resumed != resume {
			return fmt.Errorf("TLS session resumed: %t, want %t", resumed, resume)
		}
		return err
	})
}
