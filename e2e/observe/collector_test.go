package observe_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"

	"github.com/kproxy/kproxy/e2e/harness"
)

// collector is the OpenTelemetry Collector's own OTLP receiver, with a pipeline that keeps everything.
type collector struct {
	grpcAddress, httpAddress string

	mu    sync.Mutex
	spans []span
	json  strings.Builder
}

type span struct {
	ptrace.Span
	service string
}

func startCollector(t testing.TB) *collector {
	t.Helper()
	c := &collector{}
	var err error
	for _, address := range []*string{&c.grpcAddress, &c.httpAddress} {
		*address, err = harness.FreeAddress()
		harness.Check(t, err)
	}
	factory := otlpreceiver.NewFactory()
	config, settings := factory.CreateDefaultConfig(), receivertest.NewNopSettings(factory.Type())
	harness.Check(t, confmap.NewFromStringMap(params{
		"protocols::grpc::endpoint": c.grpcAddress, "protocols::http::endpoint": c.httpAddress,
	}).Unmarshal(config))
	traces, err := consumer.NewTraces(c.keepTraces)
	harness.Check(t, err)
	metrics, err := consumer.NewMetrics(c.keepMetrics)
	harness.Check(t, err)
	// One configuration gives one receiver, whatever the signal.
	_, err = factory.CreateMetrics(t.Context(), settings, config, metrics)
	harness.Check(t, err)
	receiver, err := factory.CreateTraces(t.Context(), settings, config, traces)
	harness.Check(t, err)
	harness.Check(t, receiver.Start(t.Context(), componenttest.NewNopHost()))
	t.Cleanup(func() { harness.Check(t, receiver.Shutdown(context.Background())) })
	return c
}

func (c *collector) keepTraces(_ context.Context, traces ptrace.Traces) error {
	text, err := new(ptrace.JSONMarshaler).MarshalTraces(traces)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.json.Write(text)
	for _, resource := range traces.ResourceSpans().All() {
		service, _ := resource.Resource().Attributes().Get("service.name")
		for _, scope := range resource.ScopeSpans().All() {
			for _, s := range scope.Spans().All() {
				kept := ptrace.NewSpan()
				s.CopyTo(kept)
				c.spans = append(c.spans, span{kept, service.Str()})
			}
		}
	}
	return err
}

func (c *collector) keepMetrics(_ context.Context, metrics pmetric.Metrics) error {
	text, err := new(pmetric.JSONMarshaler).MarshalMetrics(metrics)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.json.Write(text)
	return err
}

// received returns all spans and metrics so far, as JSON.
func (c *collector) received() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.json.String()
}

func (c *collector) awaitSpan(t *testing.T, what string, match func(span) bool) (found span) {
	t.Helper()
	harness.Eventually(t, func(context.Context) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		i := slices.IndexFunc(c.spans, match)
		if i < 0 {
			return fmt.Errorf("none of %d spans is %s", len(c.spans), what)
		}
		found = c.spans[i]
		return nil
	})
	return found
}
