package logs

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
)

const path = "/api/v1/namespaces/n/pods/p/log?"

func parse(target string) (Request, bool) {
	info, _ := kube.Classify(http.MethodGet, target)
	return ParseRequest(&info, target)
}

func following(options string) Request {
	r, _ := parse(path + "follow=true&" + options)
	return r
}

var shorthand = regexp.MustCompile(`@\d`)

// stamped spells out each @N as the stamp of second N.
func stamped(text string) []byte {
	return []byte(shorthand.ReplaceAllStringFunc(text, func(at string) string { return "2030-01-01T00:00:0" + at[1:] + ".000000000Z " }))
}

func TestOnlyAFollowedLogWithGoodOptionsIsTaken(t *testing.T) {
	for target, want := range map[string]bool{
		path + "follow=true": true, path + "follow": true, path + "f%6fllow=1&stream=All": true, path + "follow=1&stream=Stderr&timestamps=1": true,
		path: false, path + "follow=false&follow=true": false, path + "follow=1&stream=Stderr": false,
		path + "follow=1&limitBytes=0": false, path + "follow=1&limitBytes=x": false, path + "follow=1&tailLines=-1": false,
		"/apis/g/v1/namespaces/n/pods/p/log?follow=1": false, "/api/v1/namespaces/n/pods/p/proxy/log?follow=1": false,
	} {
		if _, got := parse(target); got != want {
			t.Errorf("%s: got %v", target, got)
		}
	}
}

