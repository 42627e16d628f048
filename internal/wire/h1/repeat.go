package h1

import (
	"bytes"
	"net/http"
	"net/url"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

// maxRepeatedFields bounds what a connection remembers, together with the size of its reader's buffer.
const maxRepeatedFields = 32

// repeatable is a connection's latest plain GET. A client sends the same header lines with each, and parsing them,
// the token above all, would be a sixth of kproxy's work. The same bytes can only give the same result.
type repeatable struct {
	lines   string // all that follows the request line, as it came; empty if there has been no such GET
	request stream.Request
}

// cutGet splits off the request line of a GET in HTTP/1.1 for a path, if that is what arrived begins with.
func cutGet(arrived []byte) (target, rest []byte, ok bool) {
	line, rest, whole := bytes.Cut(arrived, []byte("\r\n"))
	line, isGet := bytes.CutPrefix(line, []byte("GET "))
	target, version, _ := bytes.Cut(line, []byte(" "))
	return target, rest, whole && isGet && string(version) == "HTTP/1.1" && bytes.HasPrefix(target, []byte("/"))
}

// linesOfGet copies the header lines of a GET whose head has arrived whole, and returns the size of that head, or 0.
func linesOfGet(arrived []byte) (lines string, headSize int) {
	const lastLine = "\r\n\r\n"
	_, rest, ok := cutGet(arrived)
	end := bytes.Index(rest, []byte(lastLine))
	if !ok || end < 0 {
		return "", 0
	}
	lines = string(rest[:end+len(lastLine)])
	return lines, len(arrived) - len(rest) + len(lines)
}

// remember takes what net/http has made of exactly those lines, unless they ask for more than a plain GET does.
func (last *repeatable) remember(lines string, r *http.Request, req *stream.Request) {
	if vet(r, req) == nil && !mustBeLast(r, req) && !req.HasBody && cap(req.Fields) <= maxRepeatedFields {
		last.lines, last.request = lines, *req
		last.request.Method, last.request.Target = http.MethodGet, "" // Either would keep the request line alive.
	}
}

// match returns the request with which arrived begins, and the size of its head, if it differs only in its target.
func (last *repeatable) match(arrived []byte) (req *stream.Request, headSize int) {
	target, rest, ok := cutGet(arrived)
	if !ok || last.lines == "" || len(rest) < len(last.lines) || string(rest[:len(last.lines)]) != last.lines {
		return nil, 0
	}
	req = new(last.request)
	req.Target = string(target)
	if _, err := url.ParseRequestURI(req.Target); err != nil { // as net/http does
		return nil, 0
	}
	return req, len(arrived) - len(rest) + len(last.lines)
}
