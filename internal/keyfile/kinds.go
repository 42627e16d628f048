package keyfile

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
)

// Pair is a certificate chain with its key. A nil Pair is one that is not configured.
type Pair struct{ entry[tls.Certificate] }

// Get returns nil until the pair is loaded. The pointer changes only when the content does.
func (p *Pair) Get() *tls.Certificate {
	if p == nil {
		return nil
	}
	return p.current().value
}

// Err implements File.
func (p *Pair) Err() error {
	if p == nil {
		return nil
	}
	return p.err()
}

func parsePair(contents [][]byte) (*tls.Certificate, *x509.Certificate, error) {
	chain, err := parseCertificates(contents[0], false)
	if err != nil {
		return nil, nil, err
	}
	pair, err := tls.X509KeyPair(contents[0], contents[1])
	return &pair, chain[0], err
}

// CA is a bundle of roots. A nil CA is one that is not configured.
type CA struct{ entry[x509.CertPool] }

// Get returns nil until the bundle is loaded. The pointer changes only when the content does.
func (c *CA) Get() *x509.CertPool {
	if c == nil {
		return nil
	}
	return c.current().value
}

// Err implements File.
func (c *CA) Err() error {
	if c == nil {
		return nil
	}
	return c.err()
}

func parseCA(contents [][]byte) (*x509.CertPool, *x509.Certificate, error) {
	roots, err := parseCertificates(contents[0], true)
	if err != nil {
		return nil, nil, err
	}
	pool := x509.NewCertPool()
	for _, root := range roots {
		pool.AddCert(root)
	}
	return pool, slices.MaxFunc(roots, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }), nil
}

// parseCertificates is stricter than crypto/x509, which passes over a block that is cut short.
func parseCertificates(content []byte, roots bool) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	for {
		block, rest := pem.Decode(content)
		if block == nil {
			break
		}
		content = rest
		// The apiserver trusts no root whose block has headers.
		if block.Type != "CERTIFICATE" || roots && len(block.Headers) > 0 {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, err
		}
		certs = append(certs, cert)
	}
	if bytes.Contains(content, []byte("-----BEGIN")) {
		return nil, errors.New("the last PEM block is incomplete")
	}
	if len(certs) == 0 {
		return nil, errors.New("no PEM certificate found")
	}
	return certs, nil
}

// Token is a bearer token. A nil Token is one that is not configured.
type Token struct{ entry[string] }

// Get returns "" until the token is loaded.
func (t *Token) Get() string {
	if t == nil {
		return ""
	}
	if value := t.current().value; value != nil {
		return *value
	}
	return ""
}

// Err implements File.
func (t *Token) Err() error {
	if t == nil {
		return nil
	}
	return t.err()
}

func parseToken(contents [][]byte) (*string, *x509.Certificate, error) {
	token := strings.TrimSpace(string(contents[0]))
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, nil, errors.New("the file must hold one token and nothing else")
	}
	return &token, nil, nil
}
