package watches

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// panel is a set of named watches, each with the journal that says what it must see.
type panel struct {
	t        *testing.T
	proxy    *harness.Proxy
	journals []*witness.Journal
	expect   map[string]func(context.Context) error
	rounds   int
}

func newPanel(t *testing.T, proxy *harness.Proxy, journals ...*witness.Journal) *panel {
	p := &panel{t: t, proxy: proxy, journals: journals, expect: map[string]func(context.Context) error{}}
	for _, j := range journals {
		check(t, j.Put(t.Context(), "seed")) // for the watches that start with a snapshot
	}
	return p
}

func (p *panel) open(name string, client *http.Client, j *witness.Journal, path, accept string) {
	p.t.Helper()
	watch := witness.MustWatch(p.t, client, p.proxy.URL()+path, accept)
	p.expect[name] = func(ctx context.Context) error { return watch.Expect(ctx, j.Events()) }
}

// round writes small and large objects through s, and checks that every watch has seen everything.
func (p *panel) round(when string, s *harness.APIServer) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), harness.Patience)
	defer cancel()
	p.rounds++
	for _, j := range p.journals {
		j.Via(s.Endpoint)
		j.Padding = strings.Repeat("x", 100<<10)
		check(p.t, j.Put(ctx, "seed"))
		j.Padding = ""
		check(p.t, j.Cycle(ctx, fmt.Sprint("round-", p.rounds)))
	}
	var failures error
	for _, name := range slices.Sorted(maps.Keys(p.expect)) {
		if err := p.expect[name](ctx); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s, %s: %w", name, when, err))
		}
	}
	check(p.t, failures)
}

func TestEveryKindOfWatchOutlivesItsAPIServer(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	objects := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	events := witness.MustJournal(t, cp, b.Endpoint, witness.Events)
	custom := witness.MustJournal(t, cp, a.Endpoint, newCustomKind(t, cp))
	p := newPanel(t, proxy, objects, events, custom)
	watchList := harness.HasWatchList(t, a)

	harness.Steer(t, proxy, a, func() {
		for protocol, client := range map[string]*http.Client{"HTTP/2": proxy.HTTPClient(cp.Admin), "HTTP/1.1": proxy.HTTP1Client(cp.AdminToken)} {
			for format, accept := range map[string]string{
				"JSON": witness.JSON, "protobuf": witness.Protobuf, "Table": witness.Table,
				"metadata": witness.Metadata, "protobuf metadata": witness.ProtobufMetadata,
			} {
				name := protocol + " " + format
				p.open(name, client, objects, objects.WatchPath(), accept)
				p.open(name+" with bookmarks", client, objects, objects.WatchPath()+"&allowWatchBookmarks=true&timeoutSeconds=600", accept)
				p.open(name+" without a version", client, objects, objects.Path()+"?watch=1", accept)
				p.open(name+" on a legacy path", client, objects, strings.Replace(objects.Path(), "/v1/", "/v1/watch/", 1)+"?resourceVersion="+objects.Start, accept)
				p.open(name+" of Events", client, events, events.WatchPath(), accept)
				if accept != witness.Protobuf {
					p.open(name+" of a custom resource", client, custom, custom.WatchPath(), accept)
				}
				if watchList {
					p.open(name+" streaming list", client, objects, objects.Path()+streamingList, accept)
				}
			}
		}
		p.round("at first", b)
	})

	a.Kill()
	p.round("after a kill", b)
	check(t, a.Start(ctx))
	check(t, proxy.AwaitHealthy(ctx))
	p.round("after the restart", a)
	check(t, b.Freeze())
	p.round("after a freeze", a)
	wantMoves(t, proxy, 2*len(p.expect))
}

func TestCBORWatchOutlivesItsAPIServer(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 32, "CBOR")
	restartAll(t, cp, "--feature-gates=CBORServingAndStorage=true")
	a, b := cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	objects := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	events := witness.MustJournal(t, cp, b.Endpoint, witness.Events)
	p, client := newPanel(t, proxy, objects, events), proxy.HTTPClient(cp.Admin)
	var socket socketTwin
	harness.Steer(t, proxy, a, func() {
		socket = openSocketTwin(t, proxy, b, cp.Admin, objects.WatchPath(), witness.CBOR)
		p.open("from a version", client, objects, objects.WatchPath(), witness.CBOR)
		p.open("without a version", client, objects, objects.Path()+"?watch=true", witness.CBOR)
		p.open("of Events", client, events, events.WatchPath(), witness.CBOR)
		if harness.HasWatchList(t, a) {
			p.open("streaming list", client, objects, objects.Path()+streamingList, witness.CBOR)
		}
		p.round("at first", b)
	})
	a.Kill()
	p.round("after a kill", b)
	wantMoves(t, proxy, len(p.expect)+1)
	// An apiserver writes the keys of a CBOR map in any order.
	sorted := func(message []byte) []byte { return slices.Sorted(slices.Values(message)) }
	compareSockets(t, objects, "the-last", func(a, b []byte) bool { return slices.Equal(sorted(a), sorted(b)) }, socket)
}

func TestWatchMovesFromAnAPIServerThatGzipsToOneThatDoesNot(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 37, "compression of watches")
	a, b := cp.APIServers[0], cp.APIServers[1]
	needWatchList(t, a)
	check(t, b.Restart(t.Context(), "--feature-gates=WatchListCompression=false"))
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	for s, want := range map[*harness.APIServer]bool{a: true, b: false} {
		if direct := witness.MustWatch(t, s.HTTPClient(cp.Admin), s.URL()+journal.Path()+streamingList, witness.JSON); direct.Gzipped != want {
			t.Fatalf("without kproxy, %s gzips: %t, want %t", s.Name, direct.Gzipped, want)
		}
		proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
		var watch *witness.Watch
		harness.Steer(t, proxy, s, func() {
			watch = witness.MustWatch(t, proxy.HTTPClient(cp.Admin), proxy.URL()+journal.Path()+streamingList, witness.JSON)
		})
		if watch.Close(); watch.Gzipped != want {
			t.Fatalf("through kproxy, %s gzips: %t, want %t", s.Name, watch.Gzipped, want)
		}
	}
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	p := newPanel(t, proxy, journal)
	harness.Steer(t, proxy, a, func() {
		p.open("JSON", proxy.HTTPClient(cp.Admin), journal, journal.Path()+streamingList, witness.JSON)
		p.open("protobuf", proxy.HTTPClient(cp.Admin), journal, journal.Path()+streamingList, witness.Protobuf)
		p.round("at first", b)
	})
	a.Kill()
	p.round("after a kill", b)
	wantMoves(t, proxy, len(p.expect))
}
