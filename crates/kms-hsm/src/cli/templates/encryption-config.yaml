# On each control plane node: /etc/kubernetes/encryption/encryption-config.yaml
# Only for a cluster that had none. To keep the providers and keys of one that has, use `kms-hsm config --from FILE`.
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: @RESOURCES@
    providers:
      - @FIRST_PROVIDER@
      - @SECOND_PROVIDER@
