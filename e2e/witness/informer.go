package witness

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Informer is a client-go informer on the ConfigMaps of a namespace.
type Informer struct {
	Record

	controller cache.Controller
	transport  http.RoundTripper
	requests   atomic.Int64
	watching   atomic.Bool // the latest request is a watch that got a 200
	settled    int64       // requests when AwaitSync returned
	cancel     context.CancelFunc
	done       chan struct{}
}

// StartInformer returns at once. contentType is JSON or Protobuf.
func StartInformer(ctx context.Context, config *rest.Config, namespace, contentType string) (*Informer, error) {
	i := &Informer{done: make(chan struct{})}
	config = rest.CopyConfig(config)
	config.ContentType = contentType
	config.Wrap(func(rt http.RoundTripper) http.RoundTripper {
		i.transport = rt
		return informerTransport{i}
	})
	client, err := typedcorev1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	note := func(eventType string, obj any) {
		if o, ok := obj.(metav1.Object); ok {
			i.add(eventOf(eventType, o))
		} else {
			i.add(Event{Type: fmt.Sprintf("%s as %T", eventType, obj)})
		}
	}
	_, i.controller = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.RESTClient(), "configmaps", namespace, fields.Everything()),
		ObjectType:    &corev1.ConfigMap{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(obj any) { note("ADDED", obj) },
			UpdateFunc: func(_, obj any) { note("MODIFIED", obj) },
			DeleteFunc: func(obj any) { note("DELETED", obj) },
		},
	})
	ctx, i.cancel = context.WithCancel(ctx)
	go func() {
		defer close(i.done)
		i.controller.RunWithContext(ctx)
	}()
	return i, nil
}

type informerTransport struct{ *Informer }

func (t informerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	t.watching.Store(false)
	t.requests.Add(1)
	resp, err := t.transport.RoundTrip(req)
	t.watching.Store(err == nil && resp.StatusCode == http.StatusOK && req.URL.Query().Has("watch"))
	return resp, err
}

// AwaitSync waits until the informer has its first snapshot and is watching.
func (i *Informer) AwaitSync(ctx context.Context) error {
	return harness.Await(ctx, func(context.Context) error {
		if !i.controller.HasSynced() || !i.watching.Load() {
			return errors.New("the informer has not synced")
		}
		i.settled = i.requests.Load()
		return nil
	})
}

// Expect is Record.Expect, and also fails if the informer has listed or watched again since AwaitSync.
func (i *Informer) Expect(ctx context.Context, want []Event) error {
	err := i.Record.Expect(ctx, want)
	if more := i.requests.Load() - i.settled; more > 0 {
		err = errors.Join(err, fmt.Errorf("the informer lost its watch, and made %d more requests", more))
	}
	return err
}

// Close stops the informer.
func (i *Informer) Close() {
	i.cancel()
	<-i.done
}
