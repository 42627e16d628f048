package istio

import (
	"regexp"
	"slices"
	"strings"

	"github.com/kproxy/kproxy/internal/app/document"
)

// account reports whatever of o the conversion has not dealt with.
func (c *converter) account(o *object) {
	if o.replaced || o.marks[""] == settled {
		return
	}
	switch {
	case o.group == "gateway.networking.k8s.io":
		o.root.note(dropped, "the Gateway API is not converted; write its routes and rules by hand")
	case !o.isIstio() && o.used:
	case !o.isIstio():
		o.root.note(unused, "not an Istio object")
	case o.used:
		c.accountUsed(o)
	case o.ignoredBecause != "":
		o.root.note(unused, "%s", o.ignoredBecause)
	case slices.Contains([]string{"VirtualService", "DestinationRule", "ServiceEntry", "WorkloadEntry", "WorkloadGroup"}, o.kind):
		o.root.note(unused, "no converted route uses it")
	case o.kind == "Sidecar", o.kind == "ProxyConfig":
		o.root.note(unnecessary, "configures Istio's own proxies")
	case o.kind == "PeerAuthentication":
		o.root.note(warning, "kproxy is no member of the mesh; an apiserver behind a sidecar must accept plain TLS from it")
	case o.kind == "Telemetry":
		o.root.note(warning, "not converted; see access_log and telemetry")
	default:
		if gateways, unsure := c.reached(o); len(gateways) == 0 && !unsure {
			o.root.note(unused, "selects other pods than the gateway's")
		} else if o.kind == "EnvoyFilter" {
			accountFilter(o)
		} else {
			o.root.note(dropped, "kproxy has no equivalent; the apiserver authenticates and authorises each request itself")
		}
	}
}

func (c *converter) accountUsed(o *object) {
	if g := c.gateways[o.namespace+"/"+o.name]; o.kind == "Gateway" {
		for _, s := range g.servers {
			if s.redirects {
				s.at.note(unnecessary, "only redirects to HTTPS, which is of no use to Kubernetes clients; it gets no listener")
			} else if !s.used {
				s.at.note(unused, "no converted route is bound to it")
			}
		}
	}
	o.spec().get("exportTo").mark(settled)
	if o.kind == "DestinationRule" {
		o.spec().get("workloadSelector").note(warning, "the rule is taken to apply to the gateway's pods")
	}
	sweep(o.spec())
	c.report.add(converted, "%v", o.root)
}

// optionalItem matches the items that matter only if a converted route leads to them.
var optionalItem = regexp.MustCompile(`^spec\.(http|tls|tcp|subsets)\[\d+\]$|\.portLevelSettings\[\d+\]$`)

func sweep(v value) {
	switch m := v.object.marks[v.path]; {
	case !v.exists() || m == settled:
	case optionalItem.MatchString(v.path) && !v.object.live[v.path]:
		if v.object.kind == "DestinationRule" {
			v.note(unused, "no converted route uses it")
		}
	case m != opened && explain(v):
	case v.node.Kind == document.Map:
		for _, field := range v.fields {
			sweep(field)
		}
	case v.node.Kind == document.List:
		for _, item := range v.items() {
			sweep(item)
		}
	}
}

// leftover explains fields that have no counterpart. An empty reason means to look at the children.
type leftover struct {
	fields  *regexp.Regexp
	section section
	reason  string
}

// ending matches "Kind:path" for paths that end in one of the given patterns.
func ending(kind, patterns string) *regexp.Regexp {
	return regexp.MustCompile(`^(` + kind + `):.*\.(` + patterns + `)$`)
}

