package synthetic

import (
	"embed"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"text/template"

	"github.com/kproxy/kproxy/e2e/harness"
)

//go:embed configs
var configFiles embed.FS

// configs has a template for each proxy, named after it, that takes a trial.
var configs = template.Must(template.New("").Funcs(template.FuncMap{
	"commaPort": func(address string) string { return strings.Replace(address, ":", ",", 1) },
}).ParseFS(configFiles, "configs/*"))

const (
	kproxy     = "kproxy"
	haproxy    = "haproxy"
	configFile = "proxy.conf"
)

// proxy says how to run a program as one process in the foreground, in a folder that holds configFile.
type proxy struct {
	name        string
	args        []string
	versionFlag string
	// socketPerStream is for a proxy that does not multiplex its backend connections.
	socketPerStream bool
}

var proxies = []proxy{
	{name: kproxy, args: []string{"run", "--config", configFile}, versionFlag: "version"},
	{name: haproxy, args: []string{"-db", "-f", configFile}, versionFlag: "-v"},
	{name: "nghttpx", args: []string{"--conf", configFile}, versionFlag: "-v"},
	{name: "nginx", args: []string{"-p", ".", "-e", "stderr", "-c", configFile}, versionFlag: "-v", socketPerStream: true},
}

// Find returns the path and version of kproxy or a peer.
func Find(name string) (path, version string, err error) {
	p, err := choose(proxies, name)
	if err != nil {
		return "", "", err
	}
	if path, err = p[0].path(); err != nil {
		return "", "", err
	}
	out, err := exec.Command(path, p[0].versionFlag).CombinedOutput()
	version = "(unreleased)"
	if match := regexp.MustCompile(`[ /v](\d+\.\d+\.\d+)`).FindSubmatch(out); match != nil {
		version = string(match[1])
	}
	return path, version, err
}

func (p proxy) String() string { return p.name }

func (p proxy) path() (string, error) {
	if p.name == kproxy {
		return harness.KproxyBinary()
	}
	path, err := exec.LookPath(p.name)
	// Distributions put servers where only root's PATH leads.
	if system := filepath.Join("/usr/sbin", p.name); err != nil {
		if _, missing := os.Stat(system); missing == nil {
			return system, nil
		}
	}
	return path, err
}
