package doctor

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/testpki"
)

func TestKubeconfig(t *testing.T) {
	dir := t.TempDir()
	cert := testpki.NewCA(t, "ca").Client(t, "ann")
	cert.Write(t, dir, "ann")
	for user, want := range map[string]string{
		"client-certificate: ann.crt, client-key: ann.key":                                                "user ann",
		"client-certificate: ann.crt, client-key-data: " + base64.StdEncoding.EncodeToString(cert.KeyPEM): "user ann",
		"token: secret": "token secret",
		`exec: {command: sh, args: [-c, 'echo "$A"'], env: [{name: A, value: '{"status":{"token":"fetched"}}'}]}`: "token fetched",
		"exec: {command: 'false'}":    "exec plugin false",
		"client-certificate: ann.crt": "key input",
		"tokenFile: absent":           "no such file",
		"auth-provider: {name: oidc}": "not supported",
		"":                            "no certificate, token or exec plugin",
	} {
		path := filepath.Join(dir, "kubeconfig")
		content := "\ufeffcontexts: [{name: x, context: {cluster: c, user: u}}]\r\n" +
			"clusters: [{name: c, cluster: {server: 'https://localhost'}}]\r\nusers: [{name: u, user: {" + user + "}}]"
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		k, err := loadKubeconfig(t.Context(), path, "x")
		got := fmt.Sprint(err)
		if err == nil {
			got = "user " + k.commonName + ", token " + k.token
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", user, got, want)
		}
	}
}

func TestWhoAmIWithoutSelfSubjectReview(t *testing.T) {
	for message, want := range map[string]string{
		`selfsubjectreviews.authentication.k8s.io is forbidden: User "a \"b\"" cannot create resource`: `a "b"`,
		`users "kproxy:check" is forbidden: User "kproxy" cannot impersonate resource "users"`:         "",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, fmt.Sprintf(`{"message":%q}`, message), http.StatusForbidden)
		}))
		user, _ := caller{server.URL, server.Client().Transport, nil, time.Minute}.whoAmI(t.Context())
		server.Close()
		if user.Username != want {
			t.Errorf("%s: got %q", message, user.Username)
		}
	}
}

func TestReport(t *testing.T) {
	s := section{title: "Title"}
	s.ok("version %s", "\x1b[2J\n  ok  forged")
	checkSkew(&s, []*backend{{minor: 36}, {}, {minor: 37}})
	checkSkew(&s, []*backend{{minor: 35}, {minor: 37}})
	var out strings.Builder
	if problems := s.print(&out); problems != 1 || strings.Contains(out.String(), "\x1b") || strings.Count(out.String(), "\n") != 5 {
		t.Errorf("%d problems in %q", problems, &out)
	}
}
