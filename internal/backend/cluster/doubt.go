package cluster

import (
	"maps"
	"slices"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

// Doubts are what comparison with its peers has shown of a backend that may well pass its probes.
// They are not changed once they have been set.
type Doubts struct {
	// Resources are those in which it has fallen behind.
	Resources map[kube.API]Lag
	// Avoided, unless empty, is why every new request should go elsewhere.
	Avoided reason.Reason
	// LostEtcd means that it does not answer what any apiserver with etcd would.
	LostEtcd bool
}

// Lag is a backend's trouble with one resource.
type Lag struct {
	Since time.Time
	// Recovering means that it answers again, but has not done so for long enough.
	Recovering bool
}

// Equal compares all fields.
func (d *Doubts) Equal(other *Doubts) bool {
	return d.Avoided == other.Avoided && d.LostEtcd == other.LostEtcd && maps.Equal(d.Resources, other.Resources)
}

func (d *Doubts) any() bool { return d.Avoided != "" || len(d.Resources) > 0 }

// weight orders backends for a new request. Trouble with its own resource counts for more than trouble with others,
// since a frozen etcd member leaves every apiserver with some.
func (d *Doubts) weight(api kube.API) (weight int) {
	if d.Avoided != "" {
		weight = 1
	}
	switch lag, lags := d.Resources[resourceOf(api)]; {
	case !lags:
		return weight
	case lag.Recovering:
		return weight + 2
	}
	return weight + 4
}

// shunnedWeight is that of a backend which has failed the asking connection itself.
const shunnedWeight = 3

func resourceOf(api kube.API) kube.API {
	api.Subresource = ""
	return api
}

// Doubts returns those in force.
func (b *Backend) Doubts() *Doubts { return b.compared.Load() }

// SetDoubts has new requests follow d, and tells the backend's streams. Only one goroutine at a time may call it for a cluster.
func (b *Backend) SetDoubts(d *Doubts) {
	c := b.cluster
	if b.compared.Swap(d).Equal(d) {
		return
	}
	c.doubting.Store(slices.ContainsFunc(c.Backends(), func(b *Backend) bool { return b.Doubts().any() }))
	c.announce()
}

// Doubting reports whether any backend is in doubt. Otherwise a request need not say what its resource is.
func (c *Cluster) Doubting() bool { return c.doubting.Load() }

// Behind returns since when the backend has not kept up with a resource, or the zero time if it does.
func (b *Backend) Behind(api kube.API) time.Time {
	if lag := b.Doubts().Resources[resourceOf(api)]; !lag.Recovering {
		return lag.Since
	}
	return time.Time{}
}

// HasFresher reports whether the scope has a backend other than b that is fit, and keeps up with a resource.
func (c *Cluster) HasFresher(b *Backend, s *Scope, api kube.API, fit func(*Backend) bool) bool {
	return slices.ContainsFunc(c.Backends(), func(other *Backend) bool {
		return other != b && fit(other) && s.Allows(other) && other.Behind(api).IsZero()
	})
}

func (d *Doubts) describe(status *inspect.Backend) {
	status.Avoided = d.Avoided
	for api, lag := range d.Resources {
		status.Behind = append(status.Behind, api.String())
		if !lag.Recovering {
			status.LagSeconds = max(status.LagSeconds, time.Since(lag.Since).Seconds())
		}
	}
	slices.Sort(status.Behind)
}
