# Headless: the name resolves to every ready replica, and the client spreads its calls over them.
# A cluster IP would pin each long-lived gRPC connection to one replica.
apiVersion: v1
kind: Service
metadata:
  name: regraft
  labels:
    app.kubernetes.io/name: regraft
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: regraft
  ports:
    - { name: grpc, port: 50051, appProtocol: grpc }
    - { name: metrics, port: 9464 }
