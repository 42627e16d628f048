package scaffold

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kproxy/kproxy/internal/config"
	"github.com/kproxy/kproxy/internal/testpki"
	"github.com/kproxy/kproxy/proxy"
)

func TestOutputLoadsBeforeAndAfterThePKIExists(t *testing.T) {
	rancherFiles := []string{"serving-kube-apiserver", "client-auth-proxy", "server-ca", "client-ca"}
	for name, files := range map[string][]string{"kubeadm": {"apiserver", "front-proxy-client", "ca"}, "k3s": rancherFiles, "RKE2": rancherFiles} {
		t.Run(name, func(t *testing.T) {
			pki, path := filepath.Join(t.TempDir(), "my: \"pki\"\t#é"), filepath.Join(t.TempDir(), "kproxy.yaml")
			var out bytes.Buffer
			if err := Write(&out, Options{Layout: name, PKIDir: pki, Backends: []string{"10.0.0.1", "fd00::2", "https://cp3:443/"}}); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, out.Bytes(), 0o600); err != nil {
				t.Fatal(err)
			}
			c, err := config.Load(path, config.Options{AllowMissingKeys: true})
			if err != nil {
				t.Fatal(err)
			}
			want := []proxy.Backend{{Address: "10.0.0.1:6443"}, {Address: "[fd00::2]:6443"}, {Address: "cp3:443"}}
			if !reflect.DeepEqual(c.Clusters[0].Backends, want) || c.Listeners[0].Address != ":8443" ||
				c.Admin.Socket != "/run/kproxy/admin.sock" || c.Shutdown.Delay != 5*time.Second {
				t.Errorf("got %+v", c)
			}

			if err := os.Mkdir(pki, 0o700); err != nil {
				t.Fatal(err)
			}
			for _, file := range files {
				testpki.NewCA(t, file).Write(t, pki, file)
			}
			if _, err := config.Load(path, config.Options{}); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestChooseLayout(t *testing.T) {
	for _, test := range []struct{ dir, existing, want string }{
		{"", "", "kubeadm"},
		{"", "/var/lib/rancher/rke2/server", "rke2"},
		{"/var/lib/rancher/k3s/server/tls/", "", "k3s"},
		{"/pki", "/pki/serving-kube-apiserver.crt", "k3s"},
		{"/pki", "/var/lib/rancher/k3s/server", "kubeadm"},
	} {
		got, err := chooseLayout(Options{PKIDir: test.dir}, func(path string) bool { return path == test.existing })
		if err != nil || got.Name != test.want {
			t.Errorf("%+v: got %s, %v", test, got.Name, err)
		}
	}
}

func TestBadFlagsPrintNothing(t *testing.T) {
	for want, o := range map[string]Options{
		"no apiserver given":                {},
		"--backend: a:6443 is listed twice": {Backends: []string{"a", "A:6443"}},
		"--backend: backends speak TLS":     {Backends: []string{"http://a"}},
		"--listen: ":                        {Backends: []string{"a"}, Listen: "8443"},
		"--layout: ":                        {Backends: []string{"a"}, Layout: "kind"},
	} {
		var out bytes.Buffer
		if err := Write(&out, o); err == nil || !strings.HasPrefix(err.Error(), want) || out.Len() > 0 {
			t.Errorf("got %v and %d bytes, want %s", err, out.Len(), want)
		}
	}
}
