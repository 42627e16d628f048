//go:build cluster

package cluster

import (
	"testing"
)

const checkCommand = "kproxy check --config /etc/kproxy/kproxy.yaml --kubeconfig /etc/kubernetes/admin.conf"

// wantNoBypass asks "kproxy check" on each node, and then sees for itself that kproxy carries each component's watches.
func wantNoBypass(t *testing.T, nodes ...node) {
	t.Helper()
	for _, n := range nodes {
		// A mirror pod shows a changed manifest a little late.
		n.await(t, "report=$("+checkCommand+`) || { echo "$report"; exit 1; }; ! grep 'bypass.* kproxy:' <<< "$report"`)
		n.await(t, "kproxy streams --kind watch --user system:node:"+n.name+" | grep -c system:node")
	}
	for _, user := range []string{"system:kube-controller-manager", "system:kube-scheduler"} {
		nodes[0].await(t, "kproxy streams --kind watch --user "+user+" | grep -c "+user)
	}
}

// removeMaster is an editor that deletes two top-level keys of kubeadm's configuration, with the lines that are indented below them.
const removeMaster = `awk '/^[^ ]/ { skip = /^(controllerManager|scheduler):/ } !skip' "$1" > edited; mv edited "$1"`

// optIn follows docs/tasks/control-plane.md for these nodes.
func optIn(t *testing.T, nodes ...node) {
	t.Helper()
	const page = "control-plane.md"
	commands := steps(t, page, "Opt in")
	nodes[0].follow(t, editing(removeMaster+"\ncat >> \"$1\" <<'END'\n"+blocks(t, page, "Opt in", "yaml")[0]+"END", commands[0]))
	for _, n := range nodes {
		n.follow(t, about(n, commands[1]))
	}
}

func TestControlPlaneOptsOutAndIn(t *testing.T) {
	const page = "control-plane.md"
	useCluster(t)
	wantNoBypass(t, controlPlane...)

	// One node shows that the steps work, and the others would only repeat it.
	cp2.follow(t, editing(removeMaster, steps(t, page, "Opt in")[0]))
	cp2.follow(t, about(cp2, steps(t, page, "Opt out")[0]))
	for _, who := range []string{"controller-manager", "scheduler", "kubelet"} {
		cp2.await(t, checkCommand+" | grep -c '"+who+".* bypasses kproxy'")
	}

	optIn(t, cp2)
	wantNoBypass(t, controlPlane...)
}
