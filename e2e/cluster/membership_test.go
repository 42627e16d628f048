//go:build cluster

package cluster

import (
	"slices"
	"strings"
	"testing"
	"time"
)

// runningVersion is the version that a new node must have.
func runningVersion(t *testing.T) string {
	t.Helper()
	return cp1.sh(t, "kubeadm version --output short")
}

// addNode follows the page's steps for the new node, which is one of the members.
func addNode(t *testing.T, n node, members ...node) {
	t.Helper()
	var addresses []string
	for _, member := range members {
		addresses = append(addresses, member.address())
	}
	bootNew(t, runningVersion(t), n)
	n.follow(t, strings.Replace(steps(t, "kubeadm.md", "Install kproxy")[0], "192.0.2.11,192.0.2.12,192.0.2.13", strings.Join(addresses, ","), 1))
	join(t, n, cp1)
	awaitAPIServer(t, n)
	n.follow(t, about(n, steps(t, "kubeadm.md", "Finish each control-plane node")[0]))
	awaitHealthy(t, members...)
}

func TestAddAndRemoveANode(t *testing.T) {
	const page = "nodes.md"
	useCluster(t)
	t.Cleanup(func() { cp4.scrap(t) })
	before, writer, o := awaitLeaders(t), startWriter(t), watchFromPod(t)
	start := time.Now()

	for _, n := range controlPlane {
		n.follow(t, editing(`sed -i '/192.0.2.13:6443/ { p; s/13/14/ }' "$1"`, steps(t, page, "Add a node")[0]))
	}
	addNode(t, cp4, append(slices.Clone(controlPlane), cp4)...)
	// The node that leaves is then also the holder.
	giveAddressTo(t, cp4)

	cp4.follow(t, steps(t, page, "Remove a node")[0])
	for _, n := range controlPlane {
		n.follow(t, editing(`sed -i /192.0.2.14/d "$1"`, steps(t, page, "Remove a node")[1]))
	}
	cp1.follow(t, steps(t, page, "Remove a node")[2])
	awaitHealthy(t, controlPlane...)
	if status := cp1.sh(t, "kproxy status"); strings.Contains(status, cp4.address()) {
		t.Errorf("the removed node lingers:\n%s", status)
	}
	wantWithin(t, "pod: longest wait for an event", o.longestDelay(t, writer, start), renewDeadline)
	o.wantNoRelist(t, start)
	before.wantKept(t)
}

func TestReplaceADeadNode(t *testing.T) {
	useCluster(t)
	startWriter(t)
	o := watchFromPod(t)
	cp3.scrap(t)
	awaitHolder(t, cp3.others()...)
	awaitLeaders(t)
	cp1.follow(t, steps(t, "nodes.md", "Replace a node")[0])
	addNode(t, cp3, controlPlane...)
	giveAddressTo(t, cp3)
	o.wantFollows(t)
	wantNoBypass(t, controlPlane...)
}
