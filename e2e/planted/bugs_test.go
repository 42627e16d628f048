package main

import (
	"go/parser"
	"go/token"
	"testing"

	"github.com/kproxy/kproxy/e2e/harness"
)

// Running the bugs takes minutes. This finds one that a change to the source has left without a place.
func TestEachBugFitsTheSource(t *testing.T) {
	root, err := harness.SourceRoot()
	harness.Check(t, err)
	for _, b := range bugs {
		source, err := b.plant(root)
		if err == nil {
			_, err = parser.ParseFile(token.NewFileSet(), b.file, source, 0)
		}
		if err != nil {
			t.Errorf("%s: %v", b.effect, err)
		}
	}
}
