package harness

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Options shape a control plane.
type Options struct {
	// APIServers is their number. Default: 2.
	APIServers int
	// Flags follow the kubeadm-like flags of every apiserver. Of a flag with one value, the last wins.
	Flags []string
	// IPs, if set, has an address from AddAddresses for each apiserver. It serves there, on port 6443.
	IPs []string
	// MoreHosts are further names and addresses in the apiservers' certificate.
	MoreHosts []string
	// Tokens are more static token users.
	Tokens []TokenUser
	// TappedEtcd, unless 0, is a number of etcd members. Every apiserver then reaches all of them
	// through relays, which can hold back part of the traffic.
	TappedEtcd int
	// Assets is the folder with etcd and kube-apiserver. Default: what the function Assets returns.
	Assets string
}

// TokenUser is a line of the apiserver's token file.
type TokenUser struct {
	Token, Name string
	Groups      []string
}

// ControlPlane is one etcd and its apiservers. No controller or scheduler runs.
type ControlPlane struct {
	// Dir is a scratch folder that Close removes. Assets holds the binaries.
	Dir, Assets string
	// Minor is the apiservers' version: 37 for v1.37.2.
	Minor      int
	PKI        *PKI
	APIServers []*APIServer
	// EtcdURL serves etcd's API, also as JSON, without TLS.
	EtcdURL string

	// Admin is the certificate in kubeadm's admin.conf: kubernetes-admin in kubeadm:cluster-admins.
	Admin Credential
	// AdminToken is the user "admin" in system:masters, whom priority and fairness exempts.
	AdminToken Credential
	// UserToken is the user "user" in the group "users", with no grants.
	UserToken Credential

	flags       []string
	scratch     *scratch
	members     []*etcdMember
	kubeconfigs sync.Mutex
}

// StartControlPlane returns once every apiserver is ready. ctx bounds only the start.
func StartControlPlane(ctx context.Context, o Options) (*ControlPlane, error) {
	folder, err := newScratch()
	if err != nil {
		return nil, err
	}
	cp := &ControlPlane{
		Dir:        folder.path,
		AdminToken: Credential{Token: rand.Text()},
		UserToken:  Credential{Token: rand.Text()},
		flags:      slices.Concat(o.Flags, strings.Fields(os.Getenv("E2E_APISERVER_FLAGS"))),
		scratch:    folder,
	}
	if err := cp.start(ctx, o); err != nil {
		cp.Close()
		return nil, err
	}
	return cp, nil
}

func (cp *ControlPlane) start(ctx context.Context, o Options) (err error) {
	if cp.Assets = o.Assets; cp.Assets == "" {
		if cp.Assets, err = Assets(); err != nil {
			return err
		}
	}
	if cp.Minor, err = apiserverMinor(ctx, cp.Assets); err != nil {
		return err
	}
	if cp.Minor < 26 {
		// These apiservers ignore a request for a streaming list, so an informer would wait for its end for ever.
		if err := os.Setenv("KUBE_FEATURE_WatchListClient", "false"); err != nil {
			return err
		}
	}
	if cp.PKI, err = NewPKI(filepath.Join(cp.Dir, "pki"), slices.Concat(o.IPs, o.MoreHosts)...); err != nil {
		return err
	}
	cp.Admin = cp.PKI.CA.User("kubernetes-admin", "kubeadm:cluster-admins")
	if err := cp.writeTokens(o.Tokens); err != nil {
		return err
	}
	for i := range cmp.Or(o.APIServers, 2) {
		s := &APIServer{Name: "apiserver-" + strconv.Itoa(i+1), Endpoint: Endpoint{cp: cp}}
		s.etcdAddresses = make([]string, max(o.TappedEtcd, 1))
		for i := range s.etcdAddresses {
			err = errors.Join(err, freeAddresses(&s.etcdAddresses[i]))
		}
		if err := errors.Join(err, freeAddresses(&s.Address)); err != nil {
			return err
		}
		if o.IPs != nil {
			s.Address = net.JoinHostPort(o.IPs[i], "6443")
		}
		cp.APIServers = append(cp.APIServers, s)
	}
	if err := cp.startEtcd(ctx, o.TappedEtcd); err != nil {
		return fmt.Errorf("starting etcd: %w\n%s", err, lastLines(cp.EtcdLog(), 20))
	}
	if err := cp.Repair(ctx); err != nil {
		return err
	}
	if err := cp.APIServers[0].AllowTokenReviews(ctx); err != nil {
		return err
	}
	return cp.MakeAdmin(ctx, rbacv1.GroupKind, "kubeadm:cluster-admins")
}

func (cp *ControlPlane) writeTokens(more []TokenUser) error {
	var lines strings.Builder
	for _, u := range append([]TokenUser{
		{cp.AdminToken.Token, "admin", []string{"system:masters"}},
		{cp.UserToken.Token, "user", []string{"users"}},
	}, more...) {
		fmt.Fprintf(&lines, "%s,%s,%[2]s", u.Token, u.Name)
		if len(u.Groups) > 0 {
			fmt.Fprintf(&lines, `,"%s"`, strings.Join(u.Groups, ","))
		}
		lines.WriteByte('\n')
	}
	return os.WriteFile(cp.PKI.File("tokens.csv"), []byte(lines.String()), 0o600)
}

// MakeAdmin binds a subject of kind "User" or "Group" to cluster-admin, and waits until
// every apiserver honours that. They must all be running.
func (cp *ControlPlane) MakeAdmin(ctx context.Context, kind, name string) error {
	_, err := cp.APIServers[0].Clientset(cp.AdminToken).RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "admin:" + kind + ":" + name},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: kind, Name: name}},
	}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	for _, s := range cp.APIServers {
		// One name serves as both user and group, so that either kind of binding matches.
		client := s.HTTP1Client(cp.PKI.CA.User(name, name))
		if err := Await(ctx, func(ctx context.Context) error {
			_, err := Get(ctx, client, s.URL()+"/api/v1/namespaces/default")
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

// Repair undoes every fault, and returns once each apiserver is ready, with its original flags.
func (cp *ControlPlane) Repair(ctx context.Context) error {
	if err := cp.ThawEtcd(); err != nil {
		return err
	}
	errs := make([]error, len(cp.APIServers))
	var wg sync.WaitGroup
	for i, s := range cp.APIServers {
		wg.Go(func() { errs[i] = s.repair(ctx) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// Endpoint returns an Endpoint for any address that leads to this control plane.
func (cp *ControlPlane) Endpoint(address string) Endpoint { return Endpoint{address, cp} }

// VersionOf returns the version in which the apiservers serve an API that has been v1 since 1.stableSince.
func (cp *ControlPlane) VersionOf(stableSince int) string {
	if cp.Minor < stableSince {
		return "v1beta1"
	}
	return "v1"
}

// StopsAbruptly reports whether an apiserver that gets SIGTERM may exit with responses unsent and requests unread.
func (cp *ControlPlane) StopsAbruptly() bool { return cp.Minor < 19 }

// EtcdLog returns all that etcd has logged.
func (cp *ControlPlane) EtcdLog() string { return readLog(filepath.Join(cp.Dir, "etcd.log")) }

// Close kills every process and removes Dir.
func (cp *ControlPlane) Close() {
	for _, s := range cp.APIServers {
		s.Kill()
		_ = s.Reconnect() // A rule that stays goes with the namespace.
		s.tap.close()
	}
	cp.killEtcd()
	cp.scratch.remove()
}
