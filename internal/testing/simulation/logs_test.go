package simulation

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testing/modelapi"
)

// A kubelet's ways with the timestamps option.
const (
	realKubelet    = modelapi.StampLayout
	ignoresStamps  = ""
	shortStamps    = "2006-01-02T15:04:05.999Z07:00 "
	foreignStamps  = "[Jan 2 15:04:05] "
	containerStamp = "1999-01-01T00:00:00.123456789Z "

	// logMove is long enough for a log to leave a frozen backend, or to be given up.
	logMove = 15 * time.Second
)

// talker is a world with one pod.
type talker struct {
	*world
	pod  *modelapi.Pod
	said int
	all  []*follower
}

func withPod(t *testing.T, layout string, test func(w *talker)) {
	t.Helper()
	started(t, 3, func(world *world) {
		w := &talker{world: world, pod: world.store.AddPod("talker", layout)}
		defer func() {
			for _, f := range w.all {
				f.cancel()
			}
		}()
		test(w)
	})
}

func (w *talker) followAs(caller ask, options string) *follower {
	w.Helper()
	f, status := w.follow(caller, "talker", w.pod, options)
	if f == nil {
		w.Fatalf("the log got status %d", status)
	}
	w.all = append(w.all, f)
	w.Sleep(soon)
	return f
}

func (w *talker) logs(options string) *follower { return w.followAs(ask{}, options) }

// write gives all texts one stamp.
func (w *talker) write(texts ...string) {
	entries := make([]modelapi.Entry, len(texts))
	for i, text := range texts {
		entries[i] = modelapi.Entry{At: time.Now(), Text: text}
	}
	w.pod.Write(entries...)
	w.Sleep(time.Millisecond)
}

// say writes lines that are all different, a millisecond apart.
func (w *talker) say(lines int) {
	for range lines {
		w.said++
		w.write(fmt.Sprintln("line", w.said))
	}
}

// awkward writes whatever makes a position hard to find, and leaves a line unfinished.
func (w *talker) awkward() {
	w.say(2)
	w.write("same\n", "same\n", "same\n", "\n")
	w.write(strings.Repeat("x", 16*kib), strings.Repeat("y", 16*kib), "z\n")
	w.write(containerStamp+"its own stamp\n", "20\n")
	w.pod.Write(modelapi.Entry{At: time.Now().Add(-2 * time.Millisecond), Stderr: true, Text: "late\n"})
	w.write("same\n", "same\n", "unfinished ")
}

func (w *talker) logRequests() (n int) {
	for _, r := range w.audit() {
		if strings.HasSuffix(r.Path, "/log") {
			n++
		}
	}
	return n
}

var logFaults = map[string]func(*node){
	"killed": (*node).Kill, "frozen": (*node).Freeze, "drained": func(n *node) { n.SetDrained(true) }, "without etcd": loseEtcd,
	"stopping": func(n *node) { beginShutdown(n); n.model().EndLogs() },
}

func TestALogGoesOnExactlyOnAnotherBackend(t *testing.T) {
	// The simulated clock starts at the turn of 2000.
	options := []string{
		"", "timestamps=true", "tailLines=5", "tailLines=0", "sinceSeconds=2", "sinceTime=2000-01-01T00:00:03Z", "stream=All",
		"limitBytes=150000", "limitBytes=150000&timestamps=true", "stream=Stdout&timestamps=true", "tailLines=3&sinceSeconds=60&timestamps=true",
	}
	for name, fault := range logFaults {
		for i, options := range options {
			if name != "killed" && i%3 != len(name)%3 {
				continue // The options matter to the search, which is the same after every fault.
			}
			t.Run(name+"/"+options, func(t *testing.T) {
				withPod(t, realKubelet, func(w *talker) {
					w.say(3)
					w.Sleep(5 * time.Second)
					w.awkward()
					f := w.followAs(ask{protocol: []string{h2, h1}[i%2]}, options)
					w.say(1)
					w.Sleep(time.Second)
					w.awkward()
					w.Sleep(soon)
					f.want(caughtUp)
					from := f.node()
					fault(from)
					w.write("and finished\n", "same\n")
					w.awkward()
					w.Sleep(logMove)
					f.want(caughtUp)
					if s := f.stream(); f.node() == from || s.Moves != 1 || !s.Resumable {
						w.Errorf("the stream is %+v", s)
					}
					w.awkward()
					w.awkward()
					w.pod.Stop()
					w.Sleep(soon)
					f.want(whole)
					if logs, watches := w.counter("kproxy_log_moves_total"), w.counter("kproxy_watch_moves_total")+w.counter("kproxy_watch_events_total"); logs != 1 || watches != 0 {
						w.Errorf("the metrics count %d for logs and %d for watches", logs, watches)
					}
				})
			})
		}
	}
}

