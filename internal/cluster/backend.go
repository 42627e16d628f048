package cluster

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/h2"
	"github.com/kproxy/kproxy/internal/inspect"
	"github.com/kproxy/kproxy/internal/pool"
	"github.com/kproxy/kproxy/internal/reason"
)

const (
	// gatePlaces is how many moved or resent streams may await one backend's response headers.
	// Unpaced, an apiserver takes fewer watches a second, and refuses most.
	gatePlaces = 16
	// repeatLogAfter is how long the same connection failure goes unlogged.
	repeatLogAfter = time.Minute
)

// Backend is one apiserver.
type Backend struct {
	Address string
	Pool    *pool.Pool
	Gate    *Gate

	cluster *Cluster
	stop    context.CancelFunc
	view    atomic.Pointer[view]
	labels  atomic.Pointer[[]string]
	streams [kindCount]atomic.Int32
	change  atomic.Pointer[transition] // the latest
	refuses atomic.Bool                // the latest dial reached the host, and nothing listened

	// Take mu before the pool's lock. Whatever may declare the backend dead asks the pool again under mu: a connection
	// may have been made since the bad news, and only the next one would end that death.
	mu      sync.Mutex
	tracker healthcheck.Tracker
	probed  bool
	warning string

	removed, drainedByConfig, drainedByCommand bool

	tunnels   map[Tenant]struct{}
	witnesses map[Witness]time.Time
	logged    map[string]time.Time // by kind of failure, of which there are a few
}

// view is a backend's state, published for the request path.
type view struct {
	healthcheck.Status
	// observed is the state without regard to a drain.
	observed  healthcheck.State
	probed    bool
	away      bool // it has not been healthy since the start, or since anything worse than a suspicion
	since     time.Time
	joined    time.Time // when it last became healthy after what may have been a restart
	recovered time.Time // the same, unless that was its first time
}

func (c *Cluster) newBackend(m Member) *Backend {
	b := &Backend{Address: m.Address, Gate: NewGate(gatePlaces), cluster: c, logged: map[string]time.Time{}}
	b.Pool = pool.New(m.Address, c.Limits, (*poolOwner)(b))
	b.view.Store(&view{Status: b.tracker.Status(), observed: healthcheck.Unready, away: true, since: time.Now()})
	b.labels.Store(&m.Labels)
	var ctx context.Context
	ctx, b.stop = context.WithCancel(c.ctx)
	c.running.Go(func() {
		b.probeUntil(ctx)
		b.Pool.Close()
		b.cutTunnels()
	})
	return b
}

// State is what the backend is good for now.
func (b *Backend) State() healthcheck.State { return b.view.Load().State }

// Observed is the state that it would have if it were not drained.
func (b *Backend) Observed() healthcheck.State { return b.view.Load().observed }

// Since is when it entered that state.
func (b *Backend) Since() time.Time { return b.view.Load().since }

// Count adds delta to the open streams of a kind.
func (b *Backend) Count(kind Kind, delta int32) { b.streams[kind].Add(delta) }

// update applies an observation or an order, and publishes the state that follows.
func (b *Backend) update(change func(*Backend)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change(b)
	old, status := b.view.Load(), b.tracker.Status()
	observed := status.State
	switch {
	case b.removed:
		status = healthcheck.Status{State: healthcheck.Drained, Reason: string(reason.BackendUnlisted), Evidence: "it is no longer listed"}
	case b.drainedByConfig:
		status = healthcheck.Status{State: healthcheck.Drained, Reason: string(reason.DrainOrdered), Evidence: "the configuration says so"}
	case b.drainedByCommand:
		status = healthcheck.Status{State: healthcheck.Drained, Reason: string(reason.DrainOrdered), Evidence: "kproxy drain said so"}
	}
	if status == old.Status && observed == old.observed && b.probed == old.probed {
		return
	}
	next := *old
	next.Status, next.observed, next.probed = status, observed, b.probed
	if status.State == old.State {
		b.view.Store(&next)
		b.cluster.poke()
		return
	}
	next.since = time.Now()
	if status.State != healthcheck.Suspect {
		next.away = status.State != healthcheck.Healthy
	}
	joins := old.away && !next.away
	if joins {
		if next.joined = next.since; !old.joined.IsZero() {
			next.recovered = next.since
		}
	}
	switch {
	case old.State == healthcheck.Drained:
		next.Reason = string(reason.DrainLifted)
	case old.State == healthcheck.Suspect && status.State == healthcheck.Healthy:
		next.Reason = string(reason.Answered)
	}
	b.record(old.State, &next)
	// The published reason is the tracker's, so that the next observation does not look like news.
	next.Reason = status.Reason
	b.view.Store(&next)
	b.cluster.poke()
	if joins {
		b.cluster.OnJoin()
	}
}

