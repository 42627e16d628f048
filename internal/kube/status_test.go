package kube

import "testing"

func TestStatus(t *testing.T) {
	const head = `{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure",`
	for want, got := range map[string][]byte{
		`"message":"a\"\n","reason":"TooManyRequests","details":{"retryAfterSeconds":2},"code":429}`: Status(429, "a\"\n", 2),
		`"message":"m","code":421}`: Status(421, "m", 0),
	} {
		if string(got) != head+want+"\n" {
			t.Errorf("got %s, want %s", got, head+want)
		}
	}
}

func TestShutdownRefusalIsKnownByItsExactMessage(t *testing.T) {
	const (
		plain   = "The apiserver is shutting down, please try again later.\n"
		encoded = `{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","message":"apiserver is shutting down","reason":"ServiceUnavailable","code":503}` + "\n\n"
	)
	for _, c := range []struct {
		code int
		body string
		want bool
	}{
		{429, plain, true},
		{503, encoded, true},
		{503, plain, false},
		{500, encoded, false},
		{503, encoded[:100], false},
		{429, "Too many requests, please try again later.\n", false},
		{503, string(Status(503, "webhook failed: apiserver is shutting down", 0)), false},
	} {
		if got := IsShutdownRefusal(c.code, []byte(c.body)); got != c.want {
			t.Errorf("%d %q: got %v", c.code, c.body, got)
		}
	}
}
