# On each control plane node: /etc/kubernetes/encryption/encryption-config.yaml
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: ["secrets"]
    providers:
      - kms: {apiVersion: v2, name: "azurekmsprovider", endpoint: "unix:///run/kms-hsm/plugin.sock", timeout: 10s}
      - identity: {}
