package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// Row is one figure of one workload, across subjects.
type Row struct {
	Workload, Figure, Label string
	// Cost marks a figure of which less is better. Those get a ratio and a place in the chart.
	Cost bool
}

// Column is one figure, across workloads and subjects.
type Column struct{ Figure, Label string }

// Comparison is a table with a column for each subject, and the ratio of the first to the best of the others.
func (r *Report) Comparison(rows []Row, subjects []string) string {
	table := [][]string{slices.Concat([]string{"Workload", "Figure"}, subjects, []string{subjects[0] + " / best peer"})}
	for _, row := range rows {
		cells := []string{row.Workload, row.Label}
		for _, subject := range subjects {
			cells = append(cells, r.cell(row.Workload, subject, row.Figure))
		}
		table = append(table, append(cells, r.ratio(row, subjects)))
	}
	return markdown(table, 2)
}

func (r *Report) ratio(row Row, subjects []string) string {
	best := math.Inf(1)
	for _, peer := range subjects[1:] {
		if v, ok := r.Median(row.Workload, peer, row.Figure); ok {
			best = min(best, v)
		}
	}
	own, ok := r.Median(row.Workload, subjects[0], row.Figure)
	if !ok || !row.Cost || best <= 0 || math.IsInf(best, 1) {
		return ""
	}
	return fmt.Sprintf("%.2f", own/best)
}

// Listing is a table with a line for each pair of workload and subject that ran.
func (r *Report) Listing(workloadHeading, subjectHeading string, columns []Column) string {
	table := [][]string{{workloadHeading, subjectHeading}}
	for _, c := range columns {
		table[0] = append(table[0], c.Label)
	}
	listed := map[[2]string]bool{}
	for _, run := range r.Runs {
		pair := [2]string{run.Workload, run.Subject}
		if listed[pair] {
			continue
		}
		listed[pair] = true
		cells := pair[:]
		for _, c := range columns {
			cells = append(cells, r.cell(run.Workload, run.Subject, c.Figure))
		}
		table = append(table, cells)
	}
	return markdown(table, 2)
}

// Summary is a table of one subject's figures.
func (r *Report) Summary(rows []Row, subject string) string {
	table := [][]string{{"Workload", "Figure", subject}}
	for _, row := range rows {
		table = append(table, []string{row.Workload, row.Label, r.cell(row.Workload, subject, row.Figure)})
	}
	return markdown(table, 2)
}

func (r *Report) cell(workload, subject, figure string) string {
	if r.failed(workload, subject) {
		return "failed"
	}
	if v, ok := r.Median(workload, subject, figure); ok {
		return number(v)
	}
	return ""
}

// markdown aligns the first textColumns to the left, and the rest to the right.
func markdown(table [][]string, textColumns int) string {
	var b strings.Builder
	for i, cells := range table {
		b.WriteString("| " + strings.Join(cells, " | ") + " |\n")
		if i == 0 {
			b.WriteString("|" + strings.Repeat("---|", textColumns) + strings.Repeat("--:|", len(cells)-textColumns) + "\n")
		}
	}
	return b.String()
}
