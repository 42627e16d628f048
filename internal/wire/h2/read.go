package h2

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/wire/panics"
	"github.com/kproxy/kproxy/internal/wire/socket"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

const (
	maxSettings = 100
	// pieceSize is the most of a DATA frame that is read before its handler sees it.
	pieceSize = 64 << 10
	// usefulData is the size from which a DATA frame is never part of a flood.
	usefulData = 64
)

func breach(detail string) error { return &ProtocolError{http2.ErrCodeProtocol, detail} }

// readFrames returns when the connection is beyond use, or with socket.ErrWouldWait when a client pauses.
func (c *conn) readFrames() error {
	defer panics.Catch(c.onPanic)
	for {
		if err := c.readFrame(); err != nil {
			return c.explain(err)
		}
	}
}

func (c *conn) readFrame() error {
	header, err := c.framer.ReadFrameHeader()
	switch {
	case err != nil:
	case !c.gotSettings && (header.Type != http2.FrameSettings || header.Flags.Has(http2.FlagSettingsAck)):
		err = breach("the first frame is not SETTINGS")
	case header.Type == http2.FrameData:
		err = c.readData(header)
	default:
		err = c.readOther(header)
	}
	if err != nil {
		return err
	}
	if c.block == nil {
		c.in.rest()
	}
	if c.hasWaiting.Load() {
		c.admitWaiting().deliver()
	}
	return nil
}

// explain turns the Framer's verdicts into ProtocolErrors.
func (c *conn) explain(err error) error {
	if errors.Is(err, socket.ErrWouldWait) {
		return err // It is common, and the search below allocates.
	}
	var code http2.ConnectionError
	switch {
	case errors.Is(err, http2.ErrFrameTooLarge):
		return &ProtocolError{http2.ErrCodeFrameSize, "a frame is too large"}
	case errors.As(err, &code):
		detail := "a frame is invalid"
		if cause := c.framer.ErrorDetail(); cause != nil {
			detail = cause.Error()
		}
		return &ProtocolError{http2.ErrCode(code), detail}
	}
	return err
}

// chargeFlood counts a frame that carried no work, and fails once the peer has sent too many.
func (c *conn) chargeFlood() error {
	if !c.flood.spend() {
		return &ProtocolError{http2.ErrCodeEnhanceYourCalm, "too many frames that carry nothing"}
	}
	return nil
}

// chargeClientFlood is for frames whose number follows from what one stream carried, such as the small writes of a pod.
// A backend is not charged for them, or one user could bring down a connection that others share.
func (c *conn) chargeClientFlood() error {
	if c.isServer {
		return c.chargeFlood()
	}
	return nil
}

func (c *conn) readOther(header http2.FrameHeader) error {
	frame, err := c.framer.ReadFrameForHeader(header)
	if err != nil {
		return c.onInvalidFrame(header, err)
	}
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		return c.onHeadersFrame(f)
	case *http2.ContinuationFrame:
		return c.onContinuation(f)
	case *http2.WindowUpdateFrame:
		return c.onWindowUpdate(f)
	case *http2.RSTStreamFrame:
		return c.onReset(f)
	case *http2.PingFrame:
		return c.onPing(f)
	case *http2.SettingsFrame:
		err = c.onSettingsFrame(f)
	case *http2.GoAwayFrame:
		err = c.role.onGoAway(f)
	case *http2.PushPromiseFrame:
		err = breach("PUSH_PROMISE is not allowed")
	case *http2.PriorityFrame:
		if f.StreamDep == f.StreamID {
			err = breach("a stream depends on itself")
		}
	}
	if err != nil {
		return err
	}
	return c.chargeFlood()
}

func (c *conn) onInvalidFrame(header http2.FrameHeader, err error) error {
	var invalid http2.StreamError
	if !errors.As(err, &invalid) {
		return err
	}
	if header.Type == http2.FrameHeaders {
		// Its block was not decoded, so the table is out of step.
		return &ProtocolError{invalid.Code, "a HEADERS frame is invalid"}
	}
	return c.failStream(header.StreamID, invalid.Code, "a frame is invalid")
}

// findLocked returns an open stream, or nil for a closed one. A frame on a stream that never was is an error.
func (c *conn) findLocked(id uint32) (*Stream, error) {
	if s := c.streams[id]; s != nil {
		return s, nil
	}
	// After our last GOAWAY a client may go on with streams that we ignore.
	if id%2 == 0 || id > c.lastID && (!c.isServer || !c.draining) {
		return nil, breach("a frame came on an idle stream")
	}
	return nil, nil
}

// failStream resets one stream for the peer's breach of the protocol.
func (c *conn) failStream(id uint32, code http2.ErrCode, detail string) error {
	tell, found, err := c.resetForBreach(id, code)
	if found {
		c.role.onStreamError(&ProtocolError{code, detail})
	}
	tell.deliver()
	if err != nil {
		return err
	}
	return c.chargeFlood()
}

