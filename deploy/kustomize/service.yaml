apiVersion: v1
kind: Service
metadata:
  name: kproxy
  namespace: kproxy
  labels: {app.kubernetes.io/name: kproxy}
spec:
  selector: {app.kubernetes.io/name: kproxy}
  ports:
    - {name: https, port: 443, targetPort: https}
