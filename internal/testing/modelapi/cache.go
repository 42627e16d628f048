package modelapi

import (
	"net/http"
	"strings"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
)

// cacheStartup is how long the cache of a custom resource refuses watches after its first request.
const cacheStartup = 100 * time.Millisecond

// cache is one server's watch cache of one resource. Its content is a window on the store's log.
type cache struct {
	start uint64
	ready time.Time
	// pushed is the revision of the latest consistent read. Nothing else takes the cache of a quiet resource forward.
	pushed uint64
}

// uncached resources are watched in etcd itself. They have all history since the last compaction, and no bookmarks.
func uncached(resource string) bool { return resource == "events" }

func (s *Server) cacheLocked(info *kube.Request) *cache {
	c := s.caches[info.Resource]
	if c == nil {
		c = &cache{start: s.started}
		if strings.Contains(info.Group, ".") && !strings.HasSuffix(info.Group, ".k8s.io") {
			c.start, c.ready = s.store.Revision(), time.Now().Add(cacheStartup)
		}
		s.caches[info.Resource] = c
	}
	return c
}

func (s *Server) catchUp(info *kube.Request) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.cacheLocked(info)
	if s.behavior.Stuck != info.Resource && !s.behavior.IgnoresStreamingLists {
		c.pushed = s.store.Revision()
		s.store.announce()
	}
	return s.store.Revision()
}

// awaitCache reports whether the cache gets to version within the three seconds for which an apiserver waits.
func (s *Server) awaitCache(r *http.Request, info *kube.Request, version uint64) bool {
	var asksForProgress bool
	s.locked(func() { asksForProgress = !s.behavior.IgnoresStreamingLists })
	for timeout := time.After(3 * time.Second); ; {
		v := s.look(info)
		if v.newest >= version || asksForProgress && len(v.log) > 0 && v.log[len(v.log)-1].revision >= version {
			return true
		}
		select {
		case <-v.changed:
		case <-v.next:
		case <-timeout:
			return false
		case <-r.Context().Done():
			return false
		}
	}
}

// cacheView is a cache at one moment.
type cacheView struct {
	// log is the start of the store's log, as far as the cache has got.
	log []change
	// A watch can start from oldest. Bookmarks carry newest.
	oldest, newest uint64
	ready          bool
	endings        int
	// changed and next tell when to look again. next is nil unless a change is on its way.
	changed <-chan struct{}
	next    <-chan time.Time
}

func (s *Server) look(info *kube.Request) cacheView {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, b, store := s.cacheLocked(info), &s.behavior, s.store.view()
	v := cacheView{
		log: store.log, oldest: c.start, newest: max(c.start, c.pushed),
		ready: !time.Now().Before(c.ready), endings: s.endings, changed: store.changed,
	}
	horizon := time.Now()
	if b.NoEtcd {
		horizon = s.lostEtcd.Add(-1)
	}
	stuck := b.Stuck == info.Resource
	if stuck && !s.stuck.After(horizon) {
		horizon = s.stuck.Add(-1)
	}
	for len(v.log) > 0 {
		last := v.log[len(v.log)-1]
		wait := last.at.Add(b.Lag).Sub(horizon)
		if wait <= 0 || last.revision <= v.newest {
			break
		}
		if v.log = v.log[:len(v.log)-1]; !b.NoEtcd && !stuck {
			v.next = time.After(wait)
		}
	}
	if uncached(info.Resource) {
		v.oldest = store.compacted
	}
	room := b.History
	if room == 0 {
		room = 100
	}
	for i := len(v.log) - 1; i >= 0 && room >= 0; i-- {
		if change := &v.log[i]; change.resource == info.Resource {
			v.newest = max(v.newest, change.revision)
			if room--; room < 0 && !uncached(info.Resource) {
				v.oldest = max(v.oldest, change.revision)
			}
		}
	}
	return v
}
