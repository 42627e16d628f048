package workload

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/kproxy/kproxy/e2e/witness"
)

// history is a list of events that only grows.
type history struct {
	mu     sync.Mutex
	events []witness.Event
}

func (h *history) add(e witness.Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.events = append(h.events, e)
}

func (h *history) all() []witness.Event {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clip(h.events)
}

func (h *history) latest() int64 { return lastRevision(h.all()) }

// etcdMessage is one line of a watch on etcd's JSON gateway.
type etcdMessage struct {
	Result struct {
		Created bool
		Events  []struct {
			Type string
			KV   struct {
				Key      []byte
				Version  string
				Revision string `json:"mod_revision"`
			}
		}
	}
}

func (l *Load) followEtcd(ctx context.Context) error {
	l.history = new(history)
	key := func(suffix string) string {
		return base64.StdEncoding.EncodeToString([]byte("/registry/configmaps/" + l.namespace + suffix))
	}
	resp, err := open(ctx, http.DefaultClient, http.MethodPost, l.cp.EtcdURL+"/v3/watch", "application/json",
		fmt.Sprintf(`{"create_request":{"key":%q,"range_end":%q}}`, key("/"), key("0")))
	if err != nil {
		return err
	}
	decoder := json.NewDecoder(resp.Body)
	var first etcdMessage
	if err := decoder.Decode(&first); err != nil || !first.Result.Created {
		resp.Body.Close()
		return errors.Join(errors.New("etcd refused the watch"), err)
	}
	l.following.Go(func() {
		defer resp.Body.Close()
		for {
			var message etcdMessage
			if decoder.Decode(&message) != nil {
				return // Finish notices a history that stops early.
			}
			for _, e := range message.Result.Events {
				eventType := "MODIFIED"
				if e.Type == "DELETE" {
					eventType = "DELETED"
				} else if e.KV.Version == "1" {
					eventType = "ADDED"
				}
				l.history.add(witness.Event{Type: eventType, Name: path.Base(string(e.KV.Key)), Version: e.KV.Revision})
			}
		}
	})
	return nil
}

// judge compares what happened up to a revision with what the clients were told.
func (l *Load) judge(end int64) {
	upToEnd := func(events []witness.Event) []witness.Event {
		return slices.DeleteFunc(slices.Clone(events), func(e witness.Event) bool { return revisionOf(e.Version) > end })
	}
	truth := upToEnd(l.history.all())
	l.note(func(r *Report) {
		r.Events = len(truth)
		for _, w := range l.watchers {
			r.compareEvents(w.name, upToEnd(w.events()), truth)
		}
		r.compareWrites(l.acknowledged, truth)
	})
}

func (r *Report) compareEvents(watcher string, got, truth []witness.Event) {
	unseen := make(map[witness.Event]bool, len(truth))
	for _, e := range truth {
		unseen[e] = true
	}
	var previous int64
	for _, e := range got {
		e.UID = ""
		if !unseen[e] || revisionOf(e.Version) < previous {
			r.EventsRepeated.add(watcher, fmt.Errorf("%v after revision %d", e, previous))
		}
		delete(unseen, e)
		previous = revisionOf(e.Version)
	}
	for _, e := range truth {
		if unseen[e] {
			r.EventsLost.add(watcher, fmt.Errorf("%v", e))
		}
	}
}

func (r *Report) compareWrites(acknowledged map[string]int, truth []witness.Event) {
	type step struct{ write, eventType string }
	ran, total := map[step]bool{}, map[string]int{}
	for _, e := range truth {
		s := step{e.Name[:strings.LastIndex(e.Name, "-")], e.Type}
		if ran[s] {
			r.WritesRunTwice.add(s.write, fmt.Errorf("%v", e))
		}
		ran[s] = true
		total[s.write]++
	}
	for write, promised := range acknowledged {
		if total[write] < promised {
			r.WritesLost.add(write, fmt.Errorf("%d answers but %d changes", promised, total[write]))
		}
	}
}
