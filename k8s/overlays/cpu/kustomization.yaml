# CPU workers behind bearer tokens.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: regraft
resources:
  - ../../base
images:
  - { name: regraft, newName: registry.example.com/regraft, newTag: 0.1.0 }
