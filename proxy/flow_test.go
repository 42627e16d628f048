package proxy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/testing/proxytest"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

func buffered(r *rig) int { return int(r.Status().Budget.Used) }

func TestUnreadLogsStallOnlyThemselves(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		unharmed, text := bystander(r), pattern(1<<20)
		client := r.Connect(caller{Token: "good-token", Settings: []http2.Setting{{ID: http2.SettingInitialWindowSize, Val: 1 << 10}}})
		var logs, feeds []*proxytest.Stream
		var sent int
		for range 20 {
			logs = append(logs, client.Get(wholeLog).Stall())
			feed := r.WantRequest().Begin(200)
			sent, feeds = feed.Offer(text), append(feeds, feed)
			equal(r, "bytes that kproxy took", sent, stream.InitialWindow)
		}
		between(r, "buffered bytes", buffered(r), 20*(sent-1<<10), 20*sent)
		unharmed()
		r.Within(0, func() { roundTrip(r, client) })

		r.Sleep(20 * time.Second)
		logs[0].Resume()
		feeds[0].Send(text[sent : 2*sent]).End()
		logs[0].WantBody(text[:2*sent])
		for i := 1; i < len(logs); i++ {
			logs[i].Reset(http2.ErrCodeCancel)
			feeds[i].WantReset(http2.ErrCodeCancel)
		}
		r.Sleep(0)
		equal(r, "buffered bytes", buffered(r), 0)
	})
}

func TestClientThatStopsReadingItsSocketStallsOnlyItself(t *testing.T) {
	for _, protocol := range protocols {
		runCase(t, protocol, func(r *rig) {
			r.Config.Limits.BufferMemory = 8 << 20
			r.StartScripted(1)
			unharmed, text := bystander(r), pattern(4<<20)
			var readAll func(string)
			if protocol == "h2" {
				client := r.Connect(caller{Token: "good-token", Settings: []http2.Setting{{ID: http2.SettingInitialWindowSize, Val: 1 << 30}}})
				client.Frames(func(f *http2.Framer) error { return f.WriteWindowUpdate(0, 1<<30) })
				client.Raw.SetDeaf(true)
				logs := client.Get(podLog)
				readAll = func(want string) { client.Raw.SetDeaf(false); logs.WantBody(want) }
			} else {
				client := dialWire(r, caller{}).send(head("GET", podLog, "Authorization: Bearer good-token"))
				readAll = func(want string) { equal(r, "body", client.wantAnswer(200).body, want) }
			}
			feed := r.WantRequest().Begin(200)
			sent := feed.Offer(text)
			between(r, "bytes that kproxy took", sent, proxytest.SocketBuffer, 2<<20)
			r.Sleep(20 * time.Second)
			equal(r, "bytes that it took later", feed.Offer(text[sent:]), 0)
			unharmed()
			feed.End()
			readAll(text[:sent])
		})
	}
}

func TestStalledUploadsStallOnlyThemselves(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		unharmed, client, text := bystander(r), r.Client(), pattern(1<<20)
		var posts, seen []*proxytest.Stream
		var sent int
		for range 20 {
			post := client.Begin("POST", pods)
			posts, seen = append(posts, post), append(seen, r.WantRequest().Stall())
			sent = post.Offer(text)
			between(r, "bytes that kproxy took", sent, stream.InitialWindow, 4*stream.InitialWindow)
		}
		unharmed()
		seen[19].Resume()
		posts[19].Send(text[sent:]).End()
		seen[19].WantBody(text)
		for i, post := range posts {
			post.Reset(http2.ErrCodeCancel)
			seen[i].WantReset(http2.ErrCodeCancel)
		}
		r.Sleep(0)
		equal(r, "buffered bytes", buffered(r), 0)
	})
}

