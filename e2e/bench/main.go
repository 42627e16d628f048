// Command bench measures kproxy beside other proxies. Run it with "make bench", or one of its parts
// with a target such as "make bench-speed".
//
// It needs Linux, and runs in a network namespace of its own. Each part prints a Markdown table, and saves
// it along with the figures of every run. It fails if a run does; it does not judge the figures.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/klog/v2"

	"github.com/kproxy/kproxy/e2e/bench/live"
	"github.com/kproxy/kproxy/e2e/bench/synthetic"
	"github.com/kproxy/kproxy/e2e/harness"
)

// runner measures, and saves the results in dir.
type runner func(ctx context.Context, dir string) error

type part struct {
	name, summary string
	// real marks a part that runs apiservers.
	real    bool
	declare func(*flag.FlagSet) runner
}

var parts = []part{
	{"speed", "CPU, memory and latency beside HAProxy, nghttpx and nginx", false, func(f *flag.FlagSet) runner {
		o := synthetic.SpeedOptions{Repeats: 5, MemoryRepeats: 5, Duration: time.Second}
		listFlag(f, &o.Workloads, "workloads", "all")
		listFlag(f, &o.Proxies, "proxies", "all that are installed")
		countFlag(f, &o.Repeats, "repeats", "runs behind each median")
		countFlag(f, &o.MemoryRepeats, "memory-repeats", "the most runs of a workload that measures memory")
		durationFlag(f, &o.Duration, "duration", "length of each timed phase")
		f.BoolVar(&o.Profile, "profile", false, "also save kproxy's CPU, heap and mutex profiles, from one more run of each workload")
		return func(ctx context.Context, dir string) error { return synthetic.Speed(ctx, dir, o) }
	}},
	{"scale", "a million watches, 1,000 clusters, a distant LIST, telemetry's share, one core and two, and lock contention", false, func(f *flag.FlagSet) runner {
		var workloads []string
		duration := 10 * time.Second
		listFlag(f, &workloads, "workloads", "all")
		durationFlag(f, &duration, "duration", "length of each timed phase")
		profile := f.Bool("profile", false, "save kproxy's profiles from every workload; the figures then include their cost")
		return func(ctx context.Context, dir string) error {
			return synthetic.Scale(ctx, dir, workloads, duration, *profile)
		}
	}},
	{"failover", "what client-go sees when an apiserver fails, beside HAProxy", true, func(f *flag.FlagSet) runner {
		o := live.FailoverOptions{Repeats: 1, Window: time.Minute}
		listFlag(f, &o.Faults, "faults", "all")
		listFlag(f, &o.Proxies, "proxies", "kproxy,haproxy; there is also haproxy-tcp")
		countFlag(f, &o.Repeats, "repeats", "runs behind each median")
		durationFlag(f, &o.Window, "window", "longest wait for recovery")
		return func(ctx context.Context, dir string) error { return live.Failover(ctx, dir, o) }
	}},
	{"stampede", "10,000 watches on an apiserver that is killed", true, func(f *flag.FlagSet) runner {
		watches := 10_000
		countFlag(f, &watches, "watches", "watches on the apiserver")
		return func(ctx context.Context, dir string) error { return live.Stampede(ctx, dir, watches) }
	}},
	{"bill", "CPU and memory of the apiservers and the proxy together, for 1,000 nodes, beside a layer-4 HAProxy", true, func(f *flag.FlagSet) runner {
		o := live.BillOptions{Nodes: 1000, Repeats: 3, Duration: 30 * time.Second}
		countFlag(f, &o.Nodes, "nodes", "clients that act like a kubelet")
		countFlag(f, &o.Repeats, "repeats", "runs behind each median")
		durationFlag(f, &o.Duration, "duration", "length of each timed phase")
		return func(ctx context.Context, dir string) error { return live.Bill(ctx, dir, o) }
	}},
	{"writes", "what asking a quiet backend first adds to a write", true, func(f *flag.FlagSet) runner {
		pairs := 200
		countFlag(f, &pairs, "samples", "writes behind each figure")
		return func(ctx context.Context, dir string) error { return live.Writes(ctx, dir, pairs) }
	}},
	{"flood", "a bystander during a flood of LISTs, with and without a policy", true, func(f *flag.FlagSet) runner {
		duration := 15 * time.Second
		durationFlag(f, &duration, "duration", "length of each flood; a lease cannot be lost in under 12s")
		return func(ctx context.Context, dir string) error { return live.Flood(ctx, dir, duration) }
	}},
	{"calm", "what comparing backends costs at rest and under overload, and how soon watches even out", true, func(f *flag.FlagSet) runner {
		o := live.CalmOptions{Overload: 10 * time.Minute}
		listFlag(f, &o.Phases, "phases", "rest,rebalance,overload")
		durationFlag(f, &o.Overload, "overload", "length of the overload")
		return func(ctx context.Context, dir string) error { return live.Calm(ctx, dir, o) }
	}},
	{"hostile", "a bystander beside clients that hold all they can, under a memory cap and directly", true, func(f *flag.FlagSet) runner {
		o := live.HostileOptions{Duration: 3 * time.Second}
		listFlag(f, &o.Loads, "loads", "all")
		listFlag(f, &o.Scales, "scales", "1,10")
		durationFlag(f, &o.Duration, "duration", "length of each timed phase")
		return func(ctx context.Context, dir string) error { return live.Hostile(ctx, dir, o) }
	}},
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 1 && args[0] == synthetic.TrialCommand:
		return synthetic.RunTrial(os.Stdin, os.Stdout)
	case len(args) > 2 && args[0] == synthetic.BackendCommand:
		return synthetic.ServeBackend(args[1], args[2:])
	case len(args) == 3 && args[0] == synthetic.LeanBackendCommand:
		return synthetic.ServeLeanBackend(args[1], args[2])
	}
	usage := "name a part, with -help for its flags:"
	for _, p := range parts {
		if len(args) > 0 && args[0] == p.name {
			return p.run(args[1:])
		}
		usage += fmt.Sprintf("\n  %-10s %s", p.name, p.summary)
	}
	return errors.New(usage)
}

