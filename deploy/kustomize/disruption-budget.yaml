apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: kproxy, namespace: kproxy}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kproxy}
