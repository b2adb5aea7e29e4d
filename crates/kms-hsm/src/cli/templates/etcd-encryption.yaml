# Apply this once the kms-hsm chart is installed. To rotate, change keyVersion.
apiVersion: kms.handover.dev/v1alpha1
kind: EtcdEncryption
metadata:
  name: cluster
spec:
  providerName: @PROVIDER_NAME@
  apiServers: @API_SERVERS@
  resources: @RESOURCES@
  # At least as long as you keep etcd backups.
  backupRetention: 720h
  azure:
    cloud: @CLOUD@
    keyVaultType: @VAULT_TYPE@
    activeKey: {keyVaultName: "@VAULT@", keyName: "@KEY_NAME@", keyVersion: "@KEY_VERSION@"}
