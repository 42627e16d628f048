package live

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/kproxy/kproxy/e2e/bench/report"
	"github.com/kproxy/kproxy/e2e/harness"
)

const (
	floodObjects    = 500
	floodObjectSize = 20 << 10
	floodClients    = 50

	floodPolicy = `policies:
  - name: tame-lists
    match: {verbs: [list], users: [flooder]}
    rate: {per_second: 1, burst: 1, per: user}
    in_flight: {max: 1, per: user}`
)

var flooder = harness.TokenUser{Token: "flooder-token", Name: "flooder", Groups: []string{"users"}}

// Flood has one user repeat 10 MiB LISTs, while a bystander reads one object and holds a lease.
// Both are ordinary users, so the apiservers' own priority and fairness is at work throughout.
func Flood(ctx context.Context, dir string, duration time.Duration) error {
	cp, r, err := begin(ctx, harness.Options{Tokens: []harness.TokenUser{flooder}})
	if err != nil {
		return err
	}
	defer cp.Close()
	namespace, err := newNamespace(ctx, cp)
	if err := errors.Join(err, cp.MakeAdmin(ctx, "Group", "users")); err != nil {
		return err
	}
	configMaps := cp.APIServers[0].Clientset(cp.AdminToken).CoreV1().ConfigMaps(namespace)
	for n := range floodObjects {
		if _, err := configMaps.Create(ctx, configMap(strconv.Itoa(n), strings.Repeat("x", floodObjectSize)), metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	// The unchecked flood comes last, since the apiservers take a while to get over it.
	for _, phase := range []floodPhase{
		{load: "none", guard: "no policy", duration: duration / 3},
		{load: "flood", guard: "policy", policy: floodPolicy, clients: floodClients, duration: duration},
		{load: "flood", guard: "no policy", clients: floodClients, duration: duration},
	} {
		phase.cp, phase.namespace = cp, namespace
		figures, err := phase.run(ctx)
		r.Add(newRun(phase.load, phase.guard, figures, err))
	}
	return r.Save(dir, "flood", r.Listing("Load", "kproxy", []report.Column{
		{Figure: "p50_ms", Label: "Bystander's p50, ms"}, {Figure: "p99_ms", Label: "p99, ms"}, {Figure: "reads_failed", Label: "Reads failed"},
		{Figure: "slowest_renewal_ms", Label: "Slowest lease renewal, ms"}, {Figure: "leases_lost", Label: "Leases lost"},
		{Figure: "lists_served", Label: "LISTs served"}, {Figure: "lists_refused", Label: "LISTs refused"},
	}))
}

type floodPhase struct {
	load, guard, policy string
	clients             int
	duration            time.Duration
	cp                  *harness.ControlPlane
	namespace           string
}

// tally collects figures from several goroutines.
type tally struct {
	mu      sync.Mutex
	figures report.Figures
	reads   []float64 // milliseconds
}

func (t *tally) edit(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
}

func (t *tally) count(figure string) { t.edit(func() { t.figures[figure]++ }) }

func (p floodPhase) run(ctx context.Context) (report.Figures, error) {
	proxy, err := harness.StartProxy(ctx, p.cp, harness.ProxyOptions{Cluster: p.policy})
	if err != nil {
		return nil, err
	}
	defer proxy.Close()
	t := &tally{figures: report.Figures{"reads_failed": 0, "leases_lost": 0, "lists_served": 0, "lists_refused": 0}}
	var running sync.WaitGroup
	background, stop := context.WithCancel(ctx)
	finish := func() {
		stop()
		running.Wait()
	}
	defer finish()

	elector, err := p.newElector(background, proxy, t)
	if err != nil {
		return nil, err
	}
	running.Go(func() { elector.Run(background) })
	configMaps := proxy.Clientset(p.cp.UserToken).CoreV1().ConfigMaps(p.namespace)
	if err := harness.Await(ctx, func(ctx context.Context) error {
		if !elector.IsLeader() {
			return errors.New("the bystander did not get its lease")
		}
		_, err := configMaps.Get(ctx, "0", metav1.GetOptions{})
		return err
	}); err != nil {
		return nil, err
	}

	client := proxy.HTTPClient(harness.Credential{Token: flooder.Token})
	for range p.clients {
		running.Go(func() { flood(background, client, proxy.URL()+"/api/v1/namespaces/"+p.namespace+"/configmaps", t) })
	}
	pause(ctx, time.Second)
	timed, cancel := context.WithTimeout(ctx, p.duration)
	defer cancel()
	every(timed, 25*time.Millisecond, func(int) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		start := time.Now()
		if _, err := configMaps.Get(ctx, "0", metav1.GetOptions{}); err != nil {
			t.count("reads_failed")
		}
		took := time.Since(start)
		t.edit(func() { t.reads = append(t.reads, took.Seconds()*1e3) })
	})
	finish()
	if len(t.reads) == 0 {
		return nil, fmt.Errorf("no read started within %s", p.duration)
	}
	t.figures["p50_ms"], t.figures["p99_ms"] = report.Quantile(t.reads, 0.5), report.Quantile(t.reads, 0.99)
	return t.figures, ctx.Err()
}

// newElector has the timings of kube-controller-manager. Losing the lease counts until ctx ends.
func (p floodPhase) newElector(ctx context.Context, proxy *harness.Proxy, t *tally) (*leaderelection.LeaderElector, error) {
	config := proxy.RESTConfig(p.cp.UserToken)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return observed{next, func(r *http.Request, took time.Duration) {
			if r.Method == http.MethodPut {
				t.edit(func() { t.figures["slowest_renewal_ms"] = max(t.figures["slowest_renewal_ms"], took.Seconds()*1e3) })
			}
		}}
	})
	return leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: p.namespace, Name: "leader"},
			Client:     kubernetes.NewForConfigOrDie(config).CoordinationV1(),
			LockConfig: resourcelock.ResourceLockConfig{Identity: "bystander"},
		},
		LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) {},
			OnStoppedLeading: func() {
				if ctx.Err() == nil {
					t.count("leases_lost")
				}
			},
		},
	})
}

// flood lists until ctx ends. It comes back much sooner than Retry-After asks.
func flood(ctx context.Context, client *http.Client, url string, t *tally) {
	for ctx.Err() == nil {
		outcome := listOnce(ctx, client, url)
		if ctx.Err() == nil {
			t.count(outcome)
		}
		if outcome != "lists_served" {
			pause(ctx, 100*time.Millisecond)
		}
	}
}

func listOnce(ctx context.Context, client *http.Client, url string) (figure string) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "lists_failed"
	}
	req.Header.Set("Accept-Encoding", "identity") // Unpacking would take the apiservers' cores.
	resp, err := client.Do(req)
	if err != nil {
		return "lists_failed"
	}
	defer resp.Body.Close()
	size, err := io.Copy(io.Discard, resp.Body)
	switch {
	case resp.StatusCode == http.StatusTooManyRequests:
		return "lists_refused"
	case err == nil && size > floodObjects*floodObjectSize:
		return "lists_served"
	}
	return "lists_failed"
}
