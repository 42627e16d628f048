package freshness

import (
	"context"

	"github.com/kproxy/kproxy/internal/backend/cluster"
)

// Outcome is what a question has shown of a backend.
type Outcome uint8

const (
	// Moot proves nothing either way, as a 429 does.
	Moot Outcome = iota
	// Denied is Moot because of the credential, which is of no use for this question.
	Denied
	// Unsent is Moot because the credential may not go to that backend.
	Unsent
	// Yes means that the backend has reached the version, or etcd.
	Yes
	// No means that it failed, or gave up waiting.
	No
)

// String is a metric's label.
func (o Outcome) String() string { return [...]string{"moot", "denied", "unsent", "yes", "no"}[o] }

// Answer is a question's result.
type Answer struct {
	Outcome Outcome
	// Version is one that the backend has reached, or 0.
	Version uint64
	// Indirect means that the backend has no streaming lists, and has answered a list in place of a barrier.
	// For version 0, that list may have come from etcd, and then says nothing about the cache.
	Indirect bool
}

// Asker asks a backend whether its cache of one resource has reached version, or for 0 whether it is level with etcd.
// It blocks, and gives Moot once ctx has ended.
type Asker interface {
	Ask(ctx context.Context, b *cluster.Backend, version uint64) Answer
}

// Scout is an Asker that can also find writes which no watch has shown.
type Scout interface {
	Asker
	// Scout blocks. Its Yes has a version that b's cache had not reached, although peer has a write that takes it there.
	Scout(ctx context.Context, b, peer *cluster.Backend) Answer
}

// AskFunc is an Asker.
type AskFunc func(ctx context.Context, b *cluster.Backend, version uint64) Answer

// Ask implements Asker.
func (f AskFunc) Ask(ctx context.Context, b *cluster.Backend, version uint64) Answer {
	return f(ctx, b, version)
}
