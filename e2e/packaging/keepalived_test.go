//go:build linux

package packaging

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kproxy/kproxy/e2e/harness"
)

// host is a network namespace with kproxy and keepalived.
type host struct {
	tb     testing.TB
	pid    string
	kproxy *harness.Process
}

func (h *host) command(args ...string) *exec.Cmd {
	return exec.Command("nsenter", append([]string{"--net", "--target", h.pid}, args...)...)
}

func (h *host) run(args ...string) string {
	out, err := harness.Output(h.command(args...))
	harness.Check(h.tb, err)
	return out
}

func (h *host) spawn(cmd *exec.Cmd) *harness.Process {
	if _, isTest := h.tb.(*testing.T); isTest {
		cmd.Stderr = h.tb.Output()
	}
	process, err := harness.Spawn(cmd)
	harness.Check(h.tb, err)
	h.tb.Cleanup(process.Kill)
	return process
}

func (h *host) hasVirtualIP() bool {
	return strings.Contains(h.run("ip", "address", "show", "eth0"), "192.0.2.100/")
}

// startPair returns two hosts on one link, once exactly one has the virtual IP and the other could take it.
func startPair(tb testing.TB) (holder, standby *host) {
	needRoot(tb, "keepalived", "ip", "nsenter", "unshare")
	binary, err := harness.KproxyBinary()
	harness.Check(tb, err)
	// keepalived runs the check as nobody, and only from a folder that others cannot write to.
	dir, err := os.MkdirTemp("/var/lib", "kproxy-e2e-")
	harness.Check(tb, err)
	tb.Cleanup(func() { os.RemoveAll(dir) })
	harness.Check(tb, os.Chmod(dir, 0o755))
	run(tb, "install", binary, dir+"/kproxy")
	write(tb, dir+"/keepalived.conf", strings.ReplaceAll(read(tb, "../../deploy/keepalived/keepalived.conf"), "/usr/bin", dir))
	write(tb, dir+"/kproxy.yaml", `{listeners: [{address: ":8443", cleartext: true}], clusters: [{name: c, backends: ["127.0.0.1:6443"]}]}`)

	hosts := []*host{{tb: tb}, {tb: tb}}
	for _, h := range hosts {
		h.pid = strconv.Itoa(h.spawn(exec.Command("unshare", "--net", "sleep", "900")).PID())
		harness.Eventually(tb, func(context.Context) error {
			if read(tb, "/proc/"+h.pid+"/comm") != "sleep\n" {
				return errors.New("the namespace does not exist yet")
			}
			return nil
		})
	}
	hosts[0].run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", hosts[1].pid)
	for i, h := range hosts {
		h.run("sh", "-ec", fmt.Sprintf("ip link set lo up; ip address add 192.0.2.%d/24 dev eth0; ip link set eth0 up", i+1))
		h.kproxy = h.spawn(h.command(dir+"/kproxy", "run", "--config", dir+"/kproxy.yaml"))
		h.spawn(h.command("sh", "-c", fmt.Sprintf(
			`exec keepalived --dont-fork --log-console --no-syslog --vrrp -f "$0/keepalived.conf" --pid "$0/%d.pid" --vrrp_pid "$0/%[1]d-vrrp.pid" 2>"$0/%[1]d.log"`, i), dir))
	}
	harness.Eventually(tb, func(context.Context) error {
		for i := range hosts {
			if log, _ := os.ReadFile(fmt.Sprintf("%s/%d.log", dir, i)); !strings.Contains(string(log), "Entering BACKUP STATE") {
				return fmt.Errorf("keepalived is not on standby:\n%s", log)
			}
		}
		if hosts[0].hasVirtualIP() == hosts[1].hasVirtualIP() {
			return errors.New("not exactly one host has the virtual IP")
		}
		return nil
	})
	if hosts[1].hasVirtualIP() {
		slices.Reverse(hosts)
	}
	return hosts[0], hosts[1]
}

var faults = map[string]func(h *host){
	"killed": func(h *host) { h.kproxy.Kill() },
	"frozen": func(h *host) { harness.Check(h.tb, h.kproxy.Signal(syscall.SIGSTOP)) },
	"silent": func(h *host) {
		h.run("nft", "add table ip fault; add chain ip fault out { type filter hook postrouting priority 0; }; add rule ip fault out oif eth0 drop")
	},
}

func timeMove(tb testing.TB, fault func(*host)) time.Duration {
	holder, standby := startPair(tb)
	// A fault comes at any moment between two checks.
	time.Sleep(rand.N(time.Second))
	began := time.Now()
	fault(holder)
	harness.Eventually(tb, func(context.Context) error {
		if !standby.hasVirtualIP() {
			return errors.New("the virtual IP has not moved")
		}
		return nil
	})
	return time.Since(began)
}

func TestVirtualIPMoves(t *testing.T) {
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) { t.Log("moved in", timeMove(t, fault)) })
	}
}

func BenchmarkVirtualIPMove(b *testing.B) {
	for name, fault := range faults {
		b.Run(name, func(b *testing.B) {
			var worst time.Duration
			for b.Loop() {
				worst = max(worst, timeMove(b, fault))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(worst.Seconds(), "worst-s")
		})
	}
}
