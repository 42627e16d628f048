// Kproxy is a layer-7 reverse proxy for Kubernetes apiservers. This package only wires commands to the
// packages that do the work.
package main

import (
	"fmt"
	"os"
)

func main() {
	if err := newRootCommand().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "kproxy:", err)
		os.Exit(1)
	}
}
