package kube

import (
	"net/url"
	"strings"
	"testing"
)

var classified = []struct{ method, target, want string }{
	// verb|group|version|resource|subresource|namespace|name
	{"GET", "/api/v1/pods", "list||v1|pods|||"},
	{"HEAD", "/api/v1/pods/", "list||v1|pods|||"},
	{"GET", "//api/v1/pods//", "list||v1|pods|||"},
	{"GET", "/%61pi/v1%2Fp%6fds", "list||v1|pods|||"},
	{"GET", "/api/v1//pods", "get||v1||||pods"},
	{"GET", "/api/v1/pods/../secrets", "get||v1|pods|secrets||.."},
	{"GET", "/api/v1/pods?watch", "watch||v1|pods|||"},
	{"GET", "/api/v1/pods?w%61tch=no", "watch||v1|pods|||"},
	{"GET", "/api/v1/pods?watch=FALSE&watch=1", "list||v1|pods|||"},
	{"GET", "/api/v1/pods?watch=%zz&watch=0", "list||v1|pods|||"},
	{"GET", "/api/v1/pods?a=b;watch=1", "list||v1|pods|||"},
	{"GET", "/api/v1/namespaces/n/pods/p?watch=1", "get||v1|pods||n|p"},
	{"GET", "/api/v1/pods?fieldSelector=metadata.name%3Dp&watch=1", "watch||v1|pods|||p"},
	{"GET", "/api/v1/pods?fieldSelector=metadata.name=b,a!=c,metadata.name=a", "list||v1|pods|||a"},
	{"GET", `/api/v1/pods?fieldSelector=metadata.name==a\,b`, "list||v1|pods|||a,b"},
	{"GET", "/api/v1/pods?fieldSelector=metadata.name!=a", "list||v1|pods|||"},
	{"GET", "/api/v1/pods?fieldSelector=metadata.name=a/b", "list||v1|pods|||"},
	{"GET", "/api/v1/pods?fieldSelector=metadata.name=a,broken", "list||v1|pods|||"},
	{"GET", "/api/v1/watch/namespaces/n/pods/p?watch=0", "watch||v1|pods||n|p"},
	{"GET", "/api/v1/proxy/nodes/x/logs", "proxy||v1|nodes|||x"},
	{"GET", "/api/v1/namespaces", "list||v1|namespaces|||"},
	{"GET", "/api/v1/namespaces/n", "get||v1|namespaces||n|n"},
	{"PUT", "/api/v1/namespaces/n/finalize", "update||v1|namespaces|finalize|n|n"},
	{"POST", "/apis/apps/v1/namespaces/n/deployments", "create|apps|v1|deployments||n|"},
	{"PATCH", "/apis/apps/v1/namespaces/n/deployments/d/scale/x/y/z", "patch|apps|v1|deployments|scale|n|d"},
	{"GET", "/apis/g/v/watch/namespaces/n/r/x/s/more", "watch|g|v|r|s|n|x"},
	{"DELETE", "/api/v1/nodes/x", "delete||v1|nodes|||x"},
	{"DELETE", "/api/v1/nodes?fieldSelector=metadata.name=x", "deletecollection||v1|nodes|||"},
	{"get", "/api/v1/nodes", "||v1|nodes|||"},
	{"GET", "/apis/apps/v1", "get||||||"},
	{"POST", "/version?watch=1", "post||||||"},
	{"OPTIONS", "*", "options||||||"},
}

func mustClassify(t *testing.T, method, target string) Request {
	t.Helper()
	r, err := Classify(method, target)
	if err != nil {
		t.Fatalf("%s %s: %v", method, target, err)
	}
	return r
}

func TestClassify(t *testing.T) {
	for _, c := range classified {
		r := mustClassify(t, c.method, c.target)
		got := strings.Join([]string{r.Verb, r.Group, r.Version, r.Resource, r.Subresource, r.Namespace, r.Name}, "|")
		if got != c.want || r.IsResource != (r.Version != "") || r.LegacyWatch != strings.Contains(c.target, "/watch/") {
			t.Errorf("%s %s: got %+v, want %s", c.method, c.target, r, c.want)
		}
	}
}

