apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: regraft
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: regraft
