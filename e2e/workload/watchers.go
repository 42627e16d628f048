package workload

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kproxy/kproxy/e2e/harness"
	"github.com/kproxy/kproxy/e2e/witness"
)

// A watcher is a client that must see every change once, in order.
type watcher struct {
	name   string
	events func() []witness.Event
}

func revisionOf(version string) int64 {
	revision, _ := strconv.ParseInt(version, 10, 64) // An event without one matches nothing in etcd.
	return revision
}

func lastRevision(events []witness.Event) int64 {
	if len(events) == 0 {
		return 0
	}
	return revisionOf(events[len(events)-1].Version)
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func (l *Load) startInformer(ctx context.Context, c harness.Credential, contentType string) error {
	name := "informer for " + contentType
	var synced atomic.Bool
	config := l.config(c, http2)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(req *http.Request) (*http.Response, error) {
			if query := req.URL.Query(); synced.Load() {
				l.note(func(r *Report) {
					if !query.Has("watch") || query.Has("sendInitialEvents") {
						r.Relists.add(name, errors.New(req.URL.RawQuery))
					} else {
						r.InformerWatches++
					}
				})
			}
			return next.RoundTrip(req)
		})
	})
	informer, err := witness.StartInformer(ctx, config, l.namespace, contentType)
	if err != nil {
		return err
	}
	l.following.Go(func() {
		<-ctx.Done()
		informer.Close()
	})
	l.watchers = append(l.watchers, watcher{name, func() []witness.Event {
		events, _ := informer.Seen()
		return events
	}})
	defer synced.Store(true)
	return informer.AwaitSync(ctx)
}

// startWatch keeps a watch without a timeout open. When it ends, it goes on from its last event.
func (l *Load) startWatch(ctx context.Context, protocol, version string) {
	name, client, seen := "watch over "+protocol, l.client(l.cp.Admin, protocol), new(history)
	l.watchers = append(l.watchers, watcher{name, seen.all})
	follow := func() error {
		resp, err := open(ctx, client, http.MethodGet, l.collection()+"?watch=true&resourceVersion="+version, "", "")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		for decoder := json.NewDecoder(resp.Body); ; {
			var event struct {
				Type   string
				Object struct {
					Metadata metav1.ObjectMeta
					Message  string
				}
			}
			if err := decoder.Decode(&event); err != nil {
				return err
			}
			if event.Type == "ERROR" {
				return fmt.Errorf("ERROR event: %s", event.Object.Message)
			}
			version = event.Object.Metadata.ResourceVersion
			seen.add(witness.Event{Type: event.Type, Name: event.Object.Metadata.Name, Version: version})
		}
	}
	l.following.Go(func() {
		for {
			err := follow()
			if ctx.Err() != nil {
				return
			}
			l.note(func(r *Report) {
				if err == io.EOF { //nolint:errorlint // Wrapped, it is a connection that broke before the response.
					r.WatchesEnded.add(name, errors.New("a clean end"))
				} else {
					r.WatchesBroken.add(name, err)
				}
			})
			sleep(ctx, l.options.Pause)
		}
	})
}
