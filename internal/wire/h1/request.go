package h1

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/kproxy/kproxy/internal/wire/stream"
)

// refusal is why a request is not relayed. It never quotes the client, whose bytes may hold a credential.
type refusal struct {
	status  int
	problem string
}

// unparsable explains an error of http.ReadRequest, which has no exported types for them.
func unparsable(err error) *refusal {
	if text := err.Error(); strings.HasPrefix(text, "unsupported transfer encoding") || strings.HasPrefix(text, "too many transfer encodings") {
		return &refusal{http.StatusNotImplemented, "the only Transfer-Encoding that can be relayed is one of chunked"}
	}
	return &refusal{http.StatusBadRequest, "the request line or a header line is not valid HTTP/1.1"}
}

// vet makes the checks that http.ReadRequest leaves to a server.
func vet(r *http.Request, req *stream.Request) *refusal {
	for name := range r.Header {
		if !httpguts.ValidHeaderFieldName(name) {
			return &refusal{http.StatusBadRequest, "a header name is not a token"}
		}
	}
	switch {
	case r.ProtoMajor != 1:
		return &refusal{http.StatusHTTPVersionNotSupported, "the request is not HTTP/1; over TLS, offer h2 by ALPN to speak HTTP/2"}
	case r.Method == http.MethodConnect || req.Target == "":
		return &refusal{http.StatusBadRequest, "the request does not name a path"}
	case r.Host == "" && r.ProtoAtLeast(1, 1), !httpguts.ValidHostHeader(r.Host):
		return &refusal{http.StatusBadRequest, "Host is missing or invalid"}
	case r.Header["Expect"] != nil && !expectsContinue(r):
		return &refusal{http.StatusExpectationFailed, "the only Expect that can be met is 100-continue"}
	case req.Upgrade && req.HasBody:
		return &refusal{http.StatusBadRequest, "a request to upgrade cannot have a body"}
	}
	return nil
}

// mustBeLast reports whether the connection has to close after a request.
//
// Whatever follows a refused upgrade was meant for the tunnel, and must not be read as a request. And net/http
// silently drops framing that a hop in front may have obeyed: a Transfer-Encoding in HTTP/1.0, and a
// Content-Length beside chunks (RFC 9112, section 6.1).
func mustBeLast(r *http.Request, req *stream.Request) bool {
	return r.Close || req.Upgrade || !r.ProtoAtLeast(1, 1) || len(r.TransferEncoding) > 0
}

func expectsContinue(r *http.Request) bool {
	return httpguts.HeaderValuesContainsToken(r.Header["Expect"], "100-continue")
}

// convert gives a request the form that it would have in HTTP/2. An upgrade keeps the two lines that ask for it.
func convert(r *http.Request) *stream.Request {
	req := &stream.Request{Method: r.Method, Authority: r.Host, Target: r.RequestURI, Length: -1, HasBody: r.ContentLength != 0}
	if r.ContentLength >= 0 && r.Header["Content-Length"] != nil {
		req.Length = r.ContentLength
	}
	if !strings.HasPrefix(req.Target, "/") && (req.Target != "*" || r.Method != http.MethodOptions) {
		// The absolute form, of which net/http has already taken the host. Without one, a "://" is part of the path or query.
		_, rest, _ := strings.Cut(req.Target, "://")
		req.Target = ""
		if r.URL.Host != "" && strings.IndexAny(rest, "/?") == strings.IndexByte(rest, '/') && strings.Contains(rest, "/") {
			req.Target = rest[strings.IndexByte(rest, '/'):]
		}
	}
	hopByHop := connectionOptions(r.Header["Connection"])
	// An upgrade to h2c would let the client write requests of its own on kproxy's connection.
	req.Upgrade = hopByHop["upgrade"] && r.Header.Get("Upgrade") != "" &&
		!slices.ContainsFunc(r.Header["Upgrade"], namesHTTP) && r.ProtoAtLeast(1, 1)

	req.Fields = fieldsOf(r.Header, func(name string) bool {
		switch name {
		case "upgrade":
			return req.Upgrade
		case "content-length", "expect", "host", "http2-settings": // kproxy answers Expect itself
			return false
		case "te":
			return slices.Equal(r.Header["Te"], []string{"trailers"})
		}
		return !stream.ConnectionSpecific(name) && !hopByHop[name]
	})
	if req.Upgrade {
		req.Fields = append(req.Fields, stream.Field{Name: "connection", Value: "Upgrade"})
	}
	return req
}

// connectionOptions returns a set, since a client may send very many options beside very many headers.
func connectionOptions(values []string) (options map[string]bool) {
	for _, value := range values {
		for option := range strings.SplitSeq(value, ",") {
			option = strings.ToLower(strings.Trim(option, " \t"))
			if option == "keep-alive" {
				continue // what many clients always send; it is dropped anyway
			}
			if options == nil {
				options = map[string]bool{}
			}
			options[option] = true
		}
	}
	return options
}

func namesHTTP(protocols string) bool {
	for protocol := range strings.SplitSeq(strings.ToLower(protocols), ",") {
		name, _, _ := strings.Cut(strings.TrimSpace(protocol), "/")
		if name == "h2c" || name == "h2" || name == "http" || name == "tls" {
			return true
		}
	}
	return false
}

// fieldsOf sorts by name, so that a client that repeats its headers repeats the result.
func fieldsOf(header http.Header, keep func(lowerName string) bool) stream.Fields {
	fields := make(stream.Fields, 0, len(header)+1)
	for key, values := range header {
		if name := lower(key); keep(name) {
			for _, value := range values {
				fields = append(fields, stream.Field{Name: name, Value: value})
			}
		}
	}
	slices.SortStableFunc(fields, func(a, b stream.Field) int { return cmp.Compare(a.Name, b.Name) })
	return fields
}
