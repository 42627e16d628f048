package stream

import (
	"math/bits"
	"sync"
	"unsafe"
)

const (
	minBlockBits = 9
	maxBlockBits = 25 // room for the largest watch event and a window behind it
)

// blocks holds a pointer to each block's first byte, since putting a slice into a Pool allocates.
var blocks [maxBlockBits + 1]sync.Pool

// GetBlock returns an empty slice with room for at least size bytes.
func GetBlock(size int) []byte {
	class := max(bits.Len(uint(max(size, 1)-1)), minBlockBits)
	if class <= maxBlockBits {
		if first, ok := blocks[class].Get().(*byte); ok {
			return unsafe.Slice(first, 1<<class)[:0]
		}
	}
	return make([]byte, 0, 1<<class)
}

// PutBlock takes back a slice from GetBlock. It drops one whose capacity is no longer that of a class, as after
// an append that outgrew it, because GetBlock would hand out the memory behind its end.
func PutBlock(block []byte) {
	if class := bits.Len(uint(cap(block) - 1)); class <= maxBlockBits && cap(block) == 1<<class {
		blocks[class].Put(unsafe.SliceData(block))
	}
}

// Buffer is a contiguous queue of bytes. It holds memory only while it holds bytes, and charges all of that
// memory to a budget. Every idle watch has several, so an empty one is a single word, and the budget is an argument.
// It may be moved, but not shared by copying.
type Buffer struct{ held *contents }

type contents struct {
	block []byte
	start int
}

var spareContents = sync.Pool{New: func() any { return new(contents) }}

// Len is the number of bytes queued.
func (b *Buffer) Len() int { return len(b.Bytes()) }

// Charged is the memory that the buffer holds.
func (b *Buffer) Charged() int {
	if b.held == nil {
		return 0
	}
	return cap(b.held.block)
}

// Bytes is the queue, valid until the next change.
func (b *Buffer) Bytes() []byte {
	if b.held == nil {
		return nil
	}
	return b.held.block[b.held.start:]
}

// Append copies p to the end.
func (b *Buffer) Append(budget *Budget, p []byte) { copy(b.Extend(budget, len(p)), p) }

// Extend adds n bytes to the end and returns them, to be filled in.
func (b *Buffer) Extend(budget *Budget, n int) []byte {
	if n == 0 {
		return nil
	}
	if b.held == nil {
		b.held = spareContents.Get().(*contents)
	}
	c := b.held
	if len(c.block)+n > cap(c.block) {
		c.makeRoom(budget, n)
	}
	c.block = c.block[:len(c.block)+n]
	return c.block[len(c.block)-n:]
}

func (c *contents) makeRoom(budget *Budget, n int) {
	queued := c.block[c.start:]
	// Sliding a long queue for a small gain, again and again, would take quadratic time.
	if len(queued)+n <= cap(c.block) && (len(queued) <= InitialWindow || c.start >= len(queued)/4) {
		c.block, c.start = c.block[:copy(c.block, queued)], 0
		return
	}
	bigger := append(GetBlock(max(len(queued)+n, cap(c.block)+1)), queued...)
	c.drop(budget)
	budget.Charge(cap(bigger))
	c.block = bigger
}

func (c *contents) drop(budget *Budget) {
	if c.block != nil {
		budget.Charge(-cap(c.block))
		PutBlock(c.block)
	}
	*c = contents{}
}

// Discard drops the first n bytes.
func (b *Buffer) Discard(budget *Budget, n int) {
	if n == b.Len() {
		b.Release(budget)
	} else {
		b.held.start += n
	}
}

// Release drops everything.
func (b *Buffer) Release(budget *Budget) {
	if b.held != nil {
		b.held.drop(budget)
		spareContents.Put(b.held)
		b.held = nil
	}
}
