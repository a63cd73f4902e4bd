"""The gRPC server. Nothing here imports TensorFlow."""
