package scaffold

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// setting returns every value of a list in a unit file, without the dash that makes one optional.
func setting(unit, name string) []string {
	var values []string
	for _, line := range regexp.MustCompile("(?m)^"+name+"=(.*)$").FindAllStringSubmatch(unit, -1) {
		for value := range strings.FieldsSeq(line[1]) {
			values = append(values, strings.TrimPrefix(value, "-"))
		}
	}
	return values
}

func shipped(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile("../../../deploy/systemd/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func dropIn(t *testing.T, o Options) string {
	t.Helper()
	var out bytes.Buffer
	if err := WriteDropIn(&out, o); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestDropInTreatsAFolderAsTheUnitTreatsItsOwn(t *testing.T) {
	unit := shipped(t, "kproxy.service")
	for _, folder := range unitFolders {
		text := dropIn(t, Options{Layout: "kubeadm", PKIDir: folder})
		for _, name := range []string{"Wants", "BindReadOnlyPaths", "InaccessiblePaths"} {
			elsewhere := func(value string) bool {
				return !strings.Contains(value, folder) && !strings.Contains(value, unitInstance(folder))
			}
			got, want := slices.DeleteFunc(setting(text, name), elsewhere), slices.DeleteFunc(setting(unit, name), elsewhere)
			if len(want) == 0 || !slices.Equal(got, want) {
				t.Errorf("%s of %s: the drop-in has %q, and the unit %q", name, folder, got, want)
			}
		}
	}
	for _, folder := range closedFolders {
		if !slices.Contains(setting(unit, "InaccessiblePaths"), folder) {
			t.Errorf("the unit does not close %s", folder)
		}
	}
}

func TestShippedDropInNamesEveryFileOfK3s(t *testing.T) {
	got, want := setting(shipped(t, "k3s.conf"), "BindReadOnlyPaths"), setting(dropIn(t, Options{Layout: "k3s"}), "BindReadOnlyPaths")
	slices.Sort(got)
	slices.Sort(want)
	if len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDropInHidesKeysBehindALinkToo(t *testing.T) {
	target, link := realPath(t.TempDir()), filepath.Join(t.TempDir(), "pki")
	if err := os.Symlink(target, link); err != nil {
		t.Fatal(err)
	}
	hidden := setting(dropIn(t, Options{Layout: "kubeadm", PKIDir: link}), "InaccessiblePaths")
	if !slices.Contains(hidden, link+"/ca.key") || !slices.Contains(hidden, target+"/ca.key") {
		t.Errorf("only %q are hidden", hidden)
	}
}

func TestDropInForUnusualFolders(t *testing.T) {
	for folder, want := range map[string]string{
		"/srv/my-cluster/pki.d/": `kproxy-hide-keys@srv-my\x2dcluster-pki.d.path`,
		"/.pki":                  `kproxy-hide-keys@\x2epki.path`,
		"/home/admin/pki":        "ProtectHome=tmpfs",
	} {
		if text := dropIn(t, Options{Layout: "kubeadm", PKIDir: folder}); !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
	for folder, want := range map[string]string{"/my pki": "cannot name", "/100%": "cannot name", "/": "cannot name", "/etc/ssl/private/k8s": "closes"} {
		var out bytes.Buffer
		if err := WriteDropIn(&out, Options{PKIDir: folder}); err == nil || !strings.Contains(err.Error(), want) || out.Len() > 0 {
			t.Errorf("%s: got %v and %d bytes, want an error with %q", folder, err, out.Len(), want)
		}
	}
}

func TestInitSaysWhenTheUnitNeedsADropIn(t *testing.T) {
	for _, test := range []struct {
		layout, dir string
		needed      bool
	}{
		{"kubeadm", "", false},
		{"kubeadm", "/etc/kubernetes/ssl/", false},
		{"kubeadm", "/srv/pki", true},
		{"k3s", "", true},
		{"k0s", "/etc/kubernetes/pki", true},
	} {
		var notices bytes.Buffer
		err := Write(io.Discard, &notices, Options{Layout: test.layout, PKIDir: test.dir, Backends: []string{"a"}})
		if err != nil || strings.Contains(notices.String(), "--drop-in") != test.needed {
			t.Errorf("%+v: %v, with the notices %q", test, err, &notices)
		}
	}
}
