package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// APIServer is one kube-apiserver. It keeps its address across restarts.
// Only one goroutine at a time may start, stop or break it.
type APIServer struct {
	Endpoint
	// Name is "apiserver-1", "apiserver-2" and so on.
	Name string
	// Program, if set, runs in place of the control plane's kube-apiserver, and Flags follow the control plane's.
	// Both take effect at the next start, and outlast a repair.
	Program string
	Flags   []string

	etcdAddresses []string // each member has a port for each apiserver, so that one can be cut off
	tap           *tap     // nil unless Options.TappedEtcd is set
	process       *Process
	extraFlags    []string
	stopping      bool
	dropping      bool
}

// Start starts a stopped apiserver and waits until it is ready. extraFlags last until it stops.
func (s *APIServer) Start(ctx context.Context, extraFlags ...string) (err error) {
	if s.Running() {
		return fmt.Errorf("%s is running already", s.Name)
	}
	s.Kill()
	s.extraFlags, s.stopping = extraFlags, false
	program := cmp.Or(s.Program, filepath.Join(s.cp.Assets, "kube-apiserver"))
	cmd := exec.Command(program, slices.Concat(s.baseFlags(), s.cp.flags, s.Flags, extraFlags)...)
	// Collecting less often shortens the start, which the tests pay for again and again.
	cmd.Env = append([]string{"GOGC=300"}, os.Environ()...)
	if s.process, err = spawnLogged(cmd, s.logFile()); err != nil {
		return err
	}
	return s.AwaitReady(ctx)
}

func (s *APIServer) baseFlags() []string {
	file := s.cp.PKI.File
	host, port, _ := net.SplitHostPort(s.Address)
	flags := []string{
		"--bind-address=" + host, "--advertise-address=" + host, "--secure-port=" + port,
		"--endpoint-reconciler-type=none", // Loopback is not a valid endpoint.
		"--etcd-servers=http://" + strings.Join(s.etcdAddresses, ",http://"),
		"--service-cluster-ip-range=10.96.0.0/12",
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
		"--client-ca-file=" + file("ca.crt"), "--token-auth-file=" + file("tokens.csv"), "--enable-bootstrap-token-auth",
		"--tls-cert-file=" + file("apiserver.crt"), "--tls-private-key-file=" + file("apiserver.key"),
		"--kubelet-client-certificate=" + file("apiserver-kubelet-client.crt"),
		"--kubelet-client-key=" + file("apiserver-kubelet-client.key"),
		"--kubelet-preferred-address-types=InternalIP",
		"--proxy-client-cert-file=" + file("front-proxy-client.crt"), "--proxy-client-key-file=" + file("front-proxy-client.key"),
		"--requestheader-client-ca-file=" + file("front-proxy-ca.crt"), "--requestheader-allowed-names=front-proxy-client",
		"--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--service-account-issuer=https://kubernetes.default.svc.cluster.local",
		"--service-account-key-file=" + file("sa.pub"), "--service-account-signing-key-file=" + file("sa.key"),
	}
	if s.cp.Minor < 20 {
		flags = append(flags, "--insecure-port=0")
	}
	return flags
}

// AwaitReady waits until /readyz passes and the default namespace exists.
func (s *APIServer) AwaitReady(ctx context.Context) error {
	client := s.HTTP1Client(s.cp.AdminToken)
	client.Timeout = 5 * time.Second
	err := s.process.await(ctx, func(ctx context.Context) error {
		if _, err := Get(ctx, client, s.URL()+"/readyz"); err != nil {
			return err
		}
		_, err := Get(ctx, client, s.URL()+"/api/v1/namespaces/default")
		return err
	})
	if err != nil {
		return fmt.Errorf("%s is not ready: %w\n%s", s.Name, err, lastLines(s.Log(), 20))
	}
	return nil
}

// AllowTokenReviews does for the apiserver's cluster what the manual asks of those without SelfSubjectReview,
// so that kproxy can name a token's user. On later versions it does nothing.
func (s *APIServer) AllowTokenReviews(ctx context.Context) error {
	if s.cp.Minor >= 28 {
		return nil
	}
	root, err := SourceRoot()
	if err != nil {
		return err
	}
	if err := Run(s.Kubectl(ctx, s.cp.AdminToken, "apply", "--validate=false", "-f", filepath.Join(root, "deploy/rbac/token-review.yaml"))); err != nil {
		return err
	}
	reviews := s.Clientset(s.cp.PKI.CA.User("kproxy:token-reviewer")).AuthenticationV1().TokenReviews()
	return Await(ctx, func(ctx context.Context) error {
		_, err := reviews.Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: s.cp.AdminToken.Token}}, metav1.CreateOptions{})
		return err
	})
}

