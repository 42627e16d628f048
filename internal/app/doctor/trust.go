package doctor

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/kproxy/kproxy/internal/admit/identity"
	"github.com/kproxy/kproxy/internal/backend/verify"
	"github.com/kproxy/kproxy/internal/support/apicall"
	"github.com/kproxy/kproxy/internal/wire/stream"
)

// certificateUIDSince is the first minor version of Kubernetes that reads a user's UID from a client certificate.
const certificateUIDSince = 33

// checkTrust reports whether the apiserver believes kproxy about who is asking.
func (b *backend) checkTrust(ctx context.Context, asProxy apicall.Caller, auth *identity.Authenticator) bool {
	voucher := auth.Voucher()
	switch trust := verify.TestTrust(ctx, asProxy, voucher); {
	case trust.Outcome != verify.Passed:
		b.fail(trust.Problem, trust.Remedy)
		return false
	case voucher.Impersonates():
		b.checkAccessReviews(ctx, auth)
	default:
		b.ok("trusts the proxy certificate")
	}
	return true
}

// checkHeaderNames looks for a header that the apiserver believes and the configuration does not list.
func (b *backend) checkHeaderNames(ctx context.Context, reader apicall.Caller, auth *identity.Authenticator) {
	believed, err := verify.ReadHeaders(ctx, reader)
	if err != nil {
		b.warn("cannot read which identity headers it believes, so certificate users can send only the usual headers: "+err.Error(),
			"read the apiserver's log; it publishes them in the ConfigMap kube-system/extension-apiserver-authentication")
		return
	}
	b.dropsUID = b.minor >= certificateUIDSince && len(believed.UID) == 0
	for _, list := range []struct {
		key   string
		names []string
	}{{"user", believed.User}, {"group", believed.Group}, {"uid", believed.UID}, {"extra_prefix", believed.ExtraPrefix}} {
		for _, name := range list.names {
			if !auth.Reserved(strings.ToLower(name)) {
				b.fail(fmt.Sprintf("the cluster believes the header %q, which a certificate user could forge if kproxy did not learn of it from the cluster", name),
					"add it to identity.headers."+list.key)
			}
		}
	}
}

func (b *backend) checkAccessReviews(ctx context.Context, auth *identity.Authenticator) {
	ctx, cancel := context.WithTimeout(ctx, b.cluster.timeout)
	defer cancel()
	// An allowance and a denial both show that kproxy may create access reviews. Only 503 shows that it may not.
	code, message := auth.AuthorizeImpersonation(ctx, nil, identity.CheckUser(), stream.Fields{{Name: "impersonate-user", Value: identity.CheckUserName}})
	if code == http.StatusServiceUnavailable {
		b.fail(`"kubectl --as" would not work: `+message, verify.RBACRemedy)
		return
	}
	b.ok("lets kproxy impersonate")
}
