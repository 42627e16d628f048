package policy

import (
	"cmp"
	"log/slog"

	"github.com/kproxy/kproxy/internal/inspect"
	"github.com/kproxy/kproxy/internal/kube"
)

// Set is the policies of one cluster. It is safe for concurrent use, and a nil Set admits everything.
type Set struct {
	rules      []*enforcer
	blocks     []*block
	needsNames bool
}

// NewSet returns nil for no rules. A rule carries on from the one of the same name in previous,
// which may be nil, and stays usable.
func NewSet(rules []Rule, previous *Set, log *slog.Logger) *Set {
	if len(rules) == 0 {
		return nil
	}
	inherited := map[string]*state{}
	if previous != nil {
		for _, e := range previous.rules {
			inherited[e.Name] = e.state
		}
	}
	s := &Set{}
	for i, rule := range rules {
		e := newEnforcer(rule, inherited[rule.Name], log)
		if i%blockSize == 0 {
			s.blocks = append(s.blocks, &block{})
		}
		s.blocks[i/blockSize].add(e)
		s.rules = append(s.rules, e)
		s.needsNames = s.needsNames || e.selectsUsers ||
			rule.Rate.Per == PerUser || rule.InFlight.Per == PerUser || rule.Watches.Per == PerUser
	}
	return s
}

// NeedsNames reports whether any decision depends on who the caller is.
func (s *Set) NeedsNames() bool {
	return s != nil && s.needsNames
}

// Admit decides a request and charges it to the limits that apply. Call it once for each client
// request, however many attempts follow.
func (s *Set) Admit(r *kube.Request, c *Caller) Decision {
	var admitted Decision
	if s == nil {
		return admitted
	}
	// inDoubt means that, under its unknown name, the caller might have been decided already.
	inDoubt := false
	found := matches{blocks: s.blocks}
	for e := found.next(r, c); e != nil; e = found.next(r, c) {
		tentative := e.selectsUsers && !c.Known
		if tentative && !e.Refuse && !e.limits(r) {
			inDoubt = inDoubt || !e.DryRun
			continue
		}
		place, denied := e.apply(r, c, tentative, inDoubt)
		if denied.code != 0 && !e.DryRun {
			admitted.Ticket.Release()
			return Decision{Policy: e.Name, Code: denied.code, Message: denied.message, RetryAfter: denied.retryAfter}
		}
		admitted.Ticket.hold(place)
		if !e.DryRun && !tentative {
			admitted.Policy = e.Name
			if len(e.Backends.Labels) > 0 {
				admitted.Subset = &e.Backends
			}
			break
		}
		admitted.Policy = cmp.Or(admitted.Policy, e.Name)
		inDoubt = inDoubt || !e.DryRun
	}
	return admitted
}

// Explain returns the rule that would decide a request, else the first dry run that would count it.
// It charges nothing. For an unknown caller it passes over the rules that select users.
func (s *Set) Explain(r *kube.Request, c *Caller) (rule Rule, ok bool) {
	if s == nil {
		return Rule{}, false
	}
	found := matches{blocks: s.blocks}
	for e := found.next(r, c); e != nil; e = found.next(r, c) {
		switch {
		case e.selectsUsers && !c.Known:
		case !e.DryRun:
			return e.Rule, true
		case !ok:
			rule, ok = e.Rule, true
		}
	}
	return rule, ok
}

// Status returns the counters of each rule, in order.
func (s *Set) Status() []inspect.Policy {
	if s == nil {
		return nil
	}
	status := make([]inspect.Policy, len(s.rules))
	for i, e := range s.rules {
		status[i] = inspect.Policy{
			Name:     e.Name,
			DryRun:   e.DryRun,
			Matched:  e.matched.Load(),
			Limited:  e.limited.Load(),
			Refused:  e.refused.Load(),
			InFlight: int(e.certain.requests.total.Load() + e.tentative.requests.total.Load()),
			Watches:  int(e.certain.watches.total.Load() + e.tentative.watches.total.Load()),
		}
	}
	return status
}
