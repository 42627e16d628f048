package proxy_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/kproxy/kproxy/internal/testing/proxytest"
	"github.com/kproxy/kproxy/proxy"
)

const (
	jobs    = "/apis/batch/v1/namespaces/default/jobs"
	widgets = "/apis/example.com/v1/namespaces/default/widgets"

	noGroup    = "404 page not found\n"
	noResource = `{"kind":"Status","message":"the server could not find the requested resource","reason":"NotFound","details":{},"code":404}`
	noObject   = `{"kind":"Status","message":"jobs.batch \"x\" not found","reason":"NotFound","details":{"name":"x"},"code":404}`
)

func serve(b *proxytest.Backend, apis ...string) {
	b.EditFacts(func(f *proxytest.Facts) { f.APIs = append([]string{"v1/pods"}, apis...) })
}

// startSkewed starts two backends, of which only the second serves jobs.
func startSkewed(r *rig) (old, upgraded *proxytest.Backend) {
	old, upgraded = r.Scripted(), r.Scripted()
	serve(old, "example.com/v1/widgets")
	serve(upgraded, "example.com/v1/widgets", "batch/v1/jobs")
	r.Start()
	return old, upgraded
}

func metricsText(r *rig) string {
	page := httptest.NewRecorder()
	r.Server.Inspect().Metrics().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return page.Body.String()
}

func TestRequestGoesWhereItsAPIIsServed(t *testing.T) {
	for _, policy := range []string{"sticky", "least_request", "round_robin"} {
		runCase(t, policy, func(r *rig) {
			r.Cluster().Balancer.Policy = policy
			old, upgraded := startSkewed(r)
			for range 2 {
				client := r.Client()
				roundTrip(r, client)
				client.Post(jobs, "job")
				for _, target := range []string{jobs + "/x", jobs + "?watch=1", "/apis", "/apis/batch/v1", "/openapi/v3/apis/batch/v1"} {
					client.Get(target)
				}
				r.Sleep(time.Second)
				equal(r, "requests at the backend that serves them", arrivals(r)[upgraded], 6)
			}
			equal(r, "what the status says that it lacks", fmt.Sprint(old.Status().Lacks, upgraded.Status().Lacks), "[batch/v1] []")
			contains(r, "metrics", metricsText(r), `kproxy_rerouted_requests_total{cluster="main",reason="api_unlisted"} 10`)
		})
	}
}

func TestAPIOfAnAbsentBackendIsRefusedButNeverNotFound(t *testing.T) {
	run(t, func(r *rig) {
		old, upgraded := startSkewed(r)
		client := r.Client()
		roundTrip(r, client)
		upgraded.Kill()
		upgraded.WantState("dead")
		for _, wait := range []time.Duration{0, 58 * time.Minute} {
			r.Sleep(wait)
			r.Within(2*time.Second, func() { client.Get(jobs+"/x").WantRefusal(503, "only "+upgraded.Address+" serves batch/v1/jobs") })
			client.Get(jobs+"?watch=1").WantRefusal(429, "batch/v1/jobs")
		}
		r.WantNoRequest()
		equal(r, "GOAWAYs", len(client.GoAways()), 0)
		r.Sleep(3 * time.Minute)
		get := client.Get(jobs + "/x")
		old.WantRequest().Respond(404, noGroup)
		get.WantStatus(404).WantBody(noGroup)
	})
}

