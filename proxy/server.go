// Package proxy is kproxy as a library: a reverse proxy for Kubernetes apiservers that no backend failure can hang.
//
// A Server is built from a Config. It owns the listeners and finds each request's cluster; the packages that it
// assembles do the rest. Everything that a reload can change is held in one immutable plan, which is swapped whole.
package proxy

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/internal/admit/policy"
	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/observe/telemetry"
	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/replica"
	"github.com/kproxy/kproxy/internal/support/keyfile"
	"github.com/kproxy/kproxy/internal/wire/crew"
	"github.com/kproxy/kproxy/internal/wire/h2"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// backendHeaderSize bounds a response's headers.
const backendHeaderSize = 2 << 20

// backendReadAhead allows 64 connections a long read at once. In a burst, thousands of readers can be waiting for
// the processor, each with what it has read.
const backendReadAhead = 16 << 20

// Options connect a Server to its surroundings. The zero value is ready.
type Options struct {
	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// Listen is called once for each new listener, which the Server later closes. It defaults to net.Listen.
	Listen func(network, address string) (net.Listener, error)
	// Dial connects to backends. It defaults to a net.Dialer's.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Rand seeds each cluster's warm-up draws and the jitter of its probes and retries, so that a test can repeat
	// them. Only New and Reload call it, one at a time. It defaults to a randomly seeded source.
	Rand rand.Source
}

// Server is a running proxy. Its methods are safe for concurrent use.
type Server struct {
	opts          Options
	log           *slog.Logger
	started       time.Time
	budget        *stream.Budget
	writers       crew.Crew
	backendLimits *h2.Limits
	restingProbes chan struct{}
	keys          *keyfile.Store
	telemetry     *telemetry.Telemetry
	relay         *call.Relay
	name          string
	replicas      *replica.Set
	throttles     policy.Throttles
	legacy        atomic.Pointer[inspect.Legacy]

	plan      atomic.Pointer[plan]
	reloadErr atomic.Pointer[string]
	stopping  atomic.Bool // readiness fails
	conns     connSet
	complaint complaints

	// ctx ends in the last step of Shutdown, and cuts short the drains that reloads have begun.
	ctx     context.Context
	cut     context.CancelFunc
	running sync.WaitGroup

	// mu makes reloads and the shutdown take turns.
	mu       sync.Mutex
	shutDown bool
}

// New listens and serves, even while backends are down. A key file that does not exist yet leaves the
// Server unready until it does. A Server opens no admin port, so a listener may use the address in cfg.Admin.
func New(cfg Config, opts Options) (*Server, error) {
	cfg, err := cfg.resolve(false)
	if err != nil {
		return nil, err
	}
	if opts.Logger == nil {
		opts.Logger = slog.Default()
	}
	if opts.Listen == nil {
		opts.Listen = net.Listen
	}
	if opts.Dial == nil {
		opts.Dial = (&net.Dialer{KeepAlive: -1}).DialContext
	}
	if opts.Rand == nil {
		opts.Rand = rand.NewPCG(rand.Uint64(), rand.Uint64())
	}
	s := &Server{opts: opts, log: opts.Logger, started: time.Now(), budget: stream.NewBudget(int64(cfg.Limits.BufferMemory))}
	s.plan.Store(&plan{})
	if s.telemetry, err = telemetry.New(telemetryOptions(&cfg), s.Status, s.log); err != nil {
		return nil, err
	}
	s.ctx, s.cut = context.WithCancel(context.Background())
	s.backendLimits = &h2.Limits{
		Budget: s.budget, Writers: &s.writers, ReadAhead: stream.NewBudget(backendReadAhead),
		HeaderSize: backendHeaderSize, HeaderTimeout: 10 * time.Second,
	}
	s.restingProbes = make(chan struct{}, restingProbes)
	s.keys = keyfile.NewStore(s.log)
	s.relay = call.NewRelay(s.budget, s.telemetry.Cluster(""), s.log, s.gaveWay)
	s.name, _ = os.Hostname() // Without one, peers show this replica by its address.
	s.replicas = replica.NewSet(s.name, replicaHost{s}, s.log)
	if err := s.apply(&cfg); err != nil {
		return nil, errors.Join(err, s.release())
	}
	return s, nil
}

func telemetryOptions(cfg *Config) telemetry.Options {
	t := cfg.Telemetry
	return telemetry.Options{
		AccessLogPath: cfg.AccessLog.Path, AccessLogFilter: telemetry.Filter(cfg.AccessLog.Only),
		OTLPEndpoint: t.OTLPEndpoint, OTLPProtocol: t.OTLPProtocol, OTLPMetrics: t.Metrics, Traces: t.Traces,
	}
}

// Reload changes to cfg, or returns an error and changes nothing. Open streams, pooled connections and
// backend states survive. A backend that is no longer listed is drained.
func (s *Server) Reload(cfg Config) error {
	cfg, err := cfg.resolve(false)
	if err == nil {
		err = s.apply(&cfg)
	}
	s.noteReload(err)
	return err
}

func (s *Server) noteReload(err error) {
	var problem *string
	if err != nil {
		problem = new(err.Error())
		// A rotation of the log must not depend on an edit that somebody has left unfinished.
		s.telemetry.ReopenAccessLog()
	}
	s.reloadErr.Store(problem)
	s.telemetry.Reloaded(err)
}

// BeginShutdown makes Ready fail from now on, so that a load balancer can turn away before Shutdown.
// The Server goes on serving.
func (s *Server) BeginShutdown() { s.stopping.Store(true) }

// Inspect is for the kproxy command. The type of its result is internal, and may change in any release.
func (s *Server) Inspect() inspect.Server { return inspector{s} }
