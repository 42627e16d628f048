//go:build cluster

package cluster

import (
	"strings"
	"testing"
	"time"
)

func TestMinorUpgrade(t *testing.T) {
	const page = "upgrade-kubernetes.md"
	useCluster(t)
	if runningVersion(t) == newVersion {
		t.Skip(`the kept cluster has been upgraded; "make cluster-down" makes way for a new one`)
	}
	before, writer := awaitLeaders(t), startWriter(t)
	observers := []observer{watchFromPod(t), watchFromOutside(t, 8443)}
	start := time.Now()

	// The worker needs the new images before its own turn, for kubeadm's trial job.
	worker.sh(t, installKubernetes(newVersion, "kubeadm", "kubelet", "kubectl"))
	cp1.follow(t, editing(removeMaster, steps(t, page, "Before")[0]))
	commands := steps(t, page, "Each control-plane node")
	for _, n := range controlPlane {
		// In nftables mode, kube-proxy 1.34.3 loses the Services that the node's rules already had when it started, with or without kproxy.
		const keepKubeProxy = " --skip-phases=addon/kube-proxy"
		// This cluster has no CoreDNS.
		upgrade := strings.Replace(commands[0], "--yes", "--yes --ignore-preflight-errors=CoreDNSUnsupportedPlugins,CoreDNSMigration"+keepKubeProxy, 1)
		if n != cp1 {
			upgrade = strings.Replace(commands[0], "apply "+newVersion+" --yes", "node"+keepKubeProxy, 1)
		}
		n.sh(t, installKubernetes(newVersion, "kubeadm"))
		n.follow(t, about(n, upgrade))
		wantOwnAPIServerOnly(t, n)
	}
	for _, n := range controlPlane {
		n.sh(t, installKubernetes(newVersion, "kubelet", "kubectl"))
		n.follow(t, about(n, steps(t, page, "The kubelets")[0]))
	}
	worker.sh(t, "kubeadm upgrade node; systemctl restart kubelet")
	awaitHealthy(t, controlPlane...)
	optIn(t, controlPlane...)
	awaitHealthy(t, controlPlane...)

	for _, n := range controlPlane {
		wantIn(t, n.sh(t, "curl -sS --cacert /etc/kubernetes/pki/ca.crt https://"+n.address()+":6443/version"), newVersion)
		n.follow(t, steps(t, page, "Afterwards")[0])
	}
	wantNoBypass(t, controlPlane...)
	for _, o := range observers {
		wantWithin(t, o.place+": longest wait for an event", o.longestDelay(t, writer, start), renewDeadline)
		o.wantNoRelist(t, start)
	}
	// A connection that is open would outlast a Service that the upgrade had broken.
	watchFromPod(t).wantFollows(t)
	if now := awaitLeaders(t); now["elector"] != before["elector"] {
		t.Errorf("the pod's Lease went from %s to %s", before["elector"], now["elector"])
	}
}

// wantOwnAPIServerOnly fails if the controller manager or the scheduler of n could reach another node's apiserver, which may be older.
func wantOwnAPIServerOnly(t *testing.T, n node) {
	t.Helper()
	for _, name := range []string{"controller-manager", "scheduler"} {
		if manifest := n.sh(t, "cat /etc/kubernetes/manifests/kube-"+name+".yaml"); strings.Contains(manifest, "--master") {
			t.Errorf("the new %s on %s still goes through kproxy:\n%s", name, n, manifest)
		}
		wantIn(t, n.sh(t, "grep server: /etc/kubernetes/"+name+".conf"), "https://"+n.address()+":6443")
	}
}
