//go:build linux

package packaging

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

func TestApiserverAcceptsManifests(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 25, "strict field validation and Pod Security")
	kubectl := func(ctx context.Context, args ...string) error {
		// Pod Security only warns of a Deployment whose pods it would refuse.
		_, err := harness.Output(cp.APIServers[0].Kubectl(ctx, cp.Admin, append(args, "--warnings-as-errors")...))
		return err
	}
	harness.Check(t, kubectl(t.Context(), "apply", "--validate=strict", "-k", "../../deploy/kustomize"))
	harness.Check(t, kubectl(t.Context(), "get", "--namespace=kproxy", "deployment/kproxy", "service/kproxy", "poddisruptionbudget/kproxy"))
	harness.Eventually(t, func(ctx context.Context) error {
		_, err := harness.Output(cp.APIServers[0].Kubectl(ctx, cp.Admin, "auth", "can-i", "watch", "endpointslices.discovery.k8s.io",
			"--namespace=default", "--as=system:serviceaccount:kproxy:kproxy"))
		return err
	})

	// This is the mirror pod that a kubelet would create.
	manifest := strings.NewReplacer(
		"metadata:\n", "metadata:\n  annotations: {kubernetes.io/config.mirror: x}\n",
		"spec:\n", "spec:\n  nodeName: node\n",
	).Replace(read(t, "../../deploy/static-pod/kproxy.yaml"))
	file := t.TempDir() + "/pod.yaml"
	write(t, file, manifest)
	harness.Check(t, kubectl(t.Context(), "create", "--validate=strict", "-f", file))

	binary, err := harness.KproxyBinary()
	harness.Check(t, err)
	_, err = harness.Output(exec.Command(binary, "validate", "--allow-missing-keys", "--config", "../../deploy/kustomize/kproxy.yaml"))
	harness.Check(t, err)
}
