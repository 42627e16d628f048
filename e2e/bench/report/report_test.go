package report

import (
	"encoding/xml"
	"strings"
	"testing"
)

var (
	subjects = []string{"own", "slow", "fast", "<broken>"}
	rows     = []Row{{Workload: "get", Figure: "us", Label: "µs", Cost: true}}
)

func sample() *Report {
	r := &Report{}
	for subject, values := range map[string][]float64{"own": {90, 10, 15}, "slow": {50, 70}, "fast": {20}, "<broken>": {1}} {
		for _, v := range values {
			r.Runs = append(r.Runs, Run{Workload: "get", Subject: subject, Figures: Figures{"us": v}})
		}
	}
	r.Runs = append(r.Runs, Run{Workload: "get", Subject: "<broken>", Error: "wrong body"})
	return r
}

func TestRatioIsOfMediansToTheBestPeerThatNeverFailed(t *testing.T) {
	const want = "| get | µs | 15 | 60 | 20 | failed | 0.75 |\n"
	if got := sample().Comparison(rows, subjects); !strings.HasSuffix(got, want) {
		t.Errorf("got\n%swant it to end in\n%s", got, want)
	}
}

func TestBarsAreInProportion(t *testing.T) {
	var chart struct {
		Bars []struct {
			Width float64 `xml:"width,attr"`
		} `xml:"g>rect"`
	}
	if err := xml.Unmarshal([]byte(sample().Chart(rows, subjects)), &chart); err != nil {
		t.Fatal(err)
	}
	if b := chart.Bars; len(b) != 4 || b[0].Width != barLength/4 || b[1].Width != barLength || b[3].Width != 0 {
		t.Errorf("bars for 15, 60, 20 and a failure: %v", b)
	}
}

func TestFailedRunFailsTheReport(t *testing.T) {
	if err := sample().Save(t.TempDir(), "speed", ""); err == nil || !strings.Contains(err.Error(), "wrong body") {
		t.Errorf("got %v", err)
	}
}
