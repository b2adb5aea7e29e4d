apiVersion: attestation.handover.dev/v1alpha1
kind: AttestationKey
metadata:
  name: node-1
spec:
  publicKey: |
    -----BEGIN PUBLIC KEY-----
    (the attestation key of the node's TPM)
    -----END PUBLIC KEY-----
