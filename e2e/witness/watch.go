package witness

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/fxamacker/cbor/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Values for the Accept header.
const (
	JSON             = "application/json"
	Protobuf         = "application/vnd.kubernetes.protobuf"
	CBOR             = "application/cbor"
	Table            = JSON + ";as=Table;g=meta.k8s.io;v=v1"
	Metadata         = JSON + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
	ProtobufMetadata = Protobuf + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
)

// Watch is one watch response. It records ERROR events, and bookmarks that it did not ask for,
// so that either shows up as a difference.
type Watch struct {
	Record
	// Gzipped means that the server compressed the response.
	Gzipped bool

	cancel context.CancelFunc
	done   chan struct{}
}

// Open starts a watch, which lasts until ctx ends or Close. It retries only the 429 of an
// apiserver whose cache is still filling.
func Open(ctx context.Context, client *http.Client, url, accept string) (*Watch, error) {
	ctx, cancel := context.WithCancel(ctx)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		cancel()
		return nil, err
	}
	req.Header.Set("Accept", accept)
	resp, err := send(client, req) //nolint:bodyclose // The reader below closes it.
	if err != nil {
		cancel()
		return nil, err
	}
	w := &Watch{Gzipped: resp.Uncompressed, cancel: cancel, done: make(chan struct{})}
	wantsBookmarks := req.URL.Query().Has("allowWatchBookmarks")
	go func() {
		defer close(w.done)
		defer resp.Body.Close()
		for next := decoder(accept, resp.Body); ; {
			e, err := next()
			if err != nil {
				w.finish(err)
				return
			}
			if e.Type != "BOOKMARK" || !wantsBookmarks {
				w.add(e)
			}
		}
	}()
	return w, nil
}

func send(client *http.Client, req *http.Request) (resp *http.Response, err error) {
	busy := harness.Await(req.Context(), func(context.Context) error {
		if resp, err = client.Do(req); err != nil || resp.StatusCode == http.StatusOK { //nolint:bodyclose // The caller closes a 200.
			return nil
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		err = fmt.Errorf("GET %s: %s: %s", req.URL, resp.Status, body)
		if resp.StatusCode == http.StatusTooManyRequests && strings.Contains(string(body), "initializing") {
			return err
		}
		return nil
	})
	if busy != nil {
		return nil, busy
	}
	return resp, err
}

// Follow records a client-go watch, which does not tell a clean end from a broken one.
func Follow(events watch.Interface) *Watch {
	w := &Watch{cancel: events.Stop, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		defer w.finish(io.EOF)
		for e := range events.ResultChan() {
			if o, ok := e.Object.(metav1.Object); ok {
				w.add(eventOf(string(e.Type), o))
			} else {
				w.add(Event{Type: string(e.Type), Name: fmt.Sprint(e.Object)})
			}
		}
	}()
	return w
}

// Close ends the watch.
func (w *Watch) Close() {
	w.cancel()
	<-w.done
}

// document is an event in JSON or CBOR.
type document struct {
	Type   string `json:"type"`
	Object object `json:"object"`
}

type object struct {
	Metadata struct {
		Name            string `json:"name"`
		UID             string `json:"uid"`
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Message string `json:"message"`
	Rows    []struct {
		Object *object `json:"object"`
	} `json:"rows"`
}

func (d *document) event() Event {
	o := &d.Object
	if d.Type == "ERROR" {
		return Event{Type: d.Type, Name: o.Message}
	}
	if len(o.Rows) == 1 && o.Rows[0].Object != nil {
		o = o.Rows[0].Object
	}
	return Event{d.Type, o.Metadata.Name, o.Metadata.UID, o.Metadata.ResourceVersion}
}

// decoder goes by what was asked for, so an answer in another format fails.
func decoder(accept string, body io.Reader) func() (Event, error) {
	if strings.HasPrefix(accept, Protobuf) {
		return func() (Event, error) { return readProtobuf(body) }
	}
	decode := json.NewDecoder(body).Decode
	if accept == CBOR {
		mode, err := cbor.DecOptions{
			ByteStringToString:  cbor.ByteStringToStringAllowed,
			FieldNameByteString: cbor.FieldNameByteStringAllowed,
		}.DecMode()
		if err != nil {
			return func() (Event, error) { return Event{}, err }
		}
		decode = mode.NewDecoder(body).Decode
	}
	return func() (Event, error) {
		var d document
		err := decode(&d)
		return d.event(), err
	}
}

func readProtobuf(body io.Reader) (Event, error) {
	var size uint32
	if err := binary.Read(body, binary.BigEndian, &size); err != nil {
		return Event{}, err
	}
	if size > 16<<20 {
		return Event{}, fmt.Errorf("an event claims to have %d bytes", size)
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(body, frame); err != nil {
		return Event{}, fmt.Errorf("partial event: %s", err.Error()) // Unwrapped, since io.EOF means a clean end.
	}
	var (
		event    metav1.WatchEvent
		envelope runtime.Unknown
	)
	if err := event.Unmarshal(frame); err != nil {
		return Event{}, err
	}
	raw, ok := strings.CutPrefix(string(event.Object.Raw), "k8s\x00")
	if !ok {
		return Event{}, errors.New("an event's object lacks the protobuf prefix")
	}
	if err := envelope.Unmarshal([]byte(raw)); err != nil {
		return Event{}, err
	}
	if event.Type == "ERROR" {
		var status metav1.Status
		err := status.Unmarshal(envelope.Raw)
		return Event{Type: event.Type, Name: status.Message}, err
	}
	var o metav1.PartialObjectMetadata
	err := o.Unmarshal(envelope.Raw)
	return eventOf(event.Type, &o), err
}

func eventOf(eventType string, o metav1.Object) Event {
	return Event{eventType, o.GetName(), string(o.GetUID()), o.GetResourceVersion()}
}
