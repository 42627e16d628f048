package kube

import (
	"net/url"
	"reflect"
	"strings"
	"testing"
)

func TestQueryWithoutKeepsTheRestUntouched(t *testing.T) {
	for query, want := range map[string]string{
		"":                          "",
		"a=1":                       "",
		"x=%2c&a=1&%61&b=%zz&y=a+b": "x=%2c&y=a+b",
		"aa=1&&A=2&%=3&a=":          "aa=1&&A=2&%=3",
	} {
		if got := QueryWithout(query, "a", "b"); got != want {
			t.Errorf("%q: got %q, want %q", query, got, want)
		}
	}
}

func TestQueryBool(t *testing.T) {
	for query, want := range map[string][2]bool{
		"": {false, false}, "k": {true, true}, "k=f": {true, true}, "k=0": {false, true}, "k=fAlse&k=1": {false, true},
	} {
		if value, present := QueryBool(query, "k"); [2]bool{value, present} != want {
			t.Errorf("%q: got %v, %v; want %v", query, value, present, want)
		}
	}
}

func FuzzQueryAgreesWithNetURL(f *testing.F) {
	for _, query := range []string{
		"", "k", "k=1&k=2", "%6b=a+b%20", "k=%&k=2", "k=1;j=2&k=3", "&&=&k==", "+k=1&j=2",
		"k=1" + strings.Repeat("&", maxQueryParams-1), "k=1" + strings.Repeat("&", maxQueryParams),
	} {
		for _, key := range []string{"k", " k", ""} {
			f.Add(query, key)
		}
	}
	f.Fuzz(func(t *testing.T, query, key string) {
		want := (&url.URL{RawQuery: query}).Query()
		if value, present := QueryValue(query, key); value != want.Get(key) || present != want.Has(key) {
			t.Fatalf("got %q, %v; want %q", value, present, want[key])
		}
		if tooManyParams(query) {
			return
		}
		want.Del(key)
		if got := (&url.URL{RawQuery: QueryWithout(query, key)}).Query(); !reflect.DeepEqual(got, want) {
			t.Fatalf("without the key: got %v, want %v", got, want)
		}
	})
}
