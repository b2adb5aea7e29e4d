apiVersion: v2
name: pcr-store
description: Predicts the PCR values of bootable images, and keeps Trustee in step
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [attestation, tpm, trustee, bootc]
