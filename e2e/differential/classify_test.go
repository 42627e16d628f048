package differential

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion/scheme"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"

	"github.com/kproxy/kproxy/internal/kube"
)

func TestMain(m *testing.M) {
	// RequestInfo logs every query that it cannot parse.
	klog.SetLogger(klog.Logger{})
	os.Exit(m.Run())
}

var requestInfo = request.RequestInfoFactory{
	APIPrefixes:          sets.NewString("api", "apis"),
	GrouplessAPIPrefixes: sets.NewString("api"),
}

// compareClassification fails if kproxy lets a request pass that the apiserver reads differently,
// or refuses one that it reads at all. It returns the kind of request.
func compareClassification(t *testing.T, method, target string) string {
	got, err := kube.Classify(method, target)
	u, wantErr := url.ParseRequestURI(target)
	var info *request.RequestInfo
	if wantErr == nil {
		info, wantErr = requestInfo.NewRequestInfo(&http.Request{Method: method, URL: u})
	}
	if (err == nil) != (wantErr == nil) {
		t.Fatalf("%s %q: got the error %v, the apiserver %v", method, target, err, wantErr)
	}
	if err != nil {
		return "invalid"
	}

	want := got
	want.IsResource, want.Path, want.Verb = info.IsResourceRequest, info.Path, info.Verb
	want.Group, want.Version, want.Namespace = info.APIGroup, info.APIVersion, info.Namespace
	want.Resource, want.Subresource, want.Name = info.Resource, info.Subresource, info.Name

	var options internalversion.ListOptions
	optionsErr := scheme.ParameterCodec.DecodeParameters(u.Query(), metav1.SchemeGroupVersion, &options)
	collection := info.IsResourceRequest && (len(info.Parts) < 2 || info.Parts[1] == "")
	if collection && optionsErr != nil && (got.Verb == "list" || got.Verb == "watch") {
		// The apiserver will answer 400. On the way it drops the selected name, and folds case by other rules.
		want.Name = got.Name
		if strings.Contains(u.Query().Get("watch"), "ſ") {
			want.Verb = got.Verb
		}
	}
	if got != want {
		t.Fatalf("%s %q:\n got %+v\nwant %+v", method, target, got, want)
	}
	if bookmarks, _ := kube.QueryBool(u.RawQuery, "allowWatchBookmarks"); optionsErr == nil && bookmarks != options.AllowWatchBookmarks {
		t.Fatalf("%q: got allowWatchBookmarks=%v", target, bookmarks)
	}

	switch {
	case !info.IsResourceRequest:
		return "non-resource"
	case collection && info.Name != "":
		return "selected by name"
	case info.Subresource != "":
		return "subresource"
	}
	return info.Verb
}

// urlGenerator favours the words and spellings at which a reader of URLs must take a decision.
type urlGenerator struct{ *rand.Rand }

func (g urlGenerator) pick(words ...string) string { return words[g.IntN(len(words))] }

func (g urlGenerator) method() string {
	return g.pick("GET", "GET", "GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "get", "WATCH")
}

// spell percent-encodes some of text, in either case, and now and then damages it.
func (g urlGenerator) spell(text string) string {
	var out strings.Builder
	for i := range len(text) {
		switch n := g.IntN(600); {
		case n < 30:
			fmt.Fprintf(&out, g.pick("%%%02x", "%%%02X"), text[i])
		case n == 30:
			out.WriteString(g.pick("%", "%2", "%zz", "%25", "%00", "%2F", "+", " ", ";", "#", "?", "\\", "\t", "\xff", "é"))
			fallthrough
		default:
			out.WriteByte(text[i])
		}
	}
	return out.String()
}

func (g urlGenerator) path() string {
	path := g.pick("/api/v1", "/api/v1", "/apis/apps/v1", "/apis/apps/v1", "/api", "/apis", "/apis/apps", "//api/v1", "/API/v1", "/readyz", "/./api/v1") +
		g.pick("", "", "", "", "/watch", "/proxy") + g.pick("", "/namespaces/web")
	for range []int{0, 1, 1, 1, 1, 2, 2, 3, 4, 7}[g.IntN(10)] {
		path += "/" + g.pick("pods", "pods", "leases", "x", "namespaces", "status", "finalize", "log", "exec", "proxy", "watch", "", ".", "..")
	}
	return "/" + g.spell(path[1:]+g.pick("", "", "", "/", "//"))
}

func (g urlGenerator) fieldSelector() string {
	terms := make([]string, 1+g.IntN(3))
	for i := range terms {
		terms[i] = g.pick("metadata.name", "metadata.name", "metadata.name", "spec.nodeName", " metadata.name", `a\,metadata.name`, "") +
			g.pick("=", "=", "=", "==", "==", "!=", "!==", "===", "") +
			g.pick("a", "b", "c", "", ".", "..", "a/b", "a%25", `a\,b`, `a\=`, `\\`, `\x`, `\`, "a=b", "a!", `\,%ff`)
	}
	return strings.Join(terms, ",")
}

func (g urlGenerator) query() string {
	params := make([]string, g.IntN(4))
	for i := range params {
		switch g.IntN(5) {
		case 0, 1:
			params[i] = g.spell(g.pick("watch", "watch", "Watch", "allowWatchBookmarks")) +
				g.pick("", "=", "="+g.spell(g.pick("true", "1")), "="+g.spell(g.pick("0", "00", "false", "FALSE", "falſe", "f", "no")))
		case 2, 3:
			params[i] = g.spell("fieldSelector") + "=" + g.spell(g.fieldSelector())
		default:
			params[i] = g.pick("", "=", "limit=500", "limit=x", "timeoutSeconds=", "labelSelector=a%3Db", "labelSelector=(", "a=b;watch=1")
		}
	}
	return strings.Join(params, "&")
}

func (g urlGenerator) target() string {
	if query := g.query(); query != "" {
		return g.path() + "?" + query
	}
	return g.path() + g.pick("", "?")
}

func TestClassificationAgreesWithTheApiserver(t *testing.T) {
	g, seen := urlGenerator{rand.New(rand.NewPCG(1, 2))}, map[string]int{}
	for range 200_000 {
		seen[compareClassification(t, g.method(), g.target())]++
	}
	for _, kind := range []string{
		"invalid", "non-resource", "selected by name", "subresource",
		"get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", "proxy", "",
	} {
		if seen[kind] < 500 {
			t.Errorf("only %d requests were of the kind %q", seen[kind], kind)
		}
	}
}

func FuzzClassificationAgreesWithTheApiserver(f *testing.F) {
	g := urlGenerator{rand.New(rand.NewPCG(3, 4))}
	for range 50 {
		f.Add(g.method(), g.target())
	}
	f.Fuzz(func(t *testing.T, method, target string) {
		// kproxy refuses on purpose what is not a path, and a query that net/url would ignore for its length.
		if strings.HasPrefix(target, "/") && strings.Count(target, "&") < 10000 {
			compareClassification(t, method, target)
		}
	})
}