var leftovers = []leftover{
	{ending("Gateway", `tls\.(minProtocolVersion|maxProtocolVersion|cipherSuites|ecdhCurves|alpnProtocols)`), warning,
		"kproxy takes TLS 1.2 and 1.3 with Go's ciphers, and offers HTTP/2 and HTTP/1.1"},
	{ending("Gateway", `caCertificates|caCertCredentialName`), warning,
		"kproxy makes the subject of a client certificate the user, so it must trust only the CA that the apiserver trusts; use this one for client_ca_file only if it is that CA"},
	{ending("Gateway", `tls\.(subjectAltNames|verifyCertificateSpki|verifyCertificateHash|caCrl)`), dropped,
		"kproxy accepts every valid certificate of the client CA; limit users with RBAC, or with a policy that refuses"},
	{ending("Gateway", `tls\.(credentialNames|tlsCertificates)\[\d+\]`), warning, "kproxy serves one certificate for a host, the first"},
	{ending("Gateway", `tls\.(credentialName|serverCertificate|privateKey)`), unused, "this server does not use it"},
	{ending("Gateway", `port\.targetPort|defaultEndpoint`), unused, "has no effect on a gateway"},

	{ending("VirtualService", `timeout`), unnecessary, "a timeout would cut watches and exec sessions; the apiserver limits other requests itself"},
	{ending("VirtualService", `retries`), unnecessary, "kproxy retries whatever is safe to send again, and nothing else"},
	{ending("VirtualService", `rewrite\.authority`), unnecessary, "the apiserver does not route by Host"},
	{ending("VirtualService", `mirror|mirrors|mirrorPercent|mirrorPercentage`), warning, "kproxy does not mirror requests"},
	{ending("VirtualService", `corsPolicy`), warning, "kproxy adds no CORS headers; use the apiserver's --cors-allowed-origins"},
	{ending("VirtualService", `fault|headers|headers\.request|headers\.request\.(set|add|remove)`), 0, ""},
	{ending("VirtualService", `fault\.delay`), warning, "kproxy injects no delays"},
	{ending("VirtualService", `fault\.abort`), dropped, "keeps requests from the apiserver; to go on doing so, write a policy with refuse: true"},
	{ending("VirtualService", `headers\.response`), warning, "kproxy does not change response headers"},
	{ending("VirtualService", `route|route\[\d+\]|rewrite|redirect|directResponse`), unused, "the route is never reached"},

	{ending("DestinationRule", `trafficPolicy\.(loadBalancer|connectionPool|tls)|\w+\[\d+\]\.(loadBalancer|connectionPool|tls)|spec\.trafficPolicy`), unused,
		"other settings override it for every converted route"},
	{ending("DestinationRule", `subsets|portLevelSettings`), 0, ""},
	{ending("DestinationRule", `outlierDetection`), unnecessary, "kproxy replaces it without a setting: a read that gets a 5xx or no answer is tried on a peer, and an apiserver that fails where its peers succeed loses its share; probes and PINGs find a dead one"},
	{ending("DestinationRule", `idleTimeout|maxConnectionDuration|maxRequestsPerConnection`), unnecessary,
		"kproxy retires idle connections by itself, and never ends a stream for being quiet or old"},
	{ending("DestinationRule", `h2UpgradePolicy|useClientProtocol|maxConcurrentStreams`), unnecessary,
		"kproxy uses HTTP/2 within the apiserver's stream limit, and HTTP/1.1 for upgrades"},
	{ending("DestinationRule", `maxRetries|retryBudget`), unnecessary, "kproxy bounds and paces its retries"},
	{ending("DestinationRule", `maxConnections|http1MaxPendingRequests|http2MaxRequests`), warning,
		"the pool grows with demand; to limit load, write a policy with in_flight or watches"},
	{ending("DestinationRule", `warmup|warmupDurationSecs`), unnecessary, "kproxy ramps a recovered backend up by itself"},
	{ending("DestinationRule", `localityLbSetting|zoneAwareLbSetting|backendUtilization`), warning, "kproxy balances over all healthy backends; a policy can prefer some by label"},
	{ending("DestinationRule", `tls\.(clientCertificate|privateKey)`), unused, "only mode MUTUAL uses it"},
	{ending("DestinationRule", `tunnel|proxyProtocol`), warning, "kproxy dials apiservers directly, with nothing before TLS"},
	{ending("DestinationRule", `tls\.caCrl`), dropped, "kproxy reads no revocation lists"},

	{ending("ServiceEntry", `addresses`), unnecessary, "these virtual addresses exist only inside the mesh"},
	{ending("ServiceEntry", `subjectAltNames`), warning, "kproxy verifies one name; set tls.server_name"},
	{ending("ServiceEntry|WorkloadEntry", `locality|network|serviceAccount`), warning, "kproxy dials each backend directly, and this is not carried over"},
}

// explain reports a field that was not read, or returns false to have its children reported.
func explain(v value) bool {
	if strings.Contains(v.path, ".headers.request.") && !headerOperation.MatchString(v.path) {
		explainHeader(v)
		return true
	}
	for _, l := range leftovers {
		if l.fields.MatchString(v.object.kind + ":." + v.path) {
			if l.reason != "" {
				v.note(l.section, "%s", l.reason)
			}
			return l.reason != ""
		}
	}
	v.note(dropped, "kproxy does not know this field; check its spelling and what it does")
	return true
}

var (
	headerOperation = regexp.MustCompile(`\.headers\.request\.(set|add|remove)$`)
	headerName      = regexp.MustCompile(`\.headers\.request\.(?:set|add)\.(.*)$`)
	identityHeader  = regexp.MustCompile(`^x-remote-(user|group|uid|extra-.*)$`)
	informingHeader = regexp.MustCompile(`^(x-request-id|x-real-ip|x-forwarded-(for|proto|host|port)|x-envoy-.*|x-b3-.*|traceparent|tracestate)$`)
)

// explainHeader never shows a header's value, which may be a credential. The apiserver can be told to
// take any header for an identity, so only well-known ones count as harmless.
func explainHeader(v value) {
	name, removed := v.node.Text, true
	if parts := headerName.FindStringSubmatch(v.path); parts != nil {
		name, removed = parts[1], false
	} else if !strings.Contains(v.path, ".request.remove[") {
		name = "rule"
	}
	switch name = strings.ToLower(name); {
	case removed && identityHeader.MatchString(name):
		v.note(unnecessary, "kproxy always removes %s from what clients send", name)
	case informingHeader.MatchString(name):
		v.note(warning, "kproxy does not apply this change to %s; it sets X-Forwarded-For by itself", name)
	default:
		v.note(dropped, "kproxy cannot change the request header %s; users are passed on by identity, and limited by policies and RBAC", name)
	}
}
