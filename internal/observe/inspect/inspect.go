// Package inspect is what the admin API, the metrics and the commands see of a running proxy.
// The JSON names are part of the admin API. Package proxy exports Status and its parts as aliases, so their Go
// names are public too.
package inspect

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/kproxy/kproxy/internal/kube"
	"github.com/kproxy/kproxy/internal/observe/reason"
)

// Server is a running proxy, as its operator sees it. All methods are safe for concurrent use.
type Server interface {
	// Ready returns nil, or why the proxy should get no traffic. With a cluster's name,
	// that cluster must also have a backend that answers.
	Ready(cluster string) error
	// Serving is Ready for a check that chooses among replicas. It also fails once this one has been unable to serve for
	// a moment while a peer serves. With alone, it fails whenever this one is unable.
	Serving(alone bool) error
	// Replicas returns the way to the other replicas.
	Replicas() Replicas
	// Status names no user, except within the quotes of a reload error or a discovery problem.
	Status() Status
	// EachStream visits the open streams until visit returns false. A token user has a name only
	// once a review has given it; visiting starts those reviews.
	EachStream(visit func(Stream) bool)
	// EndStream ends a stream as cleanly as its kind allows.
	EndStream(id uint64) error
	// SetDrained drains or undrains a backend, given by its name, or its address in any accepted spelling.
	// An empty cluster means every cluster that has the backend.
	SetDrained(cluster, backend string, drained, force bool) error
	// Memories returns what a successor needs to know beyond the configuration, and Remember takes it in.
	Memories() []Memory
	Remember(Memory)
	// Top returns who has loaded the apiservers lately. Counting starts at the first call,
	// and stops a while after the last.
	Top() Top
	// Metrics serves the Prometheus exposition.
	Metrics() http.Handler
	// ReloadFailed records a configuration that never reached Reload, because it could not be read.
	ReloadFailed(err error)
	// BeginShutdown makes Ready fail from now on.
	BeginShutdown()

	// Throttle puts one in force on all replicas, in place of any for the same caller. One that has ended lifts that.
	Throttle(Throttle) error
	Throttles() []Throttle
	// EndStreams is EndStream for many, a few at a time. It returns how many there still were.
	EndStreams(ctx context.Context, ids map[uint64]bool) int

	Succession
}

// Memory is what a process has learnt about one cluster. Different versions of kproxy exchange it at an upgrade.
type Memory struct {
	Cluster string `json:"cluster"`
	// Drains are the addresses that a command has drained.
	Drains []string `json:"drains,omitempty"`
	// Discovered is the last usable answer from Source. It keeps a successor with the same source from depending
	// on seeds that may be long gone, and stands until that one's discovery answers.
	Source     string   `json:"source,omitempty"`
	Discovered []string `json:"discovered,omitempty"`
	// ID is the cluster that the backends stand for.
	ID       string          `json:"id,omitempty"`
	Backends []BackendMemory `json:"backends,omitempty"`
}

// BackendMemory is what a process has learnt about one backend, which may be away during the upgrade.
type BackendMemory struct {
	Address   string `json:"address"`
	ClusterID string `json:"cluster_id,omitempty"`
	// Serves are the APIs that it served when it was last Alive, and another backend may not.
	Serves []kube.API `json:"serves,omitempty"`
	Alive  time.Time  `json:"alive"`
}

// Errors that callers of Server tell apart.
var (
	ErrNotFound    = errors.New("not found")
	ErrLastHealthy = errors.New("it is the last healthy backend")
)

