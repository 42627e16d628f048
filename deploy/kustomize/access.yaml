apiVersion: v1
kind: Namespace
metadata:
  name: kproxy
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: kproxy, namespace: kproxy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "kproxy:discovery", namespace: default}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "kproxy:discovery", namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kproxy:discovery"}
subjects:
  - {kind: ServiceAccount, name: kproxy, namespace: kproxy}
