package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/kproxy/kproxy/internal/admit/identity"
	"github.com/kproxy/kproxy/internal/app/config"
	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/support/keyfile"
	"github.com/kproxy/kproxy/proxy"
)

// cluster is a cluster's configuration with its files.
type cluster struct {
	proxy.Cluster
	*doctor
	roots      *keyfile.CA
	probeToken *keyfile.Token
	identity   identity.Options
}

func (d *doctor) checkCluster(ctx context.Context, cfg proxy.Cluster) []*section {
	id := cfg.Identity
	c := &cluster{Cluster: cfg, doctor: d, roots: d.files.CA(cfg.TLS.CAFile), probeToken: d.files.Token(cfg.Health.Probe.TokenFile)}
	c.identity = identity.Options{
		Impersonate: id.Mode == "impersonate",
		ClientCA:    d.files.CA(id.ClientCAFile),
		ProxyCert:   d.files.Pair(id.ProxyCertFile, id.ProxyKeyFile),
		ProxyToken:  d.files.Token(id.ProxyTokenFile),
		Headers:     identity.Headers(id.Headers),
	}

	whole := &section{title: "Cluster " + cfg.Name}
	var backends []*backend
	var sections []*section
	var wg sync.WaitGroup
	for _, address := range c.addresses(ctx, whole) {
		b := &backend{cluster: c, address: address, section: section{title: "Cluster " + cfg.Name + ", backend " + backendTitle(cfg, address)}}
		backends, sections = append(backends, b), append(sections, &b.section)
		wg.Go(func() { b.check(ctx) })
	}
	wg.Wait()

	// A drained backend may well be down.
	for _, b := range backends {
		if slices.ContainsFunc(cfg.Backends, func(listed proxy.Backend) bool { return listed.Address == b.address && listed.Drained }) {
			b.markDrained()
		}
	}
	checkOneCluster(whole, backends)
	checkAccountTokens(whole, backends)
	checkVersionSkew(whole, backends)
	served := unionOfAPIs(backends)
	checkAPISkew(whole, backends, served)
	for _, warning := range config.PolicyWarnings(cfg, served) {
		whole.warn(warning, "")
	}
	if id.ClientCAFile == "" {
		whole.warn("only tokens work; a client certificate, such as a kubelet's, gets 401", "set the cluster's identity if such clients come through kproxy")
	} else {
		whole.warn("the apiserver's metric apiserver_client_certificate_expiration_seconds does not see the clients that come through kproxy, so its alerts miss their certificates",
			"alert on kproxy_client_certificate_expiry_timestamp_seconds too, as KproxyClientCertificateExpiring in deploy/monitoring/alerts.yaml does")
	}
	if slices.ContainsFunc(backends, func(b *backend) bool { return b.dropsUID }) {
		whole.note("a UID in a client certificate is dropped; if yours have one, give the apiservers --requestheader-uid-headers=X-Remote-Uid")
	}
	return append(sections, whole, c.checkBypass(ctx, backends))
}

func backendTitle(cfg proxy.Cluster, address string) string {
	b := inspect.Backend{Address: address}
	if i := slices.IndexFunc(cfg.Backends, func(listed proxy.Backend) bool { return listed.Address == address }); i >= 0 {
		b.Name = cfg.Backends[i].Name
	}
	return b.Title()
}

func checkOneCluster(s *section, backends []*backend) {
	if len(backends) == 1 {
		s.warn("there is one backend, so nothing to fail over to", "list every apiserver, or use discovery")
		return
	}
	if countReached(backends) < 2 {
		return
	}
	for _, object := range landmarks {
		compared := 0
		for _, b := range backends {
			if b.landmarks[object] != "" {
				compared++
			}
		}
		if uids := disagreement(backends, func(b *backend) string { return b.landmarks[object] }); uids != "" {
			s.fail(fmt.Sprintf("the backends belong to different clusters; the UID of %s differs: %s", object, uids),
				"list only apiservers that share one etcd, and give the others a cluster of their own")
			return
		}
		if compared == countReached(backends) {
			s.ok("%d backends belong to one cluster", compared)
			return
		}
	}
	s.warn("cannot tell whether the backends belong to one cluster",
		"set the cluster's identity, or let health.probe.token_file get the namespace kube-system")
}

func countReached(backends []*backend) (n int) {
	for _, b := range backends {
		if b.landmarks != nil {
			n++
		}
	}
	return n
}

// disagreement says which backends have which value, or returns "" if they agree. An empty value is unknown.
func disagreement(backends []*backend, valueOf func(*backend) string) string {
	byValue := map[string][]string{}
	for _, b := range backends {
		if value := valueOf(b); value != "" {
			byValue[value] = append(byValue[value], b.address)
		}
	}
	if len(byValue) < 2 {
		return ""
	}
	var groups []string
	for _, value := range slices.Sorted(maps.Keys(byValue)) {
		groups = append(groups, strings.Join(byValue[value], " and ")+" with "+value)
	}
	return strings.Join(groups, "; ")
}