// Status is the proxy at one moment.
type Status struct {
	Version  string    `json:"version"`
	Started  time.Time `json:"started"`
	Ready    bool      `json:"ready"`
	NotReady string    `json:"not_ready,omitempty"`
	// Name is the host's.
	Name string `json:"name"`
	// Unable says why it cannot serve some cluster, and NotServing why /servez fails.
	Unable     string    `json:"unable,omitempty"`
	NotServing string    `json:"not_serving,omitempty"`
	Replicas   []Replica `json:"replicas,omitempty"`
	// Throttles counts those in force.
	Throttles int `json:"throttles,omitempty"`
	// Retired are the processes that upgrades have replaced. What they still hold is counted in the rest of the status.
	Retired []Retired `json:"retired,omitempty"`
	// FailedUpgrade is the latest, if this process has had one.
	FailedUpgrade *FailedUpgrade `json:"failed_upgrade,omitempty"`
	// ReplicaDiscovery is set if the replicas are discovered.
	ReplicaDiscovery *Discovery `json:"replica_discovery,omitempty"`

	Config       ConfigStatus  `json:"config"`
	Budget       Budget        `json:"budget"`
	Listeners    []Listener    `json:"listeners"`
	Clusters     []Cluster     `json:"clusters"`
	Forwards     []Forward     `json:"forwards,omitempty"`
	Certificates []Certificate `json:"certificates"`
	// Requests and WatchEvents count from the start.
	Requests    uint64 `json:"requests"`
	WatchEvents uint64 `json:"watch_events"`
}

// ConfigStatus is the configuration in force and the fate of the latest reload.
type ConfigStatus struct {
	Hash        string    `json:"hash"`
	Loaded      time.Time `json:"loaded"`
	ReloadError string    `json:"reload_error,omitempty"`
}

// Budget is the use of limits.buffer_memory, in bytes.
type Budget struct {
	Used  int64 `json:"used"`
	Limit int64 `json:"limit"`
}

// Listener is one address that clients connect to.
type Listener struct {
	Address     string `json:"address"`
	Connections int    `json:"connections"`
}

// Forward is one route for plain TCP.
type Forward struct {
	Name     string           `json:"name"`
	Backends []ForwardBackend `json:"backends"`
	// Refused counts the connections that were not allowed, or found no backend.
	Refused uint64 `json:"refused"`
}

// ForwardBackend is one server behind a Forward.
type ForwardBackend struct {
	Address string `json:"address"`
	// Problem is set while it does not take connections.
	Problem     string `json:"problem,omitempty"`
	Connections int    `json:"connections"`
}

// Cluster is one set of apiservers.
type Cluster struct {
	Name string `json:"name"`
	// ID is the UID of its namespace kube-system, if kproxy may read that.
	ID string `json:"id,omitempty"`
	// FailOpen means that no backend is healthy, so requests go to the least bad.
	FailOpen  bool       `json:"fail_open"`
	Backends  []Backend  `json:"backends"`
	Discovery *Discovery `json:"discovery,omitempty"`
	Policies  []Policy   `json:"policies,omitempty"`
	// PolicyWarnings name the policies that cannot do what they seem to.
	PolicyWarnings []string `json:"policy_warnings,omitempty"`
	// Blind names faults that kproxy cannot find under the present settings.
	Blind string `json:"blind,omitempty"`
	// BackendNames has the address of each name in the configuration, even of a backend that discovery does not list at present.
	BackendNames map[string]string `json:"backend_names,omitempty"`
	// PrefersLocal is balancer.prefer_local.
	PrefersLocal bool `json:"prefers_local,omitempty"`
	// AbsentDrains are drained by command and not listed at present. They stay drained if they return.
	AbsentDrains []string `json:"absent_drains,omitempty"`
	// Transitions are the latest state changes, oldest first.
	Transitions []Transition `json:"transitions"`
}

