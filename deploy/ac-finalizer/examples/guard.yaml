# Beside keystone-operator: hold each credential until Heat and Nova have rolled off it.
apiVersion: credentials.handover.dev/v1alpha1
kind: CredentialGuard
metadata:
  name: services
spec:
  profiles: [heat, nova]
  # Also for any pod or workload that refers to one of keystone-operator's Secrets.
  pods:
    secretSelector:
      matchLabels: {application-credentials: "true"}
