GOLANGCI_LINT_VERSION := v2.15.0

# The same folder as Go's os.UserCacheDir, in which the end-to-end tests keep their control plane.
ifeq ($(shell uname -s),Darwin)
CACHE := $(HOME)/Library/Caches/kproxy
else
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kproxy
endif
GOLANGCI_LINT := $(CACHE)/tools/golangci-lint

# The race detector needs a C compiler. Nothing else does.
RACE := $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
# The longest suites start first, so that none runs alone at the end.
E2E ?= ./watches ./trust ./packaging ./...

# A build flag, since Go itself records no version with -buildvcs=false.
STAMP := -X github.com/kproxy/kproxy/internal/support/version.release

.PHONY: help build install image test test-unit test-e2e test-older test-cluster cluster-down control-plane
.PHONY: lint vet vulncheck demo soak chaos fuzz planted-bugs dist
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/kproxy
	version=$$(deploy/package/version.sh) && CGO_ENABLED=0 go build -ldflags "$(STAMP)=$$version" -o bin/kproxy ./cmd/kproxy

install: ## Build kproxy into Go's bin folder
	version=$$(deploy/package/version.sh) && CGO_ENABLED=0 go install -ldflags "$(STAMP)=$$version" ./cmd/kproxy

# The tag is the one that the chart of "make dist" asks for.
image: ## Build the image and tag it with its version; IMAGE=registry.example.com/kproxy names it
	version=$$(deploy/package/version.sh) && \
		$(or $(DOCKER),docker) build --build-arg "VERSION=$$version" --tag "$(or $(IMAGE),kproxy):$$(echo "$$version" | tr + _)" $(IMAGEFLAGS) .

demo: ## Show watches outliving a frozen apiserver, evening out again, and leaving a stuck cache
	@e2e/demo/start "$(CACHE)"

test: test-unit test-e2e ## Run the unit tests and the end-to-end tests

test-unit: ## Run the unit tests
	go test $(RACE) $(TESTFLAGS) ./...
	@# The race detector leaves time for few seeds and adds allocations, so these run without it.
	CGO_ENABLED=0 go test ./internal/testing/simulation ./proxy -run 'TestChaos|TestWatchesArePrefixesOfTheTruth|TestHotPaths'

# Two packages at a time, since each runs a control plane but mostly waits. Go's test cache cannot see that kproxy has changed.
test-e2e: build control-plane ## Run the end-to-end tests; narrow them with E2E=./watches TESTFLAGS='-v -run Quiet'
	KPROXY_BIN="$${KPROXY_BIN:-$(CURDIR)/bin/kproxy}" CGO_ENABLED=0 go -C e2e test -p 2 -count=1 -timeout 20m $(E2E) $(TESTFLAGS)

test-older: build ## Run the end-to-end tests that use an apiserver on an older Kubernetes, such as KUBERNETES=1.34.3; needs micromamba
	assets=$$(e2e/assets/older "$(CACHE)" "$(KUBERNETES)") && \
		KUBEBUILDER_ASSETS=$$assets $(MAKE) test-e2e \
		E2E='./watches ./trust ./packaging ./clusters ./doctor ./gateway ./identity ./incluster ./lifecycle ./logs ./manual ./observe ./operations ./skew'

test-cluster: ## Boot a kubeadm cluster and test the package on it, as root; KEEP=1 leaves it up for the next run
	KEEP="$(KEEP)" CGO_ENABLED=0 go -C e2e test -tags cluster -v -count=1 -timeout 2h ./cluster $(TESTFLAGS)

cluster-down: ## Remove the cluster that KEEP=1 left up
	e2e/cluster/scripts/down

soak: ## Break real apiservers under load for 30 minutes; for less, SOAKFLAGS='-duration 2m -seed 7'
	@CGO_ENABLED=0 go -C e2e run ./soak $(SOAKFLAGS)

chaos: ## Run the chaos simulation on SEEDS=2000 seeds that differ each time, or from FIRST_SEED on
	KPROXY_SEEDS="$(or $(SEEDS),2000)" KPROXY_FIRST_SEED="$(or $(FIRST_SEED),$(shell date +%s))" CGO_ENABLED=0 \
		go test -count=1 -timeout 4h ./internal/testing/simulation -run 'TestChaos|TestWatchesArePrefixesOfTheTruth'

fuzz: ## Run every fuzzer for FUZZTIME=1m, or those whose names match FUZZ
	.ci/fuzz "$(or $(FUZZTIME),1m)" "$(FUZZ)"

planted-bugs: ## Show that the chaos simulation catches a bug against each promise
	@CGO_ENABLED=0 go -C e2e run ./planted

control-plane: ## Build etcd, kube-apiserver, kubectl, kube-controller-manager and kube-scheduler if they are missing, and print their folder
	@CGO_ENABLED=0 go -C e2e run ./assets

lint: ## Run actionlint on the workflows, and golangci-lint on both modules
	actionlint=$$(.ci/tool actionlint) && "$$actionlint" .github/workflows/*.yml
	@"$(GOLANGCI_LINT)" version 2>/dev/null | grep -qF 'version $(GOLANGCI_LINT_VERSION:v%=%) ' || \
		CGO_ENABLED=0 GOBIN="$(CACHE)/tools" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	CGO_ENABLED=0 "$(GOLANGCI_LINT)" run ./...
	cd e2e && CGO_ENABLED=0 "$(GOLANGCI_LINT)" run --build-tags cluster ./...

vet: ## Run go vet on both modules
	CGO_ENABLED=0 go vet ./...
	CGO_ENABLED=0 go -C e2e vet -tags cluster ./...

vulncheck: ## Look for known vulnerabilities in what kproxy calls; needs the network
	govulncheck=$$(.ci/tool govulncheck) && CGO_ENABLED=0 "$$govulncheck" ./...

# Results go to bin/bench-results. BENCHFLAGS=-help lists the flags of one part.
BENCH_PARTS := bench-speed bench-scale bench-failover bench-stampede bench-bill bench-writes bench-flood bench-hostile bench-calm
.PHONY: bench $(BENCH_PARTS)
bench: $(BENCH_PARTS) ## Run every benchmark, beside the peers that are installed
bench-speed: ## Compare CPU, memory and latency; narrow it with BENCHFLAGS='-workloads get,list -repeats 1'
bench-scale: ## Measure a million watches, 1,000 clusters and a distant LIST
bench-failover: ## Compare what clients see when a real apiserver fails
bench-stampede: ## Kill a real apiserver under 10,000 watches
bench-bill: ## Compare what 1,000 nodes cost the apiservers and the proxy together
bench-writes: ## Measure what asking a quiet backend first adds to a write
bench-flood: ## Flood real apiservers with LISTs, with and without a policy
bench-hostile: ## Measure a bystander beside hostile clients, under a memory cap
bench-calm: ## Measure the cost of comparing backends, false alarms under overload, and rebalancing
$(BENCH_PARTS): build
	CGO_ENABLED=0 go -C e2e build -o ../bin/bench ./bench
	KPROXY_BIN="$${KPROXY_BIN:-$(CURDIR)/bin/kproxy}" bin/bench $(@:bench-%=%) $(BENCHFLAGS)

dist: ## Build the packages, archives and chart into dist/, reproducibly
	deploy/dist.sh
