apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: regraft
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: regraft }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
