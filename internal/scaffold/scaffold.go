// Package scaffold writes a first configuration for a control-plane node. It knows where kubeadm, k3s and
// RKE2 keep their certificates, and needs none of them to exist yet.
package scaffold

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/template"

	"github.com/kproxy/kproxy/internal/hostname"
	"github.com/kproxy/kproxy/proxy"
)

// The defaults of Options.
const (
	DefaultListen = ":8443"
	DefaultName   = "kubernetes"
)

// Options are the flags of "kproxy init". Only Backends is required.
type Options struct {
	Backends []string
	// Layout is kubeadm, k3s or rke2; empty means the one that is found, else kubeadm.
	Layout string
	PKIDir string
	Listen string
	Name   string
}

// layout says where a distribution keeps its files. A pair is named without .crt and .key.
type layout struct {
	Name, Dir                      string
	ServingPair, ProxyPair         string
	ServerCA, ClientCA, SANSetting string
}

var layouts = []layout{
	{"kubeadm", "/etc/kubernetes/pki", "apiserver", "front-proxy-client", "ca.crt", "ca.crt", "controlPlaneEndpoint or apiServer.certSANs"},
	rancher("k3s"),
	rancher("rke2"),
}

func rancher(name string) layout {
	return layout{name, "/var/lib/rancher/" + name + "/server/tls", "serving-kube-apiserver", "client-auth-proxy", "server-ca.crt", "client-ca.crt", "tls-san"}
}

//go:embed kproxy.yaml.tmpl
var text string

// Go's quoting is also YAML's, for valid UTF-8.
var configTemplate = template.Must(template.New("").Funcs(template.FuncMap{"quote": strconv.Quote, "join": filepath.Join}).Parse(text))

// Write prints a commented configuration to w, or nothing if o is at fault.
func Write(w io.Writer, o Options) error {
	l, err := chooseLayout(o, func(path string) bool { _, err := os.Stat(path); return err == nil })
	if err != nil {
		return err
	}
	// The output may be saved anywhere, and relative paths would start there.
	if l.Dir, err = filepath.Abs(cmp.Or(o.PKIDir, l.Dir)); err != nil {
		return err
	}
	c, err := resolve(o)
	if err != nil {
		return err
	}
	return configTemplate.Execute(w, struct {
		Layout  layout
		Listen  string
		Cluster proxy.Cluster
	}{l, c.Listeners[0].Address, c.Clusters[0]})
}

func chooseLayout(o Options, exists func(path string) bool) (layout, error) {
	if o.Layout != "" {
		i := slices.IndexFunc(layouts, func(l layout) bool { return strings.EqualFold(l.Name, o.Layout) })
		if i < 0 {
			return layout{}, fmt.Errorf("--layout: unknown layout %q; use kubeadm, k3s or rke2", o.Layout)
		}
		return layouts[i], nil
	}
	for _, l := range layouts {
		if filepath.Clean(o.PKIDir) == l.Dir {
			return l, nil
		}
	}
	for _, l := range layouts {
		// A Rancher server folder is closed to all but root, so its presence has to do.
		if exists(filepath.Join(cmp.Or(o.PKIDir, l.Dir), l.ServingPair+".crt")) || o.PKIDir == "" && l.Name != "kubeadm" && exists(filepath.Dir(l.Dir)) {
			return l, nil
		}
	}
	return layouts[0], nil
}

// resolve checks the flags by the rules that the file will meet, and reports problems by flag.
func resolve(o Options) (proxy.Config, error) {
	if len(o.Backends) == 0 {
		return proxy.Config{}, errors.New("no apiserver given; name each with --backend, as in --backend 10.0.0.11:6443")
	}
	cluster := proxy.Cluster{Name: cmp.Or(o.Name, DefaultName)}
	flags := map[string]string{"listeners[0].address": "--listen", "clusters[0].name": "--name"}
	for i, address := range o.Backends {
		cluster.Backends = append(cluster.Backends, proxy.Backend{Address: withPort(strings.TrimSpace(address))})
		flags[fmt.Sprintf("clusters[0].backends[%d]", i)] = "--backend"
	}
	listener := proxy.Listener{Address: cmp.Or(o.Listen, DefaultListen), Cleartext: true}
	c, err := proxy.Config{Listeners: []proxy.Listener{listener}, Clusters: []proxy.Cluster{cluster}}.Resolve()
	var joined interface{ Unwrap() []error }
	if errors.As(err, &joined) {
		problems := slices.Clone(joined.Unwrap())
		for i, err := range problems {
			if problem, ok := errors.AsType[*proxy.ConfigError](err); ok {
				problems[i] = fmt.Errorf("%s: %s", cmp.Or(flags[problem.Key], problem.Key), problem.Message)
			}
		}
		err = errors.Join(problems...)
	}
	return c, err
}

// withPort adds the apiserver's usual port to a bare host.
func withPort(address string) string {
	_, err := netip.ParseAddr(strings.Trim(address, "[]"))
	if host, ok := hostname.Canonical(address); ok && (err == nil || !strings.Contains(address, ":")) {
		return net.JoinHostPort(host, "6443")
	}
	return address
}
