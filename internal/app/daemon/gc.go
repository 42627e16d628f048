package daemon

import (
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// By default Go lets the heap double between two collections. kproxy's heap is mostly watches and connections that
// stay for hours, so that wastes memory. A fixed low GOGC would instead collect a small heap too often.
const (
	minHeadroom          = 4 << 20
	usualHeadroomPercent = 20
	maxHeadroomPercent   = 200
	// A heap whose usual share would be above ampleHeadroom gets less, down to minHeadroomPercent.
	ampleHeadroom      = 128 << 20
	minHeadroomPercent = 10
)

// tuneCollector sets the room for garbage anew after each collection, unless the operator has set GOGC.
func tuneCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	metrics.Read(samples)
	debug.SetGCPercent(headroomPercent(samples[0].Value.Uint64() + samples[1].Value.Uint64()))
	// The next collection finds this object unreachable. It holds a pointer, so it shares its memory with no other.
	runtime.AddCleanup(new(*byte), func(struct{}) { tuneCollector() }, struct{}{})
}

func headroomPercent(live uint64) int {
	live = max(live, 1)
	usual := min(max(100*ampleHeadroom/live, minHeadroomPercent), usualHeadroomPercent)
	return int(min(max(100*minHeadroom/live, usual), maxHeadroomPercent))
}

// followCgroup has the collector work harder near the cgroup's memory limit, unless the operator has set GOMEMLIMIT.
func followCgroup(log *slog.Logger) {
	// The rest is for the program's own pages and the kernel's socket buffers.
	const share = 0.8
	if _, err := memlimit.Set(memlimit.WithRatio(share)); err != nil {
		log.Debug("found no memory limit to follow", "error", err)
	}
}
