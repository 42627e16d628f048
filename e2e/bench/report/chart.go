package report

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

const (
	chartColumns = 3
	chartMargin  = 20
	panelWidth   = 280
	panelHeading = 40
	panelGap     = 14
	barStart     = 62
	barLength    = 160
	barPitch     = 18
)

// The chart paints its own background, since a page's theme need not be the one that the browser reports.
const chartStyle = `<style>
svg { font: 12px system-ui, sans-serif }
.page { fill: #fff } text { fill: #57606a } .strong { fill: #1f2328; font-weight: 600 } .own { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
.page { fill: #0d1117 } text { fill: #9198a1 } .strong { fill: #f0f6fc } .own { fill: #4493f8 } .peer { fill: #59636e }
}
</style>
`

// Chart is an SVG with a panel of bars for each cost. Every panel starts at zero and has its own scale.
// The first subject stands out.
func (r *Report) Chart(rows []Row, subjects []string) string {
	rows = slices.DeleteFunc(slices.Clone(rows), func(row Row) bool { return !row.Cost })
	var panels strings.Builder
	y := chartMargin + 28
	for line := range slices.Chunk(rows, chartColumns) {
		mostBars := 0
		for i, row := range line {
			fmt.Fprintf(&panels, "<g transform=\"translate(%d %d)\">\n", chartMargin+i*panelWidth, y)
			mostBars = max(mostBars, r.panel(&panels, row, subjects))
			panels.WriteString("</g>\n")
		}
		y += panelHeading + mostBars*barPitch + panelGap
	}
	title := html.EscapeString("What " + subjects[0] + " and its peers cost. Shorter is better.")
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d">
<title>%[3]s</title>
%[4]s<rect class="page" width="100%%" height="100%%" rx="6"/>
<text class="strong" x="%[5]d" y="28" font-size="15">%[3]s</text>
%[6]s</svg>
`, 2*chartMargin+chartColumns*panelWidth, y, title, chartStyle, chartMargin, &panels)
}

func (r *Report) panel(b *strings.Builder, row Row, subjects []string) (bars int) {
	fmt.Fprintf(b, "<text class=\"strong\" y=\"14\">%s</text><text y=\"30\">%s</text>\n", html.EscapeString(row.Workload), html.EscapeString(row.Label))
	var longest float64
	for _, subject := range subjects {
		v, _ := r.Median(row.Workload, subject, row.Figure)
		longest = max(longest, v)
	}
	for i, subject := range subjects {
		label := r.cell(row.Workload, subject, row.Figure)
		if label == "" {
			continue
		}
		var length float64
		if v, _ := r.Median(row.Workload, subject, row.Figure); v > 0 {
			length = barLength * v / longest
		}
		class := "peer"
		if i == 0 {
			class = "own"
		}
		y := panelHeading + bars*barPitch
		fmt.Fprintf(b, `<text y="%d">%s</text><rect class="%s" x="%d" y="%d" width="%.1f" height="12" rx="2"/><text x="%.1f" y="%[1]d">%[8]s</text>`+"\n",
			y+10, html.EscapeString(subject), class, barStart, y, length, barStart+length+5, label)
		bars++
	}
	return bars
}
