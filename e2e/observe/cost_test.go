package observe_test

import (
	"fmt"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// BenchmarkTelemetry reports kproxy's own CPU time per request, with each kind of telemetry.
func BenchmarkTelemetry(b *testing.B) {
	cp := harness.Shared(b)
	nobody, err := harness.FreeAddress()
	harness.Check(b, err)
	const traces = "telemetry: {otlp_endpoint: 'http://%s', traces: true, metrics: true}"
	for _, mode := range []struct{ name, config string }{
		{"default", ""},
		{"access_log", "access_log: {path: access.log}"},
		{"traces", fmt.Sprintf(traces, startCollector(b).httpAddress)},
		{"traces_dead_collector", fmt.Sprintf(traces, nobody)},
	} {
		b.Run(mode.name, func(b *testing.B) {
			proxy := harness.NewProxy(b, cp, harness.ProxyOptions{Extra: mode.config})
			client := proxy.HTTPClient(cp.AdminToken)
			cpu := func() float64 {
				seconds, err := proxy.Metric(b.Context(), "process_cpu_seconds_total")
				harness.Check(b, err)
				return seconds
			}
			before := cpu()
			b.SetParallelism(32)
			b.ResetTimer()
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if _, err := harness.Get(b.Context(), client, proxy.URL()+"/api/v1/namespaces/default?resourceVersion=0"); err != nil {
						b.Error(err)
						return
					}
				}
			})
			b.ReportMetric((cpu()-before)*1e6/float64(b.N), "kproxy-cpu-µs/op")
		})
	}
}
