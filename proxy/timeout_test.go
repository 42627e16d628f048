package proxy_test

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/testing/proxytest"
)

// Distant timeouts share one timer on their connection.
func TestEachWatchOfAConnectionEndsAtItsOwnTimeout(t *testing.T) {
	proxytest.Run(t, func(r *rig) {
		const grace, moment = time.Second, time.Millisecond
		r.StartScripted(1)
		client, began := r.Client(), time.Now()
		watches := map[int]*proxytest.Stream{}
		for _, seconds := range []int{200, 45, 10, 46, 90, 70, 35} {
			watches[seconds] = client.Get(fmt.Sprint(watchPods, "&timeoutSeconds=", seconds))
			r.WantRequest().BeginWatch()
			watches[seconds].WantStatus(200)
		}
		watches[35].Reset(http2.ErrCodeCancel) // The shared timer was set for this one.
		for _, seconds := range []int{10, 45, 46, 70, 90, 200} {
			r.Sleep(time.Until(began.Add(time.Duration(seconds)*time.Second + grace - moment)))
			watches[seconds].WantQuiet()
			r.Sleep(moment)
			watches[seconds].WantEnd()
		}
	})
}
