apiVersion: apps/v1
kind: Deployment
metadata: {name: kproxy, namespace: kproxy}
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: kproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kproxy}
    spec:
      serviceAccountName: kproxy
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      # More than shutdown.delay and shutdown.timeout together.
      terminationGracePeriodSeconds: 40
      # Every caller's credential passes through these pods.
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kproxy}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kproxy
          image: kproxy
          ports:
            - {name: https, containerPort: 8443}
            - {name: admin, containerPort: 9901}
          livenessProbe:
            httpGet: {port: admin, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {port: admin, path: /readyz}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/kproxy, readOnly: true}
            - {name: tls, mountPath: /etc/kproxy-tls, readOnly: true}
            - {name: admin, mountPath: /run/kproxy}
      volumes:
        - {name: config, configMap: {name: kproxy}}
        - {name: tls, secret: {secretName: kproxy-tls, defaultMode: 0440}}
        - {name: admin, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
