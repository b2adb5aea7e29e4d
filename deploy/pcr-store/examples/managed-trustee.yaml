# A Trustee that pcr-store deploys, from the chart's trusteeImage. Its Service is managed-kbs, on port 8080.
# Nodes need the ca.crt in ConfigMap managed-kbs.
apiVersion: attestation.handover.dev/v1alpha1
kind: Trustee
metadata:
  name: managed
spec:
  managed:
    serverNames: [kbs.example]
