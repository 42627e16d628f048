package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kproxy/kproxy/e2e/harness"
)

const (
	objects     = 10
	freezeAfter = 3 // objects
	pace        = 300 * time.Millisecond
)

// showFreeze creates numbered objects while one watch, which nothing reopens, follows them through kproxy.
func showFreeze(ctx context.Context, cp *harness.ControlPlane, proxy *harness.Proxy) error {
	ctx, cancel := context.WithTimeout(ctx, harness.Patience)
	defer cancel()
	configMaps := proxy.Clientset(cp.Admin).CoreV1().ConfigMaps("default")
	list, err := configMaps.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	events, err := configMaps.Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	if err != nil {
		return err
	}
	defer events.Stop()
	serving, other, err := findWatch(ctx, cp, proxy)
	if err != nil {
		return err
	}
	var story timeline
	story.add(time.Now(), "client-go has one watch open through kproxy; %s serves it", serving.Name)

	var sent, arrived [objects]time.Time
	received := make(chan error, 1)
	go func() { received <- receive(events, &arrived) }()
	writer := other.Clientset(cp.Admin).CoreV1().ConfigMaps("default")
	for i := range objects {
		if i == freezeAfter {
			if err := serving.Freeze(); err != nil {
				return err
			}
			story.add(time.Now(), "%s is FROZEN (SIGSTOP): its sockets stay open and say nothing", serving.Name)
		}
		sent[i] = time.Now()
		if _, err := writer.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: nameOf(i)}}, metav1.CreateOptions{}); err != nil {
			return err
		}
		time.Sleep(pace)
	}
	if err := <-received; err != nil {
		return err
	}

	var worst time.Duration
	for i := range objects {
		delay := arrived[i].Sub(sent[i])
		worst = max(worst, delay)
		story.add(arrived[i], "  the client sees ADDED %-9s %5d ms after the write", nameOf(i), delay.Milliseconds())
	}
	status, err := proxy.Status(ctx)
	if err != nil {
		return err
	}
	for _, change := range status.Clusters[0].Transitions {
		if change.Backend == serving.Address && change.Time.After(sent[0]) {
			story.add(change.Time, "kproxy marks %s %s (%s); watches moved: %d", serving.Name, change.To, change.Reason, change.WatchesMoved)
		}
	}
	story.print()
	fmt.Printf("One unbroken watch: %d events in order, none lost or repeated. The worst delay was %.2f s.\n", objects, worst.Seconds())
	return nil
}

func nameOf(i int) string { return "object-" + strconv.Itoa(i+1) }

func findWatch(ctx context.Context, cp *harness.ControlPlane, proxy *harness.Proxy) (serving, other *harness.APIServer, err error) {
	err = harness.Await(ctx, func(ctx context.Context) error {
		serving, other = cp.APIServers[0], cp.APIServers[1]
		first, errFirst := proxy.Backend(ctx, serving)
		second, errSecond := proxy.Backend(ctx, other)
		if first.Streams.Watches+second.Streams.Watches != 1 {
			return errors.Join(errors.New("kproxy's status does not show exactly one watch"), errFirst, errSecond)
		}
		if second.Streams.Watches == 1 {
			serving, other = other, serving
		}
		return nil
	})
	return serving, other, err
}

// receive notes when each object arrives, and fails unless they all do, once and in order.
func receive(events watch.Interface, arrived *[objects]time.Time) error {
	for i := range objects {
		event, open := <-events.ResultChan()
		if !open {
			return fmt.Errorf("the watch ended after %d of %d events", i, objects)
		}
		if o, ok := event.Object.(*corev1.ConfigMap); !ok || event.Type != watch.Added || o.Name != nameOf(i) {
			return fmt.Errorf("the watch gave %s %v, want ADDED %s", event.Type, event.Object, nameOf(i))
		}
		arrived[i] = time.Now()
	}
	return nil
}

type timeline []moment

type moment struct {
	at   time.Time
	text string
}

func (t *timeline) add(at time.Time, format string, args ...any) {
	*t = append(*t, moment{at, fmt.Sprintf(format, args...)})
}

func (t timeline) print() {
	slices.SortStableFunc(t, func(a, b moment) int { return a.at.Compare(b.at) })
	fmt.Println()
	for _, m := range t {
		fmt.Printf("%6.2f s  %s\n", m.at.Sub(t[0].at).Seconds(), m.text)
	}
	fmt.Println()
}
