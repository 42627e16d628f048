package grant

import (
	"slices"
	"strings"

	"github.com/kproxy/kproxy/internal/admit/identity"
	"github.com/kproxy/kproxy/internal/wire/stream"
	"github.com/kproxy/kproxy/internal/wire/ws"
)

// EndWebSocket has attempts go without the request's handshake, and with a subprotocol's token in Authorization.
// It changes nothing, and reports false, unless an apiserver would accept the handshake and read the same token there.
// The same holds for a subprotocol that an extension server may speak.
func (g *Grant) EndWebSocket() (_ ws.Handshake, ok bool) {
	fields := g.profile.fields
	token, hasToken := identity.SubprotocolToken(fields)
	if hasToken {
		fields = identity.WithoutSubprotocolToken(fields)
	}
	handshake, ok := ws.ReadHandshake(fields)
	// The apiserver does not take a request with a malformed token for an anonymous one.
	malformed := !hasToken && slices.ContainsFunc(fields, offersToken)
	g.endsSocket = ok && !malformed && identity.Reviewable(token) && !g.API().MayBeOwnProtocol(handshake.Protocol)
	return handshake, g.endsSocket
}

func offersToken(f stream.Field) bool {
	return f.Name == "sec-websocket-protocol" && slices.ContainsFunc(strings.Split(f.Value, ","), identity.IsTokenSubprotocol)
}

// settleCredentials finds out whether the apiserver would get as far as the token in a subprotocol, which it tries after
// a certificate and after Authorization. Of two tokens only one goes on, so that policies and the apiserver see one user.
func (g *Grant) settleCredentials(auth *identity.Authenticator) (Refusal, Question) {
	// No other request shares the profile, since an upgrade is its connection's last.
	p := g.profile
	second, hasSecond := identity.SubprotocolToken(p.fields)
	first, hasFirst := identity.HeaderToken(p.fields)
	switch e := g.readExtra(); {
	case !hasSecond || !hasFirst && g.certified == nil:
		return Refusal{}, nil
	case g.certified != nil || first == second && !g.endsSocket:
	case !e.askedAboutFirst:
		g.writeExtra().askedAboutFirst = true
		return Refusal{}, g.nameQuestion(auth)
	case e.rejected:
		e.rejected = false
		p.fields = slices.DeleteFunc(slices.Clone(p.fields), func(f stream.Field) bool { return f.Name == "authorization" })
		p.token, p.tokenKey = second, identity.KeyOf(second)
		return Refusal{}, nil
	case !g.endsSocket:
		p.fields = identity.WithoutSubprotocolToken(p.fields)
	}
	if g.endsSocket {
		// The apiserver leaves an unused token among the subprotocols, and then cannot choose between the two.
		return badRequest("the watch has a bearer token in its subprotocols beside another credential; send one"), nil
	}
	return Refusal{}, nil
}
