# The image of a managed Trustee: v0.20.0 or later, with the built-in attestation service. Setting it also grants the
# rights to deploy one, so the chart refuses this image in `extraEnv` or `extraArgs` unless `rbac.create` is false.
trusteeImage: ""
# How often to test that each Trustee still enforces the policies and values.
checkInterval: 10s
# The hosts that pcr-store may call: Trustees, registries, their token services and redirect targets. Each is NAME,
# `*.DOMAIN` or IP, with an optional `:PORT`. Empty allows any host. Link-local addresses are always refused.
allowedHosts: []
# Registries to reach over plain HTTP, as HOST:PORT.
insecureRegistries: []

registryCa:
  # A ConfigMap in the release's namespace with further certificate authorities for registries.
  configMap: ""
  # The key in that ConfigMap.
  key: ca.crt

managedTrustees:
  # Deploy managed Trustees if `trusteeImage` is set. With false, only external ones work.
  enabled: true

crds:
  # Install and upgrade the CRDs, unless another release owns them.
  enabled: true
  # Keep them, and so all approved images, when the release is uninstalled.
  keep: true

# The namespaces to serve, with a Role in each. Empty means all, with a ClusterRole.
namespaces: []
# How many replicas to run. Only the leader works; another replica takes over if it fails.
replicaCount: 1

leaderElection:
  # Work only while holding a Lease. Needed for more than one replica.
  enabled: true

image:
  # Where you pushed the image.
  repository: localhost/handover/pcr-store
  # The image's tag. Empty means the chart's appVersion.
  tag: ""
  # A digest, such as `sha256:...`, takes the place of the tag.
  digest: ""
  # When the kubelet pulls the image.
  pullPolicy: IfNotPresent
# Secrets for pulling the image, as `{name: ...}`.
imagePullSecrets: []
# The name of the chart's objects. Empty derives it from the release's name.
fullnameOverride: ""

log:
  # `text` or `json`.
  format: text
  # `error`, `warn`, `info`, `debug` or `trace`.
  level: info

serviceAccount:
  # Create the service account.
  create: true
  # The service account's name. Empty means the release's full name.
  name: ""
  # The service account's annotations.
  annotations: {}

rbac:
  # Create the roles and their bindings.
  create: true

# The container's requests and limits.
resources:
  requests: {cpu: 10m, memory: 96Mi}
# The pod's security context. It fixes no user id, so that OpenShift can choose one.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
# The container's security context.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# The labels of the nodes to run on.
nodeSelector: {}
# The pods' tolerations.
tolerations: []
# The pods' affinity.
affinity: {}
# Empty spreads replicas across nodes where possible. An entry without a `labelSelector` gets the controller's.
topologySpreadConstraints: []
# The pods' priority class.
priorityClassName: ""
# Further pod labels.
podLabels: {}
# Further pod annotations.
podAnnotations: {}
# Further arguments of `run`.
extraArgs: []
# Further environment variables, as in a container.
extraEnv: []
# Further volumes.
volumes: []
# Further volume mounts of the container.
volumeMounts: []

proxy:
  # Sets HTTPS_PROXY.
  https: ""
  # Sets HTTP_PROXY.
  http: ""
  # Sets NO_PROXY.
  noProxy: ""

podDisruptionBudget:
  # Create a PodDisruptionBudget.
  enabled: false
  # How many replicas a drain may take at once.
  maxUnavailable: 1

serviceMonitor:
  # Create a ServiceMonitor for the Prometheus operator.
  enabled: false
  # How often to scrape.
  interval: 30s
  # The labels by which your Prometheus selects it.
  labels: {}

podMonitor:
  # Create a PodMonitor instead of a ServiceMonitor.
  enabled: false
  # How often to scrape.
  interval: 30s
  # The labels by which your Prometheus selects it.
  labels: {}

prometheusRule:
  # Create a PrometheusRule with the alerts.
  enabled: false
  # The labels by which your Prometheus selects it.
  labels: {}
  # Further labels on every alert, for routing.
  alertLabels: {}
  # The names of alerts to leave out.
  disabled: []
  # Changes to alerts, as `NAME: {expr: ..., for: ..., labels: ..., annotations: ...}`.
  overrides: {}
  # The URL of your copy of this controller's troubleshooting page. Each alert's `runbook_url` then links to its entry.
  runbookUrl: ""

networkPolicy:
  # Create a NetworkPolicy.
  enabled: false
  # The peers that may reach the admin port, such as Prometheus. Empty means none.
  metricsFrom: []
  # Egress rules. The default allows all; the controller needs the apiserver, the registries and Trustee.
  egress: [{}]
