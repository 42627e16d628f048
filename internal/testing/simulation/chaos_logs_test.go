package simulation

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

// followLogs has a container talk throughout the storm, and clients follow it on the backends that are to fail. No log may
// ever differ from a direct stream. One that has once had a position must also last, unless the pod itself takes that away.
func (s *storm) followLogs(d *dice) {
	const name = "talker"
	pod, fickle, orderly := s.store.AddPod(name, realKubelet), d.oneIn(3), d.oneIn(3)
	choices := []string{
		"", "", "timestamps=true", "tailLines=0", "tailLines=3", "limitBytes=900", "limitBytes=900&timestamps=true", "sinceSeconds=1&timestamps=true",
		"sinceSeconds=1", "sinceSeconds=2",
	}
	var mu sync.Mutex
	var all []*follower
	var opening sync.WaitGroup
	for serial := 0; s.goesOn(d, 300*time.Millisecond); serial++ {
		pod.Write(chatter(d, serial, orderly)...)
		switch {
		case d.oneIn(8):
			caller := pick(d, s.callers...)
			caller.program = fmt.Sprint(near(1+d.below(2)), serial)
			options := pick(d, choices...)
			opening.Go(func() {
				f, status := s.follow(caller, name, pod, options)
				mu.Lock()
				defer mu.Unlock()
				if f != nil {
					all = append(all, f)
				} else if status != http.StatusInternalServerError && status != cutBeforeHead {
					s.Errorf("promise 1: a log got status %d", status)
				}
			})
		case fickle && d.oneIn(12):
			pick(d, pod.Rotate, pod.Rotate, pod.Restart)()
		}
	}
	opening.Wait()
	s.calls.Go(func() { s.judgeLogs(pod, all, fickle, orderly) })
}

func (s *storm) judgeLogs(pod *modelapi.Pod, all []*follower, fickle, orderly bool) {
	lagging := func() bool {
		for _, f := range all {
			if got, _ := f.fate(); got == lagging {
				return true
			}
		}
		return false
	}
	pod.Write(modelapi.Entry{At: time.Now(), Text: "after the storm\n"})
	for due := time.Now().Add(s.allow(logMove)); lagging() && time.Now().Before(due); {
		time.Sleep(soon)
	}
	for _, f := range all {
		got, detail := f.fate()
		// A tail may begin amid equal lines, and a line that comes late may be older than a sinceSeconds.
		excused := fickle || f.lines() < 2 || f.query.Has("sinceSeconds") && !orderly || f.query.Has("tailLines") && (f.lines() < 40 || f.missedItsStart())
		if got != caughtUp && got != whole && (got != reset || !excused) {
			s.Errorf("promise 3: a log is %s: %s", got, detail)
		}
		f.cancel()
	}
}

// missedItsStart reports whether the last request for a tail began later than the one before, in a way that cannot stand in for that:
// within a line, or after a line for which the first may have waited.
func (f *follower) missedItsStart() bool {
	n := len(f.openings)
	if n < 2 {
		return false
	}
	plain, _ := f.pod.Direct(f.openings[n-2], f.query)
	later, _ := f.pod.Direct(f.openings[n-1], f.query)
	skipped := len(plain) - len(later)
	return skipped > 0 && (plain[skipped-1] != '\n' || f.query.Get("tailLines") == "0" && f.waited >= 500*time.Millisecond)
}

func (f *follower) lines() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return strings.Count(string(f.body), "\n")
}

// chatter is up to four entries, which mostly share a stamp and often their text.
func chatter(d *dice, serial int, orderly bool) (entries []modelapi.Entry) {
	for range 1 + d.below(4) {
		e := modelapi.Entry{At: time.Now(), Text: pick(d, "same\n", "same\n", "\n", fmt.Sprintln("line", serial))}
		if !orderly {
			e.At = e.At.Add(-pick(d, 0, 0, 0, d.upTo(time.Millisecond)))
			e.Text = pick(d, e.Text, e.Text, e.Text, "a piece ", containerStamp+"own\n", strings.Repeat("x", 500))
		}
		entries = append(entries, e)
	}
	return entries
}
