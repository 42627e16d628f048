# Lets kproxy learn a token's user in request-header mode where there is no SelfSubjectReview,
# which is before Kubernetes 1.28. Later versions need no RBAC for that mode.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kproxy:token-reviewer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  - {kind: User, apiGroup: rbac.authorization.k8s.io, name: "kproxy:token-reviewer"}