func TestTargets(t *testing.T) {
	r, own := following("container=c&tailLines=2&sinceSeconds=5&limitBytes=9&timestamps=false"), following("timestamps=1&limitBytes=9&sinceTime=T")
	for got, want := range map[string]string{
		r.Stamped():        "follow=true&container=c&tailLines=2&sinceSeconds=5&timestamps=true",
		r.Resume(Recent):   "follow=true&container=c&timestamps=true&tailLines=1000",
		r.Resume(Previous): "follow=true&container=c&timestamps=true&previous=true",
		own.Resume(Whole):  "follow=true&sinceTime=T&timestamps=true",
	} {
		if got != path+want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTheClientGetsWhatItAskedFor(t *testing.T) {
	for _, c := range []struct{ options, raw, want string }{
		{"", "@1a\n@2\n@2b", "a\n\nb"},
		{"timestamps=true", "@1a\n2030-", "@1a\n2030-"},
		{"", "@1@2a @3b\n", "@2a @3b\n"},
		{"", "2030-01-01T00:00:00Z a\n2030-01-01T00:00:00.5-07:00 b\n", "a\nb\n"},
		{"", "@1a\n2030-13-01T00:00:00Z no month\n2030\n@2b\nerror", "a\n2030-13-01T00:00:00Z no month\n2030\nb\nerror"},
		{"", "bare\n@1a\n", "bare\na\n"},
		{"", "bare\nagain\n@1a\n", "bare\nagain\n@1a\n"},
		{"limitBytes=3", "@1a\n@2bc\n", "a\nb"},
		{"limitBytes=3&timestamps=true", "@1a\n", "203"},
	} {
		raw := stamped(c.raw)
		for _, size := range []int{1, 7, len(raw)} {
			tracker := NewTracker(following(c.options))
			if got := takeInPieces(t, &tracker, raw, size); !bytes.Equal(got, stamped(c.want)) {
				t.Errorf("%q with %q, in pieces of %d: got %q", c.raw, c.options, size, got)
			}
		}
	}
}

func takeInPieces(t *testing.T, tracker *Tracker, raw []byte, size int) (out []byte) {
	t.Helper()
	for len(raw) > 0 {
		n, had := min(size, len(raw)), len(out)
		var err error
		if out, err = tracker.Take(out, raw[:n]); err != nil || len(out)-had > n+Overhang {
			t.Fatalf("%d bytes became %d, %v", n, len(out)-had, err)
		}
		raw = raw[n:]
	}
	return out
}

// seek offers again in pieces, and returns what lies behind the position.
func seek(s *Seeker, again []byte, size int) (rest []byte, progress Progress) {
	from := 0
	for to := 0; to < len(again) && progress < Found; {
		to = min(to+size, len(again))
		var skipped int
		skipped, progress = s.Skip(again[from:to])
		from += skipped
	}
	return again[from:], progress
}

func TestAResumeGoesOnOnlyBehindTheVerySameBytes(t *testing.T) {
	for name, c := range map[string]struct {
		options, had string
		reach        Reach
		again        string
		want         Progress
		rest         string
	}{
		"plain":                           {"", "@1a\n@2b\n", Recent, "@1a\n@2b\n@3c\n", Found, "@3c\n"},
		"amid equal lines":                {"", "@1a\n@2a\n@2a\n", Recent, "@1a\n@2a\n@2a\n@2a\n", Found, "@2a\n"},
		"amid a line":                     {"", "@1a\n@2b", Whole, "@1a\n@2bc\n", Found, "c\n"},
		"amid a stamp":                    {"", "@1a\n2030-01-01T00:00:0", Whole, "@1a\n@2b\n", Found, "2.000000000Z b\n"},
		"out of order":                    {"", "@1a\n@3b\n@2c\n", Recent, "@1a\n@3b\n@2c\n@1d\n", Found, "@1d\n"},
		"not there yet":                   {"", "@1a\n@2b\n", Whole, "@1a\n@2", Seeking, ""},
		"another run":                     {"", "@1a\n", Whole, "@2a\n", Missed, ""},
		"other text":                      {"", "@1a\n", Whole, "@1b\n", Missed, ""},
		"the last lines begin too late":   {"", "@1a\n", Recent, "@1a\n@1a\n", Missed, ""},
		"rotated amid equal lines":        {"", "@1a\n@2b\n", Whole, "@2b\n@3c\n", Missed, ""},
		"the client's tail, and no more":  {"tailLines=1", "@2b\n", Recent, "@1a\n@2b\n", Likely, ""},
		"the client's tail, and a newer":  {"tailLines=1", "@2b\n", Recent, "@1a\n@2b\n@3c\n", Found, "@3c\n"},
		"the client's tail, and an equal": {"tailLines=1", "@2b\n", Recent, "@1a\n@2b\n@2b\n", Missed, ""},
		"the client's tail, out of order": {"tailLines=2", "2030-01-01T00:00:01.9Z a\n@2b\n", Recent, "@0a\n@2b\n2030-01-01T00:00:01.9Z a\n@2b\n", Missed, ""},
		"the client's tail, amid a line":  {"tailLines=1", "@2b\n", Recent, "@0a\n@1ab\n@2b\n", Missed, ""},
		"the client's tail, and no stamp": {"tailLines=1", "@2b\n", Recent, "@1a\n@2b\n" + strings.Repeat("b", maxLookahead), Missed, ""},
	} {
		for _, size := range []int{1, 1 << 20} {
			if size == 1 && len(c.again) > 100 {
				size = 1000
			}
			tracker := NewTracker(following(c.options))
			takeInPieces(t, &tracker, stamped(c.had), size)
			rest, got := seek(tracker.NewSeeker(c.reach), stamped(c.again), size)
			if got != c.want || got != Missed && !bytes.Equal(rest, stamped(c.rest)) {
				t.Errorf("%s, in pieces of %d: got %d and %.80q", name, size, got, rest)
			}
		}
	}
}

func TestWhatIsReadAgainIsBounded(t *testing.T) {
	tracker, filler := NewTracker(following("")), stamped("@1"+strings.Repeat("x", 1<<20)+"\n")
	takeInPieces(t, &tracker, stamped("@2a\n"), 100)
	seeker, progress := tracker.NewSeeker(Whole), Seeking
	for read := 0; progress != Missed; read += len(filler) {
		if _, progress = seeker.Skip(filler); read > MaxReread {
			t.Fatalf("it is still reading after %d bytes", read)
		}
	}
	out := make([]byte, 0, len(filler))
	for range MaxReread >> 20 {
		_, _ = tracker.Take(out, filler)
	}
	if tracker.Anchored() {
		t.Error("a position that no resume would reach counts as one")
	}
}

func TestALineOlderThanAllOfASinceSecondsStopsAResumedLog(t *testing.T) {
	tracker := NewTracker(following("sinceSeconds=9&timestamps=true"))
	takeInPieces(t, &tracker, stamped("@3a\n@2b\n"), 100)
	tracker.Splice()
	raw := stamped("@2c\n@1d\n")
	out := takeInPieces(t, &tracker, raw[:len(raw)-3], 1)
	if out, err := tracker.Take(out, raw[len(raw)-3:]); !errors.Is(err, ErrUndecidable) || !bytes.Equal(out, stamped("@2c\n")) {
		t.Errorf("got %q, %v", out, err)
	}
}

func TestOnlyThePlainLogProvesWhoseTheStampsAre(t *testing.T) {
	const past, near = "sinceTime=2029-12-31T23:59:00Z", "sinceTime=2030-01-01T00:00:01Z"
	now := time.Date(2030, 1, 1, 0, 0, 9, 0, time.UTC)
	long := strings.Repeat("x", maxCompared)
	for name, c := range map[string]struct {
		options, stamped, plain string
		want                    Verdict
	}{
		"the kubelet's":               {"", "@1a\n@2b", "a\nbc\n", Proved},
		"both":                        {"", "@2@1a\n", "@1a\n", Proved},
		"both, and equal":             {"", "@1@1a\n", "@1a\n", Proved},
		"an unfinished line":          {"", "@1a", "a", Proved},
		"a long line":                 {"", "@1" + long, long, Proved},
		"a part of a line":            {"", "@1a", "ab\n", Undecided},
		"a stamp alone":               {"", "@1", "a\n", Undecided},
		"nothing plain yet":           {"", "@1a\n", "", Undecided},
		"nothing stamped yet":         {"", "", long, Undecided},
		"the log has grown":           {"tailLines=1", "@2b\n@3c\n", "a\nb\nb\nc\n", Proved},
		"its first line is to come":   {"tailLines=1", "@2b\n", "@1a\n", Undecided},
		"it has grown by too much":    {"tailLines=1", "@2b\n", long, Unprovable},
		"the container's":             {"", "@1a\n", "@1a\n@2b\n", Unprovable},
		"the container's, a tail":     {"tailLines=1", "@2b\n", "@1a\n@2b\n", Unprovable},
		"none":                        {"", "a\n", "a\n", Unprovable},
		"of another kind":             {"", "[1] a\n", "a\n", Unprovable},
		"a since":                     {"sinceSeconds=1", "@1a\n", "a\n", Proved},
		"a since, and more is plain":  {"sinceSeconds=1", "@1a\n", "a\nb\n", Undecided},
		"a since, well behind":        {"sinceSeconds=1", "@1a\n@2b\n", "a\nb\nc\n", Proved},
		"a since amid a line":         {"sinceSeconds=1", "a\n@1b\n", "a\nb\n", Unprovable},
		"a misplaced stamp":           {"sinceSeconds=1", "@1a\n@1b@1c\n", "a\nbc\n", Undecided},
		"a moment that has passed":    {past, "@1a\n", "a\n", Proved},
		"one that may not have":       {near, "@1a\n", "a\n", Unprovable},
		"one that the log has passed": {near, "@1a\n@2b\n", "a\nb\n", Proved},
	} {
		r := following(c.options)
		if got := r.Compare(Opening{Plain: stamped(c.plain), Stamped: stamped(c.stamped), MayBeginLater: true}, now); got != c.want {
			t.Errorf("%s: got %d", name, got)
		}
	}
	if r := following("tailLines=0"); r.Compare(Opening{Plain: []byte("a\nb\n"), Stamped: stamped("@2b\n")}, now) != Unprovable {
		t.Error("a log that must not begin later does")
	}
}

func TestALogThatIsPassedAsItIsKeepsEveryByte(t *testing.T) {
	tracker, raw := NewTracker(following("limitBytes=3")), stamped("@1a\n")
	tracker.PassAsIs()
	if got := takeInPieces(t, &tracker, raw, 1); !bytes.Equal(got, raw) || tracker.Anchored() {
		t.Errorf("got %q", got)
	}
}

func TestTakingLinesAllocatesNothing(t *testing.T) {
	tracker, raw, out := NewTracker(following("")), stamped("@1a\n@2b\n"), make([]byte, 0, 100)
	if n := testing.AllocsPerRun(100, func() { _, _ = tracker.Take(out, raw) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// FuzzResume wants any bytes to come out the same whether they are taken at once, or in pieces with a resume in between.
func FuzzResume(f *testing.F) {
	for i, seed := range []string{"@1a\n@1a\n@2b", "bare\n@2a\n@1b\n2030-", "@1@2\n\n@3c\nerror", "2030-01-01T00:00:00+01:00 a\n@1b\n"} {
		f.Add(stamped(seed), uint16(35+i*9), uint8(i), i%2 == 0)
	}
	f.Fuzz(func(t *testing.T, raw []byte, cut uint16, size uint8, stamps bool) {
		request, at := following(fmt.Sprint("timestamps=", stamps)), min(int(cut), len(raw))
		unbroken, tracker := NewTracker(request), NewTracker(request)
		want, got := takeInPieces(t, &unbroken, raw, len(raw)), takeInPieces(t, &tracker, raw[:at], 1+int(size))
		if stamps && !bytes.Equal(got, raw[:at]) {
			t.Fatalf("a client that asked for stamps got %q", got)
		}
		if request.Compare(Opening{Plain: raw, Stamped: raw, MayBeginLater: true}, time.Time{}) == Proved {
			t.Fatal("a kubelet that ignores the option passes")
		}
		rest := raw[at:]
		if tracker.Anchored() {
			var progress Progress
			if rest, progress = seek(tracker.NewSeeker(Whole), raw, 1+int(size)); progress != Found {
				t.Fatalf("the position at byte %d was not found: %d", at, progress)
			}
			tracker.Splice()
		}
		if got = append(got, takeInPieces(t, &tracker, rest, 1+int(size))...); !bytes.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}
