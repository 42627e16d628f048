package witness

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Program is a running client, with all that it has printed. The caller must Kill it.
type Program struct {
	*harness.Process
	Stdin io.WriteCloser

	name           string
	stdout, stderr transcript
}

type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// Start runs cmd.
func Start(cmd *exec.Cmd) (p *Program, err error) {
	p = &Program{name: filepath.Base(cmd.Path)}
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	if p.Stdin, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	p.Process, err = harness.Spawn(cmd)
	return p, err
}

// Stdout returns the standard output so far.
func (p *Program) Stdout() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Program) Stderr() string { return p.stderr.String() }

// AwaitOutput waits until either output matches a regular expression, and returns the submatches.
func (p *Program) AwaitOutput(ctx context.Context, pattern string) (match []string, err error) {
	re := regexp.MustCompile(pattern)
	err = harness.Await(ctx, func(context.Context) error {
		exited := p.Exited()
		if match = re.FindStringSubmatch(p.Stdout() + p.Stderr()); match == nil && !exited {
			return errors.New("it is still running")
		}
		return nil
	})
	if match != nil {
		return match, nil
	}
	if err == nil {
		err = errors.Join(errors.New("it has exited"), p.Wait())
	}
	return nil, fmt.Errorf("%s did not print %q: %w\nstdout: %.3000s\nstderr: %.5000s", p.name, pattern, err, p.Stdout(), p.Stderr())
}
