# For the OpenStack cloud controller and Cinder CSI, whose manifests mount the key cloud.conf of Secret cloud-config.
# First: kubectl create secret generic keystone-login --namespace NAMESPACE --from-file=clouds.yaml
apiVersion: credentials.handover.dev/v1alpha1
kind: ApplicationCredential
metadata:
  name: cloud-config
spec:
  authSecretRef: {name: keystone-login}
  roles: [member]
  lifetime: 30d
  renewBefore: 10d
  restartConsumers: true
  revoke: WhenUnused
  target:
    name: cloud-config
    templates:
      cloud.conf: |
        [Global]
        auth-url={{ auth_url }}
        application-credential-id={{ application_credential_id }}
        application-credential-secret={{ application_credential_secret }}
        region={{ region_name }}

        [BlockStorage]
        rescan-on-resize=true
