package watches

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// None of these clients, as called here, opens a second watch.
func TestOtherClientsKeepOneWatchAcrossAFailover(t *testing.T) {
	cp := harness.Shared(t)
	ctx, a, b := t.Context(), cp.APIServers[0], cp.APIServers[1]
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	journal := witness.MustJournal(t, cp, b.Endpoint, witness.ConfigMaps)
	kubeconfig, err := proxy.Kubeconfig(cp.Admin)
	check(t, err)
	python, noPython := findPython()
	_, noNode := exec.LookPath("node")
	if _, err := os.Stat("testdata/node_modules/@kubernetes/client-node"); err != nil {
		noNode = errors.New("the JavaScript client is missing; run npm ci in e2e/watches/testdata")
	}
	_, noCurl := exec.LookPath("curl")

	const plainLine = `(?m)^([A-Z]+) +(\S+)`
	clients := []*struct {
		name    string
		missing error
		cmd     *exec.Cmd
		line    string // matches an event's type and name
		running *witness.Program
	}{
		{name: "Python", missing: noPython, line: plainLine, cmd: exec.Command(python, "testdata/watch.py", kubeconfig, journal.Namespace, journal.Start)},
		{name: "JavaScript", missing: noNode, line: plainLine, cmd: exec.Command("node", "testdata/watch.mjs", kubeconfig, journal.Path(), journal.Start)},
		{name: "kubectl", line: plainLine, cmd: proxy.Kubectl(ctx, cp.Admin, "-n", journal.Namespace, "get", "configmaps", "-w", "--output-watch-events", "--no-headers")},
		{name: "curl", missing: noCurl, line: `(?m)^\{"type":"(\w+)".*?"name":"([^"]+)"`, cmd: exec.Command("curl", "-q", "-sSN", "--noproxy", "*",
			"--cacert", cp.PKI.File("ca.crt"), "--oauth2-bearer", cp.AdminToken.Token, proxy.URL()+journal.WatchPath())},
	}

	check(t, journal.Put(ctx, "listed"))
	started := 0
	harness.Steer(t, proxy, a, func() {
		for _, c := range clients {
			if c.missing == nil {
				c.running = witness.MustProgram(t, c.cmd)
				started++
			}
		}
		// The second object can come only by a watch, even to a client that lists first.
		for _, name := range []string{"listed", "watched"} {
			if !journal.Has(name) {
				check(t, journal.Put(ctx, name))
			}
			for _, c := range clients {
				if c.running != nil {
					c.running.Want(t, name)
				}
			}
		}
	})
	a.Kill()
	check(t, journal.Cycle(ctx, "after"))
	check(t, journal.Put(ctx, "final"))

	var want []string
	for _, e := range journal.Events() {
		want = append(want, e.Type+" "+e.Name)
	}
	for _, c := range clients {
		t.Run(c.name, func(t *testing.T) {
			harness.Need(t, c.missing)
			c.running.Want(t, "final.*\n")
			var got []string
			for _, match := range regexp.MustCompile(c.line).FindAllStringSubmatch(c.running.Stdout(), -1) {
				got = append(got, match[1]+" "+match[2])
			}
			if !slices.Equal(got, want) || c.running.Exited() {
				t.Errorf("got %q, want %q; exited: %t\n%s", got, want, c.running.Exited(), c.running.Stderr())
			}
		})
	}
	if !t.Failed() {
		wantMoves(t, proxy, started)
	}
}

// findPython also tries the system's interpreter, which is the one that sees Debian's packages.
func findPython() (path string, err error) {
	for _, path = range []string{"python3", "/usr/bin/python3"} {
		if err = harness.Run(exec.Command(path, "-c", "import kubernetes")); err == nil {
			return path, nil
		}
	}
	return path, fmt.Errorf("the Python client is missing (%w); install python3-kubernetes", err)
}
