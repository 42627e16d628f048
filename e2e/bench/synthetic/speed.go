package synthetic

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/kproxy/kproxy/e2e/bench/report"
)

var (
	perRequest   = []report.Row{cost("cpu_us", "CPU per request, µs")}
	perEvent     = []report.Row{cost("cpu_us", "CPU per event, µs")}
	perHandshake = []report.Row{cost("cpu_us", "CPU per connection and GET, µs"), fact("per_core_second", "connections per second of CPU")}
)

var speedWorkloads = []workload{
	{name: "get", run: (*trial).gets, rows: perRequest},
	{name: "latency", run: (*trial).latency, rows: []report.Row{cost("added_p50_us", "added at p50, µs"), fact("added_p99_us", "added at p99, µs")}},
	{name: "list", run: (*trial).largeLists, rows: []report.Row{cost("cpu_ms", "CPU per 20 MiB LIST, ms")}},
	{name: "idle-watches", run: (*trial).idleWatches, memory: true, rows: []report.Row{cost("each_kib", "memory per watch, KiB")}},
	{name: "idle-connections", run: (*trial).idleConnections, memory: true, rows: []report.Row{cost("each_kib", "memory per connection, KiB")}},
	{name: "events", run: func(t *trial) { t.events(20, jsonEvents) }, rows: perEvent},
	{name: "events-spread", run: func(t *trial) { t.events(2000, jsonEvents) }, rows: perEvent},
	{name: "stalled", run: (*trial).stalledWatches, memory: true, rows: []report.Row{cost("growth_mib", "memory growth, MiB"), fact("healthy", "healthy watches, of 20")}},
	{name: "write", run: (*trial).writes, haproxyOnly: true, rows: perRequest},
	{name: "events-protobuf", run: func(t *trial) { t.events(20, protobufEvents) }, haproxyOnly: true, rows: perEvent},
	{name: "get-certificate", run: (*trial).certificateGets, haproxyOnly: true, rows: perRequest},
	{name: "get-http1", run: (*trial).http1Gets, haproxyOnly: true, rows: perRequest},
	{name: "tunnel", run: (*trial).tunnel, haproxyOnly: true, rows: []report.Row{cost("cpu_us", "CPU per MiB, µs"), fact("per_second", "MiB per second")}},
	{name: "handshake", run: func(t *trial) { t.handshakes(false) }, haproxyOnly: true, rows: perHandshake},
	{name: "handshake-resumed", run: func(t *trial) { t.handshakes(true) }, haproxyOnly: true, rows: perHandshake},
}

// SpeedOptions narrow the comparison. An empty list means all.
type SpeedOptions struct {
	Workloads, Proxies []string
	// Repeats is the number of runs behind each median. MemoryRepeats caps it for the steady memory workloads.
	Repeats, MemoryRepeats int
	Duration               time.Duration
	// Profile adds a run of kproxy for each workload, which leaves profiles and counts towards no figure.
	Profile bool
}

// Speed compares kproxy with the peers that are installed, and saves the results in dir.
// The proxy has one core, and the load and backend share another. Proxies take turns, so that
// a change in the machine's speed touches them alike.
func Speed(ctx context.Context, dir string, o SpeedOptions) error {
	if runtime.NumCPU() < 2 {
		return errors.New("the comparison needs two cores")
	}
	workloads, err := choose(speedWorkloads, o.Workloads...)
	if err != nil {
		return err
	}
	r := report.New()
	subjects, err := installed(r, o.Proxies)
	if err != nil {
		return err
	}
	k, err := newKeys()
	defer os.RemoveAll(string(k))
	if err != nil {
		return err
	}
	p := plan{Keys: k, Duration: o.Duration, Timeout: 3*time.Minute + 10*o.Duration, Pinned: true}
	for round := range o.Repeats {
		for _, w := range workloads {
			for _, name := range subjects {
				unsuited := w.haproxyOnly && name != kproxy && name != haproxy
				if !unsuited && (!w.memory || round < o.MemoryRepeats) && ctx.Err() == nil {
					p.Workload, p.Proxy = w.name, name
					r.Add(p.execute(ctx))
				}
			}
		}
	}
	if o.Profile {
		// The profiler takes only 100 samples a second.
		p.Proxy, p.Profiles, p.Duration = kproxy, dir, max(o.Duration, 5*time.Second)
		for _, w := range workloads {
			p.Workload = w.name
			run := p.execute(ctx)
			run.Subject = "profiled"
			r.Add(run)
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	rows := rowsOf(workloads)
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "speed.svg"), []byte(r.Chart(rows, subjects)), 0o644),
		r.Save(dir, "speed", r.Comparison(rows, subjects)))
}

// installed returns those of the named proxies that can take part, and notes their versions.
func installed(r *report.Report, names []string) (found []string, err error) {
	wanted, err := choose(proxies, names...)
	if err != nil {
		return nil, err
	}
	for _, p := range wanted {
		_, release, err := Find(p.name)
		if err == nil && p.name == "nginx" {
			if v, unclear := version.ParseGeneric(release); unclear == nil && v.LessThan(version.MustParseGeneric("1.29.4")) {
				err = fmt.Errorf("version %s cannot speak HTTP/2 to a backend; that takes 1.29.4", release)
			}
		}
		switch {
		case err == nil:
			found, r.Versions[p.name] = append(found, p.name), release
		case p.name == kproxy:
			return nil, err
		default:
			fmt.Fprintf(os.Stderr, "Skipping %s: %v\n", p.name, err)
		}
	}
	if len(found) == 0 {
		return nil, errors.New("none of the chosen proxies is installed")
	}
	return found, nil
}
