package kube

import "strings"

// selectedName returns the one object that a field selector confines a request to, or "".
// Of several terms on metadata.name, the apiserver heeds the one that sorts first.
func selectedName(selector string) string {
	const field = "metadata.name"
	if !strings.Contains(selector, field) {
		return ""
	}
	var chosenTerm, name string
	for selector != "" {
		var term string
		term, selector = cutTerm(selector)
		if term == "" {
			continue
		}
		// A "!=" leaves its "!" on the left, where it keeps the term from matching the field.
		left, right, found := strings.Cut(term, "=")
		if !found {
			return ""
		}
		if !strings.HasSuffix(left, "!") {
			right = strings.TrimPrefix(right, "=")
		}
		value, ok := unescapeSelectorValue(right)
		if !ok {
			return ""
		}
		if left == field && (chosenTerm == "" || term < chosenTerm) {
			chosenTerm, name = term, value
		}
	}
	if name == "." || name == ".." || strings.ContainsAny(name, "/%") {
		return ""
	}
	return name
}

// cutTerm splits a selector at its first comma that no backslash protects.
func cutTerm(selector string) (term, rest string) {
	for i := 0; i < len(selector); i++ {
		switch selector[i] {
		case '\\':
			i++
		case ',':
			return selector[:i], selector[i+1:]
		}
	}
	return selector, ""
}

// unescapeSelectorValue undoes the escapes \\, \, and \=, and allows those characters in no other form.
func unescapeSelectorValue(escaped string) (string, bool) {
	const special = `\,=`
	if !strings.ContainsAny(escaped, special) {
		return escaped, true
	}
	var value strings.Builder
	afterBackslash := false
	for _, c := range escaped {
		if c == '\\' && !afterBackslash {
			afterBackslash = true
			continue
		}
		if strings.ContainsRune(special, c) != afterBackslash {
			return "", false
		}
		value.WriteRune(c)
		afterBackslash = false
	}
	return value.String(), !afterBackslash
}
