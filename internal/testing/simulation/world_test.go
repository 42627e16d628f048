// The model backends never choose the post-quantum exchange, and kproxy's key for it would cost time in every handshake.
//go:debug tlsmlkem=0

package simulation

import (
	"net/http"
	"net/http/httptest"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube/watch"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
	"github.com/kproxy/kproxy/internal/testing/proxytest"
)

const (
	configMaps = "configmaps"
	secrets    = "secrets"
	events     = "events"
	widgets    = "widgets" // a custom resource
	gadgets    = "gadgets" // an extension server's

	// rejoin is long enough for a backend that has come back to pass its probes.
	rejoin = 2 * time.Second
)

var formats = map[string]watch.Format{"json": watch.JSON, "protobuf": watch.Protobuf, "cbor": watch.CBOR}

func TestMain(m *testing.M) {
	// A run makes much garbage and keeps little, so at the default pace collecting is a fifth of its time.
	debug.SetGCPercent(400)
	debug.SetMemoryLimit(768 << 20)
	m.Run()
}

// world is a proxy in front of one model cluster.
type world struct {
	*proxytest.Rig
	store *modelapi.Store
	nodes []*node
	// prefix is the cluster's path prefix.
	prefix string

	mu       sync.Mutex
	clients  map[string]*http.Client
	watchers []*watcher
	encoded  map[formatted][]byte
}

// node is a host on which one apiserver after another runs.
type node struct {
	*proxytest.Backend
	store  *modelapi.Store
	server atomic.Pointer[modelapi.Server]

	mu   sync.Mutex
	past []*modelapi.Server
}

// simulate runs test with backends that have yet to be started, and then checks what every watcher got.
func simulate(t *testing.T, backends int, test func(w *world)) {
	t.Helper()
	t.Parallel()
	proxytest.Run(t, func(r *proxytest.Rig) {
		w := &world{Rig: r, store: modelapi.NewStore(), clients: map[string]*http.Client{}, encoded: map[formatted][]byte{}}
		for range backends {
			n := &node{store: w.store}
			n.server.Store(modelapi.NewServer(w.store, modelapi.Behavior{}))
			serve := func(rw http.ResponseWriter, req *http.Request) {
				rw.Header().Set(nodeHeader, n.Address)
				n.model().ServeHTTP(rw, req)
			}
			n.Backend = r.Serving(serve)
			n.HandleProbes(serve)
			w.nodes = append(w.nodes, n)
		}
		defer func() {
			for _, c := range w.watchers {
				c.cancel()
			}
		}()
		test(w)
		for _, c := range w.watchers {
			c.check()
		}
	})
}

// started is simulate with the proxy running. Its cursor refresher is off, so backends see only what the test causes.
func started(t *testing.T, backends int, test func(w *world)) {
	t.Helper()
	simulate(t, backends, func(w *world) {
		w.Start()
		test(w)
	})
}

func (n *node) model() *modelapi.Server { return n.server.Load() }

func (n *node) runs() []*modelapi.Server {
	n.mu.Lock()
	defer n.mu.Unlock()
	return append(slices.Clone(n.past), n.model())
}

func (n *node) change(edit func(*modelapi.Behavior)) { n.model().Change(edit) }

// restart kills the apiserver, and starts one with empty caches.
func (n *node) restart(downtime time.Duration, b modelapi.Behavior) {
	n.Kill()
	time.Sleep(downtime)
	n.mu.Lock()
	n.past = append(n.past, n.server.Swap(modelapi.NewServer(n.store, b)))
	n.mu.Unlock()
	n.Restore()
}

func (n *node) intercept(handle http.HandlerFunc) {
	n.change(func(b *modelapi.Behavior) {
		b.Intercept = func(w http.ResponseWriter, r *http.Request) bool { handle(w, r); return true }
	})
}

func (n *node) stopIntercepting() { n.change(func(b *modelapi.Behavior) { b.Intercept = nil }) }

