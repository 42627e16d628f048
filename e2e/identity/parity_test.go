// Package identity compares what an apiserver makes of a caller directly with what it does through kproxy, in each mode.
package identity

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestMain(m *testing.M) {
	harness.Main(m, harness.Options{APIServers: 1})
}

// startModes returns a kproxy for each way of passing users on. The user "deputy" may impersonate the
// user "bob", the group "readers" and the service accounts of "default"; "readers" may list namespaces.
func startModes(t *testing.T, cp *harness.ControlPlane) map[string]*harness.Proxy {
	direct := cp.APIServers[0]
	admin := func(args ...string) string {
		out, err := harness.Output(direct.Kubectl(t.Context(), cp.AdminToken, args...))
		if err != nil && !strings.Contains(err.Error(), "already exists") {
			t.Fatal(err)
		}
		return out
	}
	admin("apply", "-f", "../../deploy/rbac/impersonate.yaml", "-f", "testdata/rights.yaml")
	admin("create", "namespace", "kproxy")
	admin("create", "serviceaccount", "--namespace=kproxy", "kproxy")
	dir := t.TempDir()
	harness.Check(t, os.WriteFile(filepath.Join(dir, "token"), []byte(admin("create", "token", "--namespace=kproxy", "kproxy")), 0o600))
	harness.Check(t, cp.PKI.CA.User("kproxy").Write(filepath.Join(dir, "proxy")))

	impersonating := func(keys string) *harness.Proxy {
		return harness.NewProxy(t, cp, harness.ProxyOptions{Config: func(p *harness.Proxy) string {
			return regexp.MustCompile(`proxy_cert_file:.*\n.*`).ReplaceAllLiteralString(p.GeneratedConfig(),
				strings.ReplaceAll("mode: impersonate\n"+keys, "\n", "\n      "))
		}})
	}
	return map[string]*harness.Proxy{
		"request_header":            harness.NewProxy(t, cp, harness.ProxyOptions{}),
		"impersonate (certificate)": impersonating(fmt.Sprintf("proxy_cert_file: %s/proxy.crt\nproxy_key_file: %[1]s/proxy.key", dir)),
		"impersonate (token)":       impersonating("proxy_token_file: " + dir + "/token"),
	}
}

// observe returns who kubectl is told that it is, and what it may do.
func observe(ctx context.Context, e harness.Endpoint, c harness.Credential, flags []string) string {
	var seen []string
	for _, args := range [][]string{{"auth", "whoami"}, {"auth", "can-i", "list", "namespaces"}} {
		out, err := harness.Output(e.Kubectl(ctx, c, append(args, flags...)...))
		switch text := fmt.Sprint(err); {
		case out != "":
			seen = append(seen, strings.Fields(out)...)
		case strings.Contains(text, "must be logged in"):
			seen = append(seen, "unauthorized")
		default:
			// Which missing right an apiserver names depends on its version and on earlier requests.
			seen = append(seen, regexp.MustCompile(`User "\w+" cannot impersonate|selfsubjectreviews API is not enabled`).FindString(text))
		}
	}
	return strings.Join(seen, " ")
}

func withToken(c, token harness.Credential) harness.Credential {
	c.Token = token.Token
	return c
}

