package socket

import (
	"encoding/binary"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Sockets never block, so these calls bypass the scheduler. Told of them, it would hand the
// processor to another thread during each longer write, at the price of two context switches.

func readNow(fd uintptr, p []byte) (int, syscall.Errno) {
	return transfer(syscall.SYS_READ, fd, p)
}

func writeNow(fd uintptr, p []byte) (int, syscall.Errno) {
	return transfer(syscall.SYS_WRITE, fd, p)
}

func transfer(call, fd uintptr, p []byte) (int, syscall.Errno) {
	for {
		n, _, errno := syscall.RawSyscall(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		if errno != syscall.EINTR {
			return int(n), errno
		}
	}
}

func setUserTimeout(fd uintptr, d time.Duration) error {
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(d.Milliseconds()))
}

// setWakeMark keeps the limit of the receive window, which some kernels lower to the mark.
func setWakeMark(fd uintptr, bytes int) {
	limit, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP)
	_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes)
	if after, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP); after < limit {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, limit)
	}
}

func sendQueue(fd uintptr) int {
	n, _ := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
	return n
}

// originalDestination returns local if connections are not tracked.
func originalDestination(fd uintptr, local netip.AddrPort) netip.AddrPort {
	// The option has the same number at both levels, and yields a sockaddr_in or a sockaddr_in6.
	level, start, end := unix.SOL_IPV6, 8, 24
	if local.Addr().Is4() {
		level, start, end = unix.SOL_IP, 4, 8
	}
	var sockaddr [unix.SizeofSockaddrInet6]byte
	size := uint32(len(sockaddr))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), unix.SO_ORIGINAL_DST, uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return local
	}
	address, _ := netip.AddrFromSlice(sockaddr[start:end])
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(sockaddr[2:]))
}
