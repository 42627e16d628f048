package modelapi

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/backend/freshness"
	"github.com/kproxy/kproxy/internal/kube"
)

// Response headers by which a test learns what the server took a request for.
const (
	UserHeader = "Model-User"
	// StartHeader is the revision at which a watch's snapshot was taken, or after which its events begin.
	StartHeader = "Model-Start"
	// PodTrailer follows the body of a pod's answer.
	PodTrailer = "Model-Trailer"
)

// Anonymous is the user of a request without credentials. Otherwise the user is the bearer token itself,
// or X-Remote-User on a connection with a client certificate.
const Anonymous = "system:anonymous"

// Behavior is how a server acts. The zero value is a current apiserver in good health.
type Behavior struct {
	// NoStreamingLists is an apiserver without the WatchList feature.
	NoStreamingLists bool
	// IgnoresStreamingLists is Kubernetes 1.18. It takes a request for one as a plain watch, and only a change of a
	// resource takes that resource's cache forward.
	IgnoresStreamingLists bool
	// Compresses gzips a streaming list for a client that asks, as Kubernetes 1.37 does.
	Compresses bool
	// OldEtcd fails a watch that asks for a snapshot and bookmarks.
	OldEtcd bool
	// IgnoresVersion starts every watch from the present, as some extension servers do.
	IgnoresVersion bool
	// Versionless is one resource that is served in that way.
	Versionless string
	// Lacks is a resource that the server does not serve.
	Lacks string
	// History is how many changes of a resource the cache keeps. Default: 100.
	History int
	// Lag is how long a change takes to reach the cache.
	Lag time.Duration
	// Delay comes before each answer but a probe's. A write has run by then.
	Delay time.Duration
	// Piece, if set, gives the size of the next write of a watch, and a millisecond passes after each.
	Piece func() int
	// WatchLimit ends a watch that has no timeoutSeconds. Default: 40 minutes.
	WatchLimit time.Duration
	// IgnoresTimeout leaves timeoutSeconds to kproxy.
	IgnoresTimeout bool

	Unready bool
	// NoEtcd stops the caches, hangs reads and writes, and fails probes after 4 s.
	NoEtcd bool
	// Stuck is a resource whose cache gets no more changes.
	Stuck string
	// Failing answers every request but a probe with 500.
	Failing bool
	// Refusing turns requests away as an apiserver does while it shuts down.
	Refusing bool
	// GoAway retires the connection of each request.
	GoAway bool
	// Intercept sees each request but probes and reviews first, and reports whether it has answered.
	Intercept func(w http.ResponseWriter, r *http.Request) bool
}

func (b *Behavior) streamsLists() bool { return !b.NoStreamingLists && !b.IgnoresStreamingLists }

// Request is a line of the audit log.
type Request struct {
	At           time.Time
	Method, Path string
	Query        url.Values
	Header       http.Header
	User         string
}

// Server is one run of an apiserver, from its start to its exit.
type Server struct {
	store *Store

	// Take mu before the store's.
	mu       sync.Mutex
	behavior Behavior
	started  uint64    // the store's revision then
	lostEtcd time.Time // while NoEtcd
	stuck    time.Time // while Stuck
	caches   map[string]*cache
	requests []Request
	tooOld   []string // the User-Agent of each watch that got 410
	watches  int
	endings  int // calls of EndWatches
	logEnds  []context.CancelFunc
	waiting  int
	peak     int
}

// NewServer starts a run. The caller serves it over TLS, asking for client certificates.
func NewServer(store *Store, b Behavior) *Server {
	return &Server{store: store, behavior: b, started: store.Revision(), caches: map[string]*cache{}}
}

// Change alters the behavior, also towards open watches.
func (s *Server) Change(change func(*Behavior)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	had := s.behavior
	if change(&s.behavior); !had.NoEtcd {
		s.lostEtcd = time.Now()
	}
	if had.Stuck == "" {
		s.stuck = time.Now()
	}
	s.store.announce()
}

// EndWatches ends the open watches cleanly, as the rebuilding of a cache does.
func (s *Server) EndWatches() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endings++
	s.store.announce()
}

// Requests returns all that have come, but for probes and reviews.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// FoundTooOld reports whether it has answered the version of a watch with that User-Agent with 410.
func (s *Server) FoundTooOld(agent string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.tooOld, agent)
}

// Watches is the number that are open.
func (s *Server) Watches() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.watches
}

// PeakWaiting is the most requests that have been in their Delay at once.
func (s *Server) PeakWaiting() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peak
}

func (s *Server) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// ServeHTTP implements http.Handler.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var b Behavior
	s.locked(func() { b = s.behavior })
	if r.URL.Path == "/readyz" {
		if b.Unready || b.NoEtcd && pause(r, 4*time.Second) {
			http.Error(w, "[-]etcd failed", http.StatusInternalServerError)
		}
		return
	}
	if r.URL.Path == freshness.StoreQuestion && r.ProtoMajor == 1 {
		if s.awaitEtcd(r) {
			refuse(w, http.StatusNotFound, "no such lease")
		}
		return
	}
	user := userOf(r)
	if strings.HasSuffix(r.URL.Path, "/selfsubjectreviews") {
		if s.store.refusal(user) == http.StatusUnauthorized {
			refuse(w, http.StatusUnauthorized, "refused")
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, `{"kind":"SelfSubjectReview","status":{"userInfo":{"username":%q}}}`, user)
		return
	}
	s.locked(func() {
		s.requests = append(s.requests, Request{time.Now(), r.Method, r.URL.Path, r.URL.Query(), r.Header, user})
	})
	refusal := s.store.refusal(user)
	if user == "" {
		refusal = http.StatusUnauthorized
	}
	if w.Header().Set(UserHeader, user); b.GoAway || user == Anonymous || refusal == http.StatusUnauthorized {
		w.Header().Set("Connection", "close")
	}
	switch {
	case b.Intercept != nil && b.Intercept(w, r):
	case b.Refusing:
		refuse(w, http.StatusServiceUnavailable, "apiserver is shutting down")
	case b.Failing:
		refuse(w, http.StatusInternalServerError, "failing")
	case refusal != 0:
		refuse(w, refusal, "refused")
	case b.Lacks != "" && strings.Contains(r.URL.Path, "/"+b.Lacks):
		http.NotFound(w, r)
	case strings.HasSuffix(r.URL.Path, "/exec"):
		s.serveExec(w, r, &b)
	case r.Method == http.MethodPost || r.Method == http.MethodPut:
		s.serveWrite(w, r, &b)
	case s.delay(r, b.Delay):
		s.serveRead(w, r, &b)
	}
}

