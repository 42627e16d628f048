package doctor

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/support/apicall"
)

func wantFindings(t *testing.T, s *section, want ...string) {
	t.Helper()
	if len(s.findings) != len(want) {
		t.Fatalf("got %q, want %q", s.findings, want)
	}
	for i, f := range s.findings {
		if got := fmt.Sprint(f.verdict, " ", f.text); !strings.HasPrefix(got, want[i]) {
			t.Errorf("got %q, want %q", got, want[i])
		}
	}
}

func reached(address string, apis ...kube.APIVersion) *backend {
	return &backend{address: address, landmarks: map[string]string{}, apis: apis}
}

func TestSkewIsNamedAtItsWidestLevel(t *testing.T) {
	core := func(resources ...kube.APIResource) kube.APIVersion {
		return kube.APIVersion{Version: "v1", Resources: resources}
	}
	pods, resizable := kube.APIResource{Plural: "pods"}, kube.APIResource{Plural: "pods", Subresources: []string{"resize"}}
	nodes := kube.APIResource{Plural: "nodes"}
	batch := kube.APIVersion{Group: "batch", Version: "v1", Resources: []kube.APIResource{{Plural: "jobs"}}}
	metrics := kube.APIVersion{Group: "metrics", Version: "v1", Resources: []kube.APIResource{nodes}}
	unread := reached("d")
	unread.whyNoAPIs = "/api answers 403"
	backends := []*backend{
		reached("a", core(pods), kube.APIVersion{Group: "metrics", Version: "v1", Stale: true}),
		reached("b", core(resizable, nodes), metrics), reached("c", core(resizable, nodes), metrics, batch), unread, {address: "down"},
	}
	served := unionOfAPIs(backends)
	if want := []kube.APIVersion{core(resizable, nodes), metrics, batch}; !reflect.DeepEqual(served, want) {
		t.Errorf("the union is %+v", served)
	}
	var s section
	checkAPISkew(&s, backends, served)
	wantFindings(t, &s, "warn cannot tell which APIs d serves",
		"note served by other backends but not by a: metrics/v1 (its extension server does not answer there), v1/nodes, v1/pods/resize",
		"note served by other backends but not by a and b: batch/v1")
}

func TestDifferentVersionsAreANotice(t *testing.T) {
	var s section
	checkVersionSkew(&s, []*backend{{address: "a", version: "v1.37.1", minor: 37}, {address: "b", version: "v1.36.2", minor: 36}, {address: "down"}})
	wantFindings(t, &s, "note the versions differ: b with v1.36.2; a with v1.37.1")
}

func TestServiceAccountKeys(t *testing.T) {
	serving := func(address, issuer string, ids ...string) *backend {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if len(ids) == 0 {
				w.WriteHeader(http.StatusForbidden)
			}
			fmt.Fprintf(w, `{"issuer": %q, "keys": [{"kid": "%s"}]}`, issuer, strings.Join(ids, `"}, {"kid": "`))
		}))
		defer server.Close()
		b := reached(address)
		b.drained = address == "drained"
		b.tokens = readAccountTokens(t.Context(), []apicall.Caller{{Base: server.URL, Transport: server.Client().Transport, Fields: nil, Timeout: time.Minute}})
		return b
	}
	old := serving("b", "i")
	old.minor = 18
	const differ = "the service-account keys differ"
	for name, test := range map[string]struct {
		other *backend
		want  []string
	}{
		"in another order": {serving("b", "i", "2", "1", "2"), []string{"ok 2 backends have the same"}},
		"one more":         {serving("b", "i", "1", "2", "3"), []string{"FAIL " + differ}},
		"drained":          {serving("drained", "i", "3"), []string{"warn " + differ}},
		"forbidden":        {serving("b", "i"), []string{"warn cannot compare the service-account keys of b: /openid/v1/jwks answers 403"}},
		"too old":          {old, []string{"note b is too old"}},
		"another issuer":   {serving("b", "j", "1", "2"), []string{"ok ", "warn the service-account issuers differ: a with i; b with j"}},
	} {
		t.Run(name, func(t *testing.T) {
			var s section
			checkAccountTokens(&s, []*backend{serving("a", "i", "1", "2"), test.other})
			wantFindings(t, &s, test.want...)
		})
	}
}