// Running reports whether the process exists, frozen or not.
func (s *APIServer) Running() bool { return s.process != nil && !s.process.Exited() }

// PID returns the ID of the latest process.
func (s *APIServer) PID() int { return s.process.PID() }

// Kill sends SIGKILL and waits for the exit.
func (s *APIServer) Kill() {
	if s.process != nil {
		s.process.Kill()
	}
}

// Freeze sends SIGSTOP. The kernel goes on accepting connections and acknowledging packets.
func (s *APIServer) Freeze() error { return s.process.Signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (s *APIServer) Thaw() error { return s.process.Signal(syscall.SIGCONT) }

// Terminate sends SIGTERM and does not wait.
func (s *APIServer) Terminate() error {
	s.stopping = true
	return s.process.Signal(syscall.SIGTERM)
}

// Stop acts like the kubelet: SIGTERM, then SIGKILL after 30 s. Needing the latter is an error.
func (s *APIServer) Stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	defer s.Kill()
	// A second SIGTERM would make it exit at once.
	if !s.stopping {
		if err := s.Terminate(); err != nil {
			return err
		}
	}
	select {
	case <-s.process.Done():
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%s did not exit after SIGTERM: %w", s.Name, ctx.Err())
	}
}

// Restart is Kill and Start. For a graceful restart, call Stop and Start.
func (s *APIServer) Restart(ctx context.Context, extraFlags ...string) error {
	s.Kill()
	return s.Start(ctx, extraFlags...)
}

// BlackHole drops the packets between the apiserver and its clients. It still reaches etcd.
// Like DropReplies and CutEtcd, it fails unless [CanDropPackets] passes.
func (s *APIServer) BlackHole() error { return s.drop(portOf(s.Address), "dport", "sport") }

// DropReplies drops only what the apiserver sends to its clients, so their writes still land.
func (s *APIServer) DropReplies() error { return s.drop(portOf(s.Address), "sport") }

// CutEtcd drops the packets between the apiserver and etcd. Clients still reach it.
func (s *APIServer) CutEtcd() (err error) {
	for _, address := range s.etcdAddresses {
		err = errors.Join(err, s.drop(portOf(address), "dport", "sport"))
	}
	return err
}

// StickCaches holds back what etcd sends on the apiserver's watches. Its reads, writes and probes go on.
// Like StallResource, it needs Options.TappedEtcd.
func (s *APIServer) StickCaches() error { return s.tap.hold(hold{watches: true}) }

// StallResource holds back all on the apiserver's present connections to etcd for one resource, such as "configmaps".
func (s *APIServer) StallResource(resource string) error {
	return s.tap.hold(hold{prefix: "/registry/" + resource + "/"})
}

func (s *APIServer) drop(port string, directions ...string) error {
	// On the input hook the sender learns nothing; on output it would get an error.
	script := fmt.Sprintf("add table ip %s; add chain ip %[1]s input { type filter hook input priority 0; }", s.table())
	for _, direction := range directions {
		script += fmt.Sprintf("; add rule ip %s input tcp %s %s drop", s.table(), direction, port)
	}
	if err := nft(script); err != nil {
		return err
	}
	s.dropping = true
	return nil
}

// Reconnect undoes BlackHole, DropReplies, CutEtcd, StickCaches and StallResource.
func (s *APIServer) Reconnect() error {
	s.tap.release()
	if !s.dropping {
		return nil
	}
	s.dropping = false
	return nft("delete table ip " + s.table())
}

func (s *APIServer) table() string { return "apiserver" + portOf(s.Address) }

func (s *APIServer) repair(ctx context.Context) error {
	if err := s.Reconnect(); err != nil {
		return err
	}
	if !s.Running() || s.stopping || len(s.extraFlags) > 0 {
		return s.Restart(ctx)
	}
	if err := s.Thaw(); err != nil {
		return err
	}
	return s.AwaitReady(ctx)
}

// Log returns all that the apiserver has logged, across restarts.
func (s *APIServer) Log() string { return readLog(s.logFile()) }

func (s *APIServer) logFile() string { return filepath.Join(s.cp.Dir, s.Name+".log") }

// Metric sums the apiserver's samples of one name that have all the labels, each given as `verb="GET"`.
func (s *APIServer) Metric(ctx context.Context, name string, labels ...string) (float64, error) {
	text, err := Get(ctx, s.HTTP1Client(s.cp.AdminToken), s.URL()+"/metrics")
	if err != nil {
		return 0, err
	}
	return sumSamples(string(text), name, labels)
}
