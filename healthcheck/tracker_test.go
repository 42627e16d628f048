package healthcheck

import (
	"errors"
	"strings"
	"testing"
	"time"
)

func TestTracker(t *testing.T) {
	probe := func(o Outcome) func(*Tracker) { return func(t *Tracker) { t.Probed(Result{Outcome: o}) } }
	silence := func(d time.Duration) func(*Tracker) {
		return func(t *Tracker) { t.Silent(d, time.Second, 5*time.Second) }
	}
	observations := map[string]func(*Tracker){
		"pass": probe(Passed), "401": probe(Unauthorized), "fail": probe(Failed), "timeout": probe(TimedOut), "unsure": probe(Inconclusive),
		"byte": silence(0), "1s": silence(time.Second), "5s": silence(5 * time.Second),
		"refused":      func(t *Tracker) { t.DialFailed(errors.New("refused"), false) },
		"refused-only": func(t *Tracker) { t.DialFailed(errors.New("refused"), true) },
		"connected":    (*Tracker).Connected,
	}
	// Each step is an observation and the state that follows.
	for name, steps := range map[string]string{
		"one pass is enough at the start": "unsure:unready fail:unready connected:unready pass:healthy",
		"a 401 counts as a pass":          "401:healthy 401:healthy",
		"two failures in a row":           "pass:healthy fail:healthy pass:healthy fail:healthy unsure:healthy fail:unready",
		"one timeout, then three passes":  "pass:healthy timeout:unready pass:unready pass:unready fail:unready pass:unready pass:unready pass:healthy",
		"only a byte ends a suspicion":    "pass:healthy 1s:suspect pass:suspect byte:healthy",
		"a suspicion keeps readiness":     "pass:healthy 1s:suspect timeout:suspect byte:unready",
		"only a connection ends a death":  "pass:healthy 5s:dead byte:dead pass:dead pass:dead connected:unready pass:healthy",
		"a refused dial":                  "pass:healthy refused-only:unready refused:dead 1s:dead connected:unready",
	} {
		var tracker Tracker
		for i, step := range strings.Fields(steps) {
			observation, want, _ := strings.Cut(step, ":")
			observations[observation](&tracker)
			if got := tracker.Status(); got.State.String() != want || want != "healthy" && got.Reason == "" {
				t.Errorf("%s: step %d (%s) gives %+v, want %s with a reason", name, i, observation, got, want)
				break
			}
		}
	}
}
