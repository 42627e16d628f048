package simulation

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/internal/testing/proxytest"
	"github.com/kproxy/kproxy/proxy"
)

const (
	stormLength = 6 * time.Second
	// A read may meet both failing backends in turn. A write waits until its backend is dead, or gives up on etcd.
	readLimit, writeLimit = 8 * time.Second, 13 * time.Second
	// silence is longer than dead_after, and than the pause between two PINGs.
	silence = 7 * time.Second
	// stalledLimit bounds what is held for one watch that is not read, which is offered about twice as much.
	stalledLimit = 512 * kib
	// A watch that cannot move is ended after dead_after.
	deadAfter = 5 * time.Second
	moveLimit = deadAfter + 2*soon
	// endLimit is how long a watch takes to end on command, since it may first have to come of age.
	endLimit = 1100*time.Millisecond + soon

	podsPath = "/api/v1/namespaces/default/pods"
	podPath  = podsPath + "/p"
	// nobody is a user whom the apiservers forbid everything.
	nobody = "nobody"
)

// storm is one run of TestChaos. Its first backend, the elder, only ever sends GOAWAY, so some backend always works.
// The faults of the other two overlap, and those in force at the end stay. Only a finale touches all three.
type storm struct {
	*world
	// lifetime ends with the test.
	lifetime context.Context
	end      time.Time
	callers  []ask
	faults   sync.WaitGroup
	calls    sync.WaitGroup
	serial   atomic.Int32
	// writes has the status that each write, and each command of a session, got.
	writes sync.Map
	// unlisted means that a reload has removed a backend, and with it the memory of what it served.
	unlisted atomic.Bool
	// stall is when kproxy reads none of its sockets. It is nil in most storms.
	stall atomic.Pointer[period]
	// verdicts are checks that wait for the storm to settle.
	verdicts []func()

	// reloading guards Config, teams, inService and shares.
	reloading sync.Mutex
	teams     []team
	inService []string
	shares    shares
}

// part is something that goes on throughout the storm, on a goroutine and with dice of its own.
type part func(*dice)

func TestChaos(t *testing.T) {
	eachSeed(t, 300, func(t *testing.T, seed uint64) {
		simulate(t, 3, func(w *world) {
			lifetime, cancel := context.WithCancel(context.Background())
			defer cancel()
			s, d := &storm{world: w, lifetime: lifetime}, newDice(seed)
			s.Seed(seed)
			shares := newDice(^seed)
			pick(shares, s.nodes...).HostProxy()
			s.begin(d)
			quiet := s.openQuietStreams()
			parts := s.cast(d)
			s.end = time.Now().Add(stormLength)
			for _, p := range parts {
				own := d.fork()
				s.faults.Go(func() { p(own) })
			}
			s.faults.Go(func() { s.reweigh(shares) })
			s.faults.Wait()
			w.settle(s.settleLimit(), true)
			s.calls.Wait()
			if !quiet.endIsExcused() {
				quiet.wantLive(readLimit)
			}
			s.checkPlaces()
			for _, verdict := range s.verdicts {
				verdict()
			}
			s.checkWrites()
			if !s.Failed() {
				s.finale(d)
			}
			s.checkUsers()
		})
	})
}

// settleLimit allows for a stuck cache. Among backends as slow as these, finding it takes seconds, and only then does dead_after begin.
func (s *storm) settleLimit() time.Duration {
	if slices.ContainsFunc(s.nodes, (*node).isStuck) {
		return 40 * time.Second
	}
	return 10 * time.Second
}

func (n *node) isStuck() (stuck bool) {
	n.change(func(b *modelapi.Behavior) { stuck = b.Stuck != "" })
	return stuck
}

// cast draws the storm's parts. Those that need streams from before the first fault open them now.
func (s *storm) cast(d *dice) []part {
	lasting := []func(*node){pick(d, (*node).Freeze, (*node).BlackHole), pick(d, makeUnready, makeUnready, makeUnready, loseEtcd, stickCache)}
	if d.oneIn(2) {
		slices.Reverse(lasting)
	}
	parts := []part{s.breakBackend(1, lasting[0]), s.breakBackend(2, lasting[1]), s.retireAndReload, s.call, s.writeAndWatch, s.openSessions, s.getJobs}
	for _, optional := range []struct {
		percent int
		prepare func(*dice) part
	}{
		{75, s.shutOut}, {40, s.relabel}, {25, s.expire}, {15, s.refuseAwayFromHome},
		{15, s.endByHand}, {30, s.oddWatches}, {25, s.oddRequests}, {15, s.stallProxy}, {20, s.harass},
	} {
		if own := d.fork(); d.below(100) < optional.percent {
			parts = append(parts, optional.prepare(own))
		}
	}
	switch roll := d.below(100); {
	case roll < 65:
		parts = append(parts, s.stallAReader)
	case roll < 72:
		parts = append(parts, s.squeeze(d.fork()))
	}
	return append(parts, s.followLogs)
}

