# What kproxy's own credential needs for identity.mode: impersonate.
# Whoever holds that credential can act as anyone, so guard it like the cluster's CA key.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kproxy:impersonator
rules:
  - apiGroups: [""]
    resources: [users, groups, serviceaccounts]
    verbs: [impersonate]
  # UIDs, and extras with any key: RBAC has no wildcard for the subresources of userextras alone.
  - apiGroups: [authentication.k8s.io]
    resources: ["*"]
    verbs: [impersonate]
  # To ask whether a client may use "kubectl --as".
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To learn a token's user before Kubernetes 1.28.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kproxy:impersonator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kproxy:impersonator"}
# Keep the one that you use.
subjects:
  # A proxy certificate with the common name "kproxy".
  - {kind: User, apiGroup: rbac.authorization.k8s.io, name: kproxy}
  # A proxy token of this service account.
  - {kind: ServiceAccount, name: kproxy, namespace: kproxy}
