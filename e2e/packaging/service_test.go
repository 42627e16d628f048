//go:build linux

package packaging

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// node is a container that runs this machine's systemd, with a throwaway layer over /usr and no services.
type node struct {
	containers
	root string
}

func bootNode(t *testing.T) node {
	n := node{newContainers(t), t.TempDir()}
	harness.NeedProgram(t, "systemctl")
	harness.NeedProgram(t, "dpkg")
	if _, err := os.Readlink("/bin"); err != nil {
		harness.Need(t, fmt.Errorf("this test needs /bin to be a link into /usr: %w", err))
	}
	for _, name := range []string{"bin", "sbin", "lib", "lib64"} {
		harness.Check(t, os.Symlink("usr/"+name, filepath.Join(n.root, name)))
	}
	for path, content := range map[string]string{
		"etc/passwd":                     "root:x:0:0::/root:/bin/sh\n",
		"etc/group":                      "root:x:0:\n",
		"etc/machine-id":                 "0123456789abcdef0123456789abcdef\n",
		"etc/systemd/system/bare.target": "[Unit]\nWants=systemd-journald.service\n",
		"var/lib/dpkg/status":            "",
		"var/tmp/keep":                   "",
	} {
		write(t, filepath.Join(n.root, path), content)
	}
	harness.Check(t, os.Symlink(os.DevNull, n.root+"/etc/systemd/system/systemd-remount-fs.service"))
	// SYS_ADMIN is for the mount namespace that systemd gives the service.
	n.start("node", "--systemd=always", "--cap-add=SYS_ADMIN", "--cgroupns=private", "-v", "/usr:/usr:O",
		"--mount=type=tmpfs,destination=/usr/lib/systemd/system/sysinit.target.wants,notmpcopyup",
		"--rootfs", n.root, "/lib/systemd/systemd", "--unit=bare.target")
	t.Cleanup(func() {
		if t.Failed() {
			journal, err := n.try("journalctl --no-pager --lines=100")
			t.Log(journal, err)
		}
	})
	n.await("systemctl is-active bare.target")
	return n
}

func (n node) try(script string) (string, error) {
	return try(n.podman("exec", "node", "sh", "-ec", script)...)
}

func (n node) sh(script string) string {
	n.t.Helper()
	return run(n.t, n.podman("exec", "node", "sh", "-ec", script)...)
}

func (n node) await(script string) {
	n.t.Helper()
	harness.Eventually(n.t, func(context.Context) error {
		_, err := n.try(script)
		return err
	})
}

// testService takes the package through the life of a control-plane node.
func testService(t *testing.T, deb string) {
	const mainPID = "$(systemctl show --property MainPID --value kproxy)"
	n, cp := bootNode(t), harness.Shared(t)
	front := cp.Endpoint("127.0.0.1:8443")

	// Install and start before the cluster has keys.
	run(t, "cp", deb, n.root+"/kproxy.deb")
	n.sh("dpkg --install /kproxy.deb")
	config := firstConfig(t, cp)
	write(t, n.root+"/etc/kproxy/kproxy.yaml", config)
	wantIn(t, n.sh("systemctl start kproxy; systemctl show --property StatusText kproxy"), "not ready")

	// The keys arrive, and those that are not for kproxy disappear from its view.
	early := n.sh("echo " + mainPID)
	for _, secret := range []string{"etc/kubernetes/pki/etcd/ca.key", "etc/kubernetes/admin.conf", "var/lib/etcd/db"} {
		write(t, filepath.Join(n.root, secret), "secret")
	}
	run(t, "cp", "-RT", cp.PKI.Dir, n.root+"/etc/kubernetes/pki")
	n.await("systemctl is-active kproxy; test " + mainPID + " != " + early + "; kproxy status --ready")
	awaitKubectl(t, front, cp)
	visible := n.sh(`cd /proc/` + mainPID + `/root; for file in etc/kubernetes/pki/apiserver.key etc/kubernetes/pki/ca.key \
		etc/kubernetes/pki/sa.key etc/kubernetes/pki/front-proxy-ca.key etc/kubernetes/pki/etcd/ca.key \
		etc/kubernetes/admin.conf var/lib/etcd/db run/systemd/private; do if [ -s $file -o -S $file ]; then echo $file; fi; done`)
	if visible != "etc/kubernetes/pki/apiserver.key" {
		t.Fatalf("kproxy sees:\n%s", visible)
	}
	wantIn(t, n.sh("cat /proc/"+mainPID+"/status"), "CapBnd:\t0000000000000000")

	// A renewed certificate is served, also if it is renamed into place.
	pid := n.sh("echo " + mainPID)
	harness.Check(t, cp.PKI.CA.Serving("renewed.example", "127.0.0.1").Write(n.root+"/etc/kubernetes/pki/new"))
	n.sh("cd /etc/kubernetes/pki; mv new.crt apiserver.crt; mv new.key apiserver.key")
	harness.Eventually(t, func(ctx context.Context) error {
		resp, err := front.HTTP1Client(cp.Admin).Get(front.URL() + "/version")
		if err != nil {
			return err
		}
		resp.Body.Close()
		return resp.TLS.PeerCertificates[0].VerifyHostname("renewed.example")
	})

	// A reload reports its result.
	write(t, n.root+"/etc/kproxy/kproxy.yaml", config+"\nnonsense: 1\n")
	if _, err := n.try("systemctl reload kproxy"); err == nil {
		t.Fatal("a bad file was reloaded")
	}
	write(t, n.root+"/etc/kproxy/kproxy.yaml", config)
	n.sh("systemctl reload kproxy; test " + mainPID + " = " + pid)

	// A new package takes over, as the same run of the service and as systemd's own child.
	const invocation = "systemctl show --property InvocationID kproxy"
	before := n.sh(invocation)
	n.sh("dpkg --install /kproxy.deb")
	n.await("test ! -e /proc/" + pid)
	wantIn(t, n.sh(invocation+"; systemctl is-active kproxy; systemctl reload kproxy; cat /proc/"+mainPID+"/status"), before, "PPid:\t1\n")
	awaitKubectl(t, front, cp)

	// With the socket unit, a connection starts the service.
	write(t, n.root+"/etc/systemd/system/kproxy.socket.d/address.conf", "[Socket]\nListenStream=\nListenStream=127.0.0.1:8443\n")
	n.sh("systemctl stop kproxy; systemctl daemon-reload; systemctl start kproxy.socket")
	awaitKubectl(t, front, cp)

	n.sh("dpkg --remove kproxy; test " + mainPID + " = 0")
}
