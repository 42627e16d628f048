// Demo starts etcd, two kube-apiservers and kproxy on loopback, and shows one watch outliving
// the apiserver that serves it. On a terminal it then stays up until interrupted.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/term"

	"github.com/kproxy/kproxy/e2e/harness"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second Ctrl-C ends even a build.
	if err := run(ctx); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	fmt.Println("Starting etcd, two kube-apiservers and kproxy on loopback.")
	if _, err := harness.KproxyBinary(); err != nil {
		return err
	}
	cp, err := harness.StartControlPlane(ctx, harness.Options{})
	if err != nil {
		return err
	}
	defer cp.Close()
	proxy, err := harness.StartProxy(ctx, cp, harness.ProxyOptions{})
	if err != nil {
		return err
	}
	defer proxy.Close()

	if err := showFreeze(ctx, cp, proxy); err != nil {
		return fmt.Errorf("%w\nkproxy's log:\n%s", err, proxy.Log())
	}
	if !term.IsTerminal(int(os.Stdin.Fd())) || !term.IsTerminal(int(os.Stdout.Fd())) {
		return nil
	}
	return stayUp(ctx, cp, proxy)
}

func stayUp(ctx context.Context, cp *harness.ControlPlane, proxy *harness.Proxy) error {
	if err := cp.Repair(ctx); err != nil {
		return err
	}
	kubeconfig, err := proxy.Kubeconfig(cp.Admin)
	if err != nil {
		return err
	}
	kubectl := "'" + strings.ReplaceAll(filepath.Join(cp.Assets, "kubectl"), "'", `'\''`) + "'"
	fmt.Printf("\nBoth apiservers are running again. Try this in another terminal:\n\n")
	fmt.Printf("  %s --kubeconfig %s get configmaps --watch\n\n", kubectl, kubeconfig)
	for _, s := range cp.APIServers {
		fmt.Printf("Freeze %s with kill -STOP %d, and thaw it with kill -CONT %[2]d.\n", s.Name, s.PID())
	}
	fmt.Printf("The status page is http://%s/. Ctrl-C stops everything.\n", proxy.AdminAddress)
	<-ctx.Done()
	return nil
}
