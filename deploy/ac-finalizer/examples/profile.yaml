# A kind of your own. The controller also needs get, list and watch on it.
apiVersion: credentials.handover.dev/v1alpha1
kind: ConsumerProfile
metadata:
  name: backup
spec:
  group: example.com
  version: v1
  kind: Backup
  secretPaths: [spec.destinations.*.credentialSecret]
  readyCondition: Ready
  pods:
    matchLabels: {app.kubernetes.io/name: backup}
    nameLabel: app.kubernetes.io/instance
