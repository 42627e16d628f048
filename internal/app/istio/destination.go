package istio

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/kproxy/kproxy/internal/support/hostname"
)

// target is a set of apiservers and the way to reach them. Destinations with the same endpoints share one.
type target struct {
	Endpoints
	Settings
	// name is unique, and names the folder of the target's key files.
	name  string
	hosts map[string]bool
	// forwarded marks servers that are no apiservers.
	forwarded bool
}

// Endpoints has exactly one of Backends, DNSName and Service.
type Endpoints struct {
	Backends []string
	// shares holds the relative weight of each of Backends, where the manifests list them.
	shares            shares
	DNSName           string
	DNSPort           int
	Service, PortName string
	// port is the one that the route names, or means.
	port int
}

func (e Endpoints) String() string {
	switch {
	case e.DNSName != "":
		return fmt.Sprintf("the addresses of %s, port %d", e.DNSName, e.DNSPort)
	case e.Service != "":
		return strings.TrimSpace("the endpoints of Service " + e.Service + " " + e.PortName)
	}
	return strings.Join(e.Backends, ", ")
}

func (t *target) sharesApiserver(other *target) bool {
	for host := range t.hosts {
		if other.hosts[host] {
			return true
		}
	}
	return slices.ContainsFunc(t.Backends, func(b string) bool { _, ok := slices.BinarySearch(other.Backends, b); return ok })
}

// routeTarget returns where a rule sends requests, or nil if it sends them nowhere that kproxy can.
func (c *converter) routeTarget(r *rule, prefix string, from *site) *target {
	for _, action := range []string{"redirect", "directResponse"} {
		if v := r.route.get(action); v.exists() {
			v.note(dropped, "keeps requests from the apiserver; to go on doing so, write a policy with refuse: true")
			return nil
		}
	}
	destinations := r.route.get("route").items()
	if len(destinations) == 0 {
		r.route.mistake("has no destination; give it route, redirect, directResponse or delegate")
	}
	weighted := slices.ContainsFunc(destinations, func(d value) bool { return weight(d) > 0 })

	var all Endpoints
	var settings Settings
	hosts, split := map[string]bool{}, shares{}
	for _, d := range destinations {
		if weighted && weight(d) == 0 {
			d.note(unused, "has no weight")
			continue
		}
		at := d.get("destination")
		host := serviceHost(at.get("host"))
		e, own, ok := c.destination(at, host, from.server)
		switch {
		case !ok:
			continue
		case len(hosts) == 0:
			all = e
		case len(all.Backends) > 0 && len(e.Backends) > 0:
			all.Backends = append(all.Backends, e.Backends...)
			r.route.get("route").remark(warning, "the destinations become the backends of one cluster, so they must share one etcd")
		case all.String() != e.String():
			d.note(dropped, "a cluster has one source of discovered backends, so only the first destination is used")
			continue
		}
		hosts[host] = true
		split.divide(float64(max(weight(d), 1)), e)
		settings.absorb(own, at)
	}
	if len(hosts) == 0 {
		return nil
	}
	slices.Sort(all.Backends)
	all.Backends = slices.Compact(all.Backends)
	all.shares = split
	key, forwarded := all.String(), c.selection.forwards(from, fmt.Sprint(hosts, all.PortName), all.port)
	if forwarded {
		key = fmt.Sprint("forwarded ", key, all.port)
	}
	t := c.targets[key]
	if t == nil {
		t = &target{Endpoints: all, hosts: map[string]bool{}, forwarded: forwarded}
		if t.name = safeName(cmp.Or(prefix[strings.LastIndex(prefix, "/")+1:], r.service.name)); !forwarded {
			t.name = c.uniqueName(t.name)
		}
		c.targets[key] = t
	}
	t.reportWeights(all, r.route.get("route"))
	maps.Copy(t.hosts, hosts)
	t.absorb(settings, r.route)
	return t
}

func weight(destination value) int { return destination.get("weight").number(1 << 30) }

// uniqueName numbers repeats with an underscore, which safeName never leaves in a name.
func (c *converter) uniqueName(text string) string {
	name := safeName(text)
	c.names[name]++
	if c.names[name] > 1 {
		return name + "_" + strconv.Itoa(c.names[name])
	}
	return name
}

var kubernetesService = regexp.MustCompile(`^([a-z0-9][a-z0-9-]*)\.([a-z0-9][a-z0-9-]*)\.svc\.`)

