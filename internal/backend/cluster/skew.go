package cluster

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kproxy/kproxy/healthcheck"
	"github.com/kproxy/kproxy/internal/backend/catalog"
	"github.com/kproxy/kproxy/internal/support/confine"
)

const (
	// The backends' discovery is read every readEvery, and at once when one joins.
	// Requests can ask for it no more often than demandGap.
	readEvery = 10 * time.Second
	demandGap = 500 * time.Millisecond
	// undiscoveredMemory is how long the APIs of a backend that discovery has dropped are remembered.
	// An apiserver takes itself off the list for every restart.
	undiscoveredMemory = 5 * time.Minute
	// unmetSpan is how long after kproxy's start a client may still act on the discovery of a backend that kproxy has
	// not met. The garbage collector reads discovery every 30 s.
	unmetSpan = 2 * time.Minute
)

// RereadDiscovery has the catalog brought up to date soon. It does not block.
func (c *Cluster) RereadDiscovery() { c.demands.Do(c.reading.Ask) }

// Unmet returns a listed backend, other than refusers, that clients may have learnt APIs from and kproxy has not, or nil.
func (c *Cluster) Unmet(refusers []*Backend) *Backend {
	if time.Since(c.started) >= unmetSpan {
		return nil
	}
	for _, b := range *c.listed.Load() {
		if v := b.view.Load(); v.joined.IsZero() && !v.foreign && !b.Serves.Discovered() && !slices.Contains(refusers, b) {
			return b
		}
	}
	return nil
}

// readDiscovery reads that of all live backends together, so that a new custom resource does not look like skew.
// A cluster that rests is left alone, until a probe finds it in use.
func (c *Cluster) readDiscovery() (next time.Duration) {
	c.readingRests.Store(c.rests())
	if c.readingRests.Load() {
		return 0
	}
	var reads sync.WaitGroup
	var changed atomic.Bool
	for _, b := range *c.listed.Load() {
		if v := b.view.Load(); v.observed > healthcheck.Unready || v.held || v.foreign {
			continue
		}
		b.Serves.Alive()
		if transport, fields := b.probeCredential(); fields != nil {
			reads.Go(func() {
				defer confine.Recover(c.Log, "reading discovery")
				differs, err := b.Serves.Read(c.ctx, b.caller(transport, fields))
				changed.CompareAndSwap(false, differs)
				if err != nil {
					c.Log.Debug("cannot read a backend's discovery", "backend", b.Address, "error", err)
				}
			})
		}
	}
	reads.Wait()
	c.forgetAbsentAPIs()
	if changed.Load() {
		c.announce()
		c.OnDiscovered()
	}
	return readEvery
}

func (c *Cluster) forgetAbsentAPIs() {
	discovers := c.Settings().Discovers
	c.Catalog.Retain(func(address string) (memory time.Duration, inUse bool) {
		switch b := c.Find(address); {
		case b != nil && b.Foreign():
			return 0, true
		case b != nil && !b.view.Load().removed:
			return catalog.Memory, true
		case discovers:
			return undiscoveredMemory, b != nil
		default:
			return 0, b != nil
		}
	})
}
