//go:build cluster

package cluster

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

var (
	// packageIsFresh says that the nodes run the package that this run built.
	packageIsFresh bool
	// creationFailed keeps every further test from spending minutes on the same failure.
	creationFailed bool
)

// useCluster makes sure that the shared cluster is up and well.
func useCluster(t *testing.T) {
	t.Helper()
	if creationFailed {
		t.Fatal("the cluster could not be made; see the first failure")
	}
	saveLogsOnFailure(t)
	if _, err := worker.try("test -e /share/complete"); err != nil {
		creationFailed = true
		createCluster(t)
		creationFailed = false
	} else if !packageIsFresh {
		reinstall(t)
	}
	packageIsFresh = true
	awaitHealthy(t, controlPlane...)
}

// createCluster follows docs/tasks/kubeadm.md.
func createCluster(t *testing.T) {
	t.Helper()
	const page = "kubeadm.md"
	scrapCluster(t)
	bootNew(t, oldVersion, cp1, cp2, cp3, worker)
	for _, n := range controlPlane {
		n.follow(t, steps(t, page, "Install kproxy")[0])
	}
	writeKubeadmConfig(t, blocks(t, page, "Create the cluster", "yaml")[0])
	cp1.follow(t, steps(t, page, "Create the cluster")[0])
	shareAdminConfig(t)
	for _, n := range cp1.others() {
		join(t, n, cp1)
	}
	join(t, worker, cp1)
	for _, n := range controlPlane {
		awaitAPIServer(t, n)
	}
	cp1.follow(t, steps(t, page, "Create the cluster")[1])
	for _, n := range controlPlane {
		n.follow(t, about(n, steps(t, page, "Finish each control-plane node")[0]))
	}
	kubectl(t, "apply -f testdata/workloads.yaml")
	worker.sh(t, "touch /share/complete")
}

func scrapCluster(t *testing.T) {
	t.Helper()
	harness.Check(t, os.RemoveAll(state+"/share/complete"))
	for _, n := range everyNode {
		n.scrap(t)
	}
}

// bootNew starts nodes that have Kubernetes and every image installed, and nothing configured.
func bootNew(t *testing.T, version string, nodes ...node) {
	t.Helper()
	for _, n := range nodes {
		n.powerOn(t)
	}
	onEach(t, nodes, installKubernetes(version, "kubeadm", "kubelet", "kubectl")+importImages("/share/images/*"))
}

// installKubernetes returns a script that does the work of a package manager and of a registry.
func installKubernetes(version string, programs ...string) string {
	folder := "/opt/kubernetes-" + version
	return "for program in " + strings.Join(programs, " ") + "; do ln -sf " + folder + "/bin/$program /usr/bin/; done\n" +
		importImages(folder+"/node/*") + "if [[ $HOSTNAME == cp* ]]; then " + importImages(folder+"/control-plane/*") + "fi\n"
}

func importImages(files string) string {
	return "for image in " + files + "; do ctr --namespace k8s.io images import $image; done\n"
}

// writeKubeadmConfig completes a ClusterConfiguration, and saves it where follow runs commands.
func writeKubeadmConfig(t *testing.T, clusterConfiguration string) {
	t.Helper()
	rest, err := os.ReadFile("testdata/kubeadm.yaml")
	harness.Check(t, err)
	cp1.write(t, "/share/kubeadm.yaml", clusterConfiguration+"kubernetesVersion: "+oldVersion+"\n"+string(rest))
}

func shareAdminConfig(t *testing.T) {
	t.Helper()
	cp1.sh(t, "cp /etc/kubernetes/admin.conf /usr/bin/kubectl /share/")
}

// join runs the command that kubeadm prints on a member.
func join(t *testing.T, n, member node) {
	t.Helper()
	ask := "kubeadm token create --print-join-command"
	if n != worker {
		ask = steps(t, "nodes.md", "Add a node")[1]
	}
	n.sh(t, member.follow(t, ask)+" --ignore-preflight-errors=SystemVerification")
}

// reinstall brings a kept cluster up to this run's package and images.
func reinstall(t *testing.T) {
	t.Helper()
	onEach(t, append(slices.Clone(controlPlane), worker), importImages("/share/images/*"))
	install := strings.Replace(steps(t, "kubeadm.md", "Install kproxy")[0], "apt-get install", "dpkg --install kproxy_*.deb #", 1)
	for _, n := range controlPlane {
		n.follow(t, "systemctl stop kproxy; systemctl stop keepalived\n"+install)
	}
}

func awaitAPIServer(t *testing.T, n node) {
	t.Helper()
	n.await(t, "curl -fsS --max-time 2 --cacert /etc/kubernetes/pki/ca.crt https://"+n.address()+":6443/readyz")
}

// awaitHealthy waits until these control-plane nodes serve, and every leader renews its Lease.
func awaitHealthy(t *testing.T, nodes ...node) {
	t.Helper()
	for _, n := range nodes {
		awaitAPIServer(t, n)
	}
	for _, n := range nodes {
		for _, backend := range nodes {
			n.await(t, `curl -fsS http://127.0.0.1:9901/status | jq -e '.clusters[0].backends[] |
				select(.address == "`+backend.address()+`:6443") | .state == "healthy"'`)
		}
	}
	awaitHolder(t, nodes...)
	outside.await(t, "kubectl wait --for=condition=Ready --timeout=5s nodes --all")
	outside.await(t, "kubectl rollout status --timeout=5s --namespace=kube-system daemonset/kube-proxy")
	awaitLeaders(t)
}
