package h1

import (
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

// reading is all that a connection goes by, once it has read a head.
type reading struct {
	request       *stream.Request
	refused, last bool
	unread        string
}

func readWith(t *testing.T, last *repeatable, sent string) (got reading, repeated bool) {
	in := &input{conn: strings.NewReader(sent), budget: stream.NewBudget(1 << 20), latestGet: *last}
	if in.await() != nil {
		t.Skip()
	}
	r, req, err := in.readHead(2 << 10)
	if err != nil {
		return reading{refused: true}, false
	}
	unread, _ := io.ReadAll(in.reader)
	*last = in.latestGet
	return reading{req, r != nil && vet(r, req) != nil, r != nil && mustBeLast(r, req), string(unread)}, r == nil
}

const plainLines = "Host: k\r\nAuthorization: Bearer x\r\nAccept: */*\r\n\r\n"

func TestOnlyAPlainGetIsRepeated(t *testing.T) {
	for lines, want := range map[string]bool{
		plainLines: true,
		"Connection: keep-alive\r\n" + plainLines:                        true,
		"Connection: close\r\n" + plainLines:                             false,
		"Content-Length: 1\r\n" + plainLines:                             false,
		"Transfer-Encoding: chunked\r\n" + plainLines:                    false,
		"Connection: upgrade\r\nUpgrade: websocket\r\n" + plainLines:     false,
		"Connection: a\r\n" + strings.Repeat("A: b\r\n", 2) + plainLines: true,
		"Expect: more\r\n" + plainLines:                                  false,
		"Host: k\n\nGET /hidden HTTP/1.1\r\n" + plainLines:               false,
		strings.Repeat("A: b\r\n", maxRepeatedFields) + plainLines:       false,
	} {
		var last repeatable
		readWith(t, &last, "GET /a HTTP/1.1\r\n"+lines)
		if _, repeated := readWith(t, &last, "GET /b?c=d HTTP/1.1\r\n"+lines); repeated != want {
			t.Errorf("%q was taken for a repeat: %v", lines, repeated)
		}
	}
}

// FuzzRepeat reads one head with and without another before it.
func FuzzRepeat(f *testing.F) {
	for _, line := range []string{
		"GET /b?c=d HTTP/1.1", "GET //b HTTP/1.1", "GET /%zz HTTP/1.1", "GET /a b HTTP/1.1", "GET /a\nb HTTP/1.1", "GET /\x00 HTTP/1.1",
		"GET http://other/ HTTP/1.1", "GET * HTTP/1.1", "GET /b HTTP/1.0", "HEAD /b HTTP/1.1", "\r\nGET /b HTTP/1.1",
		"GET /" + strings.Repeat("b", 2<<10) + " HTTP/1.1",
	} {
		f.Add(plainLines, line, "")
		f.Add("Content-Length: 0\r\nPragma: no-cache\r\n"+plainLines, line, "GET /next")
		f.Add("Host: k\n\nGET /hidden HTTP/1.1\r\n"+plainLines, line, "")
	}
	f.Fuzz(func(t *testing.T, lines, requestLine, behind string) {
		var last repeatable
		readWith(t, &last, "GET /a HTTP/1.1\r\n"+lines)
		second := requestLine + "\r\n" + lines + behind
		got, _ := readWith(t, &last, second)
		want, _ := readWith(t, &repeatable{}, second)
		if !reflect.DeepEqual(got, want) {
			t.Errorf("after another: %+v %+v; alone: %+v %+v", got, got.request, want, want.request)
		}
	})
}
