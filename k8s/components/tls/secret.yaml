# To be filled with tls.crt and tls.key, by hand or by cert-manager. See docs/deploy.md.
apiVersion: v1
kind: Secret
metadata:
  name: regraft-tls
