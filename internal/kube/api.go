package kube

import (
	"net/url"
	"strings"
)

// API is what one apiserver may serve and its peer not: a group, one of its versions, a resource or a subresource.
// The zero value is none.
type API struct {
	Group       string `json:"group,omitempty"`
	Version     string `json:"version,omitempty"`
	Resource    string `json:"resource,omitempty"`
	Subresource string `json:"subresource,omitempty"`
}

// String gives the API as in "batch/v1/jobs/status" or "v1/pods".
func (a API) String() string {
	return strings.Trim(a.Group+"/"+a.Version+"/"+a.Resource+"/"+a.Subresource, "/")
}

// Clone returns a copy that keeps no request's path alive.
func (a API) Clone() API {
	return API{strings.Clone(a.Group), strings.Clone(a.Version), strings.Clone(a.Resource), strings.Clone(a.Subresource)}
}

// API is what an apiserver must serve to answer the request. A group's discovery and OpenAPI documents need that group.
func (r *Request) API() API {
	if r.IsResource {
		return API{r.Group, r.Version, r.Resource, r.Subresource}
	}
	rest, found := strings.CutPrefix(strings.TrimPrefix(r.Path, "/openapi/v3"), "/apis/")
	if !found {
		return API{}
	}
	group, version, _ := strings.Cut(strings.TrimSuffix(rest, "/"), "/")
	if group == "" {
		return API{}
	}
	return API{Group: group, Version: version}
}

// BuiltIn reports whether kube-apiserver serves the group with its own code. The suffix k8s.io proves nothing:
// metrics.k8s.io is an extension server's, and gateway.networking.k8s.io holds custom resources.
func BuiltIn(group string) bool {
	switch group {
	case "", "apps", "autoscaling", "batch", "extensions", "policy",
		"admissionregistration.k8s.io", "apiextensions.k8s.io", "apiregistration.k8s.io", "authentication.k8s.io",
		"authorization.k8s.io", "certificates.k8s.io", "coordination.k8s.io", "discovery.k8s.io", "events.k8s.io",
		"flowcontrol.apiserver.k8s.io", "internal.apiserver.k8s.io", "lifecycle.k8s.io", "networking.k8s.io", "node.k8s.io",
		"rbac.authorization.k8s.io", "resource.k8s.io", "scheduling.k8s.io", "storage.k8s.io", "storagemigration.k8s.io":
		return true
	}
	return false
}

// MayBeOwnProtocol reports whether a WebSocket subprotocol could mean something to the server of a watch on the API.
// An apiserver confirms any and ignores it, so browsers, which must offer one beside a token, borrow those of exec.
func (a API) MayBeOwnProtocol(name string) bool {
	borrowed := strings.HasSuffix(name, "binary.k8s.io") || strings.HasSuffix(name, "channel.k8s.io")
	return name != "" && !borrowed && !BuiltIn(a.Group)
}

// DescribesProcess reports whether the answer is about one apiserver process, and not about the cluster.
func (r *Request) DescribesProcess() bool {
	if r.IsResource {
		return false
	}
	first, _, _ := strings.Cut(strings.TrimPrefix(r.Path, "/"), "/")
	switch first {
	case "metrics", "debug", "statusz", "flagz", "configz", "logs":
		return true
	}
	return false
}

// DescribesAPIs reports whether the answer is a discovery or OpenAPI document, which tells only of what one apiserver serves.
func (r *Request) DescribesAPIs() bool {
	first, _, _ := strings.Cut(strings.TrimPrefix(r.Path, "/"), "/")
	return !r.IsResource && (first == "api" || first == "apis" || first == "openapi")
}

// ConsistentRead reports whether the answer is as fresh as etcd, so that every apiserver gives the same.
// A read that names a version may come from one apiserver's cache.
func (r *Request) ConsistentRead(query string) bool {
	if !r.IsResource || r.Verb != "get" && r.Verb != "list" || r.LongRunning() {
		return false
	}
	version, _ := QueryValue(query, "resourceVersion")
	return version == ""
}

// IsLease reports whether the request is for the objects by which leaders are elected and nodes report.
func (r *Request) IsLease() bool { return r.Group == "coordination.k8s.io" && r.Resource == "leases" }

// Stores reports whether a success shows that the apiserver has reached etcd. Reviews and tokens are not stored.
func (r *Request) Stores() bool {
	return r.IsResource && (r.Subresource == "" || r.Subresource == "status") && BuiltIn(r.Group) &&
		r.Group != "authentication.k8s.io" && r.Group != "authorization.k8s.io"
}

// CollectionPath is the escaped path of the collection that a resource request is for.
func (r *Request) CollectionPath() string {
	parts := []string{"/apis", r.Group, r.Version}
	if r.Group == "" {
		parts = []string{"/api", r.Version}
	}
	if r.Namespace != "" && r.Resource != "namespaces" {
		parts = append(parts, "namespaces", r.Namespace)
	}
	return (&url.URL{Path: strings.Join(append(parts, r.Resource), "/")}).EscapedPath()
}
