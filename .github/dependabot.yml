version: 2
updates:
  - package-ecosystem: cargo
    directories: [/, /fuzz]
    schedule: {interval: weekly}
    groups:
      # They only build in matching versions.
      kube:
        patterns: [kube, kube-*, k8s-openapi]
      compatible:
        update-types: [minor, patch]
  - package-ecosystem: github-actions
    directory: /
    schedule: {interval: weekly}
    groups:
      actions:
        patterns: ["*"]
