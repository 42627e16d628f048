package proxy

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/kproxy/kproxy/internal/support/confine"
	"github.com/kproxy/kproxy/internal/support/keyfile"
	"github.com/kproxy/kproxy/internal/wire/h1"
	"github.com/kproxy/kproxy/internal/wire/h2"
)

// Above busyProbes backends, those of clusters without traffic are probed less often, restingProbes at a time.
const (
	busyProbes    = 100
	restingProbes = 16
)

// plan is one configuration, made ready for use.
type plan struct {
	config *Config
	hash   string
	loaded time.Time
	h2     *h2.Limits
	h1     *h1.Options

	listeners []*listenerPlan
	clusters  []*clusterPlan
	byName    map[string]*clusterPlan
	forwards  []*forwardPlan
	replicas  replicaPlan
	files     []keyfile.File
}

// apply does all that can fail before it changes anything that is in use.
func (s *Server) apply(cfg *Config) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shutDown {
		return errShutDown
	}
	old, next := s.plan.Load(), s.newPlan(cfg)
	first := old.config == nil
	var opened []*listener
	defer func() {
		if err != nil {
			for _, l := range opened {
				l.close()
			}
		}
		s.keys.Retain(s.plan.Load().files)
	}()

	backends := 0
	for _, c := range cfg.Clusters {
		backends += max(len(c.Backends), 1)
	}
	for i := range cfg.Clusters {
		c := s.planCluster(next, &cfg.Clusters[i], backends > busyProbes)
		next.clusters, next.byName[c.config.Name] = append(next.clusters, c), c
	}
	for i := range cfg.Forwards {
		next.forwards = append(next.forwards, &forwardPlan{config: &cfg.Forwards[i], allowed: parseRanges(cfg.Forwards[i].AllowedSources)})
	}
	for i, l := range socketsOf(cfg) {
		next.listeners = append(next.listeners, s.planListener(next, &l, i < len(cfg.Listeners)))
	}
	next.replicas = s.planReplicas(next)
	if err := next.checkFiles(old, first); err != nil {
		return err
	}
	unclaimed := slices.Clone(old.listeners)
	for _, l := range next.listeners {
		if i := slices.IndexFunc(unclaimed, func(o *listenerPlan) bool { return o.config.Address == l.config.Address }); i >= 0 {
			l.socket = unclaimed[i].socket
			unclaimed = slices.Delete(unclaimed, i, i+1)
			continue
		}
		ln, err := s.opts.Listen("tcp", l.config.Address)
		if err != nil {
			return fmt.Errorf("listener %s: %w; free the address or choose another", l.config.Address, err)
		}
		l.socket = &listener{server: s, ln: ln}
		opened = append(opened, l.socket)
	}
	if !first {
		if err := s.telemetry.Reconfigure(telemetryOptions(cfg)); err != nil {
			return err
		}
	}

	s.commit(old, next)
	for _, l := range opened {
		l.start()
	}
	for _, l := range unclaimed {
		l.socket.close()
		s.retire(cfg, func(ctx context.Context) { s.drain(ctx, func(c *clientConn) bool { return c.listener == l.socket }) })
	}
	// The set is fixed here, so that a later reload's connections get a deadline of their own.
	outdated := map[*clientConn]bool{}
	for _, c := range s.conns.matching((*clientConn).outdated) {
		outdated[c] = true
	}
	if len(outdated) > 0 {
		s.retire(cfg, func(ctx context.Context) { s.drain(ctx, func(c *clientConn) bool { return outdated[c] }) })
	}
	return nil
}

func (s *Server) newPlan(cfg *Config) *plan {
	text, _ := json.Marshal(cfg)
	sum := sha256.Sum256(text)
	limits := cfg.Limits
	return &plan{
		config: cfg, hash: hex.EncodeToString(sum[:8]), loaded: time.Now(), byName: map[string]*clusterPlan{},
		h2: &h2.Limits{Budget: s.budget, Writers: &s.writers, HeaderSize: int(limits.HeaderSize), HeaderTimeout: limits.HeaderTimeout, Streams: limits.StreamsPerConnection},
		h1: &h1.Options{
			Budget: s.budget, Writers: &s.writers, HeaderSize: int(limits.HeaderSize), HeaderTimeout: limits.HeaderTimeout,
			ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelError),
		},
	}
}

func (s *Server) commit(old, next *plan) {
	names := make([]string, len(next.clusters))
	for i, c := range next.clusters {
		names[i] = c.config.Name
		s.startCluster(c, old.byName[c.config.Name])
	}
	s.startForwards(old, next)
	s.findReplicas(old, next)
	s.budget.SetLimit(int64(next.config.Limits.BufferMemory))
	s.plan.Store(next)
	s.joinReplicas(old, next)
	for _, l := range next.listeners {
		l.socket.plan.Store(l)
		l.socket.room.Resize(next.config.Limits.ConnectionsPerListener, strangerPlaces(next.config.Limits))
	}
	for _, c := range old.clusters {
		if next.byName[c.config.Name] == nil {
			c.up.Remove()
			s.retire(next.config, func(ctx context.Context) { s.drainCluster(ctx, c) })
		}
	}
	s.relay.Reloaded()
	s.telemetry.Retain(names)
}

// retire gives something that a reload has removed as long to finish as a shutdown would.
func (s *Server) retire(cfg *Config, drain func(context.Context)) {
	s.running.Go(func() {
		ctx, cancel := context.WithTimeout(s.ctx, cfg.Shutdown.Timeout)
		defer cancel()
		confine.Run(s.log, "drain after a reload", func() { drain(ctx) })
	})
}

// checkFiles lets the first plan wait for files that do not exist yet, as they do not before kubeadm init.
// A reload must not make a working proxy unready, so it may only go on waiting for the same ones.
func (p *plan) checkFiles(old *plan, first bool) error {
	var problems []error
	for _, f := range p.files {
		err := f.Err()
		if err == nil || errors.Is(err, fs.ErrNotExist) && (first || slices.Contains(old.files, f)) {
			continue
		}
		if !slices.ContainsFunc(problems, func(seen error) bool { return seen.Error() == err.Error() }) {
			problems = append(problems, err)
		}
	}
	return errors.Join(problems...)
}

func (s *Server) pair(p *plan, certFile, keyFile string) *keyfile.Pair {
	if certFile == "" {
		return nil
	}
	return follow(p, s.keys.Pair(certFile, keyFile))
}

func (s *Server) ca(p *plan, file string) *keyfile.CA {
	if file == "" {
		return nil
	}
	return follow(p, s.keys.CA(file))
}

func (s *Server) token(p *plan, file string) *keyfile.Token {
	if file == "" {
		return nil
	}
	return follow(p, s.keys.Token(file))
}

func follow[F keyfile.File](p *plan, f F) F {
	p.files = append(p.files, f)
	return f
}

// ranges is a set of source addresses.
type ranges []netip.Prefix

// parseRanges takes what Resolve has checked.
func parseRanges(texts []string) ranges {
	var r ranges
	for _, text := range texts {
		r = append(r, netip.MustParsePrefix(text))
	}
	return r
}

func (r ranges) contain(address netip.Addr) bool {
	return slices.ContainsFunc(r, func(p netip.Prefix) bool { return p.Contains(address) })
}
