// Package report turns the figures of repeated runs into medians, a Markdown table, JSON and a chart.
package report

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Figures are measurements by name. Each name ends in its unit.
type Figures map[string]float64

// Run is one measurement of one subject, such as a proxy, under one workload.
type Run struct {
	Workload string  `json:"workload"`
	Subject  string  `json:"subject"`
	Figures  Figures `json:"figures"`
	Error    string  `json:"error,omitempty"`
}

// Report is everything that one invocation measured.
type Report struct {
	Started  time.Time         `json:"started"`
	Command  []string          `json:"command"`
	Machine  string            `json:"machine"`
	Versions map[string]string `json:"versions,omitempty"`
	Runs     []Run             `json:"runs"`
}

// New returns an empty report that describes this machine.
func New() *Report {
	info, _ := os.ReadFile("/proc/cpuinfo") // Without it, the model is left out.
	_, model, _ := strings.Cut(string(info), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	return &Report{
		Started:  time.Now().UTC(),
		Command:  os.Args[1:],
		Machine:  fmt.Sprintf("%d cores, %s, %s", runtime.NumCPU(), cmp.Or(model, runtime.GOARCH), runtime.Version()),
		Versions: map[string]string{},
	}
}

// Add records a run, and shows it as progress.
func (r *Report) Add(run Run) {
	r.Runs = append(r.Runs, run)
	line := fmt.Sprintf("%4.0fs %-18s %-12s", time.Since(r.Started).Seconds(), run.Workload, run.Subject)
	for _, name := range slices.Sorted(maps.Keys(run.Figures)) {
		line += " " + name + "=" + number(run.Figures[name])
	}
	if run.Error != "" {
		line += " FAILED: " + run.Error
	}
	fmt.Fprintln(os.Stderr, line)
}

// Median returns a figure's median. It is false unless every run succeeded and one has the figure:
// leaving out failed runs would flatter a subject.
func (r *Report) Median(workload, subject, figure string) (float64, bool) {
	var values []float64
	for _, run := range r.Runs {
		if v, ok := run.Figures[figure]; ok && run.Workload == workload && run.Subject == subject {
			values = append(values, v)
		}
	}
	if len(values) == 0 || r.failed(workload, subject) {
		return 0, false
	}
	return Quantile(values, 0.5), true
}

func (r *Report) failed(workload, subject string) bool {
	return slices.ContainsFunc(r.Runs, func(run Run) bool {
		return run.Workload == workload && run.Subject == subject && run.Error != ""
	})
}

// Save writes NAME.md and NAME.json into dir and prints the former. It returns an error if a run failed.
func (r *Report) Save(dir, name, markdown string) error {
	markdown += "\n" + r.Machine
	for _, subject := range slices.Sorted(maps.Keys(r.Versions)) {
		markdown += "; " + subject + " " + r.Versions[subject]
	}
	markdown += "\n"
	fmt.Print("\n" + markdown)
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	stem := filepath.Join(dir, name)
	problems := []error{os.WriteFile(stem+".json", append(text, '\n'), 0o644), os.WriteFile(stem+".md", []byte(markdown), 0o644)}
	fmt.Fprintf(os.Stderr, "\nTook %s. Results: %s.*\n", time.Since(r.Started).Round(time.Second), stem)
	for _, run := range r.Runs {
		if run.Error != "" {
			first, _, _ := strings.Cut(run.Error, "\n")
			problems = append(problems, fmt.Errorf("%s with %s: %s", run.Workload, run.Subject, first))
		}
	}
	return errors.Join(problems...)
}

// Quantile sorts values, of which there must be some, and interpolates the one at q, from 0 to 1.
func Quantile(values []float64, q float64) float64 {
	slices.Sort(values)
	whole, part := math.Modf(q * float64(len(values)-1))
	low, high := values[int(whole)], values[min(int(whole)+1, len(values)-1)]
	return low + (high-low)*part
}

// number keeps about three digits.
func number(v float64) string {
	decimals := 2
	switch size := math.Abs(v); {
	case size >= 100 || v == math.Trunc(v):
		decimals = 0
	case size >= 10:
		decimals = 1
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}