// Each case has the log's backend fail at an awkward moment. One that is killed must give the stated fate. One that is drained must never cost the log.
func TestALogThatCannotBeProvedFailsVisiblyOrStays(t *testing.T) {
	nothing := func(*talker) {}
	lines := func(w *talker) { w.say(3) }
	equal := func(w *talker) { w.write("same\n", "same\n", "same\n") }
	for name, c := range map[string]struct {
		layout, options string
		// before comes before the log is opened, then after that, and unseen while its backend is frozen.
		before, then, unseen func(*talker)
		killed               fate
	}{
		"no line yet":                    {realKubelet, "", nothing, nothing, lines, reset},
		"no line since the tail":         {realKubelet, "tailLines=0", lines, nothing, lines, reset},
		"one line of a tail":             {realKubelet, "tailLines=1", lines, nothing, nothing, caughtUp},
		"one line of a tail, and more":   {realKubelet, "tailLines=1", lines, nothing, lines, caughtUp},
		"a tail amid equal lines":        {realKubelet, "tailLines=2", equal, nothing, lines, reset},
		"all equal lines":                {realKubelet, "", equal, nothing, equal, caughtUp},
		"rotated long ago":               {realKubelet, "", lines, func(w *talker) { w.pod.Rotate(); w.say(2) }, lines, caughtUp},
		"rotated, and quiet":             {realKubelet, "", lines, func(w *talker) { w.pod.Rotate() }, nothing, reset},
		"rotated unseen":                 {realKubelet, "", lines, nothing, func(w *talker) { w.say(1); w.pod.Rotate(); w.say(1) }, reset},
		"restarted unseen":               {realKubelet, "", lines, nothing, func(w *talker) { w.say(1); w.pod.Restart(); w.said = 0; w.say(9) }, whole},
		"restarted unseen, and quiet":    {realKubelet, "", lines, nothing, func(w *talker) { w.say(1); w.pod.Restart() }, whole},
		"restarted twice":                {realKubelet, "", lines, nothing, func(w *talker) { w.pod.Restart(); w.say(1); w.pod.Restart(); w.say(1) }, reset},
		"stopped unseen":                 {realKubelet, "", lines, nothing, func(w *talker) { w.say(1); w.pod.Stop() }, whole},
		"replaced":                       {realKubelet, "", lines, nothing, (*talker).replace, reset},
		"far behind":                     {realKubelet, "", lines, nothing, func(w *talker) { w.write(strings.SplitAfter(strings.Repeat("more\n", 3000), "\n")[:3000]...) }, caughtUp},
		"clock set back":                 {realKubelet, "", lines, nothing, (*talker).goBack, caughtUp},
		"one stream":                     {realKubelet, "stream=Stdout", (*talker).awkward, nothing, lines, reset},
		"stamps ignored":                 {ignoresStamps, "", lines, (*talker).awkward, lines, reset},
		"stamps ignored, with a since":   {ignoresStamps, "sinceSeconds=9", nothing, func(w *talker) { w.say(1); w.Sleep(soon); w.awkward() }, lines, reset},
		"stamps ignored, and imitated":   {ignoresStamps, "", func(w *talker) { w.write(containerStamp + "a\n") }, (*talker).awkward, lines, reset},
		"stamps ignored, imitated later": {ignoresStamps, "tailLines=0", lines, func(w *talker) { w.write(containerStamp + "a\n") }, lines, reset},
		"stamps ignored, and half a one": {ignoresStamps, "", func(w *talker) { w.write("2000-") }, nothing, lines, reset},
		"short stamps":                   {shortStamps, "", lines, (*talker).awkward, lines, caughtUp},
		"foreign stamps":                 {foreignStamps, "", lines, (*talker).awkward, lines, reset},
		"a since amid pieces":            {realKubelet, "sinceTime=2000-01-01T00:00:01Z", (*talker).straddle, lines, lines, reset},
		"a since that is to come":        {realKubelet, "sinceTime=2000-01-01T00:00:09Z", lines, (*talker).straddleLive, lines, reset},
		"a since that has come since":    {realKubelet, "sinceTime=2000-01-01T00:00:09Z", lines, func(w *talker) { w.Sleep(time.Minute); w.say(2) }, lines, caughtUp},
	} {
		for _, how := range []string{"killed", "drained"} {
			t.Run(name+"/"+how, func(t *testing.T) {
				withPod(t, c.layout, func(w *talker) {
					c.before(w)
					f := w.logs(c.options)
					c.then(w)
					w.Sleep(soon)
					f.want(caughtUp)
					from := f.node()
					if how == "killed" {
						from.Freeze()
						c.unseen(w)
						from.Kill()
						w.Sleep(logMove)
						f.want(c.killed)
						return
					}
					from.SetDrained(true)
					w.Sleep(2 * time.Minute)
					w.say(1)
					w.Sleep(logMove)
					f.want(caughtUp)
					if n := w.logRequests(); n > 20 {
						w.Errorf("it took %d requests", n)
					}
				})
			})
		}
	}
}