func TestAPIIsForgottenOnceNobodyCanServeIt(t *testing.T) {
	for name, c := range map[string]struct {
		target string
		forget func(r *rig, old, upgraded *proxytest.Backend)
	}{
		"its backend restarts without it": {jobs, func(_ *rig, _, upgraded *proxytest.Backend) {
			serve(upgraded)
			upgraded.Restore()
			upgraded.WantState("healthy")
			upgraded.Kill()
		}},
		"its backend is no longer listed": {jobs, func(r *rig, _, _ *proxytest.Backend) {
			r.Cluster().Backends = r.Cluster().Backends[:1]
			r.Reload()
		}},
		"a live backend drops it": {widgets, func(r *rig, old, _ *proxytest.Backend) {
			serve(old)
			r.Sleep(11 * time.Second)
		}},
		"its extension server fails, and then it is deleted": {widgets, func(r *rig, old, _ *proxytest.Backend) {
			serve(old, "example.com/v1/?")
			r.Sleep(11 * time.Second)
			serve(old)
			r.Sleep(11 * time.Second)
		}},
		"a live backend has only just dropped it": {widgets, func(_ *rig, old, _ *proxytest.Backend) { serve(old) }},
	} {
		runCase(t, name, func(r *rig) {
			old, upgraded := startSkewed(r)
			upgraded.Kill()
			upgraded.WantState("dead")
			c.forget(r, old, upgraded)
			r.Sleep(time.Second)
			get := r.Client().Get(c.target)
			old.WantRequest().Respond(404, noGroup)
			get.WantStatus(404)
		})
	}
}

func TestUnreachableExtensionServerIsNoSkew(t *testing.T) {
	run(t, func(r *rig) {
		a, b := r.Scripted(), r.Scripted()
		serve(a, "metrics.k8s.io/v1/pods")
		serve(b, "metrics.k8s.io/v1/?")
		r.Start()
		r.Sleep(time.Second)
		equal(r, "what it lacks", len(b.Status().Lacks), 0)
	})
}

func TestSuccessorRemembersWhatAnAbsentBackendServed(t *testing.T) {
	run(t, func(r *rig) {
		_, upgraded := startSkewed(r)
		upgraded.Kill()
		upgraded.WantState("dead")
		memories := r.Server.Inspect().Memories()
		r.Must(r.Server.Shutdown(r.Context()))
		r.Start()
		r.Server.Inspect().Remember(memories[0])
		r.Sleep(time.Second)
		r.Client().Get(jobs).WantRefusal(503, "batch/v1/jobs")
	})
}

func TestAfterARestartNoObjectIsMissingThatAnAbsentBackendMayServe(t *testing.T) {
	for name, fault := range map[string]func(*proxytest.Host){"killed": (*proxytest.Host).Kill, "black hole": (*proxytest.Host).BlackHole} {
		runCase(t, name, func(r *rig) {
			old, upgraded := startSkewed(r)
			r.Must(r.Server.Shutdown(r.Context()))
			fault(upgraded.Host)
			r.Start()
			r.Sleep(10 * time.Second)
			client := r.Client()
			wantPassedOn := func(target, body string) {
				get := client.Get(target)
				old.WantRequest().Respond(404, body)
				get.WantStatus(404)
			}
			get := client.Get(jobs + "/x")
			old.WantRequest().Respond(404, noGroup)
			get.WantRefusal(503, upgraded.Address).WantHeader("retry-after", "1")

			wantPassedOn(pods+"/x", noObject)
			wantPassedOn(pods+"/x", noResource)
			wantPassedOn(jobs, noGroup)
			wantPassedOn("/apis/batch/v1", noGroup)
			wantPassedOn("/apis/example.org/v1/things/x", noGroup)
			r.Sleep(2 * time.Minute)
			wantPassedOn(jobs+"/x", noGroup)
		})
	}
}

func TestWithoutDiscoveryANotServedAnswerIsTriedElsewhere(t *testing.T) {
	protobuf := "k8s\x00\x1a\x30the server could not find the requested resource\x22\x08NotFound"
	for name, body := range map[string]string{"group": noGroup, "resource": noResource, "protobuf": protobuf} {
		runCase(t, name, func(r *rig) {
			r.Cluster().Identity = noIdentity
			r.StartScripted(2)
			client := r.Client()
			post := client.Post(jobs, "job")
			old := r.WantRequest().Respond(404, body).Backend
			r.Other(old).WantRequest().WantBody("job").Respond(201, "made")
			post.WantStatus(201)

			// What a backend has been seen to serve is remembered as if it had been listed.
			r.Other(old).Kill()
			r.Other(old).WantState("dead")
			get := client.Get(jobs + "/x")
			old.WantRequest().Respond(404, body)
			get.WantRefusal(503, "serves batch/v1/jobs")
		})
	}
}

