package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kproxy/kproxy/internal/app/config"
	"github.com/kproxy/kproxy/internal/app/manpages"
)

func TestManPagesHaveEveryWordOfTheHelp(t *testing.T) {
	folder := t.TempDir()
	if err := manpages.Write(newRootCommand(), folder); err != nil {
		t.Fatal(err)
	}
	oneLine := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	roff := regexp.MustCompile(`(?m)^\.[A-Z]{2}$|\\f[BIRP]|\\&`)
	want := func(page string, parts ...string) {
		t.Helper()
		source, err := os.ReadFile(filepath.Join(folder, page))
		text := oneLine(roff.ReplaceAllString(string(source), ""))
		for _, part := range parts {
			if !strings.Contains(text, oneLine(part)) {
				t.Errorf("%s lacks %q: %v", page, part, err)
			}
		}
	}
	var visit func(cmd *cobra.Command)
	visit = func(cmd *cobra.Command) {
		parts := []string{cmd.Short, cmd.Long, cmd.Example}
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			_, usage := pflag.UnquoteUsage(f)
			parts = append(parts, "--"+f.Name, usage)
		})
		page := "man1/" + strings.ReplaceAll(cmd.CommandPath(), " ", "-") + ".1"
		want(page, parts...)
		cmd.Flags().VisitAll(func(f *pflag.Flag) { wantEntry(t, filepath.Join(folder, page), f) })
		for _, below := range cmd.Commands() {
			if !below.Hidden {
				visit(below)
			}
		}
	}
	visit(newRootCommand())

	keys, err := config.Keys()
	if err != nil || len(keys) < 100 {
		t.Fatalf("%d keys, %v", len(keys), err)
	}
	for _, key := range keys {
		want("man5/kproxy.yaml.5", key.Name+" "+strings.ReplaceAll(key.Description, "`", ""))
	}
}

// wantEntry fails unless a flag heads an entry of its own, with its usage on the next line.
func wantEntry(t *testing.T, page string, f *pflag.Flag) {
	t.Helper()
	_, usage := pflag.UnquoteUsage(f)
	firstWord := regexp.QuoteMeta(strings.Fields(usage)[0])
	entry := regexp.MustCompile(`(?m)^\.TP\n.*\\fB--` + f.Name + `\\fP.*\n(\\&)?` + firstWord)
	if source, err := os.ReadFile(page); !entry.Match(source) {
		t.Errorf("%s has no entry for --%s: %v", filepath.Base(page), f.Name, err)
	}
}
