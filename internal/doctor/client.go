package doctor

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"

	"github.com/kproxy/kproxy/internal/stream"
	"github.com/kproxy/kproxy/proxy"
)

// checkClient goes through this machine's kproxy, under the name of the kubeconfig's server. The kubeconfig
// itself may lead elsewhere: to another replica, or still straight to an apiserver.
func (d *doctor) checkClient(ctx context.Context, k *kubeconfig) *section {
	address := d.listenerFor(k)
	s := &section{title: strings.TrimSpace("Through kproxy " + address)}
	if address == "" {
		s.fail("no listener serves "+k.server.Scheme+", as the kubeconfig needs", "add one, or change the kubeconfig's server")
		return s
	}
	var transports []*http.Transport
	defer func() {
		for _, t := range transports {
			t.CloseIdleConnections()
		}
	}()
	callerTo := func(address string) caller {
		t := d.newTransport(k.tls.Clone())
		dial := t.DialContext
		t.DialContext = func(ctx context.Context, network, own string) (net.Conn, error) {
			return dial(ctx, network, cmp.Or(address, own))
		}
		transports = append(transports, t)
		return caller{strings.TrimSuffix(k.server.String(), "/"), t, bearer(k.token), d.timeout}
	}

	local := callerTo(address)
	if !checkWhoAmI(ctx, s, local, k) {
		return s
	}
	checkStreams(ctx, s, local, k.namespace)

	if d.isBackend(k.server.Host) {
		s.warn("the kubeconfig itself bypasses kproxy: its server "+k.server.Host+" is a backend", "set its server to kproxy's address")
	} else if k.server.Host != address {
		if user, r := callerTo("").whoAmI(ctx); user.Username == "" && r.code != http.StatusNotFound {
			s.fail(fmt.Sprintf("the kubeconfig's own server %s fails: %s", k.server.Host, r),
				"check the virtual IP or load balancer that leads from there to kproxy")
		} else {
			s.ok("the kubeconfig's own server %s answers too", k.server.Host)
		}
	}
	return s
}

// listenerFor returns where to dial, or "". It prefers a listener on the port of the kubeconfig's server.
func (d *doctor) listenerFor(k *kubeconfig) (address string) {
	for _, l := range d.cfg.Listeners {
		host, port, _ := net.SplitHostPort(l.Address)
		if l.Cleartext != (k.server.Scheme == "http") || address != "" && port != k.server.Port() {
			continue
		}
		if host == "" || net.ParseIP(host).IsUnspecified() {
			host = "127.0.0.1"
		}
		address = net.JoinHostPort(host, port)
	}
	return address
}

func (d *doctor) isBackend(address string) bool {
	return slices.ContainsFunc(d.cfg.Clusters, func(c proxy.Cluster) bool {
		return slices.ContainsFunc(c.Backends, func(b proxy.Backend) bool { return b.Address == address })
	})
}

func checkWhoAmI(ctx context.Context, s *section, c caller, k *kubeconfig) bool {
	switch user, r := c.whoAmI(ctx); {
	case errors.Is(r.err, syscall.ECONNREFUSED):
		s.fail("nothing listens: "+r.String(), "start kproxy with this configuration")
	case r.err != nil:
		s.fail("no answer: "+r.String(), tlsRemedy(r.err, "the kubeconfig's tls-server-name", "the kubeconfig's certificate-authority"))
	case r.code == http.StatusUnauthorized:
		s.fail("the credential is refused: "+r.String(), "renew it, or for a certificate, correct the cluster's identity")
	case r.code == http.StatusNotFound && c.get(ctx, "/api").code == http.StatusOK:
		s.warn("the credential works, but the apiserver is too old to say whose it is", "")
		return true
	case user.Username == "":
		s.fail("cannot ask who am I: "+r.String(), `see "kproxy status"`)
	case user.Username == "system:anonymous" || k.token == "" && user.Username != k.commonName:
		s.fail(fmt.Sprintf("the apiserver takes the user for %q", user.Username), "correct the cluster's identity, and reload kproxy")
	default:
		s.ok("the apiserver sees the user %s, in %v", user.Username, user.Groups)
		return true
	}
	return false
}

// checkStreams watches, and then does so over WebSocket: that is an upgrade which needs no pod.
func checkStreams(ctx context.Context, s *section, c caller, namespace string) {
	const remedy = `see "kproxy status" and kproxy's log`
	path, wantEvent := "/api/v1/namespaces?watch=1&fieldSelector=metadata.name%3Ddefault", true
	r := c.watch(ctx, path, wantEvent)
	if r.code == http.StatusForbidden {
		path, wantEvent = "/api/v1/namespaces/"+namespace+"/pods?watch=1&fieldSelector=metadata.name%3Dkproxy-check", false
		r = c.watch(ctx, path, wantEvent)
	}
	switch {
	case r.code == http.StatusForbidden:
		s.warn("no watch or upgrade was tried: "+r.String(), "use a user who may watch namespaces, or pods in the context's namespace")
		return
	case r.code != http.StatusOK || r.err != nil:
		s.fail("a watch fails: "+r.String(), remedy)
	default:
		s.ok("a watch works")
	}

	c.fields = append(slices.Clip(c.fields), stream.Fields{
		{Name: "connection", Value: "Upgrade"},
		{Name: "upgrade", Value: "websocket"},
		{Name: "origin", Value: c.base},
		{Name: "sec-websocket-version", Value: "13"},
		{Name: "sec-websocket-key", Value: base64.StdEncoding.EncodeToString([]byte(rand.Text()[:16]))},
	}...)
	if r = c.watch(ctx, path, wantEvent); r.code != http.StatusSwitchingProtocols || r.err != nil {
		s.fail("an upgrade, as for exec and port-forward, fails: "+r.String(), remedy)
		return
	}
	s.ok("an upgrade, as for exec and port-forward, works")
}

// watch opens a watch and, with wantEvent, waits for the start of its first event.
func (c caller) watch(ctx context.Context, path string, wantEvent bool) reply {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	resp, err := c.open(ctx, http.MethodGet, path, nil)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	// After a 101, the body no longer follows the request's context.
	defer context.AfterFunc(ctx, func() { resp.Body.Close() })()
	if resp.StatusCode >= http.StatusMultipleChoices {
		return readReply(resp)
	}
	if wantEvent {
		// This is enough for a WebSocket frame's header and the event's type.
		start, err := bufio.NewReader(resp.Body).Peek(32)
		if !bytes.Contains(start, []byte(`"ADDED"`)) {
			return reply{code: resp.StatusCode, err: cmp.Or(err, fmt.Errorf("it begins with %q instead of an event", start))}
		}
	}
	return reply{code: resp.StatusCode}
}
