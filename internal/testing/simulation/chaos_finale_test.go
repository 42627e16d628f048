package simulation

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/proxy"
)

// finale is a last act that the storm's own promises could not rest on, such as the loss of every backend. Three storms in four have one.
func (s *storm) finale(d *dice) {
	switch d.below(12) {
	case 0, 1, 2:
		s.outage(d)
	case 3:
		s.restoreEtcd()
	case 4:
		s.leave("a shutdown", func() {
			ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
			defer cancel()
			_ = s.Server.Shutdown(ctx) // It reports the streams that it had to cut.
		})
	case 5:
		s.Config.Shutdown.Timeout = leaveTimeout
		s.leave("the cluster's removal", func() { s.reload(func(c *proxy.Cluster) { c.Name = "successor" }) })
	case 6:
		s.writeSlowlyInDoubt(d)
	case 7:
		s.queueForASlowBackend(d)
	case 8:
		s.awaitDistantTimeouts(d)
	}
}

// awaitDistantTimeouts has kproxy alone keep timeouts that are too far off for a timer of their own, across a move.
func (s *storm) awaitDistantTimeouts(d *dice) {
	s.changeAll(func(b *modelapi.Behavior) { b.IgnoresTimeout = true })
	for range 4 {
		s.openWithTimeout(ask{query: s.fromNow()}, time.Duration(31+d.below(6))*time.Second)
	}
	s.Sleep(d.upTo(5 * time.Second))
	s.nodes[1].Kill()
	s.calls.Wait()
}

// stillOpen returns the watches that are, and of those the ones that kproxy has no excuse to end.
func (s *storm) stillOpen() (open, owed []*watcher) {
	for _, c := range s.allWatchers() {
		if c.over() {
			continue
		}
		open = append(open, c)
		var excused bool
		c.edit(func() { excused = !c.mayEndFrom.IsZero() })
		if !excused && !c.opaque && !c.tunnel && c.compare().anchored {
			owed = append(owed, c)
		}
	}
	return open, owed
}

// outage takes every backend away. Watches must outlast a short one, and end cleanly in a long one. Every request must be
// answered, in a way that makes a client try again.
func (s *storm) outage(d *dice) {
	open, owed := s.stillOpen()
	elder, kind := s.nodes[0], d.below(3)
	s.calls.Go(func() { s.write(&ask{}, "?slowMillis=600", 0) })
	s.Sleep(d.upTo(soon))
	for _, n := range s.nodes[1:] {
		n.Kill()
	}
	switch kind {
	case 0:
		// An unready backend still serves, and there is none better.
		makeUnready(elder)
		s.Sleep(rejoin)
		s.read(&ask{}, http.StatusOK)
		elder.change(func(b *modelapi.Behavior) { b.Unready = false })
	case 1:
		elder.Kill()
		// A backend that has restarted takes seconds to publish its identity headers. Until then it gets
		// no certificate user with an unusual header, such as callerHeader.
		for _, c := range owed {
			if c.client != nil && !c.bearer {
				c.mayEnd(time.Now().Add(deadAfter))
			}
		}
		s.calls.Go(func() { s.read(&ask{}, http.StatusOK) })
		s.calls.Go(func() { s.write(&ask{}, "", 100*kib) })
		s.Sleep(d.upTo(time.Second))
	default:
		elder.Kill()
		owed = nil
		s.beRefused(open)
	}
	s.store.Put(configMaps, modelapi.Object{Name: "in-the-outage"})
	elder.Restore()
	s.calls.Wait()
	elder.WantState("healthy")
	s.watch(ask{query: s.fromNow()}).wantLive(readLimit)
	for _, c := range owed {
		for due := time.Now().Add(readLimit); !c.over() && c.compare().missing > 0 && time.Now().Before(due); {
			s.Sleep(soon)
		}
		c.wantSettled(true)
	}
	s.checkWrites()
}

func (s *storm) beRefused(open []*watcher) {
	due := time.Now().Add(moveLimit)
	s.Sleep(soon)
	late, hurried := s.open(ask{}), s.open(ask{query: "timeoutSeconds=1"})
	s.calls.Go(func() { s.write(&ask{}, "", 0) })
	if got := s.read(&ask{}, http.StatusServiceUnavailable); got.header.Get("Retry-After") == "" {
		s.Errorf("promise 1: the refusal in an outage has no Retry-After: %+v", got)
	}
	s.wantEnded("the loss of every backend", due, nil, append(open, late, hurried)...)
	for _, c := range []*watcher{late, hurried} {
		if status := c.look().status; status != http.StatusTooManyRequests {
			s.Errorf("promise 1: %v got %d in an outage", c, status)
		}
	}
}

