# Callers are this namespace and those labelled regraft-client=true. The server itself needs no
# connection to anywhere, so it gets none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: regraft
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: regraft
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              regraft-client: "true"
      ports:
        - port: 50051
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 9464
