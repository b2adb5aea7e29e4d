# The same list as the EtcdEncryption's spec.resources. The controller may list and patch these, and no others.
encryptedResources: [secrets]
# How long to wait for writes with the old key to finish. Keep it above the apiservers' --request-timeout.
writeDrain: 65s

agent:
  # Run an agent beside each plugin. Turn this off where the agents are sidecars, as in a hosted control plane.
  enabled: true
  # The plugin's socket on the node. Azure's plugin used /opt/azurekms.socket.
  pluginSocket: /run/kms-hsm/plugin.sock
  # The plugin's keyring file on the node, in a folder of its own.
  keyring: /var/lib/kms-hsm/keyring.json
  # The apiserver's EncryptionConfiguration on the node. Without it, no key is retired.
  # The agent mounts its whole folder read-only, so keep it in a folder of its own.
  encryptionConfig: /etc/kubernetes/encryption/encryption-config.yaml
  # The labels of exactly those nodes that run an apiserver.
  nodeSelector:
    node-role.kubernetes.io/control-plane: ""
  # The pods' tolerations. A missing agent blocks every rotation, so the default tolerates all taints.
  tolerations: [{operator: Exists}]
  # The pods' priority class.
  priorityClassName: system-node-critical
  # The pod's security context. The agent must run as the owner of the socket and of the keyring's folder.
  podSecurityContext:
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  # The container's requests and limits.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # Further arguments of `agent`.
  extraArgs: []
  # Further environment variables, as in a container.
  extraEnv: []
  # The pods' affinity.
  affinity: {}
  serviceAccount:
    # Empty means the release's full name and `-agent`. It is created if serviceAccount.create is set.
    name: ""

plugin:
  # With `serviceMonitor` or `podMonitor`, scrape the plugin's pods too. The chart does not install them.
  scrape: true
  # The namespace of the plugin's pods.
  namespace: kube-system
  # The labels of the plugin's pods. Empty means those of the static pod that `kms-hsm config` prints.
  selector: {}
  # The name of the plugin's metrics port.
  port: metrics

crds:
  # Install the CustomResourceDefinitions, unless another release owns them.
  enabled: true
  # Keep them, and so the EtcdEncryption, when the release is uninstalled.
  keep: true

# How many replicas to run. Only the leader works; another replica takes over if it fails.
replicaCount: 1

leaderElection:
  # Work only while holding a Lease. Needed for more than one replica.
  enabled: true

image:
  # Where you pushed the image.
  repository: localhost/handover/kms-hsm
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
  requests: {cpu: 10m, memory: 32Mi}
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
  # Egress rules. The default allows all; the controller and the agents need only the apiserver.
  egress: [{}]
