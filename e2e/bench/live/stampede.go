package live

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/kproxy/kproxy/e2e/bench/report"
	"github.com/kproxy/kproxy/e2e/harness"
)

// Stampede kills an apiserver that holds many watches of a user whom priority and fairness limits.
// A watch is live again once it has an event that was written after the kill.
func Stampede(ctx context.Context, dir string, watches int) error {
	cp, r, err := begin(ctx, harness.Options{})
	if err != nil {
		return err
	}
	defer cp.Close()
	workload := fmt.Sprint(watches, " watches")
	figures, err := stampede(ctx, cp, watches)
	r.Add(newRun(workload, kproxy, figures, err))
	return r.Save(dir, "stampede", r.Listing("Killed with", "Proxy", []report.Column{
		{Figure: "all_live_s", Label: "Until all are live, s"},
		{Figure: "watches_ended", Label: "Watches ended"},
		{Figure: "refusals", Label: "429s from the other apiserver"},
	}))
}

// audience is a set of plain watches, which should each get the ConfigMaps "before" and "after", and nothing else.
type audience struct {
	before, after, ended, unexpected atomic.Int64
	running                          sync.WaitGroup
}

func (a *audience) follow(w watch.Interface) {
	defer w.Stop()
	for _, step := range []struct {
		name string
		got  *atomic.Int64
	}{{"before", &a.before}, {"after", &a.after}} {
		event, open := <-w.ResultChan()
		if !open || event.Type == watch.Error {
			a.ended.Add(1)
			return
		}
		if object, ok := event.Object.(*corev1.ConfigMap); !ok || object.Name != step.name {
			a.unexpected.Add(1)
		}
		step.got.Add(1)
	}
	// Closing now would make work while other watches are still moving.
	<-w.ResultChan()
}

// open puts 100 watches on each connection, a few at a time.
func (a *audience) open(ctx context.Context, watches int, version string, connect func() typedcorev1.ConfigMapInterface) error {
	const perConnection = 100
	var openers sync.WaitGroup
	var taken atomic.Int64
	problems := make([]error, 8)
	for i := range problems {
		openers.Go(func() {
			var configMaps typedcorev1.ConfigMapInterface
			for n := 0; taken.Add(1) <= int64(watches); n++ {
				if n%perConnection == 0 {
					configMaps = connect()
				}
				w, err := configMaps.Watch(ctx, metav1.ListOptions{ResourceVersion: version})
				if err != nil {
					problems[i] = err
					return
				}
				a.running.Go(func() { a.follow(w) })
			}
		})
	}
	openers.Wait()
	return errors.Join(problems...)
}

func stampede(ctx context.Context, cp *harness.ControlPlane, watches int) (report.Figures, error) {
	doomed, survivor := cp.APIServers[0], cp.APIServers[1]
	namespace, err := newNamespace(ctx, cp)
	if err := errors.Join(err, cp.MakeAdmin(ctx, "Group", "users")); err != nil {
		return nil, err
	}
	proxy, err := harness.StartProxy(ctx, cp, harness.ProxyOptions{})
	if err != nil {
		return nil, err
	}
	defer proxy.Close()
	direct := survivor.Clientset(cp.AdminToken).CoreV1().ConfigMaps(namespace)
	list, err := direct.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}

	var a audience
	defer a.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	announce := func(name string, got *atomic.Int64) error {
		if _, err := direct.Create(ctx, configMap(name, ""), metav1.CreateOptions{}); err != nil {
			return err
		}
		return harness.Await(ctx, func(context.Context) error {
			if missing := int64(watches) - got.Load() - a.ended.Load(); missing > 0 {
				return fmt.Errorf("%d watches did not get the event %q", missing, name)
			}
			return nil
		})
	}
	if err := proxy.Steer(ctx, doomed.Address, func() error {
		if err := a.open(ctx, watches, list.ResourceVersion, func() typedcorev1.ConfigMapInterface {
			return proxy.Clientset(cp.UserToken).CoreV1().ConfigMaps(namespace)
		}); err != nil {
			return err
		}
		// Sending this event can make the apiserver miss a probe, so the watches must have nowhere to go yet.
		return errors.Join(announce("before", &a.before), proxy.AwaitHealthy(ctx))
	}); err != nil {
		return nil, err
	}
	if err := proxy.AwaitHealthy(ctx); err != nil {
		return nil, err
	}
	refusals := func() (float64, error) { return survivor.Metric(ctx, "apiserver_flowcontrol_rejected_requests_total") }
	refusedBefore, err := refusals()
	if err != nil {
		return nil, err
	}
	backend, err := proxy.Backend(ctx, doomed)
	if err != nil {
		return nil, err
	}
	if backend.Streams.Watches < watches {
		return nil, fmt.Errorf("only %d watches are on the apiserver to be killed; is the machine too busy?\n%s", backend.Streams.Watches, proxy.Log())
	}

	start := time.Now()
	doomed.Kill()
	if err := announce("after", &a.after); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, proxy.Log())
	}
	figures := report.Figures{"all_live_s": time.Since(start).Seconds(), "watches_ended": float64(a.ended.Load())}
	refusedAfter, err := refusals()
	figures["refusals"] = refusedAfter - refusedBefore
	if a.ended.Load() > 0 || a.unexpected.Load() > 0 {
		err = errors.Join(err, fmt.Errorf("%d watches ended, and %d events were wrong\n%s", a.ended.Load(), a.unexpected.Load(), proxy.Log()))
	}
	return figures, err
}