func TestWindowGrowsOnlyForAReaderThatKeepsUp(t *testing.T) {
	for pause, want := range map[time.Duration][2]int{0: {480 << 10, 2 << 20}, 10 * time.Millisecond: {1, 128 << 10}} {
		runCase(t, pause.String(), func(r *rig) {
			r.Config.Limits.BufferMemory = 16 << 20
			r.StartScripted(1)
			logs, piece := r.Client().Get(podLog), pattern(16<<10)
			feed := r.WantRequest().Begin(200)
			for range 128 {
				feed.Send(piece)
				logs.WantData(piece)
				r.Sleep(pause)
			}
			logs.Stall()
			between(r, "window", feed.Offer(pattern(4<<20)), want[0], want[1])
		})
	}
}

func TestWindowsOfZeroAndOneByteAreObeyed(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		unharmed := bystander(r)
		client := r.Connect(caller{Settings: []http2.Setting{{ID: http2.SettingInitialWindowSize, Val: 0}}})
		get := client.Get(pods).Stall()
		r.WantRequest().Respond(200, "abcdef")
		get.WantStatus(200).WantQuiet().Grant(1)
		get.WantData("a").WantQuiet()
		window := func(size uint32) {
			client.Frames(func(f *http2.Framer) error {
				return f.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: size})
			})
		}
		window(2)
		get.WantData("bc").WantQuiet()
		window(0)
		get.Grant(2)
		get.WantQuiet().Grant(3)
		get.WantBody("def")
		unharmed()
	})
}

func TestStreamsShareAFullConnectionInTurns(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		client := r.Connect(caller{Settings: []http2.Setting{{ID: http2.SettingInitialWindowSize, Val: 1 << 30}}})
		bulk, text := client.Get(podLog), pattern(1<<20)
		feed := r.WantRequest().Begin(200).Send(text)
		bulk.WantData(text)
		client.Raw.SetDeaf(true)
		sent := feed.Offer(text)
		get := client.Get(pods)
		r.WantRequest().Respond(200, "small")
		r.Net.Host(proxytest.Address).SetDelay(time.Millisecond)
		r.Sleep(0)
		client.Raw.SetDeaf(false)
		get.WantBody("small")
		between(r, "bulk bytes that went first", len(bulk.Unread()), 0, sent/2)
	})
}

func TestBudgetClosesTheClientThatHoldsTheMost(t *testing.T) {
	run(t, func(r *rig) {
		r.Config.Limits.BufferMemory = 1 << 20
		r.StartScripted(1)
		unharmed, text := bystander(r), pattern(stream.InitialWindow)
		stall := func(streams int) *proxytest.Peer {
			client := r.Connect(caller{Token: "good-token", Settings: []http2.Setting{{ID: http2.SettingInitialWindowSize, Val: 0}}})
			for range streams {
				client.Get(wholeLog)
				r.WantRequest().Begin(200).Send(text)
			}
			return client
		}
		modest, greedy := stall(2), stall(30)
		r.Within(250*time.Millisecond, greedy.WantClosed)
		r.Sleep(time.Second)
		equal(r, "the modest client was closed", modest.Closed(), false)
		equal(r, "buffered bytes", buffered(r), 2*len(text))
		equal(r, "log lines", r.Logged("limits.buffer_memory"), 1)
		unharmed()
	})
}

func TestBudgetGivesUpReplayBeforeAnyClient(t *testing.T) {
	run(t, func(r *rig) {
		r.Config.Limits.BufferMemory = 1 << 20
		r.StartScripted(1)
		client, body := r.Client(), pattern(60<<10)
		var posts, seen []*proxytest.Stream
		for range 30 {
			posts, seen = append(posts, client.Post(pods, body)), append(seen, r.WantRequest().WantBody(body))
			// The guard rests after each pass. A request that finds the budget exceeded meanwhile is refused.
			r.Sleep(200 * time.Millisecond)
		}
		r.Sleep(time.Second)
		between(r, "buffered bytes", buffered(r), 0, 1<<20)
		seen[0].Reset(http2.ErrCodeRefusedStream)
		posts[0].WantRefusal(429, "did not run the request")
		for i := 1; i < len(posts); i++ {
			seen[i].Respond(201, "")
			posts[i].WantStatus(201)
		}
	})
}

