package synthetic

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const (
	eventSize = 2048
	// firstVersion has as many digits as any later one, so all events have one size.
	firstVersion = 10_000_000

	podsPath = "/api/v1/pods"
	podPath  = "/api/v1/namespaces/default/pods/"
)

// A format is one encoding of watch events, which differ only in their resourceVersion.
type format struct {
	contentType string
	event       []byte
	versionAt   int
}

var (
	jsonEvents = newFormat("application/json", func(p *corev1.Pod) []byte {
		return fmt.Appendf(nil, `{"type":"MODIFIED","object":%s}`+"\n", must(json.Marshal(p)))
	})
	protobufEvents = newFormat("application/vnd.kubernetes.protobuf;stream=watch", func(p *corev1.Pod) []byte {
		envelope := runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: p.APIVersion, Kind: p.Kind}, Raw: must(p.Marshal())}
		event := metav1.WatchEvent{Type: "MODIFIED", Object: runtime.RawExtension{Raw: append([]byte("k8s\x00"), must(envelope.Marshal())...)}}
		return append(binary.BigEndian.AppendUint32(nil, uint32(event.Size())), must(event.Marshal())...)
	})

	podJSON = jsonEvents.event[len(`{"type":"MODIFIED","object":`) : len(jsonEvents.event)-len("}\n")]

	// lists holds LIST bodies by their size in MiB.
	lists = map[string]func() []byte{"20": podList(20 << 20), "100": podList(100 << 20)}
)

func newFormat(contentType string, encode func(*corev1.Pod) []byte) *format {
	// A padding of this size already has length prefixes as wide as the final one.
	const guess = 200
	event := encode(newPod(guess + eventSize - len(encode(newPod(guess)))))
	return &format{contentType, event, bytes.Index(event, []byte(strconv.Itoa(firstVersion)))}
}

func (f *format) appendEvent(b []byte, version int) []byte {
	start := len(b)
	b = strconv.AppendInt(append(b, f.event[:f.versionAt]...), int64(version), 10)
	return append(b, f.event[len(b)-start:]...)
}

func newPod(padding int) *corev1.Pod {
	env := []corev1.EnvVar{{Name: "PADDING", Value: strings.Repeat("x", padding)}}
	for i := range 36 {
		env = append(env, corev1.EnvVar{Name: fmt.Sprintf("KEY_%02d", i), Value: fmt.Sprintf("value-%02d", i)})
	}
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{Kind: "Pod", APIVersion: "v1"},
		ObjectMeta: metav1.ObjectMeta{
			Name: "shop-6f9c7b5d44-q8w2n", GenerateName: "shop-6f9c7b5d44-", Namespace: "default",
			UID: "3d1c9a70-52be-4f6a-8c07-e94b2a6d15f3", ResourceVersion: strconv.Itoa(firstVersion),
			CreationTimestamp: metav1.Unix(1_800_000_000, 0), Labels: map[string]string{"app": "shop"},
		},
		Spec:   corev1.PodSpec{Containers: []corev1.Container{{Name: "shop", Image: "shop:1", Env: env}}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning},
	}
}

func podList(size int) func() []byte {
	return sync.OnceValue(func() []byte {
		head := fmt.Appendf(nil, `{"kind":"PodList","apiVersion":"v1","metadata":{"resourceVersion":"%d"},"items":[`, firstVersion)
		item := slices.Concat(podJSON, []byte(","))
		return slices.Concat(head, bytes.Repeat(item, size/len(item)), podJSON, []byte("]}"))
	})
}

// must is for calls that only a programming error can fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
