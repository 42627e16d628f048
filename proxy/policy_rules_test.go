package proxy

import (
	"fmt"
	"testing"
)

// Printed with their names, the fields of the two types must be the same, so a new one cannot be forgotten.
func TestPolicyRulesCarryEveryField(t *testing.T) {
	policies := []Policy{
		{
			Name:     "limit",
			Match:    Match{Verbs: []string{"list"}, UserAgents: []string{"curl/*"}},
			Rate:     Rate{PerSecond: 0.5, Burst: 2, Per: "user"},
			InFlight: Quota{Max: 3, Per: "source"},
			Watches:  Quota{Max: 4, Per: "all"},
			Backends: Subset{Labels: []string{"batch"}, Fallback: true},
			DryRun:   true,
		},
		{Name: "refuse", Refuse: true},
	}
	if got, want := fmt.Sprintf("%+v", policyRules(policies)), fmt.Sprintf("%+v", policies); got != want {
		t.Errorf("\n got %s\nwant %s", got, want)
	}
}
