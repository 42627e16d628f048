# Only requests for PodTemplates are audited, since nothing but a test asks for those.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    verbs: [get]
    resources:
      - {group: "", resources: [podtemplates]}
