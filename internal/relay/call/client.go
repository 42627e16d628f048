package call

import (
	"crypto/x509"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/admit/grant"
	"github.com/kproxy/kproxy/internal/admit/source"
	"github.com/kproxy/kproxy/internal/backend/cluster"
	"github.com/kproxy/kproxy/internal/observe/reason"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// Conn is a client's connection, of either protocol.
type Conn interface {
	// GoAway sends the client's next request to a new connection, and reports whether this call was the first.
	GoAway() bool
	// Dismiss is GoAway as the apiserver does it after an anonymous or refused request.
	Dismiss() bool
	// Welcome lifts the limits on a stranger.
	Welcome()
	Buffered() stream.Buffered
	Close()
}

// Client is one client connection, and the list of its calls.
type Client struct {
	relay  *Relay
	conn   Conn
	caller grant.Caller
	// heads is charged with requests that wait for their response, and with unusually large ones until they end.
	heads stream.Tab
	// unvouched counts the attempts without a proven credential that await their response.
	unvouched atomic.Int32
	// answered and dismissed are kept only for a stranger.
	answered, dismissed atomic.Bool

	// Only the goroutine that accepts uses these. home is that of the latest request, and homes has the others,
	// by the cluster's name, once the connection has used more than one.
	home  *cluster.Home
	homes map[string]*cluster.Home

	// shunning is nil unless a backend has lately failed the connection.
	shunning atomic.Pointer[shunning]

	// evicted is for the budget's guard alone.
	evicted bool

	mu    sync.Mutex
	first *Call
	alarm *alarm // nil unless it is set
	// lastBusy is when a stranger last began a request or ended a stream, in Unix nanoseconds.
	lastBusy int64
}

// NewClient lists a connection until Closed.
func (r *Relay) NewClient(conn Conn, router grant.Router, claim *source.Claim, chain []*x509.Certificate) *Client {
	cl := &Client{relay: r, conn: conn, caller: grant.NewCaller(router, claim, chain), lastBusy: time.Now().UnixNano()}
	cl.heads.Budget = r.budget
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clients[cl] = struct{}{}
	return cl
}

func (cl *Client) claim() *source.Claim { return cl.caller.Claim }

// Idle reports whether no request is open, and no response waits to be read.
func (cl *Client) Idle() bool {
	cl.mu.Lock()
	open := cl.first != nil
	cl.mu.Unlock()
	return !open && cl.conn.Buffered().Paused == 0
}

// Dismissed reports whether it has been sent away for having no good credential.
func (cl *Client) Dismissed() bool { return cl.dismissed.Load() }

// Answered reports whether a stranger has had its first response.
func (cl *Client) Answered() bool { return cl.answered.Load() }

// AwaitsResponse reports whether some request has none yet.
func (cl *Client) AwaitsResponse() bool { return cl.heads.Held() > 0 }

// LastBusy is when a stranger last began a request, or had a long-running one that the apiserver has not refused.
func (cl *Client) LastBusy() time.Time {
	streams := false
	each([]*Client{cl}, func(c *Call) bool {
		streams = c.streams()
		return !streams
	})
	if streams {
		return time.Now()
	}
	cl.mu.Lock()
	defer cl.mu.Unlock()
	return time.Unix(0, cl.lastBusy)
}

func (c *Call) streams() bool { return c.Kind != cluster.Request && c.status < http.StatusBadRequest }

// Closed reports that the connection has ended.
func (cl *Client) Closed() {
	// The connection has told its streams, unless a panic got in the way.
	cl.abandonAll(reason.ClientGone)
	cl.dropAlarm()
	cl.relay.mu.Lock()
	defer cl.relay.mu.Unlock()
	delete(cl.relay.clients, cl)
}

func (cl *Client) abandonAll(why reason.Reason) {
	for _, c := range cl.calls() {
		c.abandon(why)
	}
}

// GoAway implements cluster.Witness.
func (cl *Client) GoAway() bool { return cl.conn.GoAway() }

func (cl *Client) homeIn(in *cluster.Cluster) *cluster.Home {
	if cl.home.In(in) {
		return cl.home
	}
	if cl.home != nil {
		if cl.homes == nil {
			cl.homes = map[string]*cluster.Home{}
		}
		cl.homes[cl.home.ClusterName()] = cl.home
	}
	cl.home = cl.homes[in.Name]
	if !cl.home.In(in) {
		cl.home = in.NewHome()
	}
	return cl.home
}

func (cl *Client) list(c *Call) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	cl.lastBusy = c.Started.UnixNano()
	c.next, cl.first = cl.first, c
	if c.next != nil {
		c.next.previous = c
	}
}

func (cl *Client) unlist(c *Call) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	if !cl.claim().Known() && c.streams() {
		cl.lastBusy = time.Now().UnixNano()
	}
	if c.previous != nil {
		c.previous.next = c.next
	} else {
		cl.first = c.next
	}
	if c.next != nil {
		c.next.previous = c.previous
	}
	c.previous, c.next = nil, nil
}

func (cl *Client) calls() (all []*Call) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	for c := cl.first; c != nil; c = c.next {
		all = append(all, c)
	}
	return all
}
