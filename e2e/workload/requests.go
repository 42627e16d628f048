package workload

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/connrotation"

	"github.com/kproxy/kproxy/e2e/harness"
)

// An apiserver without etcd answers only when the request times out, by default after a minute.
// kproxy must wait for that answer to a write.
const writeTimeout = "?timeout=10s"

// shift changes an object at its first run and again at its second.
const shift = `[{"op":"copy","from":"/data/new","path":"/data/old"},{"op":"replace","path":"/data/new","value":"patched"}]`

// writer takes one object through its life in each round. The apiserver completes the name, so
// a create that runs twice makes two objects.
func (l *Load) writer(name string, c harness.Credential, protocol string) func(context.Context, *rand.Rand) error {
	client, serial := l.client(c, protocol), 0
	return func(ctx context.Context, random *rand.Rand) error {
		serial++
		write := fmt.Sprintf("%s-%d", name, serial)
		padding := 100
		if random.IntN(25) == 0 {
			padding = 200 << 10 // larger than a stream's first window
		}
		body, err := send(ctx, client, http.MethodPost, l.collection()+writeTimeout, "application/json",
			fmt.Sprintf(`{"metadata":{"generateName":"%s-"},"data":{"new":"created","padding":"%s"}}`, write, strings.Repeat("x", padding)))
		if err != nil {
			return err
		}
		l.acknowledge(write)
		var created metav1.PartialObjectMetadata
		if err := json.Unmarshal(body, &created); err != nil {
			return err
		}
		object := l.collection() + "/" + created.Name + writeTimeout
		if _, err := send(ctx, client, http.MethodPatch, object, "application/json-patch+json", shift); err != nil {
			return err
		}
		l.acknowledge(write)
		if _, err := send(ctx, client, http.MethodDelete, object, "", ""); err != nil {
			return err
		}
		l.acknowledge(write)
		return nil
	}
}

func (l *Load) acknowledge(write string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.acknowledged[write]++
	l.report.Writes++
}

func (l *Load) reader(protocol string) func(context.Context, *rand.Rand) error {
	client := l.client(l.cp.Admin, protocol)
	return func(ctx context.Context, _ *rand.Rand) error {
		_, err := send(ctx, client, http.MethodGet, l.collection()+"?limit=3", "", "")
		return err
	}
}

// visit connects, opens a watch that it never reads, and vanishes without a goodbye.
func (l *Load) visit(ctx context.Context, random *rand.Rand) error {
	config := l.config(l.cp.Admin, []string{http1, http2}[random.IntN(2)])
	dialer := connrotation.NewDialer(new(net.Dialer).DialContext)
	config.Dial = dialer.DialContext
	resp, err := open(ctx, httpClient(config), http.MethodGet, l.collection()+"?watch=true", "", "")
	if err == nil {
		defer resp.Body.Close()
		sleep(ctx, 3*l.options.Pause)
	}
	dialer.CloseAll()
	return err
}

var errDenied = errors.New("denied")

// open returns a 2xx response, or an error.
func open(ctx context.Context, client *http.Client, method, url, contentType, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	if contentType != "" {
		req.Header.Set("Content-Type", contentType)
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 != 2 {
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		var status metav1.Status
		if json.Unmarshal(text, &status) == nil {
			text = []byte(status.Message)
		}
		err := fmt.Errorf("%s got %s: %.300s", method, resp.Status, text)
		if resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden {
			err = fmt.Errorf("%w: %w", errDenied, err)
		}
		return nil, err
	}
	return resp, nil
}

func send(ctx context.Context, client *http.Client, method, url, contentType, body string) ([]byte, error) {
	resp, err := open(ctx, client, method, url, contentType, body)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(resp.Body)
}
