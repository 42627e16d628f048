# kproxy in front of the cluster that it runs in, for token users. It needs the Secret kproxy-tls.
# Set no "namespace" here: the right to read EndpointSlices belongs in "default".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
images:
  - name: kproxy
    newName: registry.example.com/kproxy
    newTag: dev
configMapGenerator:
  - name: kproxy
    namespace: kproxy
    files: [kproxy.yaml]
    # With a fixed name, a change is a reload and not a rollout.
    options: {disableNameSuffixHash: true}
