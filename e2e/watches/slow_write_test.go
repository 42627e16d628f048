package watches

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

var slowLabel = map[string]string{"admission": "slow"}

// slowAdmission has a webhook hold each new object with slowLabel for 9 s on s. The channel tells of each call.
func slowAdmission(t *testing.T, cp *harness.ControlPlane, s *harness.APIServer) <-chan struct{} {
	t.Helper()
	calls, ended := make(chan struct{}, 100), t.Context().Done()
	// The handshake never ends, so the apiserver needs no certificate to trust.
	hook := httptest.NewUnstartedServer(http.NotFoundHandler())
	hook.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			calls <- struct{}{}
		}
	}
	hook.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		<-ended
		return nil, errors.New("the test is over")
	}}
	hook.Config.ErrorLog = log.New(io.Discard, "", 0)
	hook.StartTLS()
	t.Cleanup(hook.Close)
	client, all := s.Clientset(cp.AdminToken), []string{"*"}
	_, err := client.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(t.Context(), &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "slow"},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: "slow.example.com", ClientConfig: admissionv1.WebhookClientConfig{URL: &hook.URL},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create}, Rule: admissionv1.Rule{APIGroups: all, APIVersions: all, Resources: all},
			}},
			ObjectSelector: &metav1.LabelSelector{MatchLabels: slowLabel}, TimeoutSeconds: new(int32(9)), FailurePolicy: new(admissionv1.Ignore),
			SideEffects: new(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
		}},
	}, metav1.CreateOptions{})
	check(t, err)
	harness.Eventually(t, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, _ = client.CoreV1().ConfigMaps("default").Create(ctx, slowObject(), metav1.CreateOptions{DryRun: []string{"All"}})
		if len(calls) == 0 {
			return errors.New("the webhook is not in force")
		}
		return nil
	})
	return calls
}

func slowObject() *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "slow-", Labels: slowLabel}}
}

func TestASlowWriteIsGivenUpOnlyWhereEtcdIsLost(t *testing.T) {
	// The probes get 401 whatever happens, so only the writer's own questions can tell the faults apart.
	cp := harness.NewControlPlane(t, harness.Options{TappedEtcd: 1, Flags: []string{"--anonymous-auth=false"}})
	harness.NeedMinor(t, cp, 27, "An answer to a barrier, or a refusal of it,")
	stale, fresh := cp.APIServers[0], cp.APIServers[1]
	calls := slowAdmission(t, cp, stale)
	for _, fault := range []struct {
		name    string
		apply   func() error
		givenUp bool
	}{
		{"stuck caches", stale.StickCaches, false},
		{"one resource's connection", func() error { return stale.StallResource("configmaps") }, true},
		{"no etcd", func() error { harness.Need(t, harness.CanDropPackets()); return stale.CutEtcd() }, true},
	} {
		t.Run(fault.name, func(t *testing.T) {
			proxy := harness.NewProxy(t, cp, harness.ProxyOptions{Config: func(p *harness.Proxy) string {
				return identitySection.ReplaceAllString(p.GeneratedConfig(), "")
			}})
			journal := witness.MustJournal(t, cp, fresh.Endpoint, witness.ConfigMaps)
			for range 2 {
				witness.MustWatch(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+journal.WatchPath(), witness.JSON)
			}
			for len(calls) > 0 {
				<-calls
			}
			written, began := make(chan error, 1), time.Now()
			harness.Steer(t, proxy, stale, func() {
				go func() {
					_, err := proxy.Clientset(cp.AdminToken).CoreV1().ConfigMaps("default").Create(t.Context(), slowObject(), metav1.CreateOptions{})
					written <- err
				}()
				select {
				case <-calls:
				case err := <-written:
					t.Fatalf("the write did not reach the webhook: %v", err)
				}
			})
			check(t, fault.apply())
			defer func() { check(t, stale.Reconnect()) }()
			check(t, journal.Cycle(t.Context(), "missed"))
			err := <-written
			if took := time.Since(began); fault.givenUp && (!apierrors.IsTimeout(err) || took > 9*time.Second) || !fault.givenUp && err != nil {
				t.Errorf("after %v the write got %v", took, err)
			}
			if b, err := proxy.Backend(t.Context(), stale); err != nil || len(b.Behind) == 0 {
				t.Errorf("the backend was not in doubt: %+v, %v", b, err)
			}
		})
	}
}
