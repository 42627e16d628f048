package proxytest

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"slices"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const defaultWindow, frameSize = 65535, 16 << 10

// GoAway is a GOAWAY frame.
type GoAway struct {
	LastID uint32
	Code   http2.ErrCode
	Detail string
}

// Peer is a scripted HTTP/2 connection with kproxy, as its client or as its backend. By itself it acknowledges
// SETTINGS and PING, returns credit, and notes what arrives. All else is up to the test.
type Peer struct {
	// Raw is the connection below TLS.
	Raw *Conn
	// TLS is zero in clear text.
	TLS tls.ConnectionState

	rig       *Rig
	backend   *Backend // nil for a client
	conn      net.Conn
	authority string
	token     string

	// writing is a lock that testing/synctest sees through: its holder may wait for the network.
	writing chan struct{}
	framer  *http2.Framer
	encoder *hpack.Encoder
	block   bytes.Buffer

	// Guarded by rig.mu.
	streams       map[uint32]*Stream
	lastID        uint32
	window        int
	initialWindow int
	settings      map[http2.SettingID]uint32
	goAways       []GoAway
	goAwaysSeen   int
	frames        map[http2.FrameType]int
	mute, stingy  bool
	closed        bool
}

func (r *Rig) newPeer(conn net.Conn, backend *Backend) *Peer {
	p := &Peer{
		rig: r, backend: backend, conn: conn, writing: make(chan struct{}, 1), framer: http2.NewFramer(conn, conn),
		streams: map[uint32]*Stream{}, window: defaultWindow, initialWindow: defaultWindow, frames: map[http2.FrameType]int{},
	}
	if secure, ok := conn.(*tls.Conn); ok {
		conn, p.TLS = secure.NetConn(), secure.ConnectionState()
	}
	p.Raw = conn.(*Conn)
	p.framer.AllowIllegalWrites = true
	p.framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	p.encoder = hpack.NewEncoder(&p.block)
	return p
}

// Frames writes whatever frames send does, valid or not. It reports whether the connection took them.
func (p *Peer) Frames(send func(f *http2.Framer) error) bool {
	p.writing <- struct{}{}
	defer func() { <-p.writing }()
	return send(p.framer) == nil
}

// Write sends raw bytes.
func (p *Peer) Write(raw []byte) bool {
	return p.Frames(func(*http2.Framer) error { _, err := p.conn.Write(raw); return err })
}

