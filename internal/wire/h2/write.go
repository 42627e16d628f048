package h2

import (
	"encoding/binary"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	frameHeaderSize = 9
	// outputHighWater is the size of output at which DATA stays in its stream's queue. It bounds what a PING waits
	// behind, and leaves room in a 128 KiB block for what TLS adds.
	outputHighWater = 127 << 10
	// outputLowWater takes its place on a client's connection while memory is short.
	outputLowWater = 15 << 10
	// turnSize is what one stream may send before the next has its turn.
	turnSize = 32 << 10

	// Frames that flow control does not cover end a connection whose peer provokes them and does not read.
	maxQueuedControl = 10000
	maxOutput        = 8 << 20

	// maxUnconfirmed keeps a Go server below its own maxQueuedControl. It answers each DATA frame on a stream that it
	// has closed with a reset, and a window can be spent a byte at a time. At this bound, bytes gather in their
	// streams' queues for a round trip, and leave in full frames.
	maxUnconfirmed = 2048
)

// controlWriter lets the Framer, always used under the lock, append to the output.
type controlWriter conn

func (w *controlWriter) Write(p []byte) (int, error) {
	if c := (*conn)(w); !c.closed {
		c.out.Append(c.limits.Budget, p)
		c.control++
		c.wakeWriterLocked()
	}
	return len(p), nil
}

// writeFrameLocked serves DATA and header blocks, which the Framer would copy once more and keep a buffer for.
func (c *conn) writeFrameLocked(kind http2.FrameType, flags http2.Flags, id uint32, payload []byte) {
	frame := c.out.Extend(c.limits.Budget, frameHeaderSize+len(payload))
	binary.BigEndian.PutUint32(frame, uint32(len(payload))<<8|uint32(kind))
	frame[4] = byte(flags)
	binary.BigEndian.PutUint32(frame[5:], id)
	copy(frame[frameHeaderSize:], payload)
	c.wakeWriterLocked()
}

func flagIf(set bool, flag http2.Flags) http2.Flags {
	if set {
		return flag
	}
	return 0
}

func (c *conn) writeBlockLocked(id uint32, block []byte, end bool) {
	if !c.tableResized {
		c.tableResized = true
		block = append([]byte{emptyTable}, block...)
	}
	kind, flags := http2.FrameHeaders, flagIf(end, http2.FlagHeadersEndStream)
	for len(block) > c.peerFrameSize {
		c.writeFrameLocked(kind, flags, id, block[:c.peerFrameSize])
		kind, flags, block = http2.FrameContinuation, 0, block[c.peerFrameSize:]
	}
	c.writeFrameLocked(kind, flags|http2.FlagHeadersEndHeaders, id, block)
}

func (c *conn) writeResetLocked(id uint32, code http2.ErrCode, peerMaySend bool) {
	if peerMaySend {
		c.resetID = max(c.resetID, id)
	}
	_ = c.framer.WriteRSTStream(id, code)
}

// pingPlace is how far the latest PING has got.
type pingPlace uint8

const (
	pingWritten pingPlace = iota
	pingWithWriter
	pingInOutput
)

func (c *conn) pingLocked() {
	if c.pingSent.IsZero() && c.sock != nil {
		c.pingSent, c.pingPlace = time.Now(), pingInOutput
		c.pingCount++
		c.confirming = c.unconfirmed
		var payload [8]byte
		binary.BigEndian.PutUint64(payload[:], c.pingCount)
		_ = c.framer.WritePing(false, payload)
	}
}

// takesDataLocked reports whether a DATA frame may enter the output, credit aside.
func (c *conn) takesDataLocked() bool {
	return c.outputRoomLocked() > 0 && c.unconfirmed < maxUnconfirmed
}

func (c *conn) outputRoomLocked() int {
	if c.isServer && c.limits.Budget.Pressure() {
		return outputLowWater - c.out.Len()
	}
	return outputHighWater - c.out.Len()
}

// countDataLocked notes DATA frames that were sent, or confirmed if n is negative.
// It sends a PING at half of maxUnconfirmed, so that ordinary traffic does not wait for the acknowledgement.
func (c *conn) countDataLocked(n int32) {
	if c.isServer {
		return
	}
	c.unconfirmed += n
	if c.unconfirmed >= maxUnconfirmed/2 {
		c.pingLocked()
	}
	if n < 0 && c.sendable.head != nil {
		c.wakeWriterLocked()
	}
}

func (c *conn) wakeWriterLocked() {
	if !c.writing && !c.closed && c.sock != nil {
		c.writing, c.writerDue = true, true
		c.writer.Add(1)
		c.limits.Writers.Go(c.writeLoop)
	}
}

// write is the writer. Whatever is sent while it waits for the processor or the socket shares its next write.
func (c *conn) write() {
	defer c.writer.Done()
	defer panics.Catch(c.onPanic)
	var room [8]stream.Handler
	var batch stream.Buffer
	defer batch.Release(c.limits.Budget) // after a panic
	for {
		taken, progressed, last := c.nextBatch(room[:0])
		batch = taken
		if last {
			// The peer closes in turn. Closing first could reset the connection under bytes that it has yet to read.
			_ = c.sock.SetDeadline(time.Now().Add(c.linger()))
			if socket.CloseWrite(c.rw) != nil {
				_ = c.sock.Close()
			}
		}
		if batch.Len() == 0 {
			return
		}
		for _, h := range progressed {
			h.OnSent()
		}
		c.inSocket.Store(true)
		err := c.sock.WriteThrough(c.rw, batch.Bytes())
		c.inSocket.Store(false)
		batch.Release(c.limits.Budget)
		if err != nil {
			// The reader will meet the failure too, after whatever the peer said last, such as a GOAWAY.
			c.mu.Lock()
			c.markClosedLocked(stream.Cut, err)
			c.mu.Unlock()
			_ = c.sock.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
			return
		}
	}
}

func (c *conn) linger() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dismissed {
		return briefLinger
	}
	return lingerTimeout
}

// nextBatch tops the output up from the streams' queues, in turns, and takes it.
// If there is nothing, the writer must return; last then says that the connection has drained.
func (c *conn) nextBatch(progressed []stream.Handler) (batch stream.Buffer, _ []stream.Handler, last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.sendable.head != nil && c.sendWindow > 0 && c.takesDataLocked() && !c.closed {
		s := c.sendable.head
		c.sendable.remove(s)
		n := s.writeDataLocked(s.queue.Bytes(), min(s.queue.Len(), turnSize))
		if s.done {
			continue
		}
		// Even if n is 0, the stream goes back on the list: other connections may have taken the room meanwhile.
		s.queue.Discard(c.limits.Budget, n)
		s.listLocked()
		if n > 0 && s.handler != nil && (len(progressed) == 0 || progressed[len(progressed)-1] != s.handler) {
			progressed = append(progressed, s.handler)
		}
	}
	batch, c.out, c.control, c.writerDue = c.out, stream.Buffer{}, 0, false
	if c.pingPlace != pingWritten {
		// The previous batch has been written, and the output has become the next.
		c.pingPlace--
	}
	c.withWriter = batch.Charged()
	if batch.Len() == 0 {
		c.writing = false
		last = c.draining && len(c.streams) == 0 && !c.closed
		if last {
			c.markClosedLocked(stream.Cut, nil)
		}
	}
	return batch, progressed, last
}
