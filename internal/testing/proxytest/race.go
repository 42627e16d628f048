//go:build race

package proxytest

import "runtime"

// Go 1.26 gives all timers of a synctest bubble one context in the race detector, which crashes if two threads
// fire them at once (https://go.dev/issue/78156). The detector needs no second thread to find a race.
func init() { runtime.GOMAXPROCS(1) }
