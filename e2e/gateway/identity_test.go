package gateway

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

func TestEachCallerIsSeenAsWhoItIs(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 28, "SelfSubjectReview")
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	alice := cp.PKI.CA.User("alice", "developers", "on-call, nights")
	both := alice
	both.Token = cp.UserToken.Token
	claims := []string{"X-Remote-User: mallory", "X-Remote-Group: system:masters", "X-Remote-Extra-Scope: all"}

	for _, caller := range []struct {
		name, user string // no user: the apiserver refuses
		cred       harness.Credential
		headers    []string
	}{
		{"certificate", "alice", alice, nil},
		{"token", "user", cp.UserToken, nil},
		{"certificate and token", "alice", both, nil},
		{"certificate claiming another name", "alice", alice, claims},
		{"token claiming another name", "user", cp.UserToken, claims},
		{"nobody claiming a name", "", harness.Credential{}, claims},
		{"certificate of another CA", "", harness.NewCA("kubernetes").User("alice", "system:masters"), nil},
		{"allowed impersonation", "bob", cp.Admin, []string{"Impersonate-User: bob", "Impersonate-Group: guests"}},
		{"forbidden impersonation", "", alice, []string{"Impersonate-User: bob"}},
	} {
		t.Run(caller.name, func(t *testing.T) {
			t.Parallel() // They share kproxy's backend connections.
			whoami := func(client *http.Client, e harness.Endpoint) (int, authenticationv1.UserInfo) {
				got, err := call(t.Context(), client, "POST", e.URL()+"/apis/authentication.k8s.io/v1/selfsubjectreviews", strings.NewReader("{}"), caller.headers...)
				check(t, err)
				var review authenticationv1.SelfSubjectReview
				if got.code == http.StatusCreated {
					check(t, json.Unmarshal([]byte(got.body), &review))
				}
				return got.code, review.Status.UserInfo
			}
			direct := cp.APIServers[0].Endpoint
			wantCode, want := whoami(direct.HTTPClient(caller.cred), direct)
			if want.Username != caller.user {
				t.Fatalf("without kproxy the caller is %q, want %q", want.Username, caller.user)
			}
			for _, client := range []*http.Client{proxy.HTTPClient(caller.cred), proxy.HTTP1Client(caller.cred)} {
				for range 5 {
					if code, got := whoami(client, proxy.Endpoint); code != wantCode || !reflect.DeepEqual(got, want) {
						t.Fatalf("through kproxy: %d %v\nwithout it: %d %v", code, got, wantCode, want)
					}
				}
			}
		})
	}
}

func TestKubeletCertificateIsLimitedToItsOwnNode(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	name := harness.Namespace(t, cp)
	nodes := proxy.Clientset(cp.PKI.CA.User("system:node:"+name, "system:nodes")).CoreV1().Nodes()

	_, err := nodes.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	check(t, err)
	_, err = nodes.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "other"}}, metav1.CreateOptions{})
	if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), name) {
		t.Errorf("registering another node: %v, want a refusal that names %s", err, name)
	}
}

// The apiserver retires the connection of each such request, whoever else is using it.
func TestRefusedCallersDisturbNoWatch(t *testing.T) {
	cp := harness.Shared(t)
	ctx, b := t.Context(), cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Cluster: "health: {suspect_after: 20s, dead_after: 40s, probe: {timeout: 20s}}"})
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	_, err := b.Clientset(cp.AdminToken).CoreV1().Secrets("kube-system").Create(ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "bootstrap-token-expire"},
		Type:       corev1.SecretTypeBootstrapToken,
		StringData: map[string]string{
			"token-id": "expire", "token-secret": "0123456789abcdef",
			"usage-bootstrap-authentication": "true", "expiration": "2020-01-01T00:00:00Z",
		},
	}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		check(t, err)
	}
	// A token's first request shares a connection with other unproven tokens, so list first, as clients do.
	mustCall(t, 200, proxy.HTTPClient(cp.AdminToken), "GET", proxy.URL()+journal.Path(), nil)
	var watches []*witness.Watch
	for i := range 20 {
		cred := []harness.Credential{cp.Admin, cp.AdminToken}[i/10]
		watches = append(watches, witness.MustWatch(t, proxy.HTTPClient(cred), proxy.URL()+journal.WatchPath(), witness.JSON))
	}
	connections := func() (n int) {
		status, err := proxy.Status(ctx)
		check(t, err)
		for _, backend := range status.Clusters[0].Backends {
			n += backend.Connections
		}
		return n
	}
	// Each of the two backends may keep a connection for each of the two kinds of refused caller.
	allowed := connections() + 4

	anonymous, expired := proxy.HTTPClient(harness.Credential{}), proxy.HTTPClient(harness.Credential{Token: "expire.0123456789abcdef"})
	for range 25 {
		mustCall(t, 403, anonymous, "GET", proxy.URL()+journal.Path(), nil)
		mustCall(t, 401, expired, "GET", proxy.URL()+journal.Path(), nil)
	}
	check(t, journal.Cycle(ctx, "after"))
	for _, watch := range watches {
		check(t, watch.Expect(ctx, journal.Events()))
	}
	if moved := harness.WatchesMoved(t, proxy); moved != 0 {
		t.Errorf("%d watches had to move", moved)
	}
	soon, cancel := context.WithTimeout(ctx, 15*time.Second) // well before idle connections close
	defer cancel()
	check(t, harness.Await(soon, func(context.Context) error {
		if n := connections(); n > allowed {
			return fmt.Errorf("%d backend connections, want at most %d", n, allowed)
		}
		return nil
	}))
}

