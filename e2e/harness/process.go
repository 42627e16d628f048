package harness

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// A watchdog is a shell that runs a command once its input closes. The kernel closes that
// input when this process ends, however it ends.
type watchdog struct {
	cmd   *exec.Cmd
	input io.Closer
	once  sync.Once
}

func startWatchdog(command string, args ...string) (*watchdog, error) {
	script := "trap '' HUP INT TERM; read -r line; " + command
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "watchdog"}, args...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting a watchdog: %w", err)
	}
	return &watchdog{cmd: cmd, input: input}, nil
}

func (w *watchdog) trigger() {
	w.once.Do(func() {
		w.input.Close()
		_ = w.cmd.Wait() // One that kills its own group has no useful status.
	})
}

// scratch is a temporary folder. Its path is short enough for Unix sockets.
type scratch struct {
	path     string
	watchdog *watchdog
}

func newScratch() (*scratch, error) {
	path, err := os.MkdirTemp("", "kproxy-e2e-")
	if err != nil {
		return nil, err
	}
	// The second try is for files that a dying process wrote during the first.
	w, err := startWatchdog(`rm -rf "$1" || { sleep 1; rm -rf "$1"; }`, path)
	if err != nil {
		os.Remove(path)
		return nil, err
	}
	return &scratch{path, w}, nil
}

func (s *scratch) remove() { s.watchdog.trigger() }

// Process is a child process. Neither it nor its own children outlive Kill, or this process.
type Process struct {
	cmd      *exec.Cmd
	watchdog *watchdog // leads the process group, so the group's ID cannot be reused
	done     chan struct{}
	err      error // set before done closes
}

// Spawn starts cmd. The caller must call Kill, even after the process has exited.
func Spawn(cmd *exec.Cmd) (*Process, error) {
	w, err := startWatchdog("kill -KILL 0")
	if err != nil {
		return nil, err
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: w.cmd.Process.Pid}
	cmd.WaitDelay = 5 * time.Second
	if err := cmd.Start(); err != nil {
		w.trigger()
		return nil, err
	}
	p := &Process{cmd: cmd, watchdog: w, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	return p, nil
}

// spawnLogged appends both outputs of cmd to a file.
func spawnLogged(cmd *exec.Cmd, logFile string) (*Process, error) {
	log, err := os.OpenFile(logFile, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	return Spawn(cmd)
}

// Run runs cmd to its end, under a watchdog.
func Run(cmd *exec.Cmd) error {
	p, err := Spawn(cmd)
	if err != nil {
		return err
	}
	defer p.Kill()
	return p.Wait()
}

// Output runs cmd and returns its standard output. An error includes its standard error.
func Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := Run(cmd); err != nil {
		return stdout.String(), fmt.Errorf("%s %s: %w\n%s", filepath.Base(cmd.Path), strings.Join(cmd.Args[1:], " "), err, &stderr)
	}
	return stdout.String(), nil
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal signals the process, but not its children.
func (p *Process) Signal(s os.Signal) error { return p.cmd.Process.Signal(s) }

// Done is closed once the process has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether Done is closed.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the exit and returns what exec.Cmd.Wait did.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Kill sends SIGKILL to the process and its children, and waits. It may be called again.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have exited already.
	p.watchdog.trigger()
	<-p.done
}

// Stop sends SIGTERM and returns what Wait does. If ctx ends first, it kills the process.
func (p *Process) Stop(ctx context.Context) error {
	defer p.Kill()
	if err := p.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return fmt.Errorf("%s did not exit after SIGTERM: %w", filepath.Base(p.cmd.Path), context.Cause(ctx))
	}
}

// await is Await for a condition that needs the process alive.
func (p *Process) await(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	return Await(ctx, func(ctx context.Context) error {
		if p.Exited() {
			cancel(fmt.Errorf("%s ended with %s", filepath.Base(p.cmd.Path), p.cmd.ProcessState))
		}
		return check(ctx)
	})
}

// Patience bounds each wait for something that must happen. It is long, for busy machines.
const Patience = 90 * time.Second

// Await polls until check returns nil. When ctx or Patience ends, it returns check's last error.
func Await(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	var last error
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("%w (%w)", last, context.Cause(ctx))
		}
	}
}

func readLog(file string) string {
	text, err := os.ReadFile(file)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
