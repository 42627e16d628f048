package harness

import (
	"errors"
	"os/exec"
)

// CanDropPackets returns nil, or why black holes are impossible here.
func CanDropPackets() error { return nft("add table ip probe; delete table ip probe") }

func nft(script string) error {
	if !isolated() {
		return errors.New("dropping packets needs a network namespace: Linux, with root or unprivileged user namespaces")
	}
	// An ordinary user's PATH often lacks sbin.
	for _, name := range []string{"nft", "/usr/sbin/nft"} {
		if path, err := exec.LookPath(name); err == nil {
			_, err = Output(exec.Command(path, script))
			return err
		}
	}
	return errors.New("dropping packets needs nft; install nftables")
}
