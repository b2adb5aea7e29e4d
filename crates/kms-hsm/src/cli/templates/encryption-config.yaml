# On each control plane node: /etc/kubernetes/encryption/encryption-config.yaml
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: @RESOURCES@
    providers:
      - @FIRST_PROVIDER@
      - @SECOND_PROVIDER@
