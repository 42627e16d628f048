// Package differential holds kproxy's own readers to the Kubernetes libraries that they stand in for.
// Its tests need no control plane.
package differential
