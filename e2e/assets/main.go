// Assets prints the folder with etcd, kube-apiserver and kubectl, and builds them first if they
// are missing. A test would build them too, but go test hides its progress.
package main

import (
	"fmt"
	"os"

	"github.com/kproxy/kproxy/e2e/harness"
)

func main() {
	dir, err := harness.Assets()
	if err != nil {
		fmt.Fprintln(os.Stderr, "assets:", err)
		os.Exit(1)
	}
	fmt.Println(dir)
}
