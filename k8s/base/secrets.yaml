# Empty on purpose: a server does not start until docs/deploy.md's command has put a token here.
# Applying this again leaves that token alone.
apiVersion: v1
kind: Secret
metadata:
  name: regraft-tokens
