# Apply this once the kms-hsm chart is installed. To rotate, change keyVersion.
apiVersion: kms.handover.dev/v1alpha1
kind: EtcdEncryption
metadata:
  name: cluster
spec:
  providerName: "azurekmsprovider"
  apiServers: 3
  resources: ["secrets"]
  # At least as long as you keep etcd backups.
  backupRetention: 720h
  azure:
    cloud: AzurePublicCloud
    keyVaultType: KeyVault
    activeKey: {keyVaultName: "example", keyName: "etcd", keyVersion: "0123456789abcdef0123456789abcdef"}
