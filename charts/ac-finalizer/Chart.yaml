apiVersion: v2
name: ac-finalizer
description: Keeps an OpenStack application credential alive while something still uses it
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [openstack, keystone, application-credentials, rotation]
