//go:build linux

package packaging

import (
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// serviceView is the root of the file system as the kproxy service sees it.
const serviceView = "/proc/$(systemctl show --property MainPID --value kproxy)/root"

// testNewKeysAreNeverVisible makes keys under a running kproxy, as "kubeadm init" does.
func testNewKeysAreNeverVisible(t *testing.T, deb string) {
	t.Run("kubeadm", func(t *testing.T) {
		n := nodeBeforeKubeadm(t, deb, "")
		n.sh("systemctl start kproxy")
		wantKeysArriveUnseen(n)

		// Issuing a certificate again takes it away for a while, which must not cost the clients their connections.
		const invocation = "systemctl show --property InvocationID kproxy"
		before := n.sh(invocation)
		n.sh("rm /etc/kubernetes/pki/apiserver.key; systemctl start kproxy-hide-keys@etc-kubernetes-pki.service")
		if after := n.sh("systemctl list-jobs --no-legend kproxy.service; " + invocation); after != before {
			t.Fatalf("kproxy was restarted: %s became %s", before, after)
		}

		// "kubeadm reset" empties the folder, and the next keys must stay unseen too.
		n.sh("rm -r /etc/kubernetes/pki/*")
		n.await("test $(" + invocation + ") != " + before + "; systemctl is-active kproxy")
		wantKeysArriveUnseen(n)

		// A kproxy that an older package started has no stand-in, and needs one when systemd restarts it after a crash.
		before = n.sh(invocation)
		n.sh("rm -r /run/kproxy-keys; systemctl kill --signal=KILL kproxy")
		n.await("test $(" + invocation + ") != " + before + "; kproxy status --ready")
	})
	t.Run("a CA whose key is elsewhere", func(t *testing.T) {
		n := nodeBeforeKubeadm(t, deb, "rm /made/ca.key")
		n.sh("systemctl start kproxy")
		wantKeysArriveUnseen(n)
	})
	t.Run("Kubespray by its link", func(t *testing.T) {
		n := nodeBeforeKubeadm(t, deb, "mkdir -p /etc/kubernetes/ssl; ln -s ssl /etc/kubernetes/pki")
		n.sh("systemctl start kproxy")
		wantKeysArriveUnseen(n)
	})
	t.Run("a link to a folder that the unit shows", func(t *testing.T) {
		n := nodeBeforeKubeadm(t, deb, `mkdir -p /srv/my-pki /etc/kubernetes; ln -s /srv/my-pki /etc/kubernetes/pki
			kproxy init --drop-in --pki-dir /etc/kubernetes/pki > /etc/systemd/system/kproxy.service.d/pki.conf`)
		n.sh("systemctl start kproxy")
		wantKeysArriveUnseen(n)
	})
}

// nodeBeforeKubeadm installs and configures kproxy, and then runs a script. The keys to come wait in /made.
func nodeBeforeKubeadm(t *testing.T, deb, script string) node {
	n, cp := bootNode(t), harness.Shared(t)
	run(t, "cp", deb, n.root+"/kproxy.deb")
	run(t, "cp", "-RT", cp.PKI.Dir, n.root+"/made")
	for _, name := range []string{"ca", "sa", "front-proxy-ca", "etcd/ca", "apiserver-etcd-client", "apiserver-kubelet-client"} {
		write(t, n.root+"/made/"+name+".key", "secret")
	}
	n.sh("dpkg --install /kproxy.deb")
	write(t, n.root+"/etc/kproxy/kproxy.yaml", firstConfig(t, cp, "--pki-dir", "/etc/kubernetes/pki"))
	write(t, n.root+"/etc/systemd/system/kproxy.service.d/quick.conf", "[Service]\nEnvironment=KPROXY_SHUTDOWN_DELAY=0s\n")
	n.sh(script + "\nsystemctl daemon-reload")
	return n
}

func wantKeysArriveUnseen(n node) {
	n.t.Helper()
	const visibleKeys = "cd " + serviceView + `; find etc srv -name '*.key' -size +0 2>/dev/null | sort`
	if keys := n.sh("cp -R /made/. /etc/kubernetes/pki/; " + visibleKeys); keys != "" {
		n.t.Fatalf("before its restart, kproxy sees:\n%s", keys)
	}
	n.await("kproxy status --ready")
	keys := n.sh(visibleKeys)
	if !strings.Contains(keys, "/apiserver.key") || n.sh(visibleKeys+" | xargs cat | grep -c ^secret || true") != "0" {
		n.t.Fatalf("after its restart, kproxy sees:\n%s", keys)
	}
}
