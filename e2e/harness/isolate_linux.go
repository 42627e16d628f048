package harness

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// outerNamespace tells the re-executed program which network namespace it has left.
	outerNamespace = "E2E_OUTER_NETNS"
	// exitNoLoopback is how that program says that its namespace is of no use.
	exitNoLoopback = 121
)

// Isolate runs this program again, in a new network namespace that has only loopback, and exits
// with its status. There it returns nil. If the system allows no such namespace, it returns why,
// and the program can go on where it is. Call it first: whatever precedes it happens twice.
func Isolate() error {
	if isolated() {
		if err := raiseLoopback(); err != nil {
			os.Exit(exitNoLoopback)
		}
		return nil
	}
	here, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// Builds may need the network. One that fails here fails again inside, for whoever needs it.
	env := append(os.Environ(), outerNamespace+"="+here)
	_, _ = Assets()
	if path, err := KproxyBinary(); err == nil {
		env = append(env, "KPROXY_BIN="+path)
	}

	runtime.LockOSThread() // Pdeathsig fires when the starting thread ends.
	defer runtime.UnlockOSThread()
	for _, attr := range []*syscall.SysProcAttr{
		{Cloneflags: syscall.CLONE_NEWNET},
		{
			Cloneflags:  syscall.CLONE_NEWNET | syscall.CLONE_NEWUSER,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		},
	} {
		attr.Pdeathsig = syscall.SIGKILL
		cmd := exec.Command(self, os.Args[1:]...)
		cmd.Env, cmd.SysProcAttr = env, attr
		cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
		if err = cmd.Start(); err != nil {
			continue
		}
		if code := waitForwardingSignals(cmd); code != exitNoLoopback {
			os.Exit(code)
		}
		err = errors.New("its loopback interface cannot be configured")
	}
	return fmt.Errorf("cannot create a network namespace: %w", err)
}

func waitForwardingSignals(cmd *exec.Cmd) (exitCode int) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	defer signal.Stop(signals)
	done := make(chan struct{})
	go func() {
		_ = cmd.Wait() // ProcessState has the result.
		close(done)
	}()
	for {
		select {
		case s := <-signals:
			_ = cmd.Process.Signal(s) // It may have just exited.
		case <-done:
			return cmd.ProcessState.ExitCode()
		}
	}
}

// isolated guards the host's firewall, so it does not take the environment's word alone.
func isolated() bool {
	here, err := os.Readlink("/proc/self/ns/net")
	outer := os.Getenv(outerNamespace)
	if err != nil || outer == "" || outer == here {
		return false
	}
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		if i.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp {
			return false
		}
	}
	return err == nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
