package harness

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// sumSamples reads a Prometheus exposition without timestamps. A series that is absent counts as zero.
func sumSamples(exposition, name string, labels []string) (float64, error) {
	var sum float64
	for line := range strings.Lines(exposition) {
		rest, ok := strings.CutPrefix(line, name)
		if !ok || !strings.HasPrefix(rest, "{") && !strings.HasPrefix(rest, " ") {
			continue
		}
		if slices.ContainsFunc(labels, func(label string) bool {
			return !strings.Contains(rest, "{"+label) && !strings.Contains(rest, ","+label)
		}) {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(rest[strings.LastIndexByte(rest, ' '):]), 64)
		if err != nil {
			return 0, fmt.Errorf("sample %q: %w", line, err)
		}
		sum += value
	}
	return sum, nil
}
