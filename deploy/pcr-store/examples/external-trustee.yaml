# A Trustee that someone else runs. The Secret holds an administrator's Ed25519 key under private.key.
apiVersion: attestation.handover.dev/v1alpha1
kind: Trustee
metadata:
  name: external
spec:
  external:
    url: https://kbs.example:8080
    adminKeySecretRef: {name: trustee-auth}
    # Set this to overwrite values that others wrote, and to install pcr-store's policies.
    # Without it, nothing is Ready until you install those that `pcr-store policy` prints.
    takeOver: false