// userOf is empty for a request that fails authentication.
func userOf(r *http.Request) string {
	token, hasToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	switch certified := len(r.TLS.PeerCertificates) > 0; {
	case certified && r.Header.Get("X-Remote-User") != "":
		return r.Header.Get("X-Remote-User")
	case certified && r.Header.Get("Impersonate-User") != "":
		return r.Header.Get("Impersonate-User")
	case certified && strings.HasSuffix(r.URL.Path, "/subjectaccessreviews"):
		return "kproxy"
	case hasToken:
		return token
	case certified:
		return ""
	}
	return Anonymous
}

func (s *Server) delay(r *http.Request, d time.Duration) bool {
	s.locked(func() { s.waiting++; s.peak = max(s.peak, s.waiting) })
	defer s.locked(func() { s.waiting-- })
	return d == 0 || pause(r, d)
}

// serveWrite answers the query's slowMillis later than other requests, as after a slow commit.
func (s *Server) serveWrite(w http.ResponseWriter, r *http.Request, b *Behavior) {
	body, err := io.ReadAll(r.Body)
	switch {
	case err != nil:
	case b.NoEtcd:
		pause(r, 10600*time.Millisecond)
		refuse(w, http.StatusInternalServerError, "etcdserver: request timed out")
	default:
		s.store.countRun(string(body))
		slow, _ := strconv.Atoi(r.URL.Query().Get("slowMillis"))
		s.delay(r, b.Delay+time.Duration(slow)*time.Millisecond)
		w.WriteHeader(http.StatusCreated)
	}
}

// serveExec counts a run of the query's command, as for a write, and then echoes until the client's end.
func (s *Server) serveExec(w http.ResponseWriter, r *http.Request, b *Behavior) {
	s.store.countRun(r.URL.Query().Get("command"))
	s.delay(r, b.Delay)
	conn, in, err := http.NewResponseController(w).Hijack()
	if err != nil {
		refuse(w, http.StatusBadRequest, "exec needs an upgrade")
		return
	}
	defer conn.Close()
	fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
	_, _ = io.Copy(conn, in)
}

func (s *Server) serveRead(w http.ResponseWriter, r *http.Request, b *Behavior) {
	info, err := kube.Classify(r.Method, r.RequestURI)
	switch {
	case err != nil:
		refuse(w, http.StatusBadRequest, err.Error())
	case info.IsWatch() && r.Header.Get("Upgrade") != "":
		s.serveSocketWatch(w, r, &info, b)
	case info.IsWatch():
		s.serveWatch(w, r, &info, b)
	case info.Subresource == "log":
		s.serveLog(w, r, &info, b)
	case info.Subresource == "proxy":
		servePod(w, r)
	case r.URL.Query().Get("resourceVersionMatch") != "", r.URL.Query().Get("resourceVersion") == "0":
		version, _ := strconv.ParseUint(r.URL.Query().Get("resourceVersion"), 10, 64)
		if !s.awaitCache(r, &info, version) {
			refuse(w, http.StatusGatewayTimeout, "too large resource version")
			return
		}
		fmt.Fprintf(w, `{"kind":"List","metadata":{"resourceVersion":"%d"},"items":[]}`, max(version, s.look(&info).newest))
	case !s.awaitEtcd(r):
		refuse(w, http.StatusGatewayTimeout, "timeout")
	default:
		// A consistent read brings the cache up to date.
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"kind":"List","metadata":{"resourceVersion":"%d"},"items":[]}`, s.catchUp(&info))
	}
}

func (s *Server) hasEtcd() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.behavior.NoEtcd
}

// awaitEtcd reports whether the server has etcd within a request's minute.
func (s *Server) awaitEtcd(r *http.Request) bool {
	for timeout := time.After(time.Minute); ; {
		changed := s.store.view().changed
		if s.hasEtcd() {
			return true
		}
		select {
		case <-changed:
		case <-timeout:
			return false
		case <-r.Context().Done():
			return false
		}
	}
}

// servePod is a pod's web server, which uses parts of HTTP that the apiserver does not: it sends an interim
// response, and then a redirect to the same path with a slash, with PodTrailer after its body.
func servePod(w http.ResponseWriter, r *http.Request) {
	w.WriteHeader(http.StatusEarlyHints)
	w.Header().Set("Location", r.URL.Path+"/")
	w.Header().Set("Trailer", PodTrailer)
	w.WriteHeader(http.StatusFound)
	fmt.Fprint(w, "moved")
	if http.NewResponseController(w).Flush() == nil {
		w.Header().Set(PodTrailer, "whole")
	}
}

func refuse(w http.ResponseWriter, status int, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(kube.Status(status, message, 0))
}

// pause reports whether the request is still wanted after d.
func pause(r *http.Request, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-r.Context().Done():
		return false
	}
}
