package observe_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

const monitoring = "../../deploy/monitoring/"

// prometheus is the URL of a running server.
type prometheus string

func startPrometheus(t *testing.T, program, target string) prometheus {
	t.Helper()
	dir := t.TempDir()
	rules, err := filepath.Abs(monitoring + "alerts.yaml")
	harness.Check(t, err)
	config := filepath.Join(dir, "prometheus.yaml")
	harness.Check(t, os.WriteFile(config, fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 500ms}
rule_files: [%q]
scrape_configs: [{job_name: kproxy, static_configs: [{targets: [%q]}]}]
`, rules, target), 0o600))
	address, err := harness.FreeAddress()
	harness.Check(t, err)
	var log bytes.Buffer
	cmd := exec.Command(program, "--config.file="+config, "--storage.tsdb.path="+dir, "--web.listen-address="+address)
	cmd.Stderr = &log
	process, err := harness.Spawn(cmd)
	harness.Check(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("Prometheus logged:\n%s", &log)
		}
	})
	return prometheus("http://" + address)
}

// query returns the labels of each series that expr yields now.
func (p prometheus) query(ctx context.Context, expr string) (series []map[string]string, err error) {
	body, err := harness.Get(ctx, http.DefaultClient, string(p)+"/api/v1/query?query="+url.QueryEscape(expr))
	if err != nil {
		return nil, err
	}
	var reply struct {
		Data struct {
			Result []struct{ Metric map[string]string }
		}
	}
	err = json.Unmarshal(body, &reply)
	for _, result := range reply.Data.Result {
		series = append(series, result.Metric)
	}
	return series, err
}

func (p prometheus) await(t *testing.T, expr string) (series []map[string]string) {
	t.Helper()
	harness.Eventually(t, func(ctx context.Context) (err error) {
		if series, err = p.query(ctx, expr); err == nil && series == nil {
			err = fmt.Errorf("%s yields nothing", expr)
		}
		return err
	})
	return series
}

func TestPrometheusSeesAFailover(t *testing.T) {
	server, promtool := harness.NeedProgram(t, "prometheus"), harness.NeedProgram(t, "promtool")
	cp := harness.Shared(t)
	proxy := harness.NewProxy(t, cp, harness.ProxyOptions{
		Cluster: "policies: [{name: no-secrets, match: {resources: [secrets]}, refuse: true}]",
	})
	prom := startPrometheus(t, server, proxy.AdminAddress)
	watchNamespaces(t, proxy, cp.AdminToken, "watcher")
	client := proxy.HTTPClient(cp.AdminToken)
	get(t, client, proxy.URL()+"/api/v1/secrets", http.StatusForbidden)
	prom.await(t, `kproxy_requests_total{verb="list", resource="namespaces", code="200", responder="backend"}`)
	prom.await(t, `kproxy_requests_total{code="403", responder="kproxy"}`)
	if firing, err := prom.query(t.Context(), `ALERTS{alertstate="firing"}`); err != nil || firing != nil {
		t.Fatalf("before any fault: %v, %v", firing, err)
	}

	victim := busiest(t, cp, proxy)
	harness.Check(t, victim.Freeze())
	prom.await(t, fmt.Sprintf(`ALERTS{alertname="KproxyFailover", alertstate="firing", cluster="e2e", backend=%q}`, victim.Address))
	prom.await(t, fmt.Sprintf(`ALERTS{alertname="KproxyBackendDown", alertstate="pending", backend=%q}`, victim.Address))
	prom.await(t, `increase(kproxy_watch_moves_total{outcome="moved"}[1m]) > 0`)
	if firing := prom.await(t, `ALERTS{alertstate="firing"}`); len(firing) != 1 {
		t.Errorf("other alerts fire too: %v", firing)
	}

	t.Run("promtool accepts the metrics", func(t *testing.T) {
		metrics, err := proxy.AdminGet(t.Context(), "/metrics")
		harness.Check(t, err)
		check := exec.Command(promtool, "check", "metrics")
		check.Stdin = bytes.NewReader(metrics)
		_, err = harness.Output(check)
		harness.Check(t, err)
	})

	t.Run("every dashboard panel has data", func(t *testing.T) {
		text, err := os.ReadFile(monitoring + "dashboard.json")
		harness.Check(t, err)
		var dashboard struct {
			Panels []struct {
				Title   string
				Targets []struct{ Expr string }
			}
		}
		harness.Check(t, json.Unmarshal(text, &dashboard))
		variables := strings.NewReplacer("$instance", ".*", "$cluster", ".*", "$__rate_interval", "1m")
		// No apiserver here gives a 5xx or a 429.
		const quiet = "Errors, by who answered"
		for _, panel := range dashboard.Panels {
			var queries []string
			for _, target := range panel.Targets {
				queries = append(queries, "("+variables.Replace(target.Expr)+")")
			}
			if panel.Title == quiet {
				queries = append(queries, "vector(1)")
			}
			if queries != nil {
				prom.await(t, strings.Join(queries, " or "))
			}
		}
	})
}

func TestAlertRules(t *testing.T) {
	promtool := harness.NeedProgram(t, "promtool")
	for _, args := range [][]string{{"check", "rules", monitoring + "alerts.yaml"}, {"test", "rules", "testdata/alerts.yaml"}} {
		if out, err := harness.Output(exec.Command(promtool, args...)); err != nil {
			t.Errorf("%v\n%s", err, out)
		}
	}
}
