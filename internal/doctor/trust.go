package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/kproxy/kproxy/internal/identity"
	"github.com/kproxy/kproxy/internal/stream"
)

// The made-up user whom the apiserver must recognise.
const (
	checkUser  = "kproxy:check"
	checkGroup = "kproxy:check-group"
)

const rbacRemedy = "bind kproxy's credential to the role in deploy/rbac/impersonate.yaml"

// checkTrust reports whether the apiserver believes kproxy about who is asking.
func (b *backend) checkTrust(ctx context.Context, asProxy caller, auth *identity.Authenticator) bool {
	opts := b.cluster.identity
	user := &identity.User{Name: checkUser, UID: "check", Groups: []string{checkGroup}}
	asProxy.fields = auth.Assert(user)
	if opts.Impersonate {
		// Every real user has this extra, and it takes a right of its own.
		asProxy.fields = append(asProxy.fields, stream.Field{Name: "impersonate-extra-authentication.kubernetes.io%2fcredential-id", Value: "check"})
	}

	seen, r := asProxy.whoAmI(ctx)
	switch {
	case seen.Username == checkUser && seen.Groups != nil && !slices.Contains(seen.Groups, checkGroup):
		b.fail("it takes users from kproxy, but loses their groups", "list its --requestheader-group-headers in identity.headers.group")
	case seen.Username == checkUser && opts.Impersonate:
		b.checkAccessReviews(ctx, auth, user)
		return true
	case seen.Username == checkUser:
		b.ok("trusts the proxy certificate")
		return true
	case seen.Username != "" && seen.Username != "system:anonymous":
		b.fail(fmt.Sprintf("it takes kproxy for the user %q, so every certificate user would get that user's rights", seen.Username),
			"use a proxy certificate that only its --requestheader-client-ca-file trusts, or set identity.mode to impersonate")
	case opts.Impersonate && r.code == http.StatusUnauthorized:
		b.fail("it does not accept kproxy's credential", "use a certificate from its --client-ca-file, or a token that it accepts")
	case opts.Impersonate && r.code == http.StatusForbidden:
		b.fail("kproxy may not impersonate: "+r.String(), rbacRemedy)
	case r.denied():
		leaf := opts.ProxyCert.Get().Leaf
		b.fail("it does not trust the proxy certificate, so certificate users would be refused",
			fmt.Sprintf("its --requestheader-client-ca-file must hold the issuer %q, its --requestheader-allowed-names %q, "+
				"and its --requestheader-username-headers %q", leaf.Issuer.CommonName, leaf.Subject.CommonName, opts.Headers.User[0]))
	default:
		b.fail("cannot tell whether it trusts kproxy: "+r.String(), "read the apiserver's log")
	}
	return false
}

// checkHeaderNames looks for a header that the apiserver believes and kproxy would let a client send.
func (b *backend) checkHeaderNames(ctx context.Context, reader caller, auth *identity.Authenticator) {
	var published struct{ Data map[string]string }
	if r := reader.get(ctx, "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"); !r.decode(&published) {
		b.warn("cannot read which identity headers it believes: "+r.String(), "make sure that identity.headers has every name in its --requestheader-* flags")
		return
	}
	for _, list := range []struct{ flag, key string }{
		{"requestheader-username-headers", "user"}, {"requestheader-group-headers", "group"},
		{"requestheader-uid-headers", "uid"}, {"requestheader-extra-headers-prefix", "extra_prefix"},
	} {
		var names []string
		_ = json.Unmarshal([]byte(published.Data[list.flag]), &names) // An unset flag has no entry.
		for _, name := range names {
			if !auth.Reserved(strings.ToLower(name)) {
				b.fail(fmt.Sprintf("the cluster's --%s has %q, which a certificate user could forge", list.flag, name), "add it to identity.headers."+list.key)
			}
		}
	}
}

func (b *backend) checkAccessReviews(ctx context.Context, auth *identity.Authenticator, user *identity.User) {
	ctx, cancel := context.WithTimeout(ctx, b.cluster.timeout)
	defer cancel()
	// Either verdict shows that kproxy may ask.
	code, message := auth.AuthorizeImpersonation(ctx, user, stream.Fields{{Name: "impersonate-user", Value: checkUser}})
	if code == http.StatusServiceUnavailable {
		b.fail(`"kubectl --as" would not work: `+message, rbacRemedy)
		return
	}
	b.ok("lets kproxy impersonate")
}
