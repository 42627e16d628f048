package synthetic

import (
	"io"
	"net"
	"sync"
	"time"
)

// A delay line holds at most 256 MiB in each direction, far more than any window under test.
const (
	chunkSize    = 64 << 10
	chunksOnLine = 4096
)

var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// serveDelayed relays connections to target, with each byte late by oneWay, until the listener closes.
func serveDelayed(listener net.Listener, target string, oneWay time.Duration) {
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			far, err := net.Dial("tcp", target)
			if err != nil {
				return
			}
			defer far.Close()
			go copyDelayed(far, near, oneWay)
			copyDelayed(near, far, oneWay)
		}()
	}
}

// copyDelayed goes on reading while earlier bytes wait, so the delay does not limit throughput.
// It closes dst when src has ended.
func copyDelayed(dst io.WriteCloser, src io.Reader, delay time.Duration) {
	type chunk struct {
		buf  *[chunkSize]byte
		size int
		due  time.Time
	}
	line := make(chan chunk, chunksOnLine)
	go func() {
		defer close(line)
		for {
			buf := chunks.Get().(*[chunkSize]byte)
			n, err := src.Read(buf[:])
			line <- chunk{buf, n, time.Now().Add(delay)}
			if err != nil {
				return
			}
		}
	}()
	defer dst.Close()
	for c := range line {
		time.Sleep(time.Until(c.due))
		_, _ = dst.Write(c.buf[:c.size]) // The opposite direction sees a broken dst too, and closes src.
		chunks.Put(c.buf)
	}
}