func (s *storm) begin(d *dice) {
	s.Config.Limits.BufferMemory = 4 * mib
	s.Cluster().Watch.KeepMovable = nil
	if d.oneIn(4) {
		s.prefix = "/main"
		s.Cluster().PathPrefix = s.prefix
	}
	if d.oneIn(8) {
		s.Config.AccessLog.Path = filepath.Join(s.Dir, "access.log")
	}
	for _, n := range s.nodes {
		n.change(func(b *modelapi.Behavior) { *b = s.behavior(d) })
	}
	s.makeElder(s.nodes[0])
	s.differ(d)
	s.direct()
	s.wrapSockets()
	s.store.Refuse(nobody, http.StatusForbidden)
	s.Start()
	s.meetJobs()
	for _, n := range s.nodes {
		n.SetDelay(pick(d, 0, time.Millisecond, d.upTo(20*time.Millisecond)))
	}
	carol := s.newClient(proxytest.Caller{Cert: s.ClientCA.Client(s.T, "carol")}, pick(d, h2, h2, h1))
	s.callers = []ask{{}, {}, {user: "bob", protocol: h1}, {user: "carol", client: carol}, {user: "carol", client: carol}, {user: modelapi.Anonymous}}
}

func clock(t time.Time) string { return t.Format("04:05.000") }

func (s *storm) fromElder(resp *http.Response) bool {
	return resp.Header.Get(nodeHeader) == s.nodes[0].Address
}

// failedByBackend reports whether a response is the 500 of the backend that answers so at times.
func (s *storm) failedByBackend(status int, header http.Header) bool {
	return status == http.StatusInternalServerError && header.Get(nodeHeader) == s.nodes[1].Address
}

// reload edits a copy of the cluster's lists, since the running proxy may share the old ones.
func (s *storm) reload(edit func(*proxy.Cluster)) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	s.Config.Clusters = slices.Clone(s.Config.Clusters)
	c := s.Cluster()
	c.Backends, c.Policies = slices.Clone(c.Backends), slices.Clone(c.Policies)
	edit(c)
	s.label(c)
	s.shares.apply(c)
	if err := s.Server.Reload(s.Config); err != nil {
		s.Error(err)
	}
}

func (s *storm) behavior(d *dice) modelapi.Behavior {
	b := d.behavior()
	b.Versionless = gadgets
	if b.Delay = pick(d, 0, d.upTo(400*time.Millisecond)); b.Piece != nil {
		// Small pieces would make the large events of a stalled reader take for ever.
		pieces := d.fork()
		b.Piece = func() int { return pick(pieces, 1+pieces.below(300), 64*kib) }
	}
	return b
}

// goesOn waits for up to limit, and reports whether the storm is still on.
func (s *storm) goesOn(d *dice, limit time.Duration) bool {
	time.Sleep(min(d.upTo(limit), time.Until(s.end)))
	return time.Now().Before(s.end)
}

// breakBackend brings one fault after another. Most storms end them early, to make way for the one that lasts.
func (s *storm) breakBackend(i int, lasting func(*node)) part {
	n := s.nodes[i]
	return func(d *dice) {
		stays := !d.oneIn(8)
		// A backend needs a moment after a repair before it is trusted with the streams that the last fault is to meet.
		last := s.end.Add(-d.upTo(time.Second))
		goesOn := func(limit time.Duration) bool {
			if !stays {
				return s.goesOn(d, limit)
			}
			time.Sleep(min(d.upTo(limit), time.Until(last.Add(-rejoin))))
			return time.Now().Before(last.Add(-rejoin))
		}
		for goesOn(2500 * time.Millisecond) {
			s.aimAt(d, i, false)
			repair, restart := n.Restore, func() { n.restart(0, s.behavior(d)) }
			switch d.below(11) {
			case 0:
				n.Kill()
				repair = restart
			case 1:
				n.Freeze()
			case 2:
				n.BlackHole()
			case 3:
				loseEtcd(n)
				repair = func() { n.change(func(b *modelapi.Behavior) { b.NoEtcd = false }) }
			case 4:
				beginShutdown(n)
				repair = restart
			case 5:
				n.Cut()
			case 6, 7:
				s.spoilResumes(d, n)
				repair = n.stopIntercepting
			case 8:
				stickCache(n)
				repair = func() { repairModel(n) }
			case 9:
				if i == 1 { // A read is tried only once more.
					answer500(n)
				}
				repair = func() { repairModel(n) }
			default:
				n.model().EndWatches()
			}
			s.store.Put(configMaps, modelapi.Object{Name: "in-the-gap"})
			if goesOn(pick(d, 300*time.Millisecond, 2*time.Second, 6*time.Second)) || stays {
				repair()
			}
		}
		if stays {
			if !d.oneIn(5) {
				s.keepInService(n)
			}
			time.Sleep(time.Until(last))
			s.aimAt(d, i, true)
			lasting(n)
			s.store.Put(configMaps, modelapi.Object{Name: "in-the-gap"})
		}
	}
}

