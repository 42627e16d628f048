package simulation

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

// cutBeforeHead stands in for a status. In HTTP/1.1, the reset of a log that has had no line yet can overtake its head.
const cutBeforeHead = -1

// follower is a client that follows a pod's log.
type follower struct {
	world  *world
	pod    *modelapi.Pod
	agent  string
	query  url.Values
	cancel context.CancelFunc
	// openings came between its request and its 200. A direct stream could have begun at any of them.
	openings []int
	waited   time.Duration // for that 200
	// reading is held to pause the reader.
	reading chan struct{}

	mu    sync.Mutex
	body  []byte
	ended bool
	err   error // nil after a clean end
}

// follow returns once the log has begun, or nil with the status of a refusal. The caller must cancel it.
func (w *world) follow(caller ask, name string, pod *modelapi.Pod, options string) (f *follower, status int) {
	ctx, cancel := context.WithCancel(context.Background())
	f = &follower{world: w, pod: pod, cancel: cancel, reading: make(chan struct{}, 1), agent: fmt.Sprint(caller.program, name, "?", options)}
	f.query, _ = url.ParseQuery("follow=true&" + options)
	caller.program = f.agent
	earlier, asked := len(pod.Openings(f.agent)), time.Now()
	resp, err := w.send(ctx, &caller, http.MethodGet, podsPath+"/"+name+"/log?"+f.query.Encode(), "") //nolint:bodyclose // the context closes it
	if err != nil {
		cancel()
		if errors.Is(err, io.EOF) {
			return nil, cutBeforeHead
		}
		return nil, 0
	}
	if resp.StatusCode != http.StatusOK {
		cancel()
		return nil, resp.StatusCode
	}
	f.openings, f.waited = pod.Openings(f.agent)[earlier:], time.Since(asked)
	go f.read(ctx, resp.Body)
	return f, http.StatusOK
}

func (f *follower) read(ctx context.Context, body io.Reader) {
	buf := make([]byte, 16*kib)
	for {
		n, err := body.Read(buf)
		f.mu.Lock()
		f.body, f.ended = append(f.body, buf[:n]...), err != nil
		if !errors.Is(err, io.EOF) {
			f.err = err
		}
		f.mu.Unlock()
		if err != nil {
			return
		}
		select {
		case f.reading <- struct{}{}:
			<-f.reading
		case <-ctx.Done():
			return
		}
	}
}

// pause stops the reader after its next read.
func (f *follower) pause() (resume func()) {
	f.reading <- struct{}{}
	return func() { <-f.reading }
}

// fate is how a log stands, compared with a direct stream.
type fate string

const (
	// caughtUp has all that there is so far, and lagging a part of that.
	caughtUp fate = "caught up"
	lagging  fate = "lagging"
	// whole has ended cleanly, with everything.
	whole fate = "whole"
	reset fate = "reset"
	// wrong has a gap, a repeat, other bytes or a false clean end.
	wrong fate = "wrong"
)

// fate is the oracle.
func (f *follower) fate() (best fate, detail string) {
	best = wrong
	for _, opening := range f.openings {
		if got, why := f.fateFrom(opening); best == wrong || best == lagging && got != wrong {
			best, detail = got, why
		}
	}
	return best, detail
}

func (f *follower) fateFrom(opening int) (fate, string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	want, ended := f.pod.Direct(opening, f.query)
	same := 0
	for same < min(len(want), len(f.body)) && want[same] == f.body[same] {
		same++
	}
	detail := fmt.Sprintf("%s has %d of %d bytes (%v); from byte %d on it has %.80q, and a direct stream %.80q",
		f.agent, len(f.body), len(want), f.err, same, f.body[same:], want[same:])
	switch all := bytes.Equal(want, f.body); {
	case same < len(f.body), f.ended && f.err == nil && (!all || !ended):
		return wrong, detail
	case f.err != nil:
		return reset, detail
	case f.ended:
		return whole, detail
	case all && !ended:
		return caughtUp, detail
	}
	return lagging, detail
}

func (f *follower) want(want fate) {
	f.world.Helper()
	if got, detail := f.fate(); got != want {
		f.world.Errorf("the log is %s, want %s: %s", got, want, detail)
	}
}

func (f *follower) stream() (found inspect.Stream) {
	f.world.Server.Inspect().EachStream(func(s inspect.Stream) bool {
		if s.UserAgent == f.agent {
			found = s
		}
		return found.ID == 0
	})
	return found
}

// node is the backend that serves the log.
func (f *follower) node() *node {
	f.world.Helper()
	address := f.stream().Backend
	for _, n := range f.world.nodes {
		if n.Address == address {
			return n
		}
	}
	_, detail := f.fate()
	f.world.Fatalf("no backend serves the log: %s", detail)
	return nil
}