func TestClassifyRefuses(t *testing.T) {
	for _, target := range []string{
		"", "api/v1/pods", "https://host/api", "/api/%", "/api/%zz", "/a\nb", "/a?b=\x7f",
		"/api/v1/watch", "/apis/g/v/proxy/", "/api/v1/pods?watch=1" + strings.Repeat("&", maxQueryParams),
	} {
		if r, err := Classify("GET", target); err == nil {
			t.Errorf("%.40q: got %+v, want an error", target, r)
		}
	}
}

func TestKindsOfRequest(t *testing.T) {
	const pod = "/api/v1/namespaces/n/pods/p"
	for _, c := range []struct {
		method, target, resource       string
		watch, long, connects, proxied bool
	}{
		{method: "GET", target: pod, resource: "pods"},
		{method: "GET", target: "/apis/apps/v1/deployments?watch=1", resource: "deployments.apps", watch: true, long: true},
		{method: "PUT", target: "/apis/apps/v1/deployments/d/scale", resource: "deployments.apps/scale"},
		{method: "GET", target: "/api/v1/watch/pods", resource: "pods", watch: true, long: true},
		{method: "POST", target: "/api/v1/watch/pods", resource: "pods", watch: true, long: true},
		{method: "HEAD", target: "/api/v1/pods?watch=1", resource: "pods", watch: true, long: true},
		{method: "GET", target: pod + "/log?watch=1", resource: "pods/log", long: true},
		{method: "GET", target: pod + "/exec", resource: "pods/exec", long: true, connects: true},
		{method: "GET", target: pod + "/proxy/a", resource: "pods/proxy", long: true, connects: true, proxied: true},
		{method: "GET", target: "/api/v1/proxy/nodes/x", resource: "nodes", long: true, connects: true, proxied: true},
		{method: "GET", target: "/debug/pprof/profile", long: true},
	} {
		r := mustClassify(t, c.method, c.target)
		got := c
		got.resource, got.watch, got.long, got.connects, got.proxied = r.GroupResource(), r.IsWatch(), r.LongRunning(), r.Connects(), r.Proxied()
		if got != c {
			t.Errorf("got %+v, want %+v", got, c)
		}
	}
}

const usualWatch = "/apis/apps/v1/namespaces/default/deployments?allowWatchBookmarks=true&labelSelector=a%3Db&resourceVersion=1234&timeoutSeconds=400&watch=true"

func TestUsualRequestsDoNotAllocate(t *testing.T) {
	for _, target := range []string{"/readyz", "/api/v1/namespaces/n/pods/p", usualWatch} {
		if n := testing.AllocsPerRun(100, func() { mustClassify(t, "GET", target) }); n != 0 {
			t.Errorf("%s: %v allocations", target, n)
		}
	}
}

func FuzzClassify(f *testing.F) {
	for _, c := range classified {
		f.Add(c.method, c.target)
	}
	f.Fuzz(func(t *testing.T, method, target string) {
		r, err := Classify(method, target)
		if err != nil {
			return
		}
		u, err := url.ParseRequestURI(target)
		if err != nil || u.Path != r.Path {
			t.Fatalf("got path %q; net/url gives %v, %v", r.Path, u, err)
		}
		if target == "*" {
			return
		}
		// The canonical spelling of the same request must mean the same.
		canonical := (&url.URL{Path: u.Path}).EscapedPath() + "?" + u.Query().Encode()
		if again := mustClassify(t, method, canonical); again != r {
			t.Fatalf("got %+v, but %+v for %s", r, again, canonical)
		}
	})
}

func BenchmarkClassify(b *testing.B) {
	for name, target := range map[string]string{"get": "/api/v1/namespaces/default/pods/web-0", "watch": usualWatch} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := Classify("GET", target); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
