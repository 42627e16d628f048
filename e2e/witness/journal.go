package witness

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Kind is a namespaced resource whose objects need no spec.
type Kind struct {
	schema.GroupVersionResource
	Name string
}

// Built-in kinds.
var (
	ConfigMaps = Kind{schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}, "ConfigMap"}
	Secrets    = Kind{schema.GroupVersionResource{Version: "v1", Resource: "secrets"}, "Secret"}
	Events     = Kind{schema.GroupVersionResource{Version: "v1", Resource: "events"}, "Event"}
)

// Journal changes the objects of one kind in an empty namespace, and lists the events that must follow.
// It is for one goroutine.
type Journal struct {
	Namespace string
	// Start is a resourceVersion from before the first change.
	Start string
	// Labels and Padding go on each object that Put writes from now on. Padding is at most 250 KiB.
	Labels  map[string]string
	Padding string

	kind    Kind
	cred    harness.Credential
	client  dynamic.ResourceInterface
	objects map[string]*unstructured.Unstructured
	events  []Event
}

// NewJournal returns a journal that writes through via.
func NewJournal(ctx context.Context, via harness.Endpoint, c harness.Credential, kind Kind, namespace string) (*Journal, error) {
	j := &Journal{Namespace: namespace, kind: kind, cred: c, objects: map[string]*unstructured.Unstructured{}}
	j.Via(via)
	list, err := j.client.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	if len(list.Items) > 0 {
		return nil, fmt.Errorf("namespace %s already has %s", namespace, kind.Resource)
	}
	j.Start = list.GetResourceVersion()
	return j, nil
}

// Via sends later changes through another endpoint.
func (j *Journal) Via(e harness.Endpoint) {
	j.client = dynamic.NewForConfigOrDie(e.RESTConfig(j.cred)).Resource(j.kind.GroupVersionResource).Namespace(j.Namespace)
}

// Path returns the path of the collection.
func (j *Journal) Path() string {
	root := "/apis"
	if j.kind.Group == "" {
		root = "/api"
	}
	return path.Join(root, j.kind.Group, j.kind.Version, "namespaces", j.Namespace, j.kind.Resource)
}

// WatchPath returns the path and query of a watch that sees every change in the journal.
func (j *Journal) WatchPath() string { return j.Path() + "?watch=true&resourceVersion=" + j.Start }

// Put creates an object, or changes it if it exists.
func (j *Journal) Put(ctx context.Context, name string) (err error) {
	o, exists := j.objects[name]
	if !exists {
		o = &unstructured.Unstructured{}
		o.SetGroupVersionKind(j.kind.GroupVersion().WithKind(j.kind.Name))
		o.SetName(name)
		if j.kind == Events {
			// This second resourceVersion is a trap for whoever looks for the first by its name alone.
			o.Object["involvedObject"] = map[string]any{"kind": "Pod", "namespace": j.Namespace, "name": name, "resourceVersion": "1"}
		}
	}
	o.SetLabels(j.Labels)
	o.SetAnnotations(map[string]string{"change": strconv.Itoa(len(j.events)), "padding": j.Padding})
	eventType := "ADDED"
	if exists {
		eventType = "MODIFIED"
		o, err = j.client.Update(ctx, o, metav1.UpdateOptions{})
	} else {
		o, err = j.client.Create(ctx, o, metav1.CreateOptions{})
	}
	if err != nil {
		return err
	}
	j.objects[name] = o
	j.events = append(j.events, eventOf(eventType, o))
	return nil
}

// Has reports whether the object exists.
func (j *Journal) Has(name string) bool { return j.objects[name] != nil }

// Delete deletes an object.
func (j *Journal) Delete(ctx context.Context, name string) error {
	if !j.Has(name) {
		return fmt.Errorf("the journal has no object %s", name)
	}
	if err := j.client.Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	j.events = append(j.events, Event{Type: "DELETED", Name: name, UID: string(j.objects[name].GetUID())})
	delete(j.objects, name)
	return nil
}

// Cycle creates, changes and deletes an object.
func (j *Journal) Cycle(ctx context.Context, name string) error {
	return errors.Join(j.Put(ctx, name), j.Put(ctx, name), j.Delete(ctx, name))
}

// Events returns what a watch from Start must have seen.
func (j *Journal) Events() []Event { return slices.Clone(j.events) }

// Version returns the resourceVersion that the latest Put gave an object.
func (j *Journal) Version(name string) string { return j.objects[name].GetResourceVersion() }
