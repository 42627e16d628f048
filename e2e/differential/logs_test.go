package differential

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	kubelet "k8s.io/cri-client/pkg/logs"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/kube/logs"
)

var logEpoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// readLog is what a kubelet's own reader sends for target, from a file with the given entries, until it has to wait.
func readLog(t *testing.T, file, target string, entries []harness.LogEntry) []byte {
	t.Helper()
	var text []byte
	for _, e := range entries {
		text = append(text, e.String()...)
	}
	harness.Check(t, os.WriteFile(file, text, 0o600))
	options := harness.LogOptions(httptest.NewRequest(http.MethodGet, target, nil))
	options.Follow = false
	var out bytes.Buffer
	harness.Check(t, kubelet.ReadLogs(t.Context(), file, "", options, nil, &out, &out))
	return out.Bytes()
}

// awkwardEntries repeat their stamps and their text, come in pieces, and are at times out of order.
func awkwardEntries(random *rand.Rand) (entries []harness.LogEntry) {
	texts := []string{"same\n", "same\n", "\n", "a piece ", "1999-01-01T00:00:00.123456789Z own\n", "2030-", strings.Repeat("x", 300)}
	steps := []time.Duration{0, 0, 1, time.Millisecond, 700 * time.Millisecond}
	at := logEpoch
	for range 2 + random.IntN(40) {
		at = at.Add(steps[random.IntN(len(steps))])
		e := harness.LogEntry{At: at, Text: texts[random.IntN(len(texts))]}
		if random.IntN(6) == 0 {
			e.At, e.Stderr = at.Add(-2), true
		}
		entries = append(entries, e)
	}
	return entries
}

// FuzzLogs opens a log with the kubelet's own reader, cuts it at any byte, and resumes it from a file that has grown.
func FuzzLogs(f *testing.F) {
	for seed := range uint64(1500) {
		f.Add(seed)
	}
	file := filepath.Join(f.TempDir(), "0.log")
	f.Fuzz(func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		entries := awkwardEntries(random)
		opened, options := 1+random.IntN(len(entries)), []string{"", "timestamps=true", "limitBytes=200", "sinceTime=2030-01-01T00:00:01Z", "tailLines=%d"}
		option, tail := options[random.IntN(len(options))], 1+random.IntN(opened)
		// A follower's tail is counted when it opens the log, so it has grown with the file.
		targetAt := func(length int) string {
			return "/api/v1/namespaces/n/pods/p/log?follow=true&" + strings.Replace(option, "%d", fmt.Sprint(tail+length-opened), 1)
		}
		want := readLog(t, file, targetAt(len(entries)), entries)
		info, err := kube.Classify(http.MethodGet, targetAt(opened))
		harness.Check(t, err)
		request, _ := logs.ParseRequest(&info, targetAt(opened))
		plain := readLog(t, file, targetAt(opened), entries[:opened])
		tracker, raw := logs.NewTracker(request), plain
		if request.AddsStamps() && len(plain) > 0 {
			raw = readLog(t, file, request.Stamped(), entries[:opened])
			if verdict := request.Compare(logs.Opening{Plain: plain, Stamped: raw}, logEpoch); verdict != logs.Proved {
				// Only a log that a since or a limit may have cut amid a line is left as it is.
				if !strings.HasPrefix(option, "since") && !strings.HasPrefix(option, "limit") {
					t.Fatalf("%s: a kubelet's stamps get the verdict %d: %q", option, verdict, raw)
				}
				return
			}
		}
		got, err := tracker.Take(nil, raw[:random.IntN(len(raw)+1)])
		harness.Check(t, err)
		if !bytes.HasPrefix(want, got) {
			t.Fatalf("%s: got %q, want the start of %q", option, got, want)
		}
		if !tracker.Anchored() {
			return
		}
		for _, reach := range []logs.Reach{logs.Recent, logs.Whole} {
			again := readLog(t, file, request.Resume(reach), entries)
			if skipped, progress := tracker.NewSeeker(reach).Skip(again); progress == logs.Found || progress == logs.Likely {
				tracker.Splice()
				if got, err = tracker.Take(got, again[skipped:]); err != nil || !bytes.Equal(got, want) {
					t.Fatalf("%s, resumed: got %q, %v, want %q", option, got, err, want)
				}
				return
			}
		}
		if !strings.HasPrefix(option, "tail") {
			t.Fatalf("%s: the position after %q was not found", option, got)
		}
	})
}
