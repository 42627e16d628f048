package synthetic

import (
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// openWatches returns a function that makes one event and waits until every watch has it.
func (t *trial) openWatches(watches, connections int, f *format) (broadcast func()) {
	var undelivered sync.WaitGroup
	clients := t.clients(connections, clientOptions{events: f})
	each(watches, 16, func(i int) { t.follow(clients[i%connections], firstVersion, undelivered.Done) })
	return func() {
		undelivered.Add(watches)
		t.advance(1)
		undelivered.Wait()
	}
}

// idleWatches measures watches that have each carried an event, as real ones have.
func (t *trial) idleWatches() {
	watches := 20_000
	if t.kind.socketPerStream {
		watches = 15_000 // So that it fits a limit of 20,000 files.
	}
	t.start()
	before := t.heldKiB()
	t.openWatches(watches, 200, jsonEvents)()
	time.Sleep(time.Second)
	t.record("watches", float64(watches))
	t.record("each_kib", (t.heldKiB()-before)/float64(watches))
}

// events has as its unit one event that reaches one watch.
func (t *trial) events(connections int, f *format) {
	const watches = 2000
	t.start()
	broadcast := t.openWatches(watches, connections, f)
	t.measure(1, watches, func(_, _ int) error {
		broadcast()
		return nil
	})
}

// stalledWatches offers 8 MiB to each of 200 watches that read nothing. Half are on frozen sockets, and half
// have only run out of stream window. 20 healthy watches open in between, so that they share backend
// connections with those; half of them share a client connection too.
func (t *trial) stalledWatches() {
	const (
		groups     = 10
		backlog    = 8 << 20 / eventSize
		lateEvents = 20
	)
	t.start()
	frozen := t.clients(groups, clientOptions{})
	mixed := t.clients(groups, clientOptions{streamWindow: 64 << 10})
	apart := t.clients(groups, clientOptions{})
	before := t.heldKiB()
	var unread []io.Reader
	var delivered [groups][2]atomic.Int64
	for g := range groups {
		for range 10 {
			unread = append(unread, t.watch(frozen[g], firstVersion), t.watch(mixed[g], firstVersion))
		}
		for i, c := range []*client{mixed[g], apart[g]} {
			t.follow(c, firstVersion+backlog, func() { delivered[g][i].Add(1) })
		}
		frozen[g].socket.frozen.Store(true)
	}

	t.advance(backlog)
	peak := before
	for range lateEvents {
		time.Sleep(max(3*time.Second, 2*t.Duration) / lateEvents)
		t.advance(1)
		peak = max(peak, t.heldKiB())
	}
	time.Sleep(500 * time.Millisecond)
	var healthy float64
	for g := range delivered {
		for i := range delivered[g] {
			if delivered[g][i].Load() == lateEvents {
				healthy++
			}
		}
	}
	t.record("healthy", healthy)
	t.record("growth_mib", (max(peak, t.heldKiB())-before)/1024)
	runtime.KeepAlive(unread)
}