func TestProbesCopeWithoutAnonymousAuth(t *testing.T) {
	cp := harness.Shared(t)
	a := cp.APIServers[0]
	check(t, a.Restart(t.Context(), "--anonymous-auth=false"))
	mustCall(t, 401, a.HTTP1Client(harness.Credential{}), "GET", a.URL()+"/readyz", nil)
	tokenFile := filepath.Join(t.TempDir(), "token")
	check(t, os.WriteFile(tokenFile, []byte(cp.UserToken.Token+"\n"), 0o600))
	tokensOnly := func(p *harness.Proxy) string {
		return regexp.MustCompile(`    identity:\n(      .*\n)+`).ReplaceAllString(p.GeneratedConfig(), "")
	}

	for name, c := range map[string]struct {
		options harness.ProxyOptions
		warns   bool
	}{
		"proxy certificate": {},
		"token file":        {options: harness.ProxyOptions{Config: tokensOnly, Cluster: "health: {probe: {token_file: " + strconv.Quote(tokenFile) + "}}"}},
		"no credential":     {options: harness.ProxyOptions{Config: tokensOnly}, warns: true},
	} {
		t.Run(name, func(t *testing.T) {
			c.options.Backends = []*harness.APIServer{a}
			proxy := harness.NewProxy(t, cp, c.options)
			mustCall(t, 200, proxy.HTTPClient(cp.AdminToken), "GET", proxy.URL()+"/api/v1/namespaces", nil)
			mustCall(t, 401, proxy.HTTPClient(harness.Credential{}), "GET", proxy.URL()+"/version", nil)
			backend, err := proxy.Backend(t.Context(), a)
			check(t, err)
			if c.warns != strings.Contains(backend.Warning, "401") || !c.warns && backend.Warning != "" {
				t.Errorf("the warning is %q; want one that names the 401: %t", backend.Warning, c.warns)
			}
		})
	}
}

// The apiserver checks the proxy certificate at each request, so busy connections must be replaced too.
func TestProxyCertificateIsReplacedUnderLoad(t *testing.T) {
	cp := harness.Shared(t)
	ctx := t.Context()
	journal := witness.MustJournal(t, cp, cp.APIServers[0].Endpoint, witness.ConfigMaps)
	stem := filepath.Join(t.TempDir(), "short-lived")
	var expiry time.Time
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Config: func(p *harness.Proxy) string {
		expiry = time.Now().Add(8 * time.Second)
		check(t, cp.PKI.FrontProxyCA.Issue(x509.Certificate{Subject: pkix.Name{CommonName: "front-proxy-client"}, NotAfter: expiry}).Write(stem))
		return strings.ReplaceAll(p.GeneratedConfig(), cp.PKI.File("front-proxy-client"), stem)
	}})
	client, url := proxy.HTTPClient(cp.Admin), proxy.URL()+journal.Path()
	watches := []*witness.Watch{
		witness.MustWatch(t, client, proxy.URL()+journal.WatchPath(), witness.JSON),
		witness.MustWatch(t, client, proxy.URL()+journal.WatchPath(), witness.JSON),
	}

	var load sync.WaitGroup
	defer load.Wait()
	for range 4 {
		load.Go(func() {
			for late := 0; late < 20; time.Sleep(20 * time.Millisecond) {
				if time.Now().After(expiry) {
					late++
				}
				if got, err := call(ctx, client, "GET", url, nil); err != nil || got.code != http.StatusOK {
					t.Errorf("%v after the old certificate expired: %d %s %v", time.Since(expiry), got.code, got.body, err)
					return
				}
			}
		})
	}
	check(t, cp.PKI.FrontProxyCA.User("front-proxy-client").Write(stem))
	load.Wait()
	check(t, journal.Cycle(ctx, "after"))
	for _, watch := range watches {
		check(t, watch.Expect(ctx, journal.Events()))
	}
}
