# The cpu overlay, and a batch conversion in shards that calls it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: regraft
resources:
  - ../../base
  - job.yaml
images:
  - { name: regraft, newName: registry.example.com/regraft, newTag: 0.1.0 }