// keepInService lists and undrains a backend for the rest of the storm, since a fault is wasted on one that takes no traffic.
func (s *storm) keepInService(n *node) {
	s.reload(func(c *proxy.Cluster) {
		s.inService = append(s.inService, n.Address)
		c.Backends = slices.DeleteFunc(c.Backends, func(b proxy.Backend) bool { return b.Address == n.Address })
		c.Backends = append(c.Backends, proxy.Backend{Address: n.Address})
	})
}

// aimAt gives a fault something to hit: a watch and a slow write, and perhaps a log and a session.
// Traffic that is spread evenly is seldom on the right backend at the right moment.
func (s *storm) aimAt(d *dice, i int, everything bool) {
	caller := ask{program: near(i)}
	s.open(ask{program: caller.program, query: s.fromNow(), format: pick(d, watch.JSON, watch.Protobuf, watch.CBOR)})
	if everything {
		s.calls.Go(func() { s.openLog(&caller) })
		s.calls.Go(func() {
			s.runSession(&ask{program: caller.program, protocol: h1}, http.MethodPost, fmt.Sprint("aimed-", s.serial.Add(1)))
		})
	}
	s.calls.Go(func() { s.write(&caller, "?slowMillis=600", 0) })
	time.Sleep(d.upTo(100*time.Millisecond) + pick(d, 0, 100*time.Millisecond, 450*time.Millisecond))
}

func (s *storm) retireAndReload(d *dice) {
	unlists := d.oneIn(2)
	for s.goesOn(d, 2*time.Second) {
		if n := pick(d, s.nodes...); d.oneIn(2) {
			n.change(func(b *modelapi.Behavior) { b.GoAway = true })
			time.Sleep(d.upTo(300 * time.Millisecond))
			n.change(func(b *modelapi.Behavior) { b.GoAway = false })
			continue
		}
		s.reload(func(c *proxy.Cluster) {
			c.Balancer.Policy = pick(d, "least_request", "round_robin", "sticky")
			c.Backends = c.Backends[:1]
			for _, b := range s.Backends[1:] {
				switch {
				case slices.Contains(s.inService, b.Address):
					c.Backends = append(c.Backends, proxy.Backend{Address: b.Address})
				case unlists && d.oneIn(3):
					s.unlisted.Store(true)
				default:
					c.Backends = append(c.Backends, proxy.Backend{Address: b.Address, Drained: d.oneIn(5)})
				}
			}
		})
	}
}

func (s *storm) writeAndWatch(d *dice) {
	for s.goesOn(d, 250*time.Millisecond) {
		if s.writeAtRandom(d); d.oneIn(4) {
			a, caller := s.askAtRandom(d), pick(d, s.callers...)
			a.user, a.client, a.webSocket = caller.user, caller.client, a.webSocket && caller.client == nil
			s.open(a)
		}
	}
}

// call sends reads and writes, a few of them larger than a window.
func (s *storm) call(d *dice) {
	for s.goesOn(d, 500*time.Millisecond) {
		caller, padding := pick(d, s.callers...), 0
		if d.oneIn(40) {
			padding = 150 * kib
		}
		if d.oneIn(2) {
			s.calls.Go(func() { s.write(&caller, "", padding) })
		} else {
			s.calls.Go(func() { s.read(&caller, http.StatusOK) })
		}
	}
}

// request carries a forged identity, and must not hang. The response's body has been read, and a failure has status 0.
func (s *storm) request(caller *ask, method, target, body string, limit time.Duration) (got reply) {
	limit = s.allow(limit)
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	defer time.AfterFunc(limit-time.Millisecond, s.logRequests).Stop()
	resp, err := s.send(ctx, caller, method, target, body, "X-Remote-User", "admin", teamsHeader, "admins")
	if err != nil {
		s.Errorf("promise 1: %s %.20s as %q: %v", method, body, caller.user, err)
		return got
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(text), err}
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
	err             error
}

