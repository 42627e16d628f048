//go:build !linux

package socket

import (
	"errors"
	"net/netip"
	"syscall"
	"time"
)

func readNow(fd uintptr, p []byte) (int, syscall.Errno) { return transfer(syscall.Read, fd, p) }

func writeNow(fd uintptr, p []byte) (int, syscall.Errno) { return transfer(syscall.Write, fd, p) }

func transfer(call func(int, []byte) (int, error), fd uintptr, p []byte) (int, syscall.Errno) {
	for {
		n, err := call(int(fd), p)
		var errno syscall.Errno
		if !errors.As(err, &errno) || errno != syscall.EINTR {
			return n, errno
		}
	}
}

// setUserTimeout has no equivalent here. PINGs find the same failure.
func setUserTimeout(uintptr, time.Duration) error { return nil }

// setWakeMark only saves work, and is left to Linux.
func setWakeMark(uintptr, int) {}

// sendQueue cannot be read on this system. Callers then cannot extend a timeout for a peer that reads slowly.
func sendQueue(uintptr) int { return 0 }

// originalDestination cannot be read on this system.
func originalDestination(_ uintptr, local netip.AddrPort) netip.AddrPort { return local }
