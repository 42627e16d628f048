package feed

import (
	"testing"
	"unsafe"

	"github.com/kproxy/kproxy/internal/relay/call"
	"github.com/kproxy/kproxy/internal/wire/h2"
)

// Go rounds each allocation up to a size class, so one more word in any of these costs every watch 16 to 32 bytes.
func TestAWatchKeepsItsSizeClasses(t *testing.T) {
	for name, c := range map[string]struct{ size, class uintptr }{
		"Watch":   {unsafe.Sizeof(Watch{}), 240},
		"Call":    {unsafe.Sizeof(call.Call{}), 288},
		"Stream":  {unsafe.Sizeof(h2.Stream{}), 96},
		"Attempt": {unsafe.Sizeof(call.Attempt{}), 64},
	} {
		if c.size > c.class {
			t.Errorf("%s takes %d bytes, which is over %d", name, c.size, c.class)
		}
	}
}