func (c *conn) resetForBreach(id uint32, code http2.ErrCode) (tell closures, found bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.findLocked(id)
	switch {
	case s == nil:
		return nil, false, err
	case c.isServer && s.peerEnded && code == http2.ErrCodeProtocol:
		// The request may have run, and that code on its stream would make a Go client send it again.
		return nil, true, breach("an invalid frame followed a complete request")
	}
	c.writeResetLocked(id, code, !s.peerEnded)
	err = c.countCancelLocked(s)
	return s.closeLocked(nil, stream.Malformed), true, err
}

func (c *conn) countCancelLocked(s *Stream) error {
	if c.isServer && !s.answered && !c.cancels.spend() {
		return &ProtocolError{http2.ErrCodeEnhanceYourCalm, "too many streams were reset before their response"}
	}
	return nil
}

func (c *conn) checkBacklogLocked() error {
	if c.control > maxQueuedControl || c.isServer && c.out.Len() > maxOutput {
		return &ProtocolError{http2.ErrCodeEnhanceYourCalm, "the peer asks for replies and does not read them"}
	}
	return nil
}

// readData bypasses the Framer, which would keep a buffer as large as the largest frame.
func (c *conn) readData(header http2.FrameHeader) error {
	size, padding := int(header.Length), 0
	if header.Flags.Has(http2.FlagDataPadded) {
		var length [1]byte
		if size == 0 {
			return &ProtocolError{http2.ErrCodeFrameSize, "a padded frame is empty"}
		}
		if _, err := io.ReadFull(&c.in, length[:]); err != nil {
			return err
		}
		padding = int(length[0])
		if padding >= size {
			return breach("the padding is longer than its frame")
		}
		size -= 1 + padding
	}
	ends := header.Flags.Has(http2.FlagDataEndStream)
	s, code, err := c.admitData(header, size, ends)
	if err == nil && code != http2.ErrCodeNo {
		err = c.failStream(header.StreamID, code, "DATA is out of place, or does not fit its window or Content-Length")
	}
	if err == nil && size == 0 && !ends {
		err = c.chargeFlood()
	} else if err == nil && s == nil && size < usefulData {
		err = c.chargeClientFlood()
	}
	if err != nil {
		return err
	}
	if s != nil {
		c.role.onData(s, size)
	}

	block := stream.GetBlock(max(min(size, pieceSize), padding))
	defer stream.PutBlock(block)
	for more := true; more; more = size > 0 {
		piece := block[:min(size, pieceSize)]
		if _, err := io.ReadFull(&c.in, piece); err != nil {
			return err
		}
		size -= len(piece)
		if last := ends && size == 0; s != nil && (len(piece) > 0 || last) {
			h := s.receiver(last)
			if h != nil {
				h.OnData(piece, last)
			}
		}
	}
	_, err = io.ReadFull(&c.in, block[:padding])
	return err
}

// admitData does a DATA frame's accounting. It returns the stream to deliver to, or a code to reset it with.
func (c *conn) admitData(header http2.FrameHeader, size int, ends bool) (*Stream, http2.ErrCode, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.findLocked(header.StreamID)
	if err != nil {
		return nil, 0, err
	}
	c.recvOwed += int(header.Length)
	if c.recvOwed >= connWindow/4 {
		_ = c.framer.WriteWindowUpdate(0, uint32(c.recvOwed))
		c.recvOwed = 0
	}
	switch {
	case s == nil:
		if c.isServer && header.StreamID > c.resetID && header.StreamID <= c.lastID {
			c.writeResetLocked(header.StreamID, http2.ErrCodeStreamClosed, true)
		}
		return nil, 0, c.checkBacklogLocked()
	case s.peerEnded:
		return nil, http2.ErrCodeStreamClosed, nil
	case int32(header.Length) > s.recvWindow:
		return nil, http2.ErrCodeFlowControl, nil
	case !c.isServer && !s.answered,
		s.remaining >= 0 && (int64(size) > s.remaining || ends && int64(size) < s.remaining):
		return nil, http2.ErrCodeProtocol, nil
	}
	if s.remaining >= 0 {
		s.remaining -= int64(size)
	}
	s.recvWindow -= int32(header.Length)
	if padding := int(header.Length) - size; padding > 0 {
		s.grantLocked(padding)
	}
	return s, 0, nil
}

// receiver returns the handler for what the peer has just sent, which may be the last of it.
func (s *Stream) receiver(last bool) stream.Handler {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	h := s.handler
	if last && !s.done {
		s.endPeerLocked()
	}
	return h
}

// onTrailers takes a header block that follows a stream's head. Only the reader changes what it looks at.
func (c *conn) onTrailers(s *Stream, b *headerBlock) error {
	switch {
	case s.peerEnded:
		return c.failStream(b.id, http2.ErrCodeStreamClosed, "HEADERS came after the end of their stream")
	case !b.ends || b.pseudo != 0 || b.problem != "" || b.tooLarge || s.remaining > 0:
		return c.failStream(b.id, http2.ErrCodeProtocol, "trailers are malformed, or the body is shorter than Content-Length")
	}
	h := s.receiver(true)
	if h != nil {
		h.OnTrailers(b.request.Fields)
	}
	return nil
}

