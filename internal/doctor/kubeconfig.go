package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// kubeconfig is one context of a kubeconfig file, with its files read and its credential fetched.
type kubeconfig struct {
	server    *url.URL
	namespace string
	tls       *tls.Config
	// commonName is that of the client certificate, if there is one.
	commonName string
	token      string
}

// kubeconfigEntry is an item of any of the file's three lists.
type kubeconfigEntry struct {
	Name    string
	Context struct{ Cluster, User, Namespace string }
	Cluster struct {
		Server     string
		ServerName string `yaml:"tls-server-name"`
		CAFile     string `yaml:"certificate-authority"`
		CAData     string `yaml:"certificate-authority-data"`
		Insecure   bool   `yaml:"insecure-skip-tls-verify"`
	}
	User kubeconfigUser
}

type kubeconfigUser struct {
	CertFile     string `yaml:"client-certificate"`
	CertData     string `yaml:"client-certificate-data"`
	KeyFile      string `yaml:"client-key"`
	KeyData      string `yaml:"client-key-data"`
	Token        string
	TokenFile    string `yaml:"tokenFile"`
	Exec         *execPlugin
	AuthProvider *struct{} `yaml:"auth-provider"`
}

type execPlugin struct {
	APIVersion string `yaml:"apiVersion"`
	Command    string
	Args       []string
	Env        []struct{ Name, Value string }
}

// credential is also the status of an ExecCredential.
type credential struct {
	Token string `json:"token"`
	Cert  string `json:"clientCertificateData"`
	Key   string `json:"clientKeyData"`
}

func loadKubeconfig(ctx context.Context, path, contextName string) (*kubeconfig, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var file struct {
		Current                   string `yaml:"current-context"`
		Contexts, Clusters, Users []kubeconfigEntry
	}
	if err := yaml.Unmarshal(content, &file); err != nil {
		return nil, fmt.Errorf("not a kubeconfig: %w", err)
	}
	chosen, err := findEntry(file.Contexts, "context", cmp.Or(contextName, file.Current))
	if err != nil {
		return nil, fmt.Errorf("%w; choose one with --context", err)
	}
	server, err := findEntry(file.Clusters, "cluster", chosen.Context.Cluster)
	if err != nil {
		return nil, err
	}
	user, err := findEntry(file.Users, "user", chosen.Context.User)
	if err != nil {
		return nil, err
	}

	k := &kubeconfig{namespace: cmp.Or(chosen.Context.Namespace, "default")}
	if k.server, err = url.Parse(server.Cluster.Server); err != nil || k.server.Host == "" {
		return nil, fmt.Errorf("the server %q is not a URL", server.Cluster.Server)
	}
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	k.tls = &tls.Config{ServerName: server.Cluster.ServerName, InsecureSkipVerify: server.Cluster.Insecure}
	roots, err := inlineOrFile(server.Cluster.CAData, server.Cluster.CAFile, dir)
	if err != nil {
		return nil, fmt.Errorf("certificate-authority: %w", err)
	}
	if roots != "" {
		k.tls.RootCAs = x509.NewCertPool()
		if !k.tls.RootCAs.AppendCertsFromPEM([]byte(roots)) {
			return nil, errors.New("certificate-authority holds no certificate")
		}
	}

	cred, err := user.User.credential(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("user %q: %w", user.Name, err)
	}
	k.token = strings.TrimSpace(cred.Token)
	if cred.Cert != "" {
		pair, err := tls.X509KeyPair([]byte(cred.Cert), []byte(cred.Key))
		if err != nil {
			return nil, fmt.Errorf("user %q: %w", user.Name, err)
		}
		k.commonName = pair.Leaf.Subject.CommonName
		k.tls.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return k, nil
}

func findEntry(list []kubeconfigEntry, kind, name string) (kubeconfigEntry, error) {
	i := slices.IndexFunc(list, func(e kubeconfigEntry) bool { return e.Name == name })
	if i < 0 {
		return kubeconfigEntry{}, fmt.Errorf("there is no %s %q", kind, name)
	}
	return list[i], nil
}

func (u kubeconfigUser) credential(ctx context.Context, dir string) (credential, error) {
	cert, certErr := inlineOrFile(u.CertData, u.CertFile, dir)
	key, keyErr := inlineOrFile(u.KeyData, u.KeyFile, dir)
	token, tokenErr := inlineOrFile("", u.TokenFile, dir)
	cred := credential{cmp.Or(token, u.Token), cert, key}
	switch err := errors.Join(certErr, keyErr, tokenErr); {
	case err != nil || cred != credential{}:
		return cred, err
	case u.Exec != nil:
		return u.Exec.run(ctx, dir)
	case u.AuthProvider != nil:
		return cred, errors.New("auth-provider is not supported; use a certificate, a token or an exec plugin")
	}
	return cred, errors.New("it has no certificate, token or exec plugin")
}

func inlineOrFile(data, file, dir string) (string, error) {
	if data != "" || file == "" {
		decoded, err := base64.StdEncoding.DecodeString(data)
		return string(decoded), err
	}
	if !filepath.IsAbs(file) {
		file = filepath.Join(dir, file)
	}
	content, err := os.ReadFile(file)
	return string(content), err
}

// run fetches a credential as kubectl would when it has no terminal.
func (p *execPlugin) run(ctx context.Context, dir string) (credential, error) {
	command := p.Command
	if strings.Contains(command, "/") && !filepath.IsAbs(command) {
		command = filepath.Join(dir, command)
	}
	cmd := exec.CommandContext(ctx, command, p.Args...)
	cmd.Stderr = os.Stderr
	cmd.Env = append(os.Environ(),
		fmt.Sprintf(`KUBERNETES_EXEC_INFO={"apiVersion":%q,"kind":"ExecCredential","spec":{"interactive":false}}`, p.APIVersion))
	for _, v := range p.Env {
		cmd.Env = append(cmd.Env, v.Name+"="+v.Value)
	}
	var answer struct{ Status credential }
	out, err := cmd.Output()
	if err == nil {
		err = json.NewDecoder(bytes.NewReader(out)).Decode(&answer)
	}
	if err != nil {
		return credential{}, fmt.Errorf("exec plugin %s: %w", p.Command, err)
	}
	return answer.Status, nil
}