// Backend is one apiserver.
type Backend struct {
	// Address is host:port.
	Address string   `json:"address"`
	Name    string   `json:"name,omitempty"`
	Labels  []string `json:"labels,omitempty"`
	Weight  int      `json:"weight,omitempty"`
	// Local means that it runs on this host, and is preferred as a home for that.
	Local bool `json:"local,omitempty"`
	// State is healthy, unready, suspect, dead or drained.
	State    string        `json:"state"`
	Reason   reason.Reason `json:"reason"`
	Evidence string        `json:"evidence,omitempty"`
	Since    time.Time     `json:"since"`
	// Warning names a misconfiguration that does not stop traffic, such as a probe that gets 401.
	Warning string `json:"warning,omitempty"`
	// Note names a test that has had no answer yet.
	Note string `json:"note,omitempty"`
	// Certificates says whether it takes certificate users: verified, unverified or refused. It is empty without an identity section.
	Certificates string `json:"certificates,omitempty"`
	// ClusterID is the Cluster.ID that it last reported.
	ClusterID string `json:"cluster_id,omitempty"`
	// Lacks are the APIs that another backend serves and this one does not, as group/version/resource.
	Lacks []string `json:"lacks,omitempty"`
	// Behind are the resources in which it has fallen behind a peer, or has only just caught up. LagSeconds is the longest
	// that it has been behind with any.
	Behind     []string `json:"behind,omitempty"`
	LagSeconds float64  `json:"lag_seconds,omitempty"`
	// Avoided is why new requests go to other backends although it may be healthy.
	Avoided reason.Reason `json:"avoided,omitempty"`
	// Answers count from when it was listed, and RecentAnswers cover the last 10 to 20 seconds.
	Answers       Answers `json:"answers"`
	RecentAnswers Answers `json:"recent_answers"`
	// Removed means that the backend is no longer listed and goes once its streams have.
	Removed bool `json:"removed,omitempty"`
	// DrainedByCommand means that the drain is not in the configuration.
	DrainedByCommand bool    `json:"drained_by_command,omitempty"`
	RoundTripSeconds float64 `json:"round_trip_seconds"`
	Connections      int     `json:"connections"`
	Streams          Streams `json:"streams"`
}

// Answers sums a backend's responses to clients' requests that are not long-running.
type Answers struct {
	Total uint64 `json:"total"`
	// Errors are those with a status of 500 or more.
	Errors uint64 `json:"errors"`
	// Seconds is the time until their heads came.
	Seconds float64 `json:"seconds"`
}

// Streams counts open streams by kind.
type Streams struct {
	Requests int `json:"requests"`
	Watches  int `json:"watches"`
	// LongRunning are logs and other open-ended responses that are not watches.
	LongRunning int `json:"long_running"`
	Tunnels     int `json:"tunnels"`
}

// Plus returns the sums.
func (s Streams) Plus(o Streams) Streams {
	return Streams{s.Requests + o.Requests, s.Watches + o.Watches, s.LongRunning + o.LongRunning, s.Tunnels + o.Tunnels}
}

// Transition is one change of a backend's state, with what left the backend before the next one.
type Transition struct {
	Time     time.Time     `json:"time"`
	Backend  string        `json:"backend"`
	From     string        `json:"from"`
	To       string        `json:"to"`
	Reason   reason.Reason `json:"reason"`
	Evidence string        `json:"evidence,omitempty"`

	WatchesMoved   int `json:"watches_moved"`
	WatchesEnded   int `json:"watches_ended"`
	RequestsResent int `json:"requests_resent"`
}

// Discovery is the state of a cluster's backend source.
type Discovery struct {
	Source     string    `json:"source"`
	LastAnswer time.Time `json:"last_answer,omitzero"`
	// Problem is set while the last known backends stand in for a failed or empty answer.
	Problem string `json:"problem,omitempty"`
}

// Policy counts what one policy has done. In a dry run, Limited and Refused count what it would have.
type Policy struct {
	Name     string `json:"name"`
	DryRun   bool   `json:"dry_run,omitempty"`
	Matched  uint64 `json:"matched"`
	Limited  uint64 `json:"limited"`
	Refused  uint64 `json:"refused"`
	InFlight int    `json:"in_flight"`
	// SharedAmong is how many replicas divide its limits at present, if they are shared.
	SharedAmong int `json:"shared_among,omitempty"`
	Watches     int `json:"watches"`
}

// Certificate is a loaded certificate file; for a bundle, the member that expires last.
type Certificate struct {
	File     string    `json:"file"`
	Subject  string    `json:"subject"`
	NotAfter time.Time `json:"not_after"`
	// Problem says why the file's present content is not in use.
	Problem string `json:"problem,omitempty"`
}
