package identity

import (
	"crypto/tls"
	"slices"
	"strings"
	"unique"

	"github.com/kproxy/kproxy/internal/stream"
)

// headerNames are the lower-case names of the lines that carry a user.
type headerNames struct{ user, group, uid, extraPrefix string }

var (
	conventional  = headerNames{"x-remote-user", "x-remote-group", "x-remote-uid", "x-remote-extra-"}
	impersonation = headerNames{"impersonate-user", "impersonate-group", "impersonate-uid", "impersonate-extra-"}
)

const (
	credentialIDKey = "authentication.kubernetes.io/credential-id"
	// credentialIDName is that key as the end of a header name.
	credentialIDName = "authentication.kubernetes.io%2fcredential-id"
)

func (h *headerNames) has(name string) bool {
	return name == h.user || name == h.group || name == h.uid || strings.HasPrefix(name, h.extraPrefix)
}

// Headers are the names from which the apiserver reads a user. An empty list means the conventional name.
type Headers struct{ User, Group, UID, ExtraPrefix []string }

func (h *Headers) first() headerNames {
	first := func(names []string, fallback string) string {
		if len(names) == 0 {
			return fallback
		}
		return strings.ToLower(names[0])
	}
	return headerNames{
		first(h.User, conventional.user), first(h.Group, conventional.group),
		first(h.UID, conventional.uid), first(h.ExtraPrefix, conventional.extraPrefix),
	}
}

func (h *Headers) have(name string) bool {
	same := func(listed string) bool { return len(listed) == len(name) && strings.EqualFold(listed, name) }
	begins := func(prefix string) bool {
		return len(prefix) <= len(name) && strings.EqualFold(prefix, name[:len(prefix)])
	}
	return slices.ContainsFunc(h.User, same) || slices.ContainsFunc(h.Group, same) ||
		slices.ContainsFunc(h.UID, same) || slices.ContainsFunc(h.ExtraPrefix, begins)
}

// assertion is a user's lines, with what they were made from.
type assertion struct {
	names  unique.Handle[headerNames]
	token  string
	fields stream.Fields
}

// Assert returns the lines that pass u on, with the proxy token if there is one. They are shared, and
// must not be modified. The client's own Authorization must not go with them.
func (a *Authenticator) Assert(u *User) stream.Fields {
	token := a.opts.ProxyToken.Get()
	if cached := u.assertion.Load(); cached != nil && cached.names == a.asserted && cached.token == token {
		return cached.fields
	}
	names := a.asserted.Value()
	fields := append(bearerLine(token), stream.Field{Name: names.user, Value: u.Name})
	// system:authenticated is sent too: impersonated without any group, a certificate that is named
	// like a service account would gain that account's groups.
	for _, group := range u.Groups {
		fields = append(fields, stream.Field{Name: names.group, Value: group})
	}
	if u.UID != "" {
		fields = append(fields, stream.Field{Name: names.uid, Value: u.UID})
	}
	if u.credentialID != "" {
		fields = append(fields, stream.Field{Name: names.extraPrefix + credentialIDName, Value: u.credentialID})
	}
	fields = slices.Clip(fields)
	u.assertion.Store(&assertion{a.asserted, token, fields})
	return fields
}

// Reserved reports whether a header could claim an identity, so that no client may send it.
func (a *Authenticator) Reserved(lowerName string) bool {
	return conventional.has(lowerName) || a.opts.Headers.have(lowerName)
}

// ProxyCert returns the certificate under which the lines of Assert mean what they should, or nil.
func (a *Authenticator) ProxyCert() *tls.Certificate { return a.opts.ProxyCert.Get() }

// Credential returns the proxy token's line, or nothing.
func (a *Authenticator) Credential() stream.Fields { return bearerLine(a.opts.ProxyToken.Get()) }

// ProbeFields returns the lines that make a request that of an unprivileged user,
// or nil if kproxy has no credential with which to do so.
func (a *Authenticator) ProbeFields() stream.Fields {
	if !a.hasCredential() {
		return nil
	}
	return a.Assert(a.probe)
}

func (a *Authenticator) hasCredential() bool {
	return a.opts.ProxyCert != nil || a.opts.ProxyToken != nil
}

func bearerLine(token string) stream.Fields {
	if token == "" {
		return nil
	}
	return stream.Fields{{Name: "authorization", Value: "Bearer " + token}}
}