// read must get one of the given statuses.
func (s *storm) read(caller *ask, want ...int) reply {
	got := s.request(caller, http.MethodGet, podsPath, "", readLimit)
	if got.status != 0 && !slices.Contains(want, got.status) {
		s.Errorf("promise 1: a GET as %q got %d at %s, want %v: %s, %v", caller.user, got.status, clock(time.Now()), want, got.body, got.err)
	}
	return got
}

// write leaves its outcome for checkWrites.
func (s *storm) write(caller *ask, query string, padding int) (status int) {
	body := fmt.Sprint("write-", s.serial.Add(1), strings.Repeat(" ", padding))
	status = s.request(caller, http.MethodPost, podsPath+query, body, writeLimit).status
	if status != 0 {
		s.writes.Store(body, status)
	}
	return status
}

func (s *storm) logRequests() {
	s.Logf("at %s: %+v", time.Now().Format("05.000"), s.Status().Clusters[0].Backends)
	s.Server.Inspect().EachStream(func(open inspect.Stream) bool {
		if open.Kind == "request" {
			s.Logf("open: %+v", open)
		}
		return true
	})
}

// openQuietStreams opens a log on each backend. That on the first, and the watch, must outlast their silence.
func (s *storm) openQuietStreams() *watcher {
	for range s.nodes {
		s.openLog(&ask{client: s.newClient(proxytest.Caller{}, h2), user: modelapi.Anonymous}) // A connection keeps to its home.
	}
	return s.open(ask{Selector: modelapi.Selector{Resource: secrets}, query: s.fromNow()})
}

// stallAReader floods a watch that shares its connection with most other calls, and is not read for a while.
func (s *storm) stallAReader(d *dice) {
	c := s.open(ask{Selector: modelapi.Selector{Resource: "blobs"}, format: watch.Protobuf, query: s.fromNow()})
	defer c.stall()()
	time.Sleep(d.upTo(time.Second))
	s.putLarge(c.Resource, 32, 30*kib)
	for s.goesOn(d, time.Second) {
		if held := c.stream().BufferedBytes; held > stalledLimit {
			s.Errorf("promise 6: %d bytes are held for a stalled reader", held)
			return
		}
	}
}

// checkPlaces wants no watch to be left on a backend that has long been worse off than the elder.
func (s *storm) checkPlaces() {
	for _, n := range s.nodes {
		for b := n.Status(); b.State != "healthy" && b.Streams.Watches > 0; b = n.Status() {
			limit := moveLimit
			// After a stall the elder has to pass its probes again, and stay well for three seconds.
			// A backend whose probe timed out may pass some without rejoining, and is excused for as long after the last.
			if s.stall.Load() != nil || b.State == "unready" && s.Logged(b.Address+" from=healthy to=unready reason=probe_timeout") > 0 {
				limit += rejoin + 3*time.Second
			}
			if time.Since(b.Since) > limit {
				s.Errorf("promise 1: %d watches are left on %s, %s since %s", b.Streams.Watches, b.Address, b.State, clock(b.Since))
				break
			}
			s.Sleep(soon)
		}
	}
}

func (s *storm) checkWrites() {
	for body, status := range s.writes.Range {
		runs := s.store.Runs(body.(string))
		unknown := slices.Contains([]int{http.StatusBadGateway, http.StatusGatewayTimeout}, status.(int))
		accepted := status == http.StatusCreated || status == http.StatusSwitchingProtocols
		if runs > 1 || !unknown && (runs == 1) != accepted {
			s.Errorf("promise 4: %.20s ran %d times, and got %d", body, runs, status)
		}
	}
}

// checkUsers also covers resumed watches, and what the cursor refresher asks with a watch's credentials.
func (s *storm) checkUsers() {
	for _, r := range s.audit() {
		if r.Header.Get("X-Remote-User") != "" && r.Header.Get(teamsHeader) != "" {
			s.Errorf("promise 5: %s got to choose its groups", r.User)
		}
		if want := r.Header.Get(callerHeader); r.User != want || slices.Contains(r.Header.Values("X-Remote-User"), "admin") {
			s.Errorf("promise 5: a backend took %s's %s %s for %q's, with %v", want, r.Method, r.Path, r.User, r.Header.Values("X-Remote-User"))
		}
	}
}