func (w *world) changeAll(edit func(*modelapi.Behavior)) {
	for _, n := range w.nodes {
		n.change(edit)
	}
}

func (w *world) others(n *node) []*node {
	return slices.DeleteFunc(slices.Clone(w.nodes), func(other *node) bool { return other == n })
}

// warm starts a backend's cache of a custom resource.
func (w *world) warm(n *node, resource string) {
	req := httptest.NewRequest(http.MethodGet, "https://direct/apis/example.com/v1/"+resource, nil)
	req.RequestURI = req.URL.Path
	req.Header.Set(callerHeader, modelapi.Anonymous)
	n.model().ServeHTTP(httptest.NewRecorder(), req)
	w.Sleep(100 * time.Millisecond)
}

// relaxHealth makes hours cheap to simulate.
func (w *world) relaxHealth() {
	h := &w.Cluster().Health
	h.Probe.Interval, h.SuspectAfter, h.DeadAfter = time.Minute, time.Minute, 2*time.Minute
}

// put writes ConfigMaps, and lets the news spread.
func (w *world) put(names ...string) { w.putIn(configMaps, names...) }

func (w *world) putIn(resource string, names ...string) {
	for _, name := range names {
		w.store.Put(resource, modelapi.Object{Name: name})
	}
	w.Sleep(0)
}

// audit returns the requests that any backend has had, oldest first.
func (w *world) audit() (all []modelapi.Request) {
	for _, n := range w.nodes {
		for _, s := range n.runs() {
			all = append(all, s.Requests()...)
		}
	}
	slices.SortStableFunc(all, func(a, b modelapi.Request) int { return a.At.Compare(b.At) })
	return all
}

// sideRequests are those that kproxy made to keep watches movable, and questions those with which it compared backends.
func (w *world) sideRequests() []modelapi.Request { return w.ownRequests(false) }
func (w *world) questions() []modelapi.Request    { return w.ownRequests(true) }

func (w *world) ownRequests(compare bool) []modelapi.Request {
	return slices.DeleteFunc(w.audit(), func(r modelapi.Request) bool {
		agent := r.Header.Get("User-Agent")
		return r.Method != http.MethodGet || !strings.HasPrefix(agent, "kproxy/") || strings.HasSuffix(agent, " freshness") != compare
	})
}

// counter sums the series of a metric whose labels hold all the given texts.
func (w *world) counter(name string, labels ...string) (sum int) {
	page := httptest.NewRecorder()
	w.Server.Inspect().Metrics().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		lacks := func(label string) bool { return !strings.Contains(line, label) }
		if strings.HasPrefix(line, name+"{") && !slices.ContainsFunc(labels, lacks) {
			n, err := strconv.Atoi(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]))
			w.Must(err)
			sum += n
		}
	}
	return sum
}

// eachSeed runs test once for each seed, as a subtest of that name. The race detector, being slow, gets fewer seeds.
func eachSeed(t *testing.T, count int, test func(t *testing.T, seed uint64)) {
	number := func(variable string, fallback int) int {
		text := os.Getenv(variable)
		if text == "" {
			return fallback
		}
		n, err := strconv.Atoi(text)
		if err != nil || n < 1 {
			t.Fatalf("%s is %q; set it to a positive number", variable, text)
		}
		return n
	}
	first := number("KPROXY_FIRST_SEED", 1)
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		count /= 6
	}
	for i := range number("KPROXY_SEEDS", count) {
		seed := first + i
		t.Run("seed="+strconv.Itoa(seed), func(sub *testing.T) {
			sub.Cleanup(func() {
				if sub.Failed() {
					sub.Logf("repeat with: KPROXY_FIRST_SEED=%d KPROXY_SEEDS=1 go test ./internal/testing/simulation -run %s -count 20", seed, t.Name())
				}
			})
			test(sub, uint64(seed))
		})
	}
}
