// Package manpages writes a man page for each command from its help, and kproxy.yaml(5) from the configuration's schema.
package manpages

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"

	"github.com/kproxy/kproxy/internal/app/config"
)

const manual = "kproxy manual"

// Write fills man1 and man5 in folder. It spoils the commands' help, which it turns into Markdown.
// SOURCE_DATE_EPOCH fixes the pages' date.
func Write(root *cobra.Command, folder string) error {
	commands, formats := filepath.Join(folder, "man1"), filepath.Join(folder, "man5")
	for _, section := range []string{commands, formats} {
		if err := os.MkdirAll(section, 0o755); err != nil {
			return err
		}
	}
	root.Long += " The file is described in kproxy.yaml(5)."
	toMarkdown(root)
	source := "kproxy " + root.Version
	if err := doc.GenManTree(root, &doc.GenManHeader{Source: source, Manual: manual}, commands); err != nil {
		return err
	}
	page, err := configurationPage(source)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(formats, "kproxy.yaml.5"), page, 0o644)
}

// Cobra reads help as Markdown, and so would drop the stars of "system:node:*" and anything in angle brackets.
var markup = strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "`", "\\`", "<", `\<`, "[", `\[`)

func toMarkdown(cmd *cobra.Command) {
	cmd.DisableAutoGenTag = true
	var long strings.Builder
	for line := range strings.Lines(cmd.Long) {
		// An indented line is a block of code, in which nothing is markup.
		if !strings.HasPrefix(line, "\t") && !strings.HasPrefix(line, "    ") {
			line = markup.Replace(line)
		}
		long.WriteString(line)
	}
	cmd.Short = markup.Replace(cmd.Short)
	cmd.InitDefaultHelpFlag()
	cmd.Long = cmp.Or(long.String(), cmd.Short) + "\n\n# OPTIONS\n" + options(cmd.LocalFlags()) + options(cmd.InheritedFlags())
	for _, below := range cmd.Commands() {
		toMarkdown(below)
	}
	// Cobra's own list would run some flags into their descriptions, so it gets none to list.
	if !cmd.DisableFlagsInUseLine && !strings.Contains(cmd.Use, "[flags]") {
		cmd.Use += " [flags]"
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) { f.Hidden = true })
}

// options returns a list of definitions in Markdown, one for each flag that the help shows.
func options(flags *pflag.FlagSet) string {
	var list strings.Builder
	flags.VisitAll(func(f *pflag.Flag) {
		if f.Hidden {
			return
		}
		term := "**--" + f.Name + "**"
		if f.Shorthand != "" {
			term = "**-" + f.Shorthand + "**, " + term
		}
		value, usage := pflag.UnquoteUsage(f)
		switch {
		case value != "" && f.NoOptDefVal != "":
			term += `\[=*` + value + "*]"
		case value != "":
			term += " *" + value + "*"
		}
		if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, f.DefValue) {
			usage += " (default " + f.DefValue + ")"
		}
		fmt.Fprintf(&list, "\n%s\n: %s\n", term, markup.Replace(usage))
	})
	return list.String()
}

const configurationHead = `%% "KPROXY.YAML" "5" "" %q %q
# NAME
kproxy.yaml \- the configuration of kproxy

# SYNOPSIS
**/etc/kproxy/kproxy.yaml**

# DESCRIPTION
The file is YAML, JSON or TOML. Durations and sizes carry units, as in 500ms and 64MiB. A relative path starts at the file's folder.
A list with one item may be written as that item. To get a default, leave the key out.

Below, a dot stands for nesting, and \[] for any item of a list. A variable such as KPROXY\_LOG\_LEVEL or KPROXY\_LISTENERS\_0\_ADDRESS overrides the key that it spells.
`

func configurationPage(source string) ([]byte, error) {
	keys, err := config.Keys()
	if err != nil {
		return nil, err
	}
	page, section := fmt.Appendf(nil, configurationHead, source, manual), ""
	for _, key := range keys {
		if top := key.Name[:strings.IndexAny(key.Name+".", ".[")]; top != section {
			section = top
			page = fmt.Appendf(page, "\n# %s\n", markup.Replace(strings.ToUpper(top)))
		}
		page = fmt.Appendf(page, "\n**%s**\n: %s\n", markup.Replace(key.Name), key.Description)
	}
	page = append(page, "\n# SEE ALSO\n**kproxy(1)**, **kproxy-init(1)**, **kproxy-validate(1)**, **kproxy-schema(1)**\n"...)
	return md2man.Render(page), nil
}