func (p part) run(args []string) error {
	flags := flag.NewFlagSet(p.name, flag.ExitOnError)
	out := flags.String("out", "bin/bench-results", "`folder` for the results")
	measure := p.declare(flags)
	_ = flags.Parse(args) // It exits on an error.
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; separate the items of a list with commas", flags.Arg(0))
	}
	dir, err := filepath.Abs(*out)
	if err != nil {
		return err
	}
	if !p.real {
		// Isolate would otherwise spend minutes building a control plane that this part does not use.
		if err := os.Setenv("KUBEBUILDER_ASSETS", os.DevNull); err != nil {
			return err
		}
	}
	if err := harness.Isolate(); err != nil {
		return fmt.Errorf("%w; run as root on Linux, or allow user namespaces", err)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	klog.SetSlogLogger(slog.New(slog.DiscardHandler)) // client-go would report every fault that it is meant to meet.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return measure(ctx, dir)
}

func listFlag(f *flag.FlagSet, list *[]string, name, unset string) {
	f.Func(name, "only these `names`, separated by commas (default "+unset+")", func(text string) error {
		*list = strings.Split(text, ",")
		return nil
	})
}

func countFlag(f *flag.FlagSet, count *int, name, usage string) {
	f.Func(name, fmt.Sprintf("%s (default %d)", usage, *count), func(text string) error {
		if _, err := fmt.Sscanln(text, count); err != nil || *count < 1 {
			return errors.New("use a whole number from 1")
		}
		return nil
	})
}

func durationFlag(f *flag.FlagSet, d *time.Duration, name, usage string) {
	f.Func(name, fmt.Sprintf("%s (default %s)", usage, *d), func(text string) (err error) {
		if *d, err = time.ParseDuration(text); err != nil || *d <= 0 {
			return errors.New("use a positive duration, such as 2s")
		}
		return nil
	})
}
