package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// bug replaces the one place in file that reads sound with broken.
type bug struct {
	promise             int
	effect              string
	file, sound, broken string
	// complaint is part of what the simulation must say, so that a failure for another reason does not count.
	complaint string
}

var bugs = []bug{
	{
		promise: 1, effect: "Requests other than watches stay open when their connection is closed for silence",
		file:  "internal/relay/call/attempt.go",
		sound: "a.call.driver.Broke(a, cause)", broken: "if cause != stream.Silent || a.call.Watch { a.call.driver.Broke(a, cause) }",
		complaint: "promise 1: a log stream hangs",
	},
	{
		promise: 1, effect: "An exec session stays open when its backend is dead",
		file:  "internal/backend/cluster/mover.go",
		sound: "return b.Observed() == healthcheck.Dead && !b.refuses.Load() || b.closed.Load()", broken: "return b.closed.Load()",
		complaint: "promise 1: the session",
	},
	{
		promise: 1, effect: "The mover misses that a backend has turned unready",
		file:  "internal/backend/cluster/mover.go",
		sound: "b.State() > best ||", broken: "b.State() > max(best, healthcheck.Unready) ||",
		complaint: "watches are left on",
	},
	{
		promise: 2, effect: "A log stream ends after 5 s",
		file:      "internal/relay/call/attempt.go",
		sound:     "c.status = uint16(status)",
		broken:    "c.status = uint16(status); if c.Kind == cluster.LongRunning { time.AfterFunc(5*time.Second, func() { c.Do(func() { c.driver.End(reason.Timeout) }) }) }",
		complaint: "promise 2: a quiet log",
	},
	{
		promise: 2, effect: "An exec session ends after 5 s",
		file:  "internal/wire/h1/splice.go",
		sound: "var oneEnded atomic.Bool", broken: "var oneEnded atomic.Bool; defer time.AfterFunc(5*time.Second, func() { backendEnd.sock.Close() }).Stop()",
		complaint: "promise 2: a session",
	},
	{
		promise: 3, effect: "A watch resumes one resource version too late",
		file:  "internal/kube/watch/query.go",
		sound: "version := t.cursor", broken: "version := t.cursor + 1",
		complaint: "events it got",
	},
	{
		promise: 4, effect: "A write is retried after it was sent",
		file:  "internal/relay/exchange/send.go",
		sound: "case c.Repeatable && x.upload.replayable", broken: "case x.upload.replayable",
		complaint: "ran 2 times",
	},
	{
		promise: 5, effect: "A client's own identity headers are passed on",
		file:  "internal/admit/grant/caller.go",
		sound: " || auth.Reserved(name)", broken: "",
		complaint: "promise 5",
	},
	{
		promise: 5, effect: "A reload does not reach the open streams of a caller whom it shuts out",
		file:  "internal/relay/call/reload.go",
		sound: "r.reviewing.Ask()", broken: "",
		complaint: "after a reload shut the caller out",
	},
	{
		promise: 6, effect: "A stalled watch goes on granting credit to its backend",
		file:  "internal/relay/feed/pump.go",
		sound: "case f.flowing():", broken: "case f.phase != trying:",
		complaint: "promise 6",
	},
	{
		promise: 7, effect: "One backend's 404 for an API that another serves reaches the client",
		file:  "internal/relay/exchange/refusals.go",
		sound: "if !served && x.unmetServer() == nil && (!x.upload.replayable || !c.MayFind(r.Detour, healthcheck.Unready)) {", broken: "if served || !c.MayFind(r.Detour, healthcheck.Unready) {",
		complaint: "promise 7: a job that exists was not found",
	},
}

// plant returns the file's text with the bug in it.
func (b bug) plant(root string) (string, error) {
	source, err := os.ReadFile(filepath.Join(root, b.file))
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), b.sound); n != 1 {
		return "", fmt.Errorf("%s has %q %d times; edit e2e/planted/bugs.go so that it names one place", b.file, b.sound, n)
	}
	return strings.Replace(string(source), b.sound, b.broken, 1), nil
}
