package harness

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync/atomic"
)

// Ports come from below the kernel's ephemeral range, so that no outgoing connection can take
// the port of a server that is restarting.
const firstPort, portCount = 12000, 20000

var (
	portOffset = rand.Int64N(portCount)
	portsTried atomic.Int64
)

// FreeAddress returns a loopback host:port on which nothing listens, a different one each time.
func FreeAddress() (string, error) {
	for range portCount {
		port := firstPort + (portOffset+portsTried.Add(1))%portCount
		address := "127.0.0.1:" + strconv.FormatInt(port, 10)
		if l, err := net.Listen("tcp", address); err == nil {
			return address, l.Close()
		}
	}
	return "", errors.New("found no free port on 127.0.0.1")
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

func freeAddresses(addresses ...*string) (err error) {
	for _, address := range addresses {
		if *address, err = FreeAddress(); err != nil {
			return err
		}
	}
	return nil
}
