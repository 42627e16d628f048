package config

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/kproxy/kproxy/proxy"
)

const (
	maxKeyFile = 4 << 20
	// maxSocketPath is what fits in sockaddr_un on macOS, a few bytes less than on Linux.
	maxSocketPath = 103
)

// fileChecker examines each file, and each pair, once however many clusters share it.
type fileChecker struct {
	opts     Options
	report   *report
	verdicts map[fileUse]error
}

type fileUse struct{ role, path, partner string }

func checkFiles(c proxy.Config, opts Options, r *report) {
	f := fileChecker{opts: opts, report: r, verdicts: map[fileUse]error{}}
	for i, l := range c.Listeners {
		f.pair(item("listeners", i)+".tls.", l.TLS.CertFile, l.TLS.KeyFile)
	}
	for i, cluster := range c.Clusters {
		key, id, slices := item("clusters", i), cluster.Identity, cluster.Discovery.EndpointSlices
		f.pair(key+".serving_tls.", cluster.ServingTLS.CertFile, cluster.ServingTLS.KeyFile)
		f.certificates(key+".required_client_ca_file", cluster.RequiredClientCAFile)
		f.certificates(key+".tls.ca_file", cluster.TLS.CAFile)
		f.certificates(key+".identity.client_ca_file", id.ClientCAFile)
		f.pair(key+".identity.proxy_", id.ProxyCertFile, id.ProxyKeyFile)
		f.token(key+".identity.proxy_token_file", id.ProxyTokenFile)
		f.token(key+".health.probe.token_file", cluster.Health.Probe.TokenFile)
		f.certificates(key+".discovery.endpoint_slices.ca_file", slices.CAFile)
		f.pair(key+".discovery.endpoint_slices.", slices.CertFile, slices.KeyFile)
		f.token(key+".discovery.endpoint_slices.token_file", slices.TokenFile)
	}
	if len(c.Admin.Socket) > maxSocketPath {
		r.follow("admin.socket", fmt.Sprintf("%s is too long for a socket; use a path of up to %d bytes", c.Admin.Socket, maxSocketPath))
	}
}

// check reports whether the file is there and passes examine.
func (f *fileChecker) check(key string, use fileUse, examine func(content []byte) error) bool {
	if use.path == "" {
		return false
	}
	err, known := f.verdicts[use]
	if !known {
		var content []byte
		if content, err = readKeyFile(use.path); err == nil {
			err = examine(content)
		}
		f.verdicts[use] = err
	}
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		if !f.opts.AllowMissingKeys || !errors.Is(err, fs.ErrNotExist) {
			f.report.follow(key, fmt.Sprintf("cannot read %s: %s", use.path, explainUnreadable(err)))
		}
	} else if err != nil {
		f.report.follow(key, fmt.Sprintf("%s %v", use.path, err))
	}
	return err == nil
}

func readKeyFile(path string) ([]byte, error) {
	switch info, err := os.Stat(path); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("is not a regular file; name the file itself")
	case info.Size() > maxKeyFile:
		return nil, fmt.Errorf("is larger than %dMiB; name a PEM or token file", maxKeyFile>>20)
	}
	content, err := os.ReadFile(path)
	return bytes.TrimPrefix(content, []byte("\ufeff")), err
}

func (f *fileChecker) certificates(key, path string) bool {
	return f.check(key, fileUse{role: "certificates", path: path}, func(content []byte) error {
		found := false
		block, rest := pem.Decode(content)
		for ; block != nil; block, rest = pem.Decode(rest) {
			if block.Type != "CERTIFICATE" {
				continue
			}
			if _, err := x509.ParseCertificate(block.Bytes); err != nil {
				return fmt.Errorf("holds a damaged certificate (%w); copy the file again", err)
			}
			found = true
		}
		if bytes.Contains(rest, []byte("-----BEGIN")) {
			return errors.New("is cut short; copy the file again")
		}
		if !found {
			return errors.New(`holds no certificate; use a PEM file with a "BEGIN CERTIFICATE" line`)
		}
		return nil
	})
}

// pair checks the keys prefix+"cert_file" and prefix+"key_file".
func (f *fileChecker) pair(prefix, certFile, keyFile string) {
	hasCert := f.certificates(prefix+"cert_file", certFile)
	f.check(prefix+"key_file", fileUse{role: "key", path: keyFile, partner: certFile}, func(key []byte) error {
		switch {
		case !bytes.Contains(key, []byte("PRIVATE KEY-----")):
			return errors.New(`holds no key; use a PEM file with a "PRIVATE KEY" line`)
		case bytes.Contains(key, []byte("BEGIN ENCRYPTED")), bytes.Contains(key, []byte("Proc-Type: 4,ENCRYPTED")):
			return errors.New(`is encrypted; remove its passphrase with "openssl pkey"`)
		case !hasCert:
			return nil
		}
		cert, err := readKeyFile(certFile)
		if err != nil {
			return err
		}
		if _, err := tls.X509KeyPair(cert, key); err != nil {
			return fmt.Errorf("does not match the certificate %s (%w); use the key that it was issued for", certFile, err)
		}
		return nil
	})
}

func (f *fileChecker) token(key, path string) {
	f.check(key, fileUse{role: "token", path: path}, func(content []byte) error {
		if token := strings.TrimSpace(string(content)); token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return errors.New("holds no token; put the token alone in it, on one line")
		}
		return nil
	})
}
