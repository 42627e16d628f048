//go:build linux

package manual

import (
	"context"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/internal/testing/manual"
)

// beforeKproxy are the pages whose reader has no kproxy running yet. The others begin on a node that has.
var beforeKproxy = []string{"README.md", "kubeadm.md", "migration.md", "istio.md"}

// followedElsewhere are the pages that need a release or a kubelet. See e2e/packaging and e2e/cluster.
var followedElsewhere = []string{"install.md", "helm.md"}

// addedByHand has the backends that a page's reader adds in an editor, which the test cannot run.
var addedByHand = map[string]string{"nodes.md": ",192.0.2.14"}

func TestCommandsOfTheReadmeAndTheTaskPagesRun(t *testing.T) {
	cp := poseAsKubeadmNode(t)
	for _, page := range readPages(t) {
		name := path.Base(page.Path)
		if page.Path != "README.md" && path.Dir(page.Path) != "docs/tasks" || slices.Contains(followedElsewhere, name) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			sh := newShell(t, cp)
			if slices.Contains(beforeKproxy, name) {
				pointAdminConfAt(t, cp, cp.APIServers[0].Address)
			} else {
				pointAdminConfAt(t, cp, virtualIP+":8443")
				sh.run("the set-up", "kproxy init --name prod --backend "+strings.Join(apiserverIPs, ",")+addedByHand[name]+" > "+configFile+"\nkproxy run")
			}
			follow(t, sh, page)
		})
	}
}

// follow runs a page from top to bottom. Settings that it shows are added to the node's file for the commands right after them.
func follow(t *testing.T, sh *shell, page manual.Page) {
	for i, block := range page.Blocks {
		switch {
		case block.Language == "sh":
			sh.run(block.Place, block.Text)
		case block.Language == "go":
			compile(t, block)
		case isSettings(t, block) && i+1 < len(page.Blocks) && page.Blocks[i+1].Language == "sh":
			present, err := os.ReadFile(configFile)
			check(t, err)
			check(t, os.WriteFile(configFile, withSettings(t, string(present), block.Text), 0o600))
		}
	}
}

func compile(t *testing.T, program manual.Block) {
	file := filepath.Join(t.TempDir(), "main.go")
	check(t, os.WriteFile(file, []byte(program.Text), 0o600))
	// With a cold cache, this compiles all of kproxy.
	ctx, cancel := context.WithTimeout(t.Context(), 5*harness.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "go", "build", "-o", os.DevNull, file)
	cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	if _, err := harness.Output(cmd); err != nil {
		t.Fatalf("%s: %v", program.Place, err)
	}
}