// replace starts another pod of the same name, which says the same and more.
func (w *talker) replace() {
	w.pod, w.said = w.store.AddPod("talker", realKubelet), 0
	w.say(9)
}

func (w *talker) goBack() {
	w.pod.Write(modelapi.Entry{At: time.Now().Add(-time.Hour), Text: "an hour ago\n"})
}

// straddle has pieces on both sides of the clock's first second, so that a kubelet leaves one line bare and stamps the middle of another.
func (w *talker) straddle() {
	w.Sleep(2 * time.Second)
	edge := time.Date(2000, 1, 1, 0, 0, 1, 0, time.UTC)
	w.pod.Write(
		modelapi.Entry{At: edge.Add(-2), Text: "dropped "}, modelapi.Entry{At: edge, Text: "bare\n"}, modelapi.Entry{At: edge.Add(1), Text: "begun "},
		modelapi.Entry{At: edge.Add(-1), Stderr: true, Text: "dropped\n"}, modelapi.Entry{At: edge.Add(2), Text: "and stamped again\n"},
	)
}

// straddleLive does that around the ninth second, and only after a first line has been passed on.
func (w *talker) straddleLive() {
	edge := time.Date(2000, 1, 1, 0, 0, 9, 0, time.UTC)
	w.Sleep(time.Until(edge))
	w.say(1)
	w.Sleep(soon)
	w.pod.Write(
		modelapi.Entry{At: time.Now(), Text: "begun "},
		modelapi.Entry{At: edge.Add(-1), Stderr: true, Text: "dropped\n"}, modelapi.Entry{At: time.Now(), Text: "and stamped again\n"},
	)
}

func TestALogEndsAsItWouldDirectly(t *testing.T) {
	for name, c := range map[string]struct {
		options       string
		before, after func(*talker)
	}{
		"stopped":          {"", func(w *talker) { w.say(2) }, func(w *talker) { w.pod.Stop() }},
		"stopped and mute": {"", func(*talker) {}, func(w *talker) { w.pod.Stop() }},
		"long stopped":     {"tailLines=1", func(w *talker) { w.say(2); w.pod.Stop() }, func(*talker) {}},
		"restarted":        {"", func(w *talker) { w.say(2) }, func(w *talker) { w.pod.Restart(); w.say(2) }},
		"replaced":         {"", func(w *talker) { w.say(2) }, (*talker).replace},
		"previous":         {"previous=true", func(w *talker) { w.awkward(); w.pod.Restart(); w.say(1) }, func(*talker) {}},
		"a small limit":    {"limitBytes=9", func(w *talker) { w.say(2) }, func(*talker) {}},
		"a limit, just":    {"limitBytes=14", func(w *talker) { w.say(1) }, func(w *talker) { w.say(1) }},
		"an error":         {"", func(w *talker) { w.say(2) }, func(w *talker) { w.pod.Fail("failed to read log file") }},
		"an error in line": {"", (*talker).awkward, func(w *talker) { w.pod.Fail("failed to read log file") }},
		"only an error":    {"", func(w *talker) { w.pod.Fail("unable to retrieve container logs") }, func(*talker) {}},
	} {
		t.Run(name, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				c.before(w)
				f := w.logs(c.options)
				c.after(w)
				w.Sleep(soon)
				f.want(whole)
				if moves := w.counter("kproxy_log_moves_total"); moves != 0 {
					w.Errorf("%d moves are counted", moves)
				}
			})
		})
	}
}

