# `pcr-store platform lab`, run on a node, prints a complete platform. This one has no variables, and so leaves PCR 7,
# and with it Secure Boot, unchecked.
apiVersion: attestation.handover.dev/v1alpha1
kind: BootPlatform
metadata:
  name: lab
spec:
  secureBoot: true
  failedBootOptions: 1
---
apiVersion: attestation.handover.dev/v1alpha1
kind: ApprovedImage
metadata:
  name: stable
spec:
  image: registry.example/os@sha256:0000000000000000000000000000000000000000000000000000000000000000
  imagePullSecrets: [{name: registry-login}]
  platformRefs: [{name: lab}]
