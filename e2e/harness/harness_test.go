package harness

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

const doomedOwner = "E2E_TEST_DOOMED_OWNER"

func TestMain(m *testing.M) {
	if os.Getenv(doomedOwner) != "" {
		ownChildren()
	}
	m.Run()
}

// ownChildren starts a child and a grandchild that hold standard output open, and waits to be killed.
func ownChildren() {
	folder := must(newScratch())
	defer folder.remove()
	cmd := exec.Command("sh", "-c", `sleep 120 & echo "$0"; wait`, folder.path)
	cmd.Stdout = os.Stdout
	p := must(Spawn(cmd))
	defer p.Kill()
	<-p.Done()
}

func TestNothingOutlivesAKilledOwner(t *testing.T) {
	r, w, err := os.Pipe()
	Check(t, err)
	defer r.Close()
	owner := exec.Command(os.Args[0])
	owner.Env, owner.Stdout = append(os.Environ(), doomedOwner+"=1"), w
	Check(t, owner.Start())
	w.Close()
	Check(t, r.SetDeadline(time.Now().Add(Patience)))
	folder, err := bufio.NewReader(r).ReadString('\n')
	Check(t, errors.Join(err, owner.Process.Kill()))
	_ = owner.Wait() // It was killed.

	if _, err := io.ReadAll(r); err != nil {
		t.Fatalf("a child still holds the pipe: %v", err)
	}
	Eventually(t, func(context.Context) error {
		if exists(strings.TrimSpace(folder)) {
			return fmt.Errorf("%s is still there", folder)
		}
		return nil
	})
}

func TestPacketsAreNeverDroppedOutsideANamespace(t *testing.T) {
	if err := CanDropPackets(); err == nil || !strings.Contains(err.Error(), "network namespace") {
		t.Fatalf("CanDropPackets() = %v, want a refusal", err)
	}
}

func TestBuiltVersionMatchesTheModule(t *testing.T) {
	module, err := os.ReadFile("../controlplane/go.mod")
	Check(t, err)
	if !strings.Contains(string(module), "k8s.io/kubernetes "+kubernetesVersion) {
		t.Fatalf("controlplane/go.mod does not require k8s.io/kubernetes %s", kubernetesVersion)
	}
}