func TestAnEndThatIsNotTheLogsIsNeverPassedOn(t *testing.T) {
	t.Run("from a backend that seems well", func(t *testing.T) {
		withPod(t, realKubelet, func(w *talker) {
			w.say(2)
			f := w.logs("")
			for range 2 * len(w.nodes) {
				f.node().model().EndLogs()
				w.Sleep(time.Minute)
			}
			w.say(1)
			f.want(caughtUp)
		})
	})
	t.Run("from one that stops, when the log cannot move", func(t *testing.T) {
		withPod(t, ignoresStamps, func(w *talker) {
			w.say(2)
			f := w.logs("")
			beginShutdown(f.node())
			w.Sleep(rejoin)
			f.node().model().EndLogs()
			w.Sleep(soon)
			f.want(reset)
		})
	})
	t.Run("from one that has only just sent GOAWAY", func(t *testing.T) {
		withPod(t, ignoresStamps, func(w *talker) {
			w.say(2)
			w.logs("tailLines=1") // It proves the token, so that the next two share a connection.
			f := w.logs("")
			from := f.node()
			from.change(func(b *modelapi.Behavior) { b.GoAway = true })
			w.logs("tailLines=0")
			beginShutdown(from)
			from.model().EndLogs()
			w.Sleep(logMove)
			f.want(reset)
		})
	})
	t.Run("from kproxy", func(t *testing.T) {
		withPod(t, realKubelet, func(w *talker) {
			w.say(2)
			f := w.logs("")
			w.Must(w.Server.Inspect().EndStream(f.stream().ID))
			w.Sleep(soon)
			f.want(reset)
		})
	})
}

func TestALineThatMayBeOlderThanSinceSecondsResetsAMovedLog(t *testing.T) {
	withPod(t, realKubelet, func(w *talker) {
		w.say(2)
		f := w.logs("sinceSeconds=60&timestamps=true")
		f.node().Kill()
		w.Sleep(time.Second)
		f.want(caughtUp)
		w.goBack()
		w.Sleep(soon)
		f.want(reset)
	})
}

func TestALogKeepsFlowingWhileNoOtherBackendTakesIt(t *testing.T) {
	for name, answer := range map[string]http.HandlerFunc{
		"500":     func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) },
		"403":     func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) },
		"404":     http.NotFound,
		"nothing": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				w.say(2)
				f := w.logs("")
				from := f.node()
				for _, n := range w.others(from) {
					n.intercept(answer)
				}
				loseEtcd(from)
				for range 20 {
					w.say(1)
					w.Sleep(3 * time.Second)
					f.want(caughtUp)
				}
				for _, n := range w.others(from) {
					n.stopIntercepting()
				}
				w.Sleep(time.Minute)
				if f.want(caughtUp); f.node() == from {
					w.Error("the log has not moved once it could")
				}
			})
		})
	}
}

func TestAPausedLogIsNeverCutAndHoldsLittle(t *testing.T) {
	withPod(t, realKubelet, func(w *talker) {
		w.say(2)
		f := w.logs("")
		resume := f.pause()
		for range 100 {
			w.write(strings.Repeat("x", 10*kib) + "\n")
		}
		for range 8 {
			f.node().Cut()
			w.Sleep(logMove)
		}
		if s := f.stream(); s.Moves != 8 || s.BufferedBytes > stalledLimit {
			w.Errorf("the stream is %+v", s)
		}
		// It has the file open already, so this costs it nothing.
		w.pod.Rotate()
		w.say(2)
		w.pod.Stop()
		w.Sleep(time.Minute)
		resume()
		w.Sleep(time.Second)
		f.want(whole)
	})
}

