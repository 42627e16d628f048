package main

import (
	"context"
	"fmt"
	"log"
	"os/exec"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

var controllerNames = []string{"kube-controller-manager", "kube-scheduler"}

// controllers are the real ones, behind kproxy. Each exits if it loses its Lease.
type controllers struct {
	kubeconfig string
	running    map[string]*harness.Process
	exits      []error
}

// startControllers returns once each has a Lease.
func (s *soak) startControllers(ctx context.Context) (*controllers, error) {
	kubeconfig, err := s.proxy.Kubeconfig(s.cp.Admin)
	if err != nil {
		return nil, err
	}
	c := &controllers{kubeconfig: kubeconfig, running: map[string]*harness.Process{}}
	client := s.proxy.HTTPClient(s.cp.Admin)
	defer client.CloseIdleConnections()
	for _, name := range controllerNames {
		if err = c.start(name); err == nil {
			err = harness.Await(ctx, func(ctx context.Context) error {
				_, err := harness.Get(ctx, client, s.proxy.URL()+"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/"+name)
				return err
			})
		}
		if err != nil {
			c.close()
			return nil, fmt.Errorf("starting %s: %w", name, err)
		}
	}
	return c, nil
}

// deleteControllerLeases lets the next controllers lead at once.
func (s *soak) deleteControllerLeases(ctx context.Context) error {
	leases := s.cp.APIServers[0].Clientset(s.cp.Admin).CoordinationV1().Leases(metav1.NamespaceSystem)
	for _, name := range controllerNames {
		if err := leases.Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
			return err
		}
	}
	return nil
}

func (c *controllers) start(name string) error {
	program, err := harness.Controller(name)
	if err != nil {
		return err
	}
	cmd := exec.Command(program, "--kubeconfig="+c.kubeconfig, "--secure-port=0")
	if name == "kube-controller-manager" {
		// These would act on the stand-in for a kubelet, and on the load's namespace.
		cmd.Args = append(cmd.Args, "--controllers=*,-nodelifecycle,-podgc,-root-ca-cert-publisher")
	}
	process, err := harness.Spawn(cmd)
	if err == nil {
		c.running[name] = process
	}
	return err
}

// revive notes those that have exited, and starts them again.
func (c *controllers) revive(after string) error {
	for name, process := range c.running {
		if !process.Exited() {
			continue
		}
		log.Printf("  EXITED: %s", name)
		c.exits = append(c.exits, fmt.Errorf("%s exited after %s", name, after))
		process.Kill()
		if err := c.start(name); err != nil {
			return err
		}
	}
	return nil
}

func (c *controllers) close() {
	for _, process := range c.running {
		process.Kill()
	}
	clear(c.running)
}