func (c *conn) onWindowUpdate(f *http2.WindowUpdateFrame) error {
	useful, overflow, err := c.addCredit(f.StreamID, int64(f.Increment))
	switch {
	case err != nil:
		return err
	case overflow && f.StreamID == 0:
		return &ProtocolError{http2.ErrCodeFlowControl, "the connection window overflows"}
	case overflow:
		return c.failStream(f.StreamID, http2.ErrCodeFlowControl, "a stream window overflows")
	case !useful:
		return c.chargeClientFlood()
	}
	return nil
}

// addCredit applies a WINDOW_UPDATE. Only tiny increments count as a flood: large ones soon overflow the window.
func (c *conn) addCredit(id uint32, n int64) (useful, overflow bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id == 0 {
		if c.fullWindow == 0 {
			c.fullWindow = defaultWindow + n
		}
		c.sendWindow += n
		if c.sendable.head != nil {
			c.wakeWriterLocked()
		}
		return n >= usefulData, c.sendWindow > maxWindow, nil
	}
	s, err := c.findLocked(id)
	if s == nil {
		return n >= usefulData, false, err
	}
	return n >= usefulData, !s.addCreditLocked(n), nil
}

func (c *conn) onReset(f *http2.RSTStreamFrame) error {
	tell, found, err := c.closeForReset(f)
	tell.deliver()
	if !found && err == nil {
		return c.chargeClientFlood()
	}
	return err
}

func (c *conn) closeForReset(f *http2.RSTStreamFrame) (tell closures, found bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.findLocked(f.StreamID)
	if s == nil {
		return nil, false, err
	}
	cause := stream.Reset
	if f.ErrCode == http2.ErrCodeRefusedStream && !c.isServer && !s.began() {
		cause = stream.Unsent
	}
	err = c.countCancelLocked(s)
	return s.closeLocked(nil, cause), true, err
}

func (c *conn) onPing(f *http2.PingFrame) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !f.IsAck() {
		_ = c.framer.WritePing(true, f.Data)
		return errors.Join(c.checkBacklogLocked(), c.chargeFlood())
	}
	if c.pingSent.IsZero() || binary.BigEndian.Uint64(f.Data[:]) != c.pingCount {
		return c.chargeFlood()
	}
	c.measureLocked(time.Since(c.pingSent))
	c.pingSent = time.Time{}
	c.countDataLocked(-c.confirming)
	if c.afterPing != nil {
		c.afterPing()
	}
	return nil
}

// measureLocked lowers the round-trip estimate at once and raises it slowly, so that one stall does not inflate it.
func (c *conn) measureLocked(sample time.Duration) {
	sample = max(sample, time.Microsecond) // a coarse clock may show none, and 0 stands for no measurement
	if c.rtt == 0 || sample < c.rtt {
		c.rtt = sample
	} else {
		c.rtt += min(sample-c.rtt, c.rtt) / 8
	}
}

func (c *conn) onSettingsFrame(f *http2.SettingsFrame) error {
	first, err := c.applySettings(f)
	if first && err == nil {
		c.role.onSettings()
	}
	return err
}

func (c *conn) applySettings(f *http2.SettingsFrame) (first bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.IsAck() {
		if c.settingsDue == 0 {
			return false, breach("SETTINGS were acknowledged twice")
		}
		c.settingsDue--
		if !c.settingsSent.IsZero() {
			c.measureLocked(time.Since(c.settingsSent))
			c.settingsSent = time.Time{}
			// Whatever credit the peer adds to the connection's window at the start has come by now.
			c.fullWindow = cmp.Or(c.fullWindow, defaultWindow)
		}
		return false, nil
	}
	if f.NumSettings() > maxSettings {
		return false, &ProtocolError{http2.ErrCodeEnhanceYourCalm, "a SETTINGS frame has too many entries"}
	}
	// RFC 9113 lets a setting repeat, and the last value stands. Streams are adjusted once, so that costs nothing.
	window := c.peerWindow
	for i := range f.NumSettings() {
		setting := f.Setting(i)
		if err := setting.Valid(); err != nil {
			return false, err
		}
		switch setting.ID {
		case http2.SettingInitialWindowSize:
			window = int64(setting.Val)
		case http2.SettingMaxFrameSize:
			c.peerFrameSize = int(setting.Val)
		case http2.SettingMaxConcurrentStreams:
			c.peerStreams = int(min(setting.Val, maxStreamID))
		case http2.SettingMaxHeaderListSize:
			c.peerHeaderSize = int(min(setting.Val, maxWindow))
		}
	}
	_ = c.framer.WriteSettingsAck()
	if change := window - c.peerWindow; change != 0 {
		c.peerWindow = window
		for _, s := range c.streams {
			if !s.addCreditLocked(change) {
				return false, &ProtocolError{http2.ErrCodeFlowControl, "a stream window overflows"}
			}
		}
	}
	first, c.gotSettings = !c.gotSettings, true
	return first, c.checkBacklogLocked()
}
