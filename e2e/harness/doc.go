// Package harness runs kproxy in front of a real control plane on loopback, and breaks it on request.
//
// A [ControlPlane] is one etcd and some kube-apiservers with a kubeadm-like [PKI]. A [Proxy] is the
// kproxy binary. Both an [APIServer] and a Proxy are an [Endpoint], which turns a [Credential] into
// a clientset, an HTTP client or a kubectl command, so the same check runs with and without kproxy.
// A [Kubelet] serves exec, attach, logs and port-forward for pods that exist only in the API.
//
// Programs call [StartControlPlane], [StartProxy] and [StartKubelet], and Close what they get.
// Tests use the functions that take a testing.TB, which clean up and show logs on failure:
//
//	func TestMain(m *testing.M) { harness.Main(m, harness.Options{}) }
//
//	func TestReadsSurviveAKill(t *testing.T) {
//		cp := harness.Shared(t) // started once per package, repaired between tests
//		proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
//		client := proxy.Clientset(cp.Admin)
//		cp.APIServers[0].Kill()
//		...
//	}
//
// Main moves the tests into a network namespace of their own where it can (see [Isolate]). Packets
// are dropped only there, and nothing outside is reachable from there. Every child process and
// scratch folder has a watchdog, which removes it even if this process is killed.
//
// The environment can change what runs:
//
//	KUBEBUILDER_ASSETS    folder with etcd, kube-apiserver and kubectl; default: built once, then cached
//	KPROXY_BIN            the kproxy binary; default: built from this source tree
//	E2E_APISERVER_FLAGS   more flags for every apiserver, separated by spaces
//	E2E_NO_SKIP           if set, a missing tool or privilege fails a test instead of skipping it
package harness
