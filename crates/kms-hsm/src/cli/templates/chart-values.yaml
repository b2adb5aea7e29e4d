# For the kms-hsm chart: helm install kms-hsm charts/kms-hsm --namespace kube-system --values chart-values.yaml
encryptedResources: @RESOURCES@
agent:
  # The agent's --encryption-config: the apiserver's --encryption-provider-config, as a path on the node.
  encryptionConfig: /etc/kubernetes/encryption/encryption-config.yaml