func TestBudgetCoversWhatWaitsForTheSocket(t *testing.T) {
	run(t, func(r *rig) {
		r.Config.Limits.BufferMemory = 1 << 20
		r.StartScripted(1)
		unharmed, client := bystander(r), r.Client()
		client.Raw.SetDeaf(true)
		client.Get(pods)
		r.WantRequest().Headers(true, ":status", "200", "warning", strings.Repeat("\xff", 1500<<10))
		r.Sleep(time.Second)
		equal(r, "buffered bytes", buffered(r), 0)
		unharmed()
	})
}

func TestBudgetCoversHeaders(t *testing.T) {
	large := strings.Repeat("\xff", 300<<10)
	for name, hold := range map[string]func(*rig){
		"unfinished in HTTP/1.1": func(r *rig) { dialWire(r, caller{Cleartext: true}).send("GET / HTTP/1.1\r\nX-Large: " + large) },
		"unfinished in HTTP/2": func(r *rig) {
			client := r.Connect(caller{Cleartext: true})
			block := client.Encode(client.Head("GET", pods, "x-large", large)...)
			client.Frames(func(f *http2.Framer) error {
				err := f.WriteHeaders(http2.HeadersFrameParam{StreamID: 1})
				for ; len(block) > 16<<10 && err == nil; block = block[16<<10:] {
					err = f.WriteContinuation(1, false, block[:16<<10])
				}
				return err
			})
		},
		"of an open request": func(r *rig) { r.Connect(caller{Cleartext: true}).Get(pods, "x-large", large) },
	} {
		runCase(t, name, func(r *rig) {
			r.Config.Limits.BufferMemory = 2 << 20
			r.StartScripted(1)
			unharmed := bystander(r)
			for range 12 {
				hold(r)
				r.Sleep(250 * time.Millisecond)
			}
			between(r, "buffered bytes", buffered(r), 250<<10, 2<<20)
			between(r, fmt.Sprint("connections that hold ", len(large), " bytes"), r.Status().Listeners[1].Connections, 1, 7)
			unharmed()
		})
	}
}

func TestUploadInTinyFramesArrivesWholeInFewerFrames(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		client := r.Client()
		post := client.Begin("POST", pods)
		seen := r.WantRequest()
		seen.Backend.SetDelay(10 * time.Millisecond)
		r.Within(50*time.Millisecond, func() {
			client.Write([]byte(strings.Repeat(frame(http2.FrameData, 0, post.ID, "."), 10000)))
			post.End()
			seen.WantBody(strings.Repeat(".", 10000))
		})
		between(r, "frames", seen.Peer.Count(http2.FrameData), 1, 2100)
	})
}

// An aggregated API chooses the pace of its own events.
func TestTricklingEventsHoldUpNoOtherLargeEvent(t *testing.T) {
	run(t, func(r *rig) {
		const opening = `{"type":"MODIFIED","object":{"metadata":{"resourceVersion":"11"},"data":"`
		r.Config.Limits.BufferMemory = 4 << 20
		r.StartScripted(1)
		var slow []*proxytest.Stream
		for range 3 {
			_, feed := openWatch(r, r.Client())
			slow = append(slow, feed.Send(opening+strings.Repeat("x", 600<<10)))
			r.Sleep(0)
		}
		watch, feed := openWatch(r, r.Client())
		large := opening + strings.Repeat("x", 200<<10) + "\"}}\n"
		rest := large
		for range 12 {
			for _, s := range slow {
				s.Offer("x")
			}
			rest = rest[feed.Offer(rest):]
			r.Sleep(250 * time.Millisecond)
		}
		equal(r, "bytes of the event that arrived in 3 s", len(watch.Unread()), len(large))
	})
}
