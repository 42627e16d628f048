package simulation

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

// dice is a seeded source of choices that goroutines can share.
type dice struct {
	mu     sync.Mutex
	source *rand.Rand
}

func newDice(seed uint64) *dice { return &dice{source: rand.New(rand.NewPCG(seed, 0))} }

func (d *dice) below(n int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.source.IntN(n)
}

// fork gives a goroutine choices that do not depend on how it is scheduled.
func (d *dice) fork() *dice      { return newDice(uint64(d.below(1 << 30))) }
func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

func (d *dice) upTo(limit time.Duration) time.Duration {
	return time.Duration(d.below(int(limit/time.Microsecond))) * time.Microsecond
}

func pick[T any](d *dice, among ...T) T { return among[d.below(len(among))] }

func (d *dice) behavior() modelapi.Behavior {
	b := modelapi.Behavior{NoStreamingLists: d.oneIn(3), History: pick(d, 1, 3, 100), Lag: pick(d, 0, 0, d.upTo(300*time.Millisecond))}
	b.Compresses = !d.oneIn(3)
	if pieces, largest := d.fork(), pick(d, 0, 150, 400); largest > 0 {
		b.Piece = func() int { return 1 + pieces.below(largest) }
	}
	return b
}

// makeElder gives a backend a memory of every revision. As long as it runs, every anchored watch has somewhere to go.
func (w *world) makeElder(n *node) {
	n.change(func(b *modelapi.Behavior) { b.History = 1 << 20 })
	w.warm(n, widgets)
}

func (w *world) writeAtRandom(d *dice) {
	resource, name := pick(d, configMaps, configMaps, events, widgets), pick(d, "a", "b", "c", "d")
	switch {
	case !d.oneIn(4):
		w.store.Put(resource, modelapi.Object{Name: name, Color: pick(d, "red", "blue"), Padding: pick(d, 0, 0, d.below(500))})
	case resource == events:
		w.store.Delete(resource, "d", "c", "b", "a")
	default:
		w.store.Delete(resource, name)
	}
}

func (w *world) askAtRandom(d *dice) ask {
	a := ask{
		Selector: modelapi.Selector{Resource: pick(d, configMaps, configMaps, events, widgets), Color: pick(d, "", "red"), Name: pick(d, "", "", "", "a")},
		format:   pick(d, watch.JSON, watch.Protobuf, watch.CBOR), legacy: d.oneIn(6), protocol: pick(d, h2, h2, h1),
	}
	a.table = a.format == watch.JSON && d.oneIn(3)
	a.webSocket = a.protocol == h1 && d.oneIn(2)
	exact := fmt.Sprint("resourceVersion=", max(int(w.store.Revision())-d.below(10), 2))
	a.query = pick(d, "", "resourceVersion=0", "allowWatchBookmarks=true", exact, exact, exact+"&allowWatchBookmarks=true", streamingList, noSnapshot)
	return a
}

// wantSettled wants a watch to have every event, unless it has ended. With an elder, only an unanchored one may have.
func (c *watcher) wantSettled(hasElder bool) {
	c.world.Helper()
	f, got := c.check(), c.look()
	switch {
	case got.status == http.StatusUnprocessableEntity || got.status == http.StatusTooManyRequests && (c.Resource == widgets || c.Resource == gadgets):
		// The backend's own word: it has no streaming lists, or its cache is starting.
	case c.tunnel && c.endIsExcused() && slices.Contains([]int{0, http.StatusBadGateway, http.StatusGatewayTimeout}, got.status):
		// An upgrade is not sent again when its backend fails, and one that a stale backend accepts is closed at once.
	case got.status != http.StatusOK:
		c.world.Errorf("%v got status %d", c, got.status)
	case c.tunnel && !c.over() && c.node().isStuck() && c.stream().LagSeconds <= deadAfter.Seconds():
		// kproxy cannot see into a tunnel. It learns of a stuck cache only from other watches there, and then waits.
	case !c.over() && f.missing > 0:
		c.world.Errorf("%v hangs, %d events behind: %+v", c, f.missing, c.stream())
	case c.over() && hasElder && f.anchored && !c.endIsExcused():
		c.world.Errorf("%v ended at %v, although it could have been resumed: %+v", c, got.ended.Format("05.000"), f)
	case f.refusal == http.StatusGatewayTimeout && !f.anchored && f.bookmarks == 0:
		// The word of a backend whose cache is stuck, on a snapshot that it was asked for before that was known.
	case f.refusal != 0 && (f.refusal != http.StatusGone || !c.params.Has("resourceVersion") || f.missing < len(c.world.store.Events(c.Selector, got.start))):
		c.world.Errorf("%v got an ERROR that its own request did not earn: %+v", c, f)
	}
}

// What a client gets is a prefix of the true sequence, in whole events, and all of it if the safe rule allowed a resume.
func TestWatchesArePrefixesOfTheTruth(t *testing.T) {
	eachSeed(t, 180, func(t *testing.T, seed uint64) {
		simulate(t, 3, func(w *world) {
			d := newDice(seed)
			w.Seed(seed)
			w.Cluster().Watch.KeepMovable = new(d.oneIn(2))
			for _, n := range w.nodes {
				n.change(func(b *modelapi.Behavior) { *b = d.behavior() })
			}
			mortals, hasElder := w.nodes, !d.oneIn(4)
			if hasElder {
				w.makeElder(w.nodes[0])
				mortals = w.nodes[1:]
			}
			w.Start()
			w.crowd(3, ask{})
			for range 90 {
				switch roll := d.below(30); {
				case roll < 4:
					w.open(w.askAtRandom(d))
				case roll < 24:
					w.writeAtRandom(d)
				case roll < 26:
					pick(d, w.nodes...).model().EndWatches()
				case roll < 27:
					pick(d, w.nodes...).Cut()
				case roll < 28:
					pick(d, mortals...).restart(d.upTo(20*time.Millisecond), d.behavior())
				case roll < 29:
					pick(d, w.nodes[1:]...).SetDrained(!d.oneIn(3))
				case !hasElder:
					w.store.Compact()
				}
				w.Sleep(d.upTo(pick(d, 2*time.Millisecond, 5*time.Millisecond, 200*time.Millisecond)))
			}
			w.nodes[0].Cut()
			w.settle(8*time.Second, hasElder)
		})
	})
}

// settle gives every watch up to limit to catch up or end.
func (w *world) settle(limit time.Duration, hasElder bool) {
	w.Helper()
	for _, resource := range []string{configMaps, events, widgets, gadgets} {
		w.store.Put(resource, modelapi.Object{Name: "a", Color: "red"})
	}
	deadline := time.Now().Add(limit)
	for _, c := range w.watchers {
		for !c.over() && (c.look().status == 0 || c.compare().missing > 0) && time.Now().Before(deadline) {
			w.Sleep(soon)
		}
		c.wantSettled(hasElder)
	}
}
