apiVersion: attestation.handover.dev/v1alpha1
kind: AttestationKey
metadata:
  name: node-1
spec:
  publicKey: |
    -----BEGIN PUBLIC KEY-----
    (the RSA attestation key of the node's TPM)
    -----END PUBLIC KEY-----
  # The default: no other key gets these paths.
  resources: ["default/node-1/*"]
