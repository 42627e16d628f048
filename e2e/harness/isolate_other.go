//go:build !linux

package harness

import "errors"

// Isolate fails: network namespaces exist only on Linux.
func Isolate() error { return errors.New("network namespaces exist only on Linux") }

func isolated() bool { return false }
