apiVersion: v2
name: cert-rotation
description: Rolls workloads when their certificates change, and shows that the rotation landed
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [certificates, tls, rotation, reloader]
