package workload

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"

	"k8s.io/client-go/tools/remotecommand"
)

func (l *Load) startSessions(ctx context.Context) error {
	pod, err := l.options.Kubelet.AddPod(ctx, l.namespace, "pod")
	if err != nil {
		return err
	}
	target, err := url.Parse(fmt.Sprintf("%s/api/v1/namespaces/%s/pods/%s/exec?command=cat&stdin=true&stdout=true", l.via.URL(), pod.Namespace, pod.Name))
	if err != nil {
		return err
	}
	config := l.config(l.cp.Admin, http1)
	l.keepSession(ctx, "SPDY session", func() (remotecommand.Executor, error) {
		return remotecommand.NewSPDYExecutor(config, http.MethodPost, target)
	})
	if l.cp.Minor >= 30 { // Older apiservers lack the WebSocket protocol that client-go speaks.
		l.keepSession(ctx, "WebSocket session", func() (remotecommand.Executor, error) {
			return remotecommand.NewWebSocketExecutor(config, http.MethodGet, target.String())
		})
	}
	return nil
}

// keepSession has a line echoed in each round, and opens a new session when the last has ended.
func (l *Load) keepSession(ctx context.Context, name string, connect func() (remotecommand.Executor, error)) {
	var (
		input  *io.PipeWriter
		output *bufio.Reader
	)
	l.repeat(ctx, name, func(ctx context.Context, random *rand.Rand) error {
		if input == nil {
			executor, err := connect()
			if err != nil {
				return err
			}
			input, output = l.stream(ctx, executor)
		}
		line := fmt.Sprintln(random.Uint64())
		_, err := io.WriteString(input, line)
		var echo string
		if err == nil {
			echo, err = output.ReadString('\n')
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		l.note(func(r *Report) {
			if err != nil {
				r.SessionsEnded.add(name, err)
				input = nil
			} else if echo != line {
				r.EchoesWrong.add(name, fmt.Errorf("sent %q, got %q", line, echo))
			}
		})
		return nil
	})
}

func (l *Load) stream(ctx context.Context, executor remotecommand.Executor) (*io.PipeWriter, *bufio.Reader) {
	stdin, input := io.Pipe()
	output, stdout := io.Pipe()
	l.following.Go(func() {
		err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout})
		if err == nil {
			err = errors.New("closed without an error")
		}
		stdin.CloseWithError(err)
		stdout.CloseWithError(err)
	})
	return input, bufio.NewReader(output)
}
