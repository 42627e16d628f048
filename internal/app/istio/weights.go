package istio

import (
	"maps"
	"math"
	"slices"
)

// maxWeight is the largest backends[].weight that a configuration may have.
const maxWeight = 1000

// shares holds, by address, how much traffic each backend gets in relation to the others.
type shares map[string]float64

// divide adds a destination's weight to its backends. As in Istio, a route's weights pick the destination,
// and the endpoints' weights then divide what it gets.
func (s shares) divide(weight float64, among Endpoints) {
	addresses := slices.Compact(slices.Sorted(slices.Values(among.Backends)))
	var total float64
	for _, address := range addresses {
		total += max(among.shares[address], 1)
	}
	for _, address := range addresses {
		s[address] += weight * max(among.shares[address], 1) / total
	}
}

// weights returns the smallest whole numbers in the ratio of s. If maxWeight allows none, they are rounded.
func (s shares) weights() (weights map[string]int, exact bool) {
	if len(s) == 0 {
		return nil, true
	}
	values := slices.Collect(maps.Values(s))
	largest := slices.Max(values)
	var scale float64
	for top := 1; top <= maxWeight && !exact; top++ {
		scale = float64(top) / largest
		exact = !slices.ContainsFunc(values, func(share float64) bool { return !isCount(share * scale) })
	}
	weights = map[string]int{}
	for address, share := range s {
		weights[address] = max(int(math.Round(share*scale)), 1)
	}
	return weights, exact
}

// isCount reports whether x is 1, 2, 3 and so on, allowing for the error of a division.
func isCount(x float64) bool { return x > 0.5 && math.Abs(x-math.Round(x)) < 1e-9 }

// Weights returns each backend's weight, or nil if all are equal.
func (e Endpoints) Weights() map[string]int {
	weights, _ := e.shares.weights()
	for _, weight := range weights {
		if weight != 1 {
			return weights
		}
	}
	return nil
}

// reportWeights warns if t will not divide a route's traffic as the route's own endpoints ask.
func (t *target) reportWeights(wanted Endpoints, route value) {
	_, exact := wanted.shares.weights()
	switch {
	case t.forwarded && wanted.Weights() != nil:
		route.remark(warning, "a forward has no weights, so these are not carried over")
	case t.forwarded:
	case !maps.Equal(t.Weights(), wanted.Weights()):
		route.remark(warning, "another route gives the same backends other weights; a cluster has one set, so those are used")
	case !exact:
		route.remark(warning, "the weights are rounded to whole numbers from 1 to %d", maxWeight)
	}
}