// restoreEtcd must end every watch, and with 410 each whose client would otherwise come back with its version.
func (s *storm) restoreEtcd() {
	// Only a version that a backend has sent on a built-in resource can prove a restore.
	s.watch(ask{query: s.fromNow()}).wantLive(s.settleLimit())
	s.Sleep(time.Second)
	open, owed := s.stillOpen()
	for _, c := range s.watchers {
		c.check()
	}
	old := s.fromNow()
	s.restore(soon)
	s.wantEnded("a restore of etcd", time.Now().Add(moveLimit), nil, open...)
	straggler := s.watch(ask{query: old})
	straggler.unchecked = true
	s.wantEnded("a restore of etcd", time.Now().Add(moveLimit), nil, straggler)
	for _, c := range append(owed, straggler) {
		if code := lastError(c); code != http.StatusGone {
			s.Errorf("promise 3: %v ended with ERROR %d after a restore, want 410", c, code)
		}
	}
}

// leaveTimeout is how long streams get to finish when kproxy or their cluster goes.
const leaveTimeout = 2 * time.Second

// leave wants watches to end cleanly at once, a write to finish, and logs and sessions to get all of their time.
func (s *storm) leave(cause string, begin func()) {
	open, _ := s.stillOpen()
	fixtures := s.openFixtures(ask{}, true)
	s.calls.Go(func() {
		if status := s.write(&ask{program: pinned}, "?slowMillis=600", 0); status != http.StatusCreated {
			s.Errorf("promise 4: a write from before %s got %d", cause, status)
		}
	})
	s.Sleep(soon)
	began := time.Now()
	s.calls.Go(begin)
	s.wantEnded(cause, began.Add(endLimit), nil, open...)
	s.Sleep(time.Until(began.Add(leaveTimeout - time.Millisecond)))
	s.wantOpen(fixtures)
	s.wantEnded(cause, began.Add(leaveTimeout+soon), fixtures)
	s.calls.Wait()
	s.checkWrites()
}

// revive replaces the second backend by one that works, and waits until callers near it are served there.
func (s *storm) revive() (n *node, caller ask) {
	n, caller = s.nodes[1], ask{program: near(1)}
	n.restart(0, modelapi.Behavior{})
	s.keepInService(n)
	s.Eventually("the backend to be trusted again", func() bool {
		s.Sleep(time.Second)
		b := n.Status()
		return b.State == "healthy" && b.Avoided == "" && b.Behind == nil && s.read(&caller, http.StatusOK).header.Get(nodeHeader) == n.Address
	})
	return n, caller
}

// writeSlowlyInDoubt wants a slow write finished by a backend whose cache is stuck, and given up once that has lost etcd too.
func (s *storm) writeSlowlyInDoubt(d *dice) {
	n, caller := s.revive()
	caller.query = s.fromNow()
	s.watch(caller)
	s.watch(ask{program: pinned, query: s.fromNow()})
	want, losesEtcd := http.StatusCreated, d.oneIn(2)
	if losesEtcd {
		want = http.StatusGatewayTimeout
	}
	s.calls.Go(func() {
		body := fmt.Sprint("write-", s.serial.Add(1))
		got := s.request(&caller, http.MethodPost, configMapsPath+"?slowMillis=12000", body, writeLimit)
		s.writes.Store(body, got.status)
		if got.status != want {
			s.Errorf("promise 7: a slow write got %d, want %d: %s", got.status, want, got.body)
		}
	})
	s.Sleep(soon + d.upTo(time.Second))
	stickCache(n)
	s.put("missed")
	if losesEtcd {
		s.Sleep(d.upTo(3 * time.Second))
		loseEtcd(n)
	}
	s.calls.Wait()
	s.checkWrites()
}

// queueForASlowBackend has more watches move than the elder would take in 25 s, if each had to wait for the answers to those before it.
func (s *storm) queueForASlowBackend(d *dice) {
	s.nodes[2].Kill()
	n, caller := s.revive()
	var all []*watcher
	for range 8 {
		// Under a full budget, one connection may not have all of them waiting at once.
		all = append(all, s.crowd(50, caller)...)
	}
	for _, c := range all {
		c.wantAll(readLimit)
	}
	s.Sleep(time.Second)
	s.nodes[0].change(func(b *modelapi.Behavior) { b.Delay = time.Second + d.upTo(time.Second) })
	n.Kill()
	s.put("in-the-queue")
	s.Sleep(15 * time.Second)
	for _, c := range all {
		c.wantAll(0)
	}
}