// Encode turns names and values into a header block, which must be the next that is sent.
func (p *Peer) Encode(pairs ...string) []byte {
	p.block.Reset()
	for pair := range slices.Chunk(pairs, 2) {
		_ = p.encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	return bytes.Clone(p.block.Bytes())
}

// Forget drops the encoder's buffers, for a test that measures memory. The Peer can send no more requests.
func (p *Peer) Forget() { p.block, p.encoder = bytes.Buffer{}, nil }

func writeBlock(f *http2.Framer, id uint32, block []byte, end bool) error {
	n := min(len(block), frameSize)
	err := f.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0 && err == nil; block = block[n:] {
		n = min(len(block), frameSize)
		err = f.WriteContinuation(id, n == len(block), block[:n])
	}
	return err
}

// Get sends a GET. Headers, here and elsewhere, are names and values by turns.
func (p *Peer) Get(target string, headers ...string) *Stream {
	return p.Open(true, p.Head("GET", target, headers...)...)
}

// Post sends a whole POST.
func (p *Peer) Post(target, body string, headers ...string) *Stream {
	p.rig.Helper()
	return p.Begin("POST", target, headers...).Send(body).End()
}

// Begin sends the head of a request that has a body.
func (p *Peer) Begin(method, target string, headers ...string) *Stream {
	return p.Open(false, p.Head(method, target, headers...)...)
}

// Head is the header list of a request from this client.
func (p *Peer) Head(method, target string, headers ...string) []string {
	head := append([]string{":method", method, ":scheme", "https", ":authority", p.authority, ":path", target}, headers...)
	if p.token != "" && !slices.Contains(headers, "authorization") {
		head = append(head, "authorization", "Bearer "+p.token)
	}
	return head
}

// Open begins a stream with exactly the given header list.
func (p *Peer) Open(end bool, headers ...string) (s *Stream) {
	p.Frames(func(f *http2.Framer) error {
		s = p.Reserve()
		return writeBlock(f, s.ID, p.Encode(headers...), end)
	})
	return s
}

// Reserve returns a client's next stream, for which the test writes the frames.
func (p *Peer) Reserve() (s *Stream) {
	p.rig.change(func() { s = p.addStreamLocked((p.lastID + 1) | 1) })
	return s
}

func (p *Peer) addStreamLocked(id uint32) *Stream {
	s := &Stream{ID: id, Peer: p, Backend: p.backend, stalled: p.stingy}
	p.streams[id], p.lastID = s, id
	return s
}

// GoAway sends a graceful GOAWAY.
func (p *Peer) GoAway(lastID uint32) {
	p.Frames(func(f *http2.Framer) error { return f.WriteGoAway(lastID, http2.ErrCodeNo, nil) })
}

// IgnorePings says whether PINGs go unanswered.
func (p *Peer) IgnorePings(ignore bool) { p.rig.change(func() { p.mute = ignore }) }

// Stall makes the streams that open from now on return no credit.
func (p *Peer) Stall() { p.rig.change(func() { p.stingy = true }) }

// Close closes the connection, without a word.
func (p *Peer) Close() { _ = p.Raw.Close() }

// Closed reports whether the connection has ended.
func (p *Peer) Closed() bool { return look(p.rig, func() bool { return p.closed }) }

// WantClosed waits for the connection to end.
func (p *Peer) WantClosed() {
	p.rig.Helper()
	p.rig.await("the connection to close", func() bool { return p.closed })
}

// GoAways returns those received so far.
func (p *Peer) GoAways() []GoAway {
	return look(p.rig, func() []GoAway { return slices.Clone(p.goAways) })
}

// WantGoAway waits for the next GOAWAY, which must carry code.
func (p *Peer) WantGoAway(code http2.ErrCode) (got GoAway) {
	p.rig.Helper()
	p.rig.await("GOAWAY", func() bool { return len(p.goAways) > p.goAwaysSeen })
	p.rig.change(func() { got = p.goAways[p.goAwaysSeen]; p.goAwaysSeen++ })
	if got.Code != code {
		p.rig.Fatalf("got GOAWAY %v (%s), want %v", got.Code, got.Detail, code)
	}
	return got
}

// Count is the number of frames of one type received so far, with those that are on their way. No time passes.
func (p *Peer) Count(kind http2.FrameType) int {
	p.rig.Sleep(0)
	return look(p.rig, func() int { return p.frames[kind] })
}

// Setting is what kproxy has announced.
func (p *Peer) Setting(id http2.SettingID) uint32 {
	return look(p.rig, func() uint32 { return p.settings[id] })
}

// run reads until the connection ends.
func (p *Peer) run() {
	defer p.rig.change(func() { p.closed = true })
	defer p.Close()
	if p.backend != nil {
		if _, err := io.CopyN(io.Discard, p.conn, int64(len(http2.ClientPreface))); err != nil {
			return
		}
	}
	for {
		frame, err := p.framer.ReadFrame()
		if err != nil {
			if invalid := p.framer.ErrorDetail(); invalid != nil {
				p.rig.Errorf("kproxy sent an invalid frame: %v", invalid)
			}
			return
		}
		var reply func(*http2.Framer) error
		if p.rig.change(func() { reply = p.noteLocked(frame) }); reply != nil {
			p.Frames(reply)
		}
	}
}

func (p *Peer) noteLocked(frame http2.Frame) (reply func(*http2.Framer) error) {
	header := frame.Header()
	p.frames[header.Type]++
	s := p.streams[header.StreamID]
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		if !f.IsAck() {
			p.noteSettingsLocked(f)
			return (*http2.Framer).WriteSettingsAck
		}
	case *http2.PingFrame:
		if !f.IsAck() && !p.mute {
			return func(w *http2.Framer) error { return w.WritePing(true, f.Data) }
		}
	case *http2.GoAwayFrame:
		p.goAways = append(p.goAways, GoAway{f.LastStreamID, f.ErrCode, string(f.DebugData())})
	case *http2.WindowUpdateFrame:
		if f.StreamID == 0 {
			p.window += int(f.Increment)
		} else if s != nil {
			s.credit += int(f.Increment)
		}
	case *http2.RSTStreamFrame:
		if s != nil && !s.reset {
			s.reset, s.code = true, f.ErrCode
		}
	case *http2.MetaHeadersFrame:
		if s == nil && p.backend != nil {
			s = p.addStreamLocked(f.StreamID)
			p.rig.inbox = append(p.rig.inbox, s)
			p.backend.requests++
		}
		if s != nil {
			s.noteHeadersLocked(f)
		}
	case *http2.DataFrame:
		return p.noteDataLocked(s, f)
	}
	return nil
}

func (p *Peer) noteSettingsLocked(f *http2.SettingsFrame) {
	p.settings = map[http2.SettingID]uint32{}
	_ = f.ForeachSetting(func(s http2.Setting) error { p.settings[s.ID] = s.Val; return nil })
	if window, ok := f.Value(http2.SettingInitialWindowSize); ok {
		p.initialWindow = int(window)
	}
}

func (p *Peer) noteDataLocked(s *Stream, f *http2.DataFrame) (reply func(*http2.Framer) error) {
	if s != nil {
		s.body, s.ended = append(s.body, f.Data()...), f.StreamEnded()
	}
	if f.Length == 0 {
		return nil
	}
	credits := s != nil && !s.ended && !s.stalled
	if s != nil && s.stalled {
		s.withheld += f.Length
	}
	return func(w *http2.Framer) error {
		if credits {
			_ = w.WriteWindowUpdate(f.StreamID, f.Length)
		}
		return w.WriteWindowUpdate(0, f.Length)
	}
}