func TestSameUserAndVerdictInEveryMode(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 28, "SelfSubjectReview")
	modes, ca := startModes(t, cp), cp.PKI.CA
	ann, deputy := ca.User("ann", "readers", "on-call, nights"), ca.User("deputy")
	expired := ca.Issue(x509.Certificate{Subject: pkix.Name{CommonName: "ann"}, NotAfter: time.Now().Add(-time.Minute)})

	for _, c := range []struct {
		name  string
		cred  harness.Credential
		flags string
		// want is a pattern for the direct result. differs is one for kproxy's, where the documentation lists a difference.
		want, differs string
	}{
		{name: "no group", cred: deputy, want: "Username deputy .* no$"},
		{name: "several groups", cred: ann, want: "Username ann .*on-call, nights.* yes$"},
		{name: "named like a service account", cred: ca.User("system:serviceaccount:default:x"), want: `Groups \[system:authenticated\]`},
		{name: "token", cred: cp.UserToken, want: "Username user "},
		{name: "certificate and token", cred: withToken(ann, cp.AdminToken), want: "Username ann "},
		{name: "expired", cred: expired, want: "^unauthorized unauthorized$"},
		{name: "expired, with a token", cred: withToken(expired, cp.UserToken), want: "Username user "},
		{name: "wrong CA", cred: harness.NewCA("kubernetes").User("ann", "system:masters"), want: "^unauthorized unauthorized$"},
		{name: "no common name", cred: ca.User("", "readers"), want: "^unauthorized unauthorized$"},
		{name: "no common name, with a token", cred: withToken(ca.User("", "readers"), cp.UserToken), want: "Username user "},
		{name: "outer space", cred: ca.User("ann", " system:masters"), want: "Username ann .* no$", differs: "^unauthorized unauthorized$"},
		{name: "as a user", cred: deputy, flags: "--as=bob --as-group=readers", want: "Username bob .* yes$"},
		{name: "as a service account", cred: deputy, flags: "--as=system:serviceaccount:default:x", want: "system:serviceaccounts:default"},
		{name: "as a user, without the right", cred: ann, flags: "--as=bob", want: `"ann" cannot impersonate`},
		{name: "as a group, without the right", cred: deputy, flags: "--as=bob --as-group=system:masters", want: `"deputy" cannot impersonate`},
		{name: "as a UID, without the right", cred: deputy, flags: "--as=bob --as-uid=7", want: `"deputy" cannot impersonate`},
		{name: "as a service account, without the right", cred: deputy, flags: "--as=system:serviceaccount:kproxy:kproxy", want: `"deputy" cannot impersonate`},
		{name: "a token, as a user", cred: cp.AdminToken, flags: "--as=bob", want: "Username bob "},
		{name: "a token, without the right", cred: cp.UserToken, flags: "--as=bob", want: `"user" cannot impersonate`},
	} {
		t.Run(c.name, func(t *testing.T) {
			direct := observe(t.Context(), cp.APIServers[0].Endpoint, c.cred, strings.Fields(c.flags))
			if !regexp.MustCompile(c.want).MatchString(direct) {
				t.Fatalf("directly: %s", direct)
			}
			if c.differs == "" {
				c.differs = "^" + regexp.QuoteMeta(direct) + "$"
			}
			for mode, proxy := range modes {
				if got := observe(t.Context(), proxy.Endpoint, c.cred, strings.Fields(c.flags)); !regexp.MustCompile(c.differs).MatchString(got) {
					t.Errorf("%s: %s\ndirectly: %s", mode, got, direct)
				}
			}
		})
	}
}

func TestUIDIsPassedOn(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 33, "a UID in a certificate")
	harness.Check(t, cp.APIServers[0].Restart(t.Context(), "--requestheader-uid-headers=X-Remote-Uid"))
	uid := pkix.AttributeTypeAndValue{Type: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 57683, 2}, Value: "seven"}
	ann := cp.PKI.CA.Issue(x509.Certificate{Subject: pkix.Name{CommonName: "ann", ExtraNames: []pkix.AttributeTypeAndValue{uid}}})
	for mode, proxy := range startModes(t, cp) {
		if got := observe(t.Context(), proxy.Endpoint, ann, nil); !strings.Contains(got, "UID seven") {
			t.Errorf("%s: %s", mode, got)
		}
	}
}

// Each of these would run as kproxy itself, were its lines forwarded with kproxy's credential.
func TestOddImpersonationNeverRunsAsKproxy(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 28, "SelfSubjectReview")
	deputy := cp.PKI.CA.User("deputy")
	for mode, proxy := range startModes(t, cp) {
		for _, header := range []http.Header{
			{"Impersonate-User": {""}},
			{"Impersonate-User": {"", "bob"}},
			{"Impersonate-Uid": {""}},
			{"Impersonate-Nothing": {"x"}},
			{"Impersonate-User": {"bob"}, "Connection": {"Impersonate-User"}},
			{"Impersonate-User": {"bob"}, "Connection": {"Upgrade, Impersonate-User"}, "Upgrade": {"websocket"}},
		} {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, proxy.URL()+"/api/v1/secrets", nil)
			harness.Check(t, err)
			req.Header = header
			resp, err := proxy.HTTP1Client(deputy).Do(req)
			harness.Check(t, err)
			body, err := io.ReadAll(resp.Body)
			resp.Body.Close()
			harness.Check(t, err)
			if resp.StatusCode != http.StatusBadRequest && !regexp.MustCompile(`User \\"(deputy|bob)\\" cannot list`).Match(body) {
				t.Errorf("%s, %v: %d %s", mode, header, resp.StatusCode, body)
			}
		}
	}
}
