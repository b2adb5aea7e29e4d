# On each control plane node: /etc/kubernetes/encryption/encryption-config.yaml
# Only for a cluster that had none. To keep the providers and keys of one that has, use `kms-hsm config --from FILE`.
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: ["secrets"]
    providers:
      - identity: {}
      - kms: {apiVersion: v2, name: "azurekmsprovider", endpoint: "unix:///run/kms-hsm/plugin.sock", timeout: 10s}