func TestALogShowsItsLatestBytesAndWhetherItCanMove(t *testing.T) {
	for options, resumable := range map[string]bool{"": true, "stream=Stdout": false} {
		t.Run(options, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				f := w.logs(options)
				if s := f.stream(); s.Resumable || !s.LastEvent.IsZero() {
					w.Errorf("before its first line, the stream is %+v", s)
				}
				for range 2 {
					w.Sleep(time.Minute)
					at := time.Now()
					w.write("no newline")
					f.want(caughtUp)
					if s := f.stream(); s.Resumable != resumable || !s.LastEvent.Equal(at) {
						w.Errorf("after bytes at %v, the stream is %+v", at, s)
					}
				}
			})
		})
	}
}

func TestALogIsLeftAloneWhereItCannotBeFed(t *testing.T) {
	t.Run("watch.resume is off", func(t *testing.T) {
		withPod(t, realKubelet, func(w *talker) {
			w.Cluster().Watch.Resume = new(false)
			w.Reload()
			w.say(2)
			f := w.logs("")
			f.want(caughtUp)
			f.node().Kill()
			w.Sleep(logMove)
			f.want(reset)
			if asked := w.audit(); w.logRequests() != 1 || asked[len(asked)-1].Query.Has("timestamps") {
				w.Errorf("the backends got %+v", asked)
			}
		})
	})
	t.Run("it comes encoded", func(t *testing.T) {
		withPod(t, realKubelet, func(w *talker) {
			w.changeAll(func(b *modelapi.Behavior) {
				b.Intercept = func(w http.ResponseWriter, _ *http.Request) bool {
					w.Header().Set("Content-Encoding", "identity")
					return false
				}
			})
			w.say(2)
			f := w.logs("")
			if f.want(caughtUp); f.stream().Resumable {
				w.Error("the log is said to be resumable")
			}
		})
	})
}

func TestAQuietLogNeedsNoFurtherRequestAtItsFirstLine(t *testing.T) {
	for layout, resumable := range map[string]bool{realKubelet: true, ignoresStamps: false} {
		t.Run(fmt.Sprint("resumable: ", resumable), func(t *testing.T) {
			withPod(t, layout, func(w *talker) {
				f := w.logs("tailLines=0")
				w.Sleep(time.Hour)
				for _, n := range w.nodes {
					n.intercept(answer(http.StatusUnauthorized))
				}
				w.write(containerStamp + "a\n")
				if f.want(caughtUp); f.stream().Resumable != resumable {
					w.Errorf("with stamps like %q, the stream is %+v", layout, f.stream())
				}
			})
		})
	}
}

func TestALogIsPassedOnAsItIsIfItsSecondRequestFails(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{"429": answer(http.StatusTooManyRequests), "403": answer(http.StatusForbidden), "nothing": neverAnswer} {
		t.Run(name, func(t *testing.T) {
			withPod(t, ignoresStamps, func(w *talker) {
				w.write(containerStamp + "a\n")
				for _, n := range w.nodes {
					divert(n, func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/log") && w.logRequests() > 1 }, handler)
				}
				f := w.logs("")
				w.Sleep(2 * time.Second)
				w.write(containerStamp + "b\n")
				f.want(caughtUp)
			})
		})
	}
}

func TestALogWhoseBackendFailsBetweenItsTwoRequestsBeginsOnAnother(t *testing.T) {
	faults := map[string]func(*node){"killed": (*node).Kill, "frozen": (*node).Freeze, "without etcd": loseEtcd, "failing": answer500}
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				w.say(9)
				var once sync.Once
				for _, n := range w.nodes {
					n.change(func(b *modelapi.Behavior) {
						b.Intercept = func(rw http.ResponseWriter, r *http.Request) (answered bool) {
							if r.URL.Query().Has("timestamps") {
								once.Do(func() { fault(n); answered = true; rw.WriteHeader(http.StatusInternalServerError) })
							}
							return answered
						}
					})
				}
				f := w.logs("tailLines=5")
				w.say(2)
				w.Sleep(logMove)
				if f.want(caughtUp); !f.stream().Resumable {
					w.Error("the log cannot move")
				}
			})
		})
	}
}

