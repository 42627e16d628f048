// Package crew runs the connections' writers on goroutines that have written before.
//
// A writer exists only while there is output, so under load one starts for nearly every write. A new goroutine's
// stack is too small for TLS, and growing it each time would be a twentieth of kproxy's work.
package crew

import (
	"runtime"
	"sync"
	"time"
)

const (
	// maxIdle goroutines wait for a job, each for up to patience.
	maxIdle  = 64
	patience = 250 * time.Millisecond
)

// Crew starts every job at once, however many are running. The zero value is ready, and Go takes a nil Crew, which keeps no goroutine.
type Crew struct {
	mu sync.Mutex
	// idle is a stack, since the latest to have worked is the likeliest to be in the processor's cache.
	idle      []chan func()
	dismissal *time.Timer // nil unless it is set
	closed    bool
}

// Go is the go statement.
func (c *Crew) Go(job func()) {
	if worker := c.takeIdle(); worker != nil {
		worker <- job
	} else {
		go c.work(job)
	}
}

func (c *Crew) takeIdle() (worker chan func()) {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		worker, c.idle = c.idle[last], c.idle[:last]
	}
	return worker
}

func (c *Crew) work(job func()) {
	growStack()
	job()
	for inbox := c.enlist(nil); inbox != nil; inbox = c.enlist(inbox) {
		if job = <-inbox; job == nil {
			return
		}
		job()
	}
}

// enlist returns where the next job will come, or nil if the goroutine is not needed.
func (c *Crew) enlist(inbox chan func()) chan func() {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || len(c.idle) == maxIdle {
		return nil
	}
	if inbox == nil {
		inbox = make(chan func(), 1)
	}
	c.idle = append(c.idle, inbox)
	if c.dismissal == nil {
		c.dismissal = time.AfterFunc(patience, c.dismiss)
	}
	return inbox
}

func (c *Crew) dismiss() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, worker := range c.idle {
		close(worker)
	}
	if c.dismissal != nil {
		c.dismissal.Stop()
	}
	c.idle, c.dismissal = c.idle[:0], nil
}

// Close ends the goroutines that wait. Later jobs still run, and leave none behind.
func (c *Crew) Close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.dismiss()
}

// growStack gives a new goroutine the stack that a write through TLS needs. Go adjusts every frame when it
// grows a stack, so that is cheapest while there are hardly any.
//
//go:noinline
func growStack() {
	var room [3 << 10]byte
	runtime.KeepAlive(&room)
}
