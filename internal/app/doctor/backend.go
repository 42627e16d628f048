package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kproxy/kproxy/internal/admit/identity"
	"github.com/kproxy/kproxy/internal/backend/verify"
	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/support/apicall"
	"github.com/kproxy/kproxy/internal/support/keyfile"
)

// landmarks are objects that a cluster makes once, so that their UIDs tell it from any other, even from one
// with the same certificates. Where kubeadm made the second, anyone may read it.
var landmarks = []string{"namespaces/kube-system", "namespaces/kube-public/configmaps/cluster-info"}

// backend is the examination of one apiserver.
type backend struct {
	section
	cluster *cluster
	address string
	drained bool

	// version is empty, and minor is 0, if unknown.
	version string
	minor   int
	// readers are the credentials that it accepts, from the least rights to the most.
	readers []apicall.Caller
	// landmarks has UIDs, and is nil if the backend was not reached.
	landmarks map[string]string
	tokens    accountTokens
	// apis is nil if unknown. tooOld says that the backend has no aggregated discovery.
	apis      []kube.APIVersion
	whyNoAPIs string
	tooOld    bool
	// dropsUID means that it would read a UID from a certificate, but not from kproxy's header.
	dropsUID bool
}

func (c *cluster) tlsConfig(pair *keyfile.Pair) *tls.Config {
	config := &tls.Config{RootCAs: c.roots.Get(), ServerName: c.TLS.ServerName}
	if cert := pair.Get(); cert != nil {
		// With Config.Certificates, Go would withhold the certificate from a server that does not name its issuer,
		// and the check could not report that the server distrusts it.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	return config
}

func (d *doctor) newTransport(config *tls.Config) *http.Transport {
	return &http.Transport{
		TLSClientConfig:     config,
		ForceAttemptHTTP2:   true,
		DialContext:         (&net.Dialer{Timeout: d.timeout / 2}).DialContext,
		TLSHandshakeTimeout: d.timeout / 2,
	}
}

func (b *backend) check(ctx context.Context) {
	if !b.checkConnection(ctx) {
		return
	}
	c := b.cluster
	plain, privileged := c.newTransport(c.tlsConfig(nil)), c.newTransport(c.tlsConfig(c.identity.ProxyCert))
	defer plain.CloseIdleConnections()
	defer privileged.CloseIdleConnections()
	opts := c.identity
	opts.Plain, opts.Privileged = pinned{plain, b.address}, pinned{privileged, b.address}
	auth := identity.New(opts, nil, c.log)
	defer auth.Close()

	// As the health probes do: with their token, else as an unprivileged user, else with nothing.
	base := apicall.Caller{Base: "https://" + b.address, Transport: plain, Fields: identity.BearerLine(c.probeToken.Get()), Timeout: c.timeout}
	probe, asProxy := base, apicall.Caller{Base: base.Base, Transport: privileged, Fields: auth.ProbeFields(), Timeout: c.timeout}
	hasCredential := asProxy.Fields != nil
	if c.probeToken == nil && hasCredential {
		probe = asProxy
	}
	b.checkVersion(ctx, probe, base)
	b.checkReadiness(ctx, probe)

	readers := []apicall.Caller{base}
	if hasCredential && b.checkTrust(ctx, asProxy, auth) {
		asProxy = verify.AsMaster(asProxy, auth.Voucher())
		readers = append(readers, asProxy)
		if !opts.Impersonate {
			b.checkHeaderNames(ctx, asProxy, auth)
		}
	}
	b.readers = readers
	b.findLandmarks(ctx, readers)
	b.tokens = readAccountTokens(ctx, readers)
	b.readAPIs(ctx, readers)
}

// pinned sends every request to one address.
type pinned struct {
	next    http.RoundTripper
	address string
}

func (p pinned) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Host, req.URL.Host = "", p.address
	return p.next.RoundTrip(req)
}

