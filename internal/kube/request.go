// Package kube reads requests the way a Kubernetes apiserver does, and writes the replies that its
// clients expect.
//
// Policies and retries rest on kproxy and the apiserver agreeing about what a request is, however it
// is spelled. So nothing here cleans up or second-guesses a URL: each function gives the apiserver's
// own reading, oddities included. Results borrow from their arguments wherever no decoding is needed.
package kube

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
)

// Request is what the apiserver will take a request to be: the attributes that it authorises.
type Request struct {
	// IsResource is false for paths such as /version and /apis/apps/v1, which set only Verb and Path.
	IsResource bool
	// LegacyWatch means that the path has the form /api/v1/watch/....
	LegacyWatch bool

	// Verb is a Kubernetes verb, or empty for a method that has none. For a non-resource request
	// it is the method in lower case.
	Verb        string
	Group       string
	Version     string
	Resource    string
	Subresource string
	Namespace   string
	// Name comes from the path or, for a list or watch, from a field selector on metadata.name.
	// The apiserver ignores that selector if another option is malformed, but then fails the request.
	Name string
	// Path is percent-decoded.
	Path string
}

var (
	errNotAPath      = errors.New(`the request target must begin with "/"`)
	errControlByte   = errors.New("the request target holds a control character; percent-encode it")
	errNoResource    = errors.New(`the path names no resource after "watch" or "proxy"`)
	errTooManyParams = fmt.Errorf("the query has more than %d parameters", maxQueryParams)
)

// Classify reads a request from its method and its target, which is the raw path and query.
// It fails for a target that no apiserver would serve, or that two apiservers would read differently.
func Classify(method, target string) (Request, error) {
	path, query, err := splitTarget(target)
	if err != nil {
		return Request{}, err
	}
	r := Request{Path: path}

	// The longest form that matters is apis/G/V/watch/namespaces/N/resource/name/subresource.
	var storage [9]string
	parts := splitPath(storage[:0], path)
	switch {
	case len(parts) >= 3 && parts[0] == "api":
		r.Version, parts = parts[1], parts[2:]
	case len(parts) >= 4 && parts[0] == "apis":
		r.Group, r.Version, parts = parts[1], parts[2], parts[3:]
	default:
		r.Verb = lowerMethod(method)
		return r, nil
	}
	r.IsResource = true

	if parts[0] == "watch" || parts[0] == "proxy" {
		if len(parts) == 1 {
			return Request{}, errNoResource
		}
		r.Verb, parts = parts[0], parts[1:]
		r.LegacyWatch = r.Verb == "watch"
	} else {
		r.Verb = resourceVerb(method)
	}
	r.setObject(parts)
	if r.Name == "" {
		r.setCollectionVerb(query)
	}
	return r, nil
}

// setObject reads [namespaces/N/]resource[/name[/subresource]].
func (r *Request) setObject(parts []string) {
	if len(parts) > 1 && parts[0] == "namespaces" {
		r.Namespace = parts[1]
		// These two are subresources of the namespace itself.
		if len(parts) > 2 && parts[2] != "status" && parts[2] != "finalize" {
			parts = parts[2:]
		}
	}
	r.Resource = parts[0]
	if len(parts) > 1 {
		r.Name = parts[1]
	}
	// After the proxy verb, the rest of the path belongs to the proxied server.
	if len(parts) > 2 && r.Verb != "proxy" {
		r.Subresource = parts[2]
	}
}

// setCollectionVerb refines the verb of a request whose path names no object.
func (r *Request) setCollectionVerb(query string) {
	switch r.Verb {
	case "delete":
		r.Verb = "deletecollection"
	case "get":
		r.Verb = "list"
		if watch, _ := QueryBool(query, "watch"); watch {
			r.Verb = "watch"
		}
		if selector, _ := QueryValue(query, "fieldSelector"); selector != "" {
			r.Name = selectedName(selector)
		}
	}
}

// IsWatch reports whether a successful response will be a stream of watch events.
// The method need not be GET: custom resources are served by the verb alone.
func (r *Request) IsWatch() bool {
	return r.Verb == "watch" && r.IsResource && r.Subresource == ""
}

// LongRunning reports whether the apiserver exempts the request from its timeout.
func (r *Request) LongRunning() bool {
	return r.Verb == "watch" || r.Subresource == "log" || r.Connects() ||
		!r.IsResource && strings.HasPrefix(r.Path, "/debug/pprof/")
}

// Connects reports whether the request reaches into a pod, service or node, so that even a GET
// may have effects and must not be repeated.
func (r *Request) Connects() bool {
	switch r.Subresource {
	case "exec", "attach", "portforward":
		return true
	}
	return r.Proxied()
}

// Proxied reports whether the answer may come from a pod, service or node, which could imitate
// anything that the apiserver says.
func (r *Request) Proxied() bool {
	return r.Verb == "proxy" || r.Subresource == "proxy"
}

// GroupResource names the resource as in "pods", "pods/log" or "deployments.apps/scale".
// It is empty for a non-resource request.
func (r *Request) GroupResource() string {
	switch {
	case r.Group == "" && r.Subresource == "":
		return r.Resource
	case r.Subresource == "":
		return r.Resource + "." + r.Group
	case r.Group == "":
		return r.Resource + "/" + r.Subresource
	}
	return r.Resource + "." + r.Group + "/" + r.Subresource
}

// splitTarget returns the decoded path and the raw query.
func splitTarget(target string) (path, query string, err error) {
	if !strings.HasPrefix(target, "/") && target != "*" {
		return "", "", errNotAPath
	}
	for i := range len(target) {
		if c := target[i]; c < ' ' || c == 0x7f {
			return "", "", errControlByte
		}
	}
	path, query, _ = strings.Cut(target, "?")
	// Depending on the Go release that built it, an apiserver reads all of such a query or none of it.
	if tooManyParams(query) {
		return "", "", errTooManyParams
	}
	if strings.IndexByte(path, '%') >= 0 {
		if path, err = url.PathUnescape(path); err != nil {
			return "", "", fmt.Errorf("the path is not properly percent-encoded: %w", err)
		}
	}
	return path, query, nil
}

// splitPath fills parts, up to its capacity, with the segments of path. Inner empty segments count.
func splitPath(parts []string, path string) []string {
	rest := strings.Trim(path, "/")
	for rest != "" && len(parts) < cap(parts) {
		end := strings.IndexByte(rest, '/')
		if end < 0 {
			return append(parts, rest)
		}
		parts, rest = append(parts, rest[:end]), rest[end+1:]
	}
	return parts
}

func resourceVerb(method string) string {
	switch method {
	case http.MethodGet, http.MethodHead:
		return "get"
	case http.MethodPost:
		return "create"
	case http.MethodPut:
		return "update"
	case http.MethodPatch:
		return "patch"
	case http.MethodDelete:
		return "delete"
	}
	return ""
}

func lowerMethod(method string) string {
	if method == http.MethodGet {
		return "get" // spares probes and discovery an allocation
	}
	return strings.ToLower(method)
}
