package differential

import (
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kproxy/kproxy/internal/kube"
)

func TestClientsRecogniseOurStatuses(t *testing.T) {
	for code, reason := range map[int]metav1.StatusReason{
		400: metav1.StatusReasonBadRequest,
		401: metav1.StatusReasonUnauthorized,
		403: metav1.StatusReasonForbidden,
		404: metav1.StatusReasonNotFound,
		413: metav1.StatusReasonRequestEntityTooLarge,
		421: metav1.StatusReasonUnknown,
		429: metav1.StatusReasonTooManyRequests,
		502: metav1.StatusReasonInternalError,
		503: metav1.StatusReasonServiceUnavailable,
		504: metav1.StatusReasonTimeout,
	} {
		for _, retryAfter := range []int{0, 3} {
			object, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), kube.Status(code, "why", retryAfter))
			check(t, err)
			failure := apierrors.FromObject(object)
			delay, retry := apierrors.SuggestsClientDelay(failure)
			if apierrors.ReasonForError(failure) != reason || failure.Error() != "why" || delay != retryAfter || retry != (retryAfter > 0) {
				t.Errorf("%d with a delay of %d: got %#v", code, retryAfter, failure)
			}
		}
	}
}