func (b *backend) checkConnection(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, b.cluster.timeout)
	defer cancel()
	began := time.Now()
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", b.address)
	if err != nil {
		b.cluster.failUnlessNew(&b.section, "not reachable: "+err.Error(), "check the address, that the apiserver runs, and any firewall on the way")
		return false
	}
	defer raw.Close()
	b.ok("reachable in %s", time.Since(began).Round(10*time.Microsecond))
	if len(missing(backendKeyFiles(b.cluster.Cluster))) > 0 {
		b.note("nothing more can be tried until this node has its key files")
		return false
	}

	config := b.cluster.tlsConfig(nil)
	// With h2 alone, a server without it would end the handshake and not say why.
	config.NextProtos = []string{"h2", "http/1.1"}
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(b.address)
	}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		b.fail("TLS fails: "+err.Error(), tlsRemedy(err, "tls.server_name", "tls.ca_file"))
		return false
	}
	state := conn.ConnectionState()
	checkExpiry(&b.section, "its certificate for "+config.ServerName, state.PeerCertificates[0].NotAfter)
	if state.NegotiatedProtocol != "h2" {
		b.fail("it does not offer HTTP/2", "name the apiserver itself and not a proxy in front of it, and do not start it with --disable-http2-serving")
		return false
	}
	b.ok("speaks HTTP/2")
	return true
}

// tlsRemedy takes the names of the settings that hold the server's name and its CA.
func tlsRemedy(err error, nameKey, caKey string) string {
	if wrong, ok := errors.AsType[x509.HostnameError](err); ok {
		names := slices.Clone(wrong.Certificate.DNSNames)
		for _, ip := range wrong.Certificate.IPAddresses {
			names = append(names, ip.String())
		}
		return fmt.Sprintf("add %s to the certificate, or set %s to one of its names: %s", wrong.Host, nameKey, strings.Join(names, ", "))
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "set " + caKey + " to the CA that signed the server's certificate"
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "renew the server's certificate, or correct this machine's clock"
	}
	return "check that the right server runs on that port, and that it is not frozen or overloaded"
}

func (b *backend) checkVersion(ctx context.Context, callers ...apicall.Caller) {
	var r apicall.Reply
	for _, c := range callers {
		var version struct{ GitVersion string }
		r = c.Get(ctx, "/version")
		if apicall.Decode(r, &version) && version.GitVersion != "" {
			_, _ = fmt.Sscanf(version.GitVersion, "v1.%d", &b.minor) // Any other form leaves it unknown.
			b.version = version.GitVersion
			b.ok("version %s", version.GitVersion)
			return
		}
	}
	if r.Denied() {
		b.warn("its version is unknown: /version answers "+r.String(), "set health.probe.token_file")
		return
	}
	b.fail("/version gives no version: "+r.String(), "check that this address is a Kubernetes apiserver's")
}

func (b *backend) checkReadiness(ctx context.Context, probe apicall.Caller) {
	path := b.cluster.Health.Probe.Path
	switch r := probe.Get(ctx, path); {
	case r.Code/100 == 2:
		b.ok("%s passes", path)
	case r.Denied():
		b.fail(fmt.Sprintf("%s answers %s, so probes cannot see whether it is ready", path, r),
			"give probes a credential that the apiserver accepts: health.probe.token_file, or the cluster's identity")
	case r.Code == http.StatusNotFound:
		b.fail(path+" does not exist", "correct health.probe.path")
	default:
		// Of the list of checks, only those that fail are of interest.
		lines := strings.Split(string(r.Body), "\n")
		r.Body = []byte(strings.Join(slices.DeleteFunc(lines, func(l string) bool { return strings.HasPrefix(l, "[+]") }), "\n"))
		b.fail(fmt.Sprintf("%s fails: %s", path, r), "read the apiserver's log; most often it cannot reach etcd, or is still starting")
	}
}

func (b *backend) findLandmarks(ctx context.Context, readers []apicall.Caller) {
	b.landmarks = map[string]string{}
	for _, object := range landmarks {
		r := getAsFirstAllowed(ctx, readers, "/api/v1/"+object)
		if r.Err != nil {
			return
		}
		var found struct{ Metadata struct{ UID string } }
		if apicall.Decode(r, &found) {
			b.landmarks[object] = found.Metadata.UID
		}
	}
}

// markDrained turns the problems of a drained backend into warnings.
func (b *backend) markDrained() {
	b.drained = true
	b.title += " (drained)"
	for i := range b.findings {
		if b.findings[i].verdict == problem {
			b.findings[i].verdict = warning
		}
	}
}