func (c *converter) destination(at value, host string, s *server) (e Endpoints, settings Settings, ok bool) {
	entry, parts := c.serviceEntry(host, s.gateway), kubernetesService.FindStringSubmatch(host)
	// A ServiceEntry that is not among the inputs is most likely beside the route.
	to := destinationHost{host, at.object.namespace}
	if entry != nil {
		to.namespace = entry.namespace
	} else if parts != nil {
		to.namespace = parts[2]
	}
	rules := c.destinationRules(to, s.gateway)
	subset, found := findSubset(rules, at.get("subset").text())
	if !found {
		at.note(dropped, "no DestinationRule that the gateway applies defines the subset %q, so this destination is left out", at.get("subset").text())
		return e, settings, false
	}
	var labels map[string]string
	if subset.exists() {
		labels = subset.get("labels").labels()
	}

	port := at.get("port", "number").port()
	filtered := false
	if entry != nil {
		e, port = c.entryEndpoints(entry, host, port, s.listener.port, labels)
		filtered = e.DNSName == ""
	} else if parts != nil {
		e, port = c.serviceEndpoints(at, parts[2], parts[1], port, s.listener.port)
	} else {
		port = cmp.Or(port, s.listener.port)
		e = resolved(host, port)
		at.remark(warning, "no ServiceEntry among the inputs describes %s, so kproxy dials it by that name", host)
	}
	if e.String() == "" {
		at.note(warning, "has no endpoint that kproxy can dial, so it is left out")
		return e, settings, false
	}
	if len(labels) > 0 && !filtered {
		subset.get("labels").remark(dropped, "kproxy uses all of %v, whatever their labels; give the subset a Service of its own", e)
	}
	e.port = cmp.Or(port, s.listener.port)
	return e, c.settingsFor(at, rules, subset, port, s), true
}

func findSubset(rules []*object, name string) (subset value, found bool) {
	if name == "" {
		return value{}, true
	}
	for _, o := range rules {
		for _, subset := range o.spec().get("subsets").items() {
			if subset.get("name").text() == name {
				o.used, o.live[subset.path] = true, true
				return subset, true
			}
		}
	}
	return value{}, false
}

// resolved returns the endpoints behind a name or IP address; a wildcard has none.
func resolved(host string, port int) Endpoints {
	if _, err := netip.ParseAddr(host); err == nil {
		return Endpoints{Backends: []string{net.JoinHostPort(host, strconv.Itoa(port))}}
	}
	if name, ok := hostname.Canonical(host); ok && name[0] != '_' {
		return Endpoints{DNSName: name, DNSPort: port}
	}
	return Endpoints{}
}

// pickPort finds the entry of ports that a destination means: the one it names, else the only one, else
// the one that the request came in on.
func pickPort(ports value, key string, named, incoming int) (entry value, number int) {
	ports.mark(settled)
	items := ports.items()
	if named == 0 && len(items) == 1 {
		return items[0], items[0].get(key).requiredPort()
	}
	number = cmp.Or(named, incoming)
	for _, item := range items {
		if item.get(key).requiredPort() == number {
			return item, number
		}
	}
	return value{}, number
}

func (c *converter) serviceEndpoints(at value, namespace, name string, named, incoming int) (Endpoints, int) {
	e := Endpoints{Service: namespace + "/" + name}
	service := c.byID[objectID("", "Service", namespace, name)]
	if service == nil {
		if e.Service == "default/kubernetes" {
			return e, 443
		}
		at.remark(warning, "Service %s is not among the inputs; if it has several ports and the apiserver's is not named https, set port_name", e.Service)
		return e, named
	}
	service.used = true
	entry, number := pickPort(service.spec().get("ports"), "port", named, incoming)
	if external := service.spec().get("externalName").text(); external != "" {
		return resolved(external, number), number
	}
	if !entry.exists() {
		return Endpoints{}, number
	}
	e.PortName = strings.TrimSpace(entry.get("name").text())
	return e, number
}

func (c *converter) entryEndpoints(o *object, host string, named, incoming int, labels map[string]string) (e Endpoints, port int) {
	o.used = true
	spec := o.spec()
	entry, port := pickPort(spec.get("ports"), "number", named, incoming)
	if !entry.exists() {
		return e, port
	}
	targetPort := cmp.Or(entry.get("targetPort").port(), port)
	resolution := cmp.Or(spec.get("resolution").text(), "NONE")
	spec.get("location").mark(settled)

	workloads := spec.get("endpoints").items()
	selector := spec.get("workloadSelector")
	if selector.exists() {
		selector.remark(warning, "only the WorkloadEntries among the inputs become backends; for pods, route to a Service")
		wanted := selector.get("labels").labels()
		for _, w := range c.all("WorkloadEntry") {
			if w.namespace == o.namespace && hasLabels(workloadLabels(w.spec()), wanted) {
				w.used = true
				workloads = append(workloads, w.spec())
			}
		}
	}
	if len(workloads) == 0 && !selector.exists() && resolution != "STATIC" {
		return resolved(host, targetPort), port
	}
	e.shares = shares{}
	for _, w := range workloads {
		w.get("weight").mark(settled)
		w.get("ports").mark(settled)
		own := cmp.Or(w.get("ports", entry.get("name").text()).port(), targetPort)
		address, err := hostname.Backend(net.JoinHostPort(w.get("address").text(), strconv.Itoa(own)))
		if err != nil {
			w.note(warning, "left out: %v", err)
		} else if hasLabels(workloadLabels(w), labels) {
			e.Backends = append(e.Backends, address)
			e.shares[address] += float64(max(w.get("weight").number(math.MaxInt32), 1))
		}
	}
	return e, port
}

// workloadLabels takes an endpoint of a ServiceEntry, or the spec of a WorkloadEntry, whose own labels count too.
func workloadLabels(w value) map[string]string {
	labels := w.get("labels").labels()
	if w.object.kind == "WorkloadEntry" {
		maps.Copy(labels, w.object.root.get("metadata", "labels").labels())
	}
	return labels
}
