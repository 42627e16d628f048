//go:build linux

package packaging

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// containers is a store of images and containers that lasts for one test.
type containers struct {
	t     *testing.T
	store []string
}

func newContainers(t *testing.T) containers {
	needRoot(t, "podman", "runc")
	// podman limits the length of this path.
	dir, err := os.MkdirTemp("", "kproxy-pods")
	harness.Check(t, err)
	c := containers{t, []string{"--root", dir + "/root", "--runroot", dir + "/run", "--storage-driver=vfs"}}
	t.Cleanup(func() {
		run(t, c.podman("rm", "--all", "--force", "--time=0")...)
		harness.Check(t, os.RemoveAll(dir))
	})
	return c
}

func (c containers) podman(args ...string) []string {
	return slices.Concat([]string{"podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"}, c.store, args)
}

// start runs a container in the tests' network namespace.
func (c containers) start(name string, args ...string) {
	c.t.Helper()
	run(c.t, c.podman(append([]string{"run", "--detach", "--name", name, "--pull=never", "--network=host", "--log-driver=k8s-file",
		"--timeout=900", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"}, args...)...)...)
}

func TestImage(t *testing.T) {
	c := newContainers(t)
	harness.NeedProgram(t, "buildah")
	cp := harness.Shared(t)
	build := func(args ...string) {
		run(t, slices.Concat([]string{"buildah"}, c.store, []string{"bud", "--quiet", "--isolation=chroot", "--format=docker", "--pull-never"}, args)...)
	}

	// The builder is this machine's shell and Go, so that no registry is needed.
	builder := t.TempDir()
	run(t, "sh", "-c", `cp --parents -L /bin/sh /bin/mkdir $(ldd /bin/sh /bin/mkdir | grep -o '/[^ ]*\.so[^ ]*' | sort -u) "$0"`, builder)
	write(t, builder+"/etc/ssl/certs/ca-certificates.crt", "")
	write(t, builder+"/tmp/keep", "")
	write(t, builder+"/Dockerfile", "FROM scratch\nCOPY . /\nENV PATH=/bin:/goroot/bin GOMODCACHE=/modules GOCACHE=/cache GOPROXY=off\n")
	build("--tag=builder", builder)
	paths := strings.Fields(run(t, "go", "env", "GOROOT", "GOMODCACHE", "GOCACHE"))
	build("--tag=kproxy", "--build-arg=BUILDER=localhost/builder", "--build-arg=VERSION=v1.2.3",
		"-v", paths[0]+":/goroot:ro", "-v", paths[1]+":/modules:ro", "-v", paths[2]+":/cache", "../..")

	etc := t.TempDir()
	write(t, etc+"/kproxy.yaml", firstConfig(t, cp, "--pki-dir=/etc/kproxy/pki"))
	run(t, "chown", "-R", "65532", etc)
	c.start("kproxy", "--cap-drop=all", "-v", etc+":/etc/kproxy:ro", "localhost/kproxy")
	wantIn(t, run(t, c.podman("inspect", "--format={{.Config.User}}", "kproxy")...), "65532")
	wantIn(t, run(t, c.podman("exec", "kproxy", "kproxy", "version")...), "v1.2.3")

	healthy := func(context.Context) error {
		_, err := try(c.podman("healthcheck", "run", "kproxy")...)
		return err
	}
	if healthy(t.Context()) == nil {
		t.Fatal("the health check passes without keys")
	}
	run(t, "cp", "-R", cp.PKI.Dir, etc+"/pki")
	run(t, "chown", "-R", "65532", etc)
	harness.Eventually(t, healthy)
	awaitKubectl(t, cp.Endpoint("127.0.0.1:8443"), cp)
	run(t, c.podman("exec", "kproxy", "kproxy", "reload")...)

	run(t, c.podman("stop", "--time=60", "kproxy")...)
	if code := run(t, c.podman("inspect", "--format={{.State.ExitCode}}", "kproxy")...); code != "0" {
		t.Errorf("exit status %s after SIGTERM", code)
	}
}
