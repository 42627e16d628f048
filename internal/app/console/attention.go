package console

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kproxy/kproxy/internal/app/admin"
	"github.com/kproxy/kproxy/internal/observe/inspect"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

const expiresSoon = 30 * 24 * time.Hour

// fleetAttention gives each note once, and names the replicas that have it unless all do.
func fleetAttention(own inspect.Status, now time.Time) (notes []string) {
	replicas, havers := 0, map[string][]string{}
	for replica, s := range eachReplica(&own) {
		replicas++
		for _, note := range attention(s, now) {
			if havers[note] == nil {
				notes = append(notes, note)
			}
			havers[note] = append(havers[note], replica)
		}
	}
	for i, note := range notes {
		if len(havers[note]) < replicas {
			notes[i] = "on " + strings.Join(havers[note], ", ") + ": " + note
		}
	}
	for _, r := range own.Replicas {
		if r.Status == nil && r.Problem != "" {
			notes = append(notes, fmt.Sprintf("replica %s: %s", r.Name, r.Problem))
		}
	}
	return notes
}

func attention(s *inspect.Status, now time.Time) (notes []string) {
	note := func(when bool, format string, args ...any) {
		if when {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	note(!s.Ready, "not ready: %s", s.NotReady)
	note(s.Ready && s.NotServing != "", "makes way for another replica: %s", s.NotServing)
	if d := s.ReplicaDiscovery; d != nil {
		note(d.Problem != "", "discovery of replicas by %s: %s", d.Source, d.Problem)
	}
	if u := s.FailedUpgrade; u != nil {
		note(true, "an upgrade failed %s ago: %s", age(now.Sub(u.Time)), u.Error)
	}
	for _, r := range s.Retired {
		note(r.Unheard, "the retired process %d does not answer, and may still have streams", r.PID)
		note(!r.Unheard, "the retired process %d (%s) still has %s, for up to %s", r.PID, r.Version, plural(admin.Total(r.Streams), "stream", "streams"), age(r.Until.Sub(now)))
	}
	note(s.Throttles > 0, "%s in force; kproxy throttle lists them", plural(s.Throttles, "throttle is", "throttles are"))
	note(s.Config.ReloadError != "", "the latest reload was refused: %s", s.Config.ReloadError)
	for _, c := range s.Clusters {
		note(c.FailOpen, "cluster %s has no healthy backend, so requests go to the least bad", c.Name)
		note(len(c.Backends) == 0, "cluster %s has no backends", c.Name)
		if d := c.Discovery; d != nil {
			note(d.Problem != "", "cluster %s, discovery by %s: %s", c.Name, d.Source, d.Problem)
		}
		for _, address := range c.AbsentDrains {
			note(true, "%s is not listed in cluster %s, and stays drained if it returns; kproxy undrain lifts that", address, c.Name)
		}
		for _, b := range c.Backends {
			note(b.State != "healthy" && b.State != "drained" && b.Evidence != "", "%s is %s: %s", b.Title(), b.State, b.Evidence)
			note(b.Warning != "", "%s: %s", b.Title(), b.Warning)
			note(b.Note != "" && b.State != "dead", "%s: %s", b.Title(), b.Note)
			note(b.Avoided == reason.BackendError, "%s answers with errors where its peers succeed; new requests go to them", b.Title())
			note(b.Avoided == reason.BackendBehind, "%s does not seem to reach etcd; new requests go to the other backends", b.Title())
			note(b.Behind != nil, "%s has fallen behind with %s; such watches and requests go to the other backends", b.Title(), abridged(b.Behind))
			note(b.Lacks != nil, "%s does not serve %s; such requests go to the other backends", b.Title(), abridged(b.Lacks))
		}
		note(c.ID == "" && len(c.Backends) > 1, "kproxy cannot tell whether the backends of cluster %s share one etcd; "+
			"set its identity, or let health.probe.token_file get the namespace kube-system", c.Name)
		note(c.PrefersLocal && !slices.ContainsFunc(c.Backends, func(b inspect.Backend) bool { return b.Local }),
			"cluster %s has balancer.prefer_local, but kproxy has reached no backend on this host, so all backends get homes", c.Name)
		note(c.Blind != "", "cluster %s: %s", c.Name, c.Blind)
		for _, warning := range c.PolicyWarnings {
			note(true, "cluster %s: %s", c.Name, warning)
		}
	}
	for _, c := range s.Certificates {
		left := c.NotAfter.Sub(now)
		note(c.Problem != "", "%s: %s", c.File, c.Problem)
		note(!c.NotAfter.IsZero() && left <= 0, "%s expired %s ago", c.File, age(-left))
		note(left > 0 && left < expiresSoon, "%s expires in %s", c.File, age(left))
	}
	return slices.Compact(notes)
}

func abridged(names []string) string {
	const most = 8
	if len(names) <= most {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
}
