package istio

import (
	"slices"
	"strings"
	"testing"
)

func TestWeightsAreCarriedOver(t *testing.T) {
	const toEntry = "{route: [{destination: {host: cp.internal}}]}"
	split := func(first, second string) string {
		return "route: [{destination: {host: 10.0.0.1}, weight: " + first + "}, {destination: {host: 10.0.0.2}, weight: " + second + "}]"
	}
	for name, test := range map[string]struct {
		routes, endpoints string
		want              []int
		warning           string
	}{
		"of endpoints":    {toEntry, "{address: 10.0.0.1, weight: 20}, {address: 10.0.0.2, weight: 10}", []int{2, 1}, ""},
		"one unset":       {toEntry, "{address: 10.0.0.1}, {address: 10.0.0.2, weight: 3}", []int{1, 3}, ""},
		"equal":           {toEntry, "{address: 10.0.0.1, weight: 5}, {address: 10.0.0.2, weight: 5}", []int{1, 1}, ""},
		"too far apart":   {toEntry, "{address: 10.0.0.1, weight: 90000}, {address: 10.0.0.2}", []int{1000, 1}, "weights are rounded"},
		"of destinations": {"{" + split("70", "30") + "}", "", []int{7, 3}, ""},
		"of both": {"{route: [{destination: {host: cp.internal}, weight: 80}, {destination: {host: 10.0.0.3, port: {number: 6443}}, weight: 20}]}",
			"{address: 10.0.0.1, weight: 3}, {address: 10.0.0.2}", []int{3, 1, 1}, ""},
		"of routes that disagree": {"{match: [{uri: {prefix: /api}}], " + split("2", "1") + "}, {" + split("1", "2") + "}", "", []int{2, 1}, "other weights"},
	} {
		t.Run(name, func(t *testing.T) {
			r := run(Options{}, manifest("Gateway", "g", "servers: [{port: {number: 80, protocol: HTTP}, hosts: [a.example]}]")+
				manifest("VirtualService", "a", "hosts: [a.example], gateways: [g], http: ["+test.routes+"]")+
				manifest("ServiceEntry", "e", "hosts: [cp.internal], resolution: STATIC, ports: [{number: 6443, name: api}], endpoints: ["+test.endpoints+"]"))
			var got []int
			for _, backend := range r.load(t).Clusters[0].Backends {
				got = append(got, max(backend.Weight, 1))
			}
			if !slices.Equal(got, test.want) {
				t.Errorf("got %v, want %v", got, test.want)
			}
			if strings.Contains(r.report, "weight") != (test.warning != "") || !strings.Contains(r.report, test.warning) {
				t.Errorf("want the warning %q in:\n%s", test.warning, r.report)
			}
		})
	}
}
