package harness

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"
)

// Endpoint is a place where clients reach a control plane: an apiserver, or kproxy.
// Its methods panic on a Credential that does not parse.
type Endpoint struct {
	// Address is host:port.
	Address string
	cp      *ControlPlane
}

// URL returns https://host:port.
func (e Endpoint) URL() string { return "https://" + e.Address }

// RESTConfig returns a client-go configuration without client-side rate limits.
// Each client made from it has connections of its own.
func (e Endpoint) RESTConfig(c Credential) *rest.Config {
	return &rest.Config{
		Host:            e.URL(),
		BearerToken:     c.Token,
		TLSClientConfig: rest.TLSClientConfig{CAData: e.cp.PKI.CA.CertPEM, CertData: c.CertPEM, KeyData: c.KeyPEM},
		QPS:             -1,
		WarningHandler:  rest.NoWarnings{},
		Dial:            new(net.Dialer).DialContext, // A dialer keeps client-go from sharing transports.
	}
}

// Clientset returns a client-go clientset for RESTConfig.
func (e Endpoint) Clientset(c Credential) *kubernetes.Clientset {
	return kubernetes.NewForConfigOrDie(e.RESTConfig(c))
}

// TLSConfig trusts the cluster's CA and presents c's certificate, if it has one.
func (e Endpoint) TLSConfig(c Credential) *tls.Config {
	config := &tls.Config{RootCAs: e.cp.PKI.CA.Pool()}
	if c.CertPEM != nil {
		pair := must(tls.X509KeyPair(c.CertPEM, c.KeyPEM))
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return config
}

// HTTPClient returns a plain HTTP/2 client, which has none of client-go's retries.
func (e Endpoint) HTTPClient(c Credential) *http.Client {
	var protocols http.Protocols
	protocols.SetHTTP2(true)
	return e.httpClient(c, &protocols)
}

// HTTP1Client is HTTPClient for HTTP/1.1.
func (e Endpoint) HTTP1Client(c Credential) *http.Client {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	return e.httpClient(c, &protocols)
}

func (e Endpoint) httpClient(c Credential, protocols *http.Protocols) *http.Client {
	var rt http.RoundTripper = &http.Transport{TLSClientConfig: e.TLSConfig(c), Protocols: protocols}
	if c.Token != "" {
		rt = transport.NewBearerAuthRoundTripper(c.Token, rt)
	}
	return &http.Client{Transport: rt}
}

// Kubeconfig writes a self-contained kubeconfig and returns its path.
func (e Endpoint) Kubeconfig(c Credential) (string, error) {
	text, err := clientcmd.Write(clientcmdapi.Config{
		CurrentContext: "e2e",
		Contexts:       map[string]*clientcmdapi.Context{"e2e": {Cluster: "e2e", AuthInfo: "e2e"}},
		Clusters:       map[string]*clientcmdapi.Cluster{"e2e": {Server: e.URL(), CertificateAuthorityData: e.cp.PKI.CA.CertPEM}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"e2e": {Token: c.Token, ClientCertificateData: c.CertPEM, ClientKeyData: c.KeyPEM}},
	})
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(text)
	path := filepath.Join(e.cp.Dir, fmt.Sprintf("%x.conf", sum[:4]))
	e.cp.kubeconfigs.Lock()
	defer e.cp.kubeconfigs.Unlock()
	if exists(path) {
		return path, nil
	}
	return path, os.WriteFile(path, text, 0o600)
}

// Kubectl returns a kubectl command, to give to Output, Run or Spawn.
func (e Endpoint) Kubectl(ctx context.Context, c Credential, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(e.cp.Assets, "kubectl"), args...)
	kubeconfig, err := e.Kubeconfig(c)
	if err != nil {
		cmd.Err = err
	}
	// With its own home, kubectl neither reads the user's preferences nor fills their cache.
	cmd.Env = append(os.Environ(), "KUBECONFIG="+kubeconfig, "HOME="+e.cp.Dir)
	return cmd
}

// Exchange sends object as JSON, and reads the answer into it. So one Go type can serve for two versions of an API.
func (e Endpoint) Exchange(ctx context.Context, c Credential, method, path string, object runtime.Object) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	result := e.Clientset(c).RESTClient().Verb(method).AbsPath(path).
		SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").Body(body).Do(ctx)
	if err := result.Error(); err != nil {
		return err
	}
	if body, err = result.Raw(); err != nil {
		return err
	}
	return json.Unmarshal(body, object)
}

// Get returns the body of a 200, and an error for any other answer, or for none within Patience.
func Get(ctx context.Context, client *http.Client, url string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("GET %s: %s: %.2000s", url, resp.Status, body)
	}
	return body, err
}
