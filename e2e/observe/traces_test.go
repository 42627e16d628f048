package observe_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

var quickExports = []string{"OTEL_BSP_SCHEDULE_DELAY=50", "OTEL_METRIC_EXPORT_INTERVAL=500"}

func TestTraceHoldsBothKproxyAndTheAPIServer(t *testing.T) {
	cp := harness.Shared(t)
	harness.NeedMinor(t, cp, 27, "apiserver tracing")
	collector := startCollector(t)
	config := filepath.Join(t.TempDir(), "tracing.yaml")
	harness.Check(t, os.WriteFile(config, fmt.Appendf(nil,
		"apiVersion: apiserver.config.k8s.io/v1beta1\nkind: TracingConfiguration\nendpoint: %q\nsamplingRatePerMillion: 1000000\n", collector.grpcAddress), 0o600))
	traced := cp.APIServers[0]
	harness.Check(t, traced.Restart(t.Context(), "--tracing-config-file="+config))
	defer traced.Kill()
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Backends: []*harness.APIServer{traced},
		Extra:    fmt.Sprintf("telemetry: {otlp_endpoint: 'http://%s', otlp_protocol: grpc, traces: true, metrics: true}", collector.grpcAddress),
		Env:      quickExports,
	})

	const traceID, clientSpanID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
	headers := get(t, proxy.HTTPClient(cp.AdminToken), proxy.URL()+"/api/v1/configmaps", http.StatusOK,
		"Traceparent", "00-"+traceID+"-"+clientSpanID+"-01")
	get(t, proxy.HTTP1Client(cp.Admin), proxy.URL()+"/api/v1/services", http.StatusOK)

	ours := collector.awaitSpan(t, "kproxy's, under the client's", func(s span) bool {
		return s.service == "kproxy" && s.TraceID().String() == traceID && s.ParentSpanID().String() == clientSpanID
	})
	attributes := ours.Attributes().AsRaw()
	if ours.Name() != "list configmaps" || ours.Events().Len() != 1 ||
		attributes["kproxy.backend"] != traced.Address || attributes["kproxy.audit_id"] != headers.Get("Audit-Id") {
		t.Errorf("span %q has %d events and %v", ours.Name(), ours.Events().Len(), attributes)
	}
	collector.awaitSpan(t, "the apiserver's, under kproxy's", func(s span) bool {
		return s.service == "apiserver" && s.TraceID() == ours.TraceID() && s.ParentSpanID() == ours.SpanID()
	})

	// For a user outside system:masters the apiserver may start its own trace, which links back.
	ours = collector.awaitSpan(t, "kproxy's, in a new trace", func(s span) bool { return s.Name() == "list services" })
	collector.awaitSpan(t, "the apiserver's, tied to kproxy's", func(s span) bool {
		return s.service == "apiserver" && (s.ParentSpanID() == ours.SpanID() || s.Links().Len() > 0 && s.Links().At(0).SpanID() == ours.SpanID())
	})
	harness.Eventually(t, func(context.Context) error { return contains(collector.received(), `"kproxy.requests"`) })
}
