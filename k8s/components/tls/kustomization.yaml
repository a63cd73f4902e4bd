apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - secret.yaml
patches:
  - target: { kind: Deployment, name: regraft }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --tls-cert=/etc/regraft/tls/tls.crt
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --tls-key=/etc/regraft/tls/tls.key
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: { name: tls, mountPath: /etc/regraft/tls, readOnly: true }
      - op: add
        path: /spec/template/spec/volumes/-
        value: { name: tls, secret: { secretName: regraft-tls, defaultMode: 288 } }
