package kube

import (
	"net/url"
	"slices"
	"strings"
)

// maxQueryParams is the most that net/url parses; it treats a longer query as empty.
const maxQueryParams = 10000

func tooManyParams(query string) bool {
	return len(query) >= maxQueryParams && strings.Count(query, "&") >= maxQueryParams
}

// QueryValue returns the first value of key in a raw query. Like net/url, it passes over
// parameters that hold a semicolon or a broken escape.
func QueryValue(query, key string) (value string, present bool) {
	if tooManyParams(query) {
		return "", false
	}
	for query != "" {
		var param string
		param, query, _ = strings.Cut(query, "&")
		rawKey, rawValue, _ := strings.Cut(param, "=")
		if param == "" || !spells(rawKey, key) || strings.Contains(param, ";") {
			continue
		}
		if value, err := url.QueryUnescape(rawValue); err == nil {
			return value, true
		}
	}
	return "", false
}

// QueryBool reads a boolean as the apiserver does: every value but "0" and "false" is true,
// even an empty one.
func QueryBool(query, key string) (value, present bool) {
	text, present := QueryValue(query, key)
	return present && text != "0" && !strings.EqualFold(text, "false"), present
}

// QueryWithout removes every parameter that spells one of keys, and leaves the others as they are.
func QueryWithout(query string, keys ...string) string {
	var kept strings.Builder
	kept.Grow(len(query))
	separator := ""
	for param := range strings.SplitSeq(query, "&") {
		rawKey, _, _ := strings.Cut(param, "=")
		if slices.ContainsFunc(keys, func(key string) bool { return spells(rawKey, key) }) {
			continue
		}
		kept.WriteString(separator)
		kept.WriteString(param)
		separator = "&"
	}
	return kept.String()
}

// spells reports whether raw decodes to key.
func spells(raw, key string) bool {
	// Decoding shrinks text to no less than a third, and the first byte tells most keys apart.
	if len(raw) < len(key) || len(raw) > 3*len(key) {
		return false
	}
	if raw != "" && raw[0] != key[0] && raw[0] != '%' && raw[0] != '+' {
		return false
	}
	decoded, err := url.QueryUnescape(raw)
	return err == nil && decoded == key
}
