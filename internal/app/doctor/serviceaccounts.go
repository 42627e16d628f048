package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kproxy/kproxy/internal/support/apicall"
)

// accountTokens is how an apiserver judges service-account tokens. A field that is unknown is empty.
type accountTokens struct {
	// keys lists the IDs of the public keys, each of which is a hash of its key.
	keys, issuer string
	whyNoKeys    string
}

func readAccountTokens(ctx context.Context, readers []apicall.Caller) accountTokens {
	var set struct{ Keys []struct{ Kid string } }
	r := getAsFirstAllowed(ctx, readers, "/openid/v1/jwks")
	if !r.Succeeded() {
		return accountTokens{whyNoKeys: "/openid/v1/jwks answers " + r.String()}
	}
	if !apicall.Decode(r, &set) || len(set.Keys) == 0 {
		return accountTokens{whyNoKeys: "/openid/v1/jwks lists none"}
	}
	var ids []string
	for _, key := range set.Keys {
		ids = append(ids, key.Kid)
	}
	slices.Sort(ids)
	tokens := accountTokens{keys: strings.Join(slices.Compact(ids), ", ")}

	var provider struct{ Issuer string }
	if apicall.Decode(getAsFirstAllowed(ctx, readers, "/.well-known/openid-configuration"), &provider) {
		tokens.issuer = provider.Issuer
	}
	return tokens
}

// checkAccountTokens looks for backends that may refuse each other's tokens. No apiserver says which of its
// keys it signs with, so any difference counts.
func checkAccountTokens(s *section, backends []*backend) {
	if countReached(backends) < 2 {
		return
	}
	compared := 0
	for _, b := range backends {
		switch {
		case b.tokens.keys != "":
			compared++
		case b.tokens.whyNoKeys == "":
		case b.minor > 0 && b.minor < 20: // This case can go once Kubernetes 1.20 is the oldest supported.
			s.note(b.address + " is too old to publish its service-account keys, so they are not compared")
		default:
			s.warn(fmt.Sprintf("cannot compare the service-account keys of %s: %s", b.address, b.tokens.whyNoKeys),
				"set the cluster's identity, or give health.probe.token_file a service account's token; the apiserver's --service-account-issuer must be an https URL")
		}
	}

	keysOf := func(b *backend) string { return b.tokens.keys }
	inUse := slices.DeleteFunc(slices.Clone(backends), func(b *backend) bool { return b.drained })
	const (
		text   = "the service-account keys differ, so a token that one backend signs may get 401 from another: "
		remedy = "give every apiserver the same --service-account-key-file keys (sa.pub), with each one's signing key among them, and restart it; in a rotation, finish that before any signs with the new key"
	)
	switch keys := disagreement(backends, keysOf); {
	case disagreement(inUse, keysOf) != "":
		s.fail(text+keys, remedy)
	case keys != "":
		s.warn(text+keys, remedy)
	case compared > 1:
		s.ok("%d backends have the same service-account keys", compared)
	}

	// Only the first issuer is published, and the others may be accepted too.
	if issuers := disagreement(backends, func(b *backend) string { return b.tokens.issuer }); issuers != "" {
		s.warn("the service-account issuers differ: "+issuers, "make sure that every apiserver has each of these as a --service-account-issuer, and the same --api-audiences")
	}
}
