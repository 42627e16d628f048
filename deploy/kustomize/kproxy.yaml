listeners:
  - address: ":8443"
    tls: {cert_file: /etc/kproxy-tls/tls.crt, key_file: /etc/kproxy-tls/tls.key}
admin:
  address: ":9901" # read-only; the kubelet's probes come from outside the pod
  socket: /run/kproxy/admin.sock
reload: {watch_file: true}
shutdown: {delay: 5s} # time for the pod to leave the Service
clusters:
  - name: local
    backends: ["kubernetes.default.svc:443"] # only until discovery has found the apiservers
    discovery:
      endpoint_slices:
        service: default/kubernetes
        token_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
      server_name: kubernetes.default.svc
    health:
      probe: {token_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
