package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/h1"
	"github.com/kproxy/kproxy/internal/wire/socket"
)

const (
	// drainPoll is how often a stopping server looks at what is left.
	drainPoll = 50 * time.Millisecond
	// idleGrace is how long an HTTP/1.1 connection must have been unused before a stopping server closes it.
	// One that is in use is told in its next response instead, which loses no request.
	idleGrace = 2 * time.Second
	// flushTimeout bounds the wait for telemetry's last export.
	flushTimeout = 3 * time.Second
)

var errShutDown = errors.New("kproxy is shutting down")

// Shutdown stops accepting, sends GOAWAY, ends watches cleanly, and waits for other requests and tunnels.
// When ctx ends, it cuts what is left and says so in its error. Either way the Server is then closed.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	repeated := s.shutDown
	s.shutDown = true
	s.mu.Unlock()
	if repeated {
		return errShutDown
	}
	s.stopAccepting()
	var err error
	left := s.drain(ctx, func(*clientConn) bool { return true })
	if left > 0 {
		err = fmt.Errorf("cut %d client connections that were still open: %w", left, ctx.Err())
	}
	return errors.Join(err, s.release())
}

func (s *Server) stopAccepting() {
	s.stopping.Store(true)
	// The peers keep what they know of the connections, some of which may not hear of their end.
	s.replicas.Close()
	for _, l := range s.plan.Load().listeners {
		l.socket.close()
	}
}

// drain sends away the chosen connections. It returns how many it had to cut.
func (s *Server) drain(ctx context.Context, chosen func(*clientConn) bool) (cut int) {
	ticker := time.NewTicker(drainPoll)
	defer ticker.Stop()
	for {
		conns := s.conns.matching(chosen)
		if len(conns) == 0 {
			return 0
		}
		if ctx.Err() != nil {
			for _, c := range conns {
				if served := c.served.Load(); served != nil {
					served.conn.Close()
				}
				c.close()
			}
			return len(conns)
		}
		closeStranded(conns)
		var clients []*call.Client
		for _, c := range conns {
			client := s.sendAway(c)
			if client != nil {
				clients = append(clients, client)
			}
		}
		call.EndWatches(ctx, clients, nil, reason.Shutdown)
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

// closeStranded closes the connections to an address that has left this host. Nothing that is written to them arrives.
func closeStranded(conns []*clientConn) {
	left := map[netip.Addr]bool{}
	for _, c := range conns {
		if _, real := c.raw.(*net.TCPConn); !real {
			continue
		}
		local := addressOf(c.raw.LocalAddr())
		if _, asked := left[local]; !asked {
			left[local] = socket.Left(local)
		}
		if left[local] {
			c.close()
		}
	}
}

// sendAway returns the connection's client, if it has got that far.
func (s *Server) sendAway(c *clientConn) *call.Client {
	served := c.served.Load()
	if served == nil {
		// It has yet to say which protocol it speaks, and may be no more than a balancer's check.
		if time.Since(c.accepted) >= idleGrace && c.role() != forwarded {
			c.close()
		}
		return nil
	}
	if served.conn.GoAway() {
		s.telemetry.Cluster("").GoAway(reason.Shutdown)
	}
	if conn, ok := served.conn.(*h1.Conn); ok {
		conn.CloseIfIdleFor(idleGrace)
	}
	return served.client
}

// release ends every goroutine of a Server whose listeners have closed.
func (s *Server) release() error {
	s.cut()
	s.replicas.Close()
	s.plan.Load().replicas.stopDiscovery()
	for _, f := range s.plan.Load().forwards {
		f.route.Close()
	}
	for _, c := range s.plan.Load().clusters {
		s.running.Go(c.close)
	}
	s.running.Wait()
	s.relay.Close()
	s.writers.Close()
	s.keys.Close()
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	return s.telemetry.Close(ctx)
}