func TestHonestNotFoundReachesTheClient(t *testing.T) {
	for name, c := range map[string]struct {
		target, body string
		headers      []string
		asked        int
	}{
		"a missing object":       {jobs + "/x", noObject, nil, 1},
		"nobody serves it":       {jobs, noGroup, nil, 2},
		"a pod's":                {pods + "/web/proxy/x", noGroup, nil, 1},
		"a Go extension's":       {widgets, noGroup, []string{"date", "today", "x-content-type-options", "nosniff"}, 1},
		"a Kubernetes extension": {widgets, noResource, []string{"audit-id", "1", "audit-id", "1"}, 1},
	} {
		runCase(t, name, func(r *rig) {
			r.StartScripted(2)
			post := r.Client().Post(c.target, "thing")
			for range c.asked {
				r.WantRequest().Respond(404, c.body, c.headers...)
			}
			post.WantStatus(404).WantBody(c.body)
			r.WantNoRequest()
		})
	}
}

func TestNotFoundStandsIfTheOtherBackendFailsMeanwhile(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(2)
		get := r.Client().Get(jobs)
		first := r.WantRequest().Respond(404, noGroup).Backend
		r.Other(first).WantRequest().Backend.Kill()
		first.WantRequest().Respond(404, noGroup)
		get.WantStatus(404)
	})
}

func TestResumedWatchTriesTheOtherBackends(t *testing.T) {
	for _, status := range []int{400, 404, 406} {
		runCase(t, fmt.Sprint(status), func(r *rig) {
			r.StartScripted(3)
			watch, feed := openWatch(r, r.Client())
			feed.Backend.Kill()
			refuser := r.WantRequest().Respond(status, "").Backend
			next := r.WantRequest()
			equal(r, "it is asked twice", next.Backend == refuser, false)
			next.BeginWatch().Send(event(11))
			watch.WantData(event(11))
		})
	}
}

func TestOnlyTheApiserversOwnShutdownRefusalIsRetried(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(2)
		client := r.Client()
		post := client.Post(widgets, "widget")
		r.WantRequest().Respond(503, shuttingDown503, "retry-after", "1")
		r.WantRequest().Respond(503, shuttingDown503, "retry-after", "1", "x-kubernetes-pf-flowschema-uid", "passed")
		post.WantStatus(503).WantHeader("retry-after", "1").WantBody(shuttingDown503)
		r.WantNoRequest()
	})
}

func TestOnlyTheApiserversOwn401CountsAgainstTheCaller(t *testing.T) {
	run(t, func(r *rig) {
		r.StartScripted(1)
		client := r.Client()
		roundTrip(r, client)
		proven := roundTrip(r, client).Peer
		for _, target := range []string{pods + "/web/proxy/", widgets} {
			get := client.Get(target)
			r.WantRequest().Respond(401, "who are you", "x-kubernetes-pf-flowschema-uid", "passed")
			get.WantStatus(401).WantBody("who are you")
			equal(r, "the token's connection", roundTrip(r, client).Peer, proven)
		}
		equal(r, "GOAWAYs", len(client.GoAways()), 0)

		client.Get(pods + "/web/proxy/")
		seen := r.WantRequest()
		seen.Peer.GoAway(seen.ID)
		seen.Respond(401, "")
		client.WantGoAway(http2.ErrCodeNo)
	})
}

func TestPoliciesLearnTheClustersNames(t *testing.T) {
	run(t, func(r *rig) {
		r.Cluster().Policies = []proxy.Policy{{Name: "typo", Match: proxy.Match{Resources: []string{"jorbs"}}, Refuse: true}}
		startSkewed(r)
		contains(r, "warnings", fmt.Sprint(r.Status().Clusters[0].PolicyWarnings), "jorbs")
		r.Cluster().Policies[0].Match.Resources = []string{"wodgets"}
		r.Reload()
		contains(r, "warnings after a reload", fmt.Sprint(r.Status().Clusters[0].PolicyWarnings), "wodgets")
	})
}
