apiVersion: v2
name: kms-hsm
description: Rotates the Azure Key Vault or Managed HSM key that encrypts etcd
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [etcd, encryption, kms, azure, hsm]
