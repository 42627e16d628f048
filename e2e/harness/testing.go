package harness

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var shared struct {
	options Options
	cp      *ControlPlane
}

// Main is a package's TestMain. It isolates the tests where it can. o describes the control plane
// that Shared returns, which starts only if a test asks for it.
func Main(m *testing.M, o Options) {
	_ = Isolate() // Without a namespace, the tests that need one skip and say why.
	shared.options = o
	code := m.Run()
	if shared.cp != nil {
		shared.cp.Close()
	}
	os.Exit(code)
}

// Shared returns the package's control plane, repaired. A test may break it and leave it broken,
// so tests that share it must not run in parallel. Their objects stay: use a Namespace.
func Shared(t testing.TB) *ControlPlane {
	t.Helper()
	var err error
	if shared.cp == nil {
		shared.cp, err = StartControlPlane(t.Context(), shared.options)
	} else {
		err = shared.cp.Repair(t.Context())
	}
	Check(t, err)
	showLogsOnFailure(t, shared.cp)
	return shared.cp
}

// NewControlPlane starts a control plane for one test.
func NewControlPlane(t testing.TB, o Options) *ControlPlane {
	t.Helper()
	cp, err := StartControlPlane(t.Context(), o)
	Check(t, err)
	t.Cleanup(cp.Close)
	showLogsOnFailure(t, cp)
	return cp
}

func showLogsOnFailure(t testing.TB, cp *ControlPlane) {
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		t.Logf("etcd's log ends:\n%s", lastLines(cp.EtcdLog(), 3))
		for _, s := range cp.APIServers {
			t.Logf("%s (%s) log ends:\n%s", s.Name, s.Address, lastLines(s.Log(), 8))
		}
	})
}

// NewProxy starts kproxy for one test, which fails if kproxy panics or reports a data race.
func NewProxy(t testing.TB, cp *ControlPlane, o ProxyOptions) *Proxy {
	t.Helper()
	p, err := StartProxy(t.Context(), cp, o)
	Check(t, err)
	t.Cleanup(func() {
		defer p.Close()
		log := p.Log()
		for _, mark := range []string{"panic: ", "fatal error: ", "WARNING: DATA RACE"} {
			if at := strings.Index(log, mark); at >= 0 {
				t.Errorf("kproxy crashed or raced:\n%.8000s", log[at:])
			}
		}
		if t.Failed() {
			t.Logf("kproxy's log ends:\n%s", lastLines(log, 100))
		}
	})
	return p
}

// NewKubelet starts a kubelet for one test.
func NewKubelet(t testing.TB, cp *ControlPlane) *Kubelet {
	t.Helper()
	k, err := StartKubelet(t.Context(), cp)
	Check(t, err)
	t.Cleanup(k.Close)
	return k
}

// Namespace creates a fresh namespace through the first apiserver, and returns its name.
func Namespace(t testing.TB, cp *ControlPlane) string {
	t.Helper()
	namespace, err := cp.APIServers[0].Clientset(cp.AdminToken).CoreV1().Namespaces().Create(t.Context(),
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{})
	Check(t, err)
	return namespace.Name
}

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually ends the test unless check returns nil within Patience.
func Eventually(t testing.TB, check func(context.Context) error) {
	t.Helper()
	Check(t, Await(t.Context(), check))
}

// Need skips the test if err, which says what the machine lacks, is not nil. With E2E_NO_SKIP it fails it.
// For black holes: Need(t, CanDropPackets()).
func Need(t testing.TB, err error) {
	t.Helper()
	if os.Getenv("E2E_NO_SKIP") != "" {
		Check(t, err)
	} else if err != nil {
		t.Skip(err)
	}
}

// NeedProgram is Need for a program on PATH. It returns the program's path.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Need(t, err)
	return path
}

// NeedMinor skips the test on apiservers older than 1.minor, which lack the named feature.
func NeedMinor(t testing.TB, cp *ControlPlane, minor int, feature string) {
	t.Helper()
	if cp.Minor < minor {
		t.Skipf("%s needs Kubernetes 1.%d; this is 1.%d", feature, minor, cp.Minor)
	}
}

// HasWatchList reports whether s ends the snapshot at the start of a watch with a marker.
func HasWatchList(t testing.TB, s *APIServer) bool {
	t.Helper()
	enabled, err := s.Metric(t.Context(), "kubernetes_feature_enabled", `name="WatchList"`)
	Check(t, err)
	return enabled > 0
}

// MovableFrom returns what the query of a quiet watch needs so that kproxy can move it: nothing if s has WatchList,
// and otherwise "&resourceVersion=" and etcd's present revision.
func MovableFrom(t testing.TB, s *APIServer) string {
	t.Helper()
	if HasWatchList(t, s) {
		return ""
	}
	list, err := s.Clientset(s.cp.AdminToken).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{Limit: 1})
	Check(t, err)
	return "&resourceVersion=" + list.ResourceVersion
}

// Steer is Proxy.Steer for a test.
func Steer(t testing.TB, p *Proxy, s *APIServer, open func()) {
	t.Helper()
	Check(t, p.Steer(t.Context(), s.Address, func() error {
		open()
		return nil
	}))
}

// WatchesMoved is Proxy.WatchesMoved for a test.
func WatchesMoved(t testing.TB, p *Proxy) int {
	t.Helper()
	n, err := p.WatchesMoved(t.Context())
	Check(t, err)
	return n
}
