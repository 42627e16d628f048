package lifecycle

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/http"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
)

// These are the requests of "kubeadm join", after what "kubeadm init" prepares for them.
func TestNodeJoins(t *testing.T) {
	cp := harness.Shared(t)
	_, err := harness.Output(cp.APIServers[0].Kubectl(t.Context(), cp.AdminToken, "apply", "-f", "testdata/bootstrap.yaml"))
	harness.Check(t, err)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{})

	// The client trusts the cluster's CA alone.
	var info *corev1.ConfigMap
	harness.Eventually(t, func(ctx context.Context) error {
		info, err = proxy.Clientset(harness.Credential{}).CoreV1().ConfigMaps("kube-public").Get(ctx, "cluster-info", metav1.GetOptions{})
		return err
	})
	if info.Data["kubeconfig"] != "public" {
		t.Errorf("cluster-info holds %v", info.Data)
	}

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Check(t, err)
	der, err := x509.CreateCertificateRequest(rand.Reader,
		&x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:new", Organization: []string{"system:nodes"}}}, key)
	harness.Check(t, err)
	request := &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "node-csr-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request:    pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
			SignerName: certificatesv1.KubeAPIServerClientKubeletSignerName,
			Usages:     []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth},
		},
	}
	node, requests := harness.Credential{Token: "abcdef.0123456789abcdef"}, "/apis/certificates.k8s.io/"+cp.VersionOf(19)+"/certificatesigningrequests"
	harness.Eventually(t, func(ctx context.Context) error { return proxy.Exchange(ctx, node, http.MethodPost, requests, request) })
	// Automatic approval depends on this name.
	if request.Spec.Username != "system:bootstrap:abcdef" {
		t.Errorf("the request is from %q", request.Spec.Username)
	}
}
