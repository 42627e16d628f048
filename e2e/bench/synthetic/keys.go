package synthetic

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/kproxy/kproxy/e2e/harness"
)

const (
	userName  = "system:node:worker-1"
	userGroup = "system:nodes"
	// clusterDomain has a host name for each cluster.
	clusterDomain = "bench.test"
)

// keys is a folder in which each credential is NAME.crt, NAME.key and, with both, NAME.pem.
type keys string

func (k keys) generate() error {
	ca, proxyCA := harness.NewCA("ca"), harness.NewCA("front-proxy-ca")
	for name, c := range map[string]harness.Credential{
		"ca":             ca.Credential,
		"serving":        ca.Serving("localhost", "127.0.0.1", "*."+clusterDomain),
		"user":           ca.User(userName, userGroup),
		"front-proxy-ca": proxyCA.Credential,
		"front-proxy":    proxyCA.User("front-proxy-client"),
	} {
		if err := errors.Join(c.Write(k.file(name)), os.WriteFile(k.file(name+".pem"), slices.Concat(c.CertPEM, c.KeyPEM), 0o600)); err != nil {
			return err
		}
	}
	return nil
}

func (k keys) file(name string) string { return filepath.Join(string(k), name) }

func (k keys) pair(name string) (tls.Certificate, error) {
	return tls.LoadX509KeyPair(k.file(name+".crt"), k.file(name+".key"))
}

func (k keys) pool(name string) (*x509.CertPool, error) {
	text, err := os.ReadFile(k.file(name + ".crt"))
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(text)
	return pool, err
}