func TestALogWhoseBackendFailsRightAfterTheSecond200BeginsOnAnother(t *testing.T) {
	for name, fault := range map[string]func(*node){"killed": (*node).Kill, "frozen": (*node).Freeze} {
		t.Run(name, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				w.say(9)
				var failed atomic.Bool
				for _, n := range w.nodes {
					n.change(func(b *modelapi.Behavior) {
						b.Intercept = func(rw http.ResponseWriter, r *http.Request) bool {
							if !r.URL.Query().Has("timestamps") || failed.Swap(true) {
								return false
							}
							time.Sleep(soon)
							_ = http.NewResponseController(rw).Flush()
							time.Sleep(soon)
							fault(n)
							return true
						}
					})
				}
				f := w.logs("")
				w.say(2)
				w.Sleep(2 * logMove)
				if f.want(caughtUp); !f.stream().Resumable {
					w.Error("the log cannot move")
				}
			})
		})
	}
}

func TestALogThatOpensWhileEveryBackendStallsCanMoveLater(t *testing.T) {
	withPod(t, realKubelet, func(w *talker) {
		w.say(9)
		var once sync.Once
		w.changeAll(func(b *modelapi.Behavior) {
			b.Intercept = func(_ http.ResponseWriter, r *http.Request) bool {
				if r.URL.Query().Has("timestamps") {
					once.Do(func() {
						for _, n := range w.nodes {
							n.Freeze()
							time.AfterFunc(3*time.Second, n.Restore)
						}
					})
				}
				return false
			}
		})
		f := w.logs("")
		w.say(2)
		w.Sleep(logMove)
		if f.want(caughtUp); !f.stream().Resumable {
			w.Error("the log cannot move")
		}
	})
}

// lateHead sends the 200 only with the first line, as a virtual kubelet may.
type lateHead struct {
	http.ResponseWriter
	begun bool
}

func (w *lateHead) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	w.begun = true
	return w.ResponseWriter.Write(p)
}

func (w *lateHead) Flush() {
	if w.begun {
		_ = http.NewResponseController(w.ResponseWriter).Flush()
	}
}

func TestAFirstLineThatBroughtThe200IsNotLost(t *testing.T) {
	for _, gap := range []time.Duration{time.Second, 3 * time.Second} {
		t.Run(gap.String(), func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				for _, n := range w.nodes {
					divert(n, func(r *http.Request) bool { return r.Header.Get("Late") == "" }, func(rw http.ResponseWriter, r *http.Request) {
						r.Header.Set("Late", "true")
						n.model().ServeHTTP(&lateHead{ResponseWriter: rw}, r)
					})
				}
				for i, at := range []time.Duration{time.Second, time.Second + gap} {
					time.AfterFunc(at, func() { w.pod.Write(modelapi.Entry{At: time.Now(), Text: fmt.Sprintln("line", i)}) })
				}
				f := w.logs("tailLines=0")
				w.Sleep(logMove)
				if f.want(caughtUp); f.lines() != 2 {
					w.Errorf("the client got %d of 2 lines", f.lines())
				}
			})
		})
	}
}

func TestALogThatHasReachedItsLimitWaitsForNoProof(t *testing.T) {
	for _, options := range []string{"limitBytes=3", "limitBytes=10&sinceSeconds=60"} {
		t.Run(options, func(t *testing.T) {
			withPod(t, realKubelet, func(w *talker) {
				w.say(5)
				w.logs(options).want(whole)
			})
		})
	}
}

func TestTheTailOfABusyLogCanMoveAlthoughItsBackendIsSlow(t *testing.T) {
	withPod(t, realKubelet, func(w *talker) {
		w.changeAll(func(b *modelapi.Behavior) { b.Delay = 500 * time.Millisecond })
		var talking sync.WaitGroup
		talking.Go(func() {
			for i := range 300 {
				w.pod.Write(modelapi.Entry{At: time.Now(), Text: fmt.Sprintln("busy", i)})
				time.Sleep(10 * time.Millisecond)
			}
		})
		f := w.logs("tailLines=10")
		talking.Wait()
		f.node().Kill()
		w.say(1)
		w.Sleep(logMove)
		f.want(caughtUp)
	})
}

func TestAnEndIsNotBelievedOnceLaterLinesHaveBeenSeen(t *testing.T) {
	withPod(t, realKubelet, func(w *talker) {
		w.say(9)
		f := w.logs("tailLines=5")
		f.node().model().EndLogs()
		// So much within the tail's first second leaves the position in doubt.
		w.pod.Write(modelapi.Entry{At: time.Now(), Text: strings.Repeat("x", 40*kib) + "\n"})
		w.Sleep(logMove)
		f.want(reset)
	})
}
