package watches

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

var (
	seedFlag   = flag.Uint64("seed", 0, "seed of the differential test; 0 picks one")
	passesFlag = flag.Int("passes", 1, "how often the differential test goes through its faults")
)

type fault struct {
	name  string
	apply func(*harness.APIServer) error
}

// twin is the same watch through kproxy and on an apiserver that never fails.
type twin struct {
	query            string
	proxied, control *witness.Watch
}

// Every selector takes the marker, so that each watch can be told when it has caught up.
const marker = "marker"

var selectors = []string{"", "labelSelector=colour%3Dred", "labelSelector=colour+in+(red,blue)", "labelSelector=colour!%3Dgreen", "fieldSelector=metadata.name!%3Dobject-0"}

func TestWatchesMatchThoseOnAnAPIServerThatNeverFails(t *testing.T) {
	seed := *seedFlag
	if seed == 0 {
		seed = rand.Uint64()
	}
	t.Logf("repeat with -seed=%d", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	cp := harness.NewControlPlane(t, harness.Options{APIServers: 3})
	ctx, backends, control := t.Context(), cp.APIServers[:2], cp.APIServers[2]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Backends: backends})
	journal := witness.MustJournal(t, cp, control.Endpoint, witness.ConfigMaps)

	var twins []twin
	for _, selector := range selectors {
		for _, accept := range []string{witness.JSON, witness.Protobuf, witness.Table, witness.ProtobufMetadata} {
			path := journal.WatchPath() + "&" + selector + pick(random, "", "&allowWatchBookmarks=true", "&timeoutSeconds=86400")
			client := pick(random, proxy.HTTPClient, proxy.HTTP1Client)(pick(random, cp.Admin, cp.AdminToken))
			twins = append(twins, twin{
				query:   path + " as " + accept,
				proxied: witness.MustWatch(t, client, proxy.URL()+path, accept),
				control: witness.MustWatch(t, control.HTTPClient(cp.AdminToken), control.URL()+path, accept),
			})
		}
	}
	compare := func(when string) {
		t.Helper()
		journal.Labels, journal.Padding = map[string]string{"colour": "red"}, ""
		check(t, journal.Put(ctx, marker))
		for _, tw := range twins {
			want, err := tw.control.AwaitVersion(ctx, journal.Version(marker))
			check(t, err)
			if err := tw.proxied.Expect(ctx, want); err != nil {
				t.Fatalf("%s: %s: %v", when, tw.query, err)
			}
		}
	}

	faults := []fault{
		{"kill", func(s *harness.APIServer) error { s.Kill(); return nil }},
		{"graceful stop", func(s *harness.APIServer) error { return s.Stop(ctx) }},
		{"freeze", (*harness.APIServer).Freeze},
	}
	if err := harness.CanDropPackets(); err != nil {
		t.Logf("leaving out black holes: %v", err)
	} else {
		faults = append(faults, fault{"black hole", (*harness.APIServer).BlackHole}, fault{"etcd cut", (*harness.APIServer).CutEtcd})
	}
	for range *passesFlag {
		for _, i := range random.Perm(len(faults)) {
			victim, _ := busiest(t, proxy, backends, len(twins))
			movedBefore := harness.WatchesMoved(t, proxy)
			backend, err := proxy.Backend(ctx, victim)
			check(t, err)
			t.Logf("%s of %s, which has %d watches", faults[i].name, victim.Name, backend.Streams.Watches)

			written := make(chan error, 1)
			writer := rand.New(rand.NewPCG(seed, random.Uint64()))
			go func() { written <- writeAtRandom(ctx, journal, writer) }()
			time.Sleep(time.Duration(random.IntN(500)) * time.Millisecond)
			check(t, errors.Join(faults[i].apply(victim), <-written))
			compare("after the " + faults[i].name)
			wantMoves(t, proxy, movedBefore+min(backend.Streams.Watches, len(twins)))

			check(t, cp.Repair(ctx))
			check(t, proxy.AwaitHealthy(ctx))
			compare("after the repair of the " + faults[i].name)
		}
	}
}

// writeAtRandom takes a second or two, in which objects come, go, and change colour and size.
func writeAtRandom(ctx context.Context, j *witness.Journal, random *rand.Rand) (err error) {
	for range 60 {
		name := fmt.Sprint("object-", random.IntN(8))
		j.Labels = map[string]string{"colour": pick(random, "red", "green", "blue")}
		j.Padding = strings.Repeat("x", random.IntN(1<<random.IntN(18)))
		if j.Has(name) && random.IntN(4) == 0 {
			err = j.Delete(ctx, name)
		} else {
			err = j.Put(ctx, name)
		}
		if err != nil {
			return err
		}
		time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
	}
	return nil
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