func (b *Backend) record(from healthcheck.State, to *view) {
	c, why := b.cluster, reason.Reason(to.Reason)
	b.change.Store(c.history.add(inspect.Transition{
		Time: to.since, Backend: b.Address, From: from.String(), To: to.State.String(), Reason: why, Evidence: to.Evidence,
	}))
	c.Meter.Transition(b.Address, to.State.String(), why)
	level := slog.LevelWarn
	if to.State == healthcheck.Healthy || to.State == healthcheck.Drained {
		level = slog.LevelInfo
	}
	c.Log.Log(c.ctx, level, "backend changed state",
		"backend", b.Address, "from", from.String(), "to", to.State.String(), "reason", to.Reason, "evidence", to.Evidence)
}

// Status describes the backend.
func (b *Backend) Status() inspect.Backend {
	conns, roundTrip := b.Pool.Stats()
	b.mu.Lock()
	defer b.mu.Unlock()
	v := b.view.Load()
	return inspect.Backend{
		Address: b.Address, Labels: *b.labels.Load(),
		State: v.State.String(), Reason: reason.Reason(v.Reason), Evidence: v.Evidence, Since: v.since, Warning: b.warning,
		Removed: b.removed, DrainedByCommand: b.drainedByCommand && !b.drainedByConfig && !b.removed,
		RoundTripSeconds: roundTrip.Seconds(), Connections: conns,
		Streams: inspect.Streams{
			Requests:    int(b.streams[Request].Load()),
			Watches:     int(b.streams[Watch].Load()),
			LongRunning: int(b.streams[LongRunning].Load()),
			Tunnels:     int(b.streams[Tunnel].Load()),
		},
	}
}

// logFailure logs what went wrong on a connection or stream, unless the same kind has just been logged.
func (b *Backend) logFailure(err error) {
	var panicked *h2.PanicError
	var breach *h2.ProtocolError
	level, kind := slog.LevelWarn, "lost"
	switch {
	case errors.As(err, &panicked):
		level, kind = slog.LevelError, "panic"
	case errors.As(err, &breach):
		kind = breach.Code.String()
	}
	b.mu.Lock()
	repeated := time.Since(b.logged[kind]) < repeatLogAfter
	if !repeated {
		b.logged[kind] = time.Now()
	}
	b.mu.Unlock()
	if !repeated {
		b.cluster.Log.Log(b.cluster.ctx, level, "backend connection failed", "backend", b.Address, "error", err)
	}
}

// poolOwner is a Backend as its pool sees it.
type poolOwner Backend

func (o *poolOwner) Dialer() *pool.Dialer { return &o.cluster.Settings().Dialer }

func (o *poolOwner) Dialling() { o.cluster.poke() }

func (o *poolOwner) Connected() {
	o.refuses.Store(false)
	(*Backend)(o).update(func(b *Backend) { b.tracker.Connected() })
}

func (o *poolOwner) DialFailed(err error) {
	o.refuses.Store(errors.Is(err, syscall.ECONNREFUSED))
	(*Backend)(o).update(func(b *Backend) { b.tracker.DialFailed(err, b.Pool.Answers()) })
}

func (o *poolOwner) ConnectionFailed(err error) { (*Backend)(o).logFailure(err) }
