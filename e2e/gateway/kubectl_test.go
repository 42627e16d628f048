package gateway

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

func TestKubectlWorks(t *testing.T) {
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})
	for _, user := range []struct {
		kind, name string
		cred       harness.Credential
	}{{"certificate", "kubernetes-admin", cp.Admin}, {"token", "admin", cp.AdminToken}} {
		t.Run(user.kind, func(t *testing.T) {
			k := kubectl{proxy: proxy, cred: user.cred}
			k.kubelet, k.pod = newPod(t, cp)
			t.Run("whoami", func(t *testing.T) {
				harness.NeedMinor(t, cp, 28, "auth whoami")
				if got := k.run(t, "", "auth", "whoami", "-o", "jsonpath={.status.userInfo.username}"); got != user.name {
					t.Errorf("got %q, want %q", got, user.name)
				}
			})
			t.Run("apply and get -w", k.applyAndWatch)
			t.Run("logs -f", k.followLog)
			for _, websocket := range []bool{false, true} {
				k.websocket = websocket
				t.Run(map[bool]string{false: "SPDY", true: "WebSocket"}[websocket], func(t *testing.T) {
					if websocket {
						harness.NeedMinor(t, cp, 31, "kubectl over WebSocket")
					}
					t.Run("exec", k.exec)
					t.Run("attach", k.attach)
					t.Run("cp", k.copy)
					t.Run("port-forward", k.forwardPort)
				})
			}
		})
	}
}

type kubectl struct {
	proxy     *harness.Proxy
	cred      harness.Credential
	kubelet   *harness.Kubelet
	pod       *harness.Pod
	websocket bool
}

func (k kubectl) start(t *testing.T, args ...string) *witness.Program {
	t.Helper()
	cmd := k.proxy.Kubectl(t.Context(), k.cred, append([]string{"-v=4", "-n", k.pod.Namespace}, args...)...)
	cmd.Env = append(cmd.Env, fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", k.websocket), fmt.Sprint("KUBECTL_PORT_FORWARD_WEBSOCKETS=", k.websocket))
	p := witness.MustProgram(t, cmd)
	t.Cleanup(func() {
		// When a WebSocket upgrade fails, kubectl uses SPDY, and says so only at this verbosity.
		if log := p.Stderr(); strings.Contains(log, "RemoteCommand fallback") || strings.Contains(log, "fallback to secondary dialer") {
			t.Errorf("kubectl fell back to SPDY:\n%s", log)
		}
	})
	return p
}

func (k kubectl) run(t *testing.T, input string, args ...string) string {
	t.Helper()
	p := k.start(t, args...)
	say(t, p, input)
	check(t, p.Stdin.Close())
	if err := p.Wait(); err != nil {
		t.Fatalf("kubectl %v: %v\n%s", args, err, p.Stderr())
	}
	return p.Stdout()
}

func say(t *testing.T, p *witness.Program, text string) {
	t.Helper()
	if _, err := io.WriteString(p.Stdin, text); err != nil {
		t.Fatalf("%v\n%s", err, p.Stderr())
	}
}

func (k kubectl) applyAndWatch(t *testing.T) {
	apply := func(value string) {
		k.run(t, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"applied"},"data":{"key":"`+value+`"}}`, "apply", "-f", "-")
	}
	apply("first")
	watch := k.start(t, "get", "configmaps", "-w", "-o", `jsonpath={.data.key}{"\n"}`)
	watch.Want(t, "(?m)^first$")
	apply("second")
	watch.Want(t, "(?m)^first\nsecond$")
}

func (k kubectl) followLog(t *testing.T) {
	k.pod.Log("old line\n")
	logs := k.start(t, "logs", "-f", k.pod.Name)
	logs.Want(t, "^old line\n")
	k.pod.Log("new line\n")
	logs.Want(t, "^old line\nnew line\n")
}

func (k kubectl) exec(t *testing.T) {
	session := k.start(t, "exec", "-i", k.pod.Name, "--", "sh", "-c", "cat; echo on-$0 >&2; exit 7", "stderr")
	say(t, session, "hello\n")
	session.Want(t, "^hello\n")
	check(t, session.Stdin.Close())
	session.Want(t, "on-stderr")
	session.Want(t, "command terminated with exit code 7")
}

func (k kubectl) attach(t *testing.T) {
	session := k.start(t, "attach", "-i", k.pod.Name)
	say(t, session, "echo\n")
	session.Want(t, "^echo\n")
}

func (k kubectl) copy(t *testing.T) {
	content, name := randomBytes(3<<20), rand.Text()
	up, down := filepath.Join(t.TempDir(), "up"), filepath.Join(t.TempDir(), "down")
	check(t, os.WriteFile(up, content, 0o600))
	k.run(t, "", "cp", up, k.pod.Name+":"+name)
	k.run(t, "", "cp", k.pod.Name+":"+name, down)
	for _, file := range []string{filepath.Join(k.kubelet.Dir, name), down} {
		got, err := os.ReadFile(file)
		check(t, err)
		if !bytes.Equal(got, content) {
			t.Errorf("%s differs from the original: %d bytes of %d", file, len(got), len(content))
		}
	}
}

func (k kubectl) forwardPort(t *testing.T) {
	content := randomBytes(1 << 20)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) }))
	defer server.Close()
	forward := k.start(t, "port-forward", "--address=127.0.0.1", k.pod.Name, server.URL[strings.LastIndex(server.URL, ":"):])
	local := forward.Want(t, `Forwarding from (\S+) ->`)[1]
	if got := mustCall(t, 200, server.Client(), "GET", "http://"+local, nil); got.body != string(content) {
		t.Errorf("the page differs from the original: %d bytes of %d", len(got.body), len(content))
	}
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}
