# The shipped ConsumerProfiles. `resource` is the kind's plural, for RBAC.
# Paths and pod labels follow the operators' sources of mid-2026. They have not been run against those operators.
autoscaling:
  resource: autoscalings
  spec:
    group: telemetry.openstack.org
    version: v1beta1
    kind: Autoscaling
    secretPaths: [spec.aodh.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: aodh}}
barbican:
  resource: barbicans
  spec:
    group: barbican.openstack.org
    version: v1beta1
    kind: Barbican
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: barbican}}
ceilometer:
  resource: ceilometers
  spec:
    group: telemetry.openstack.org
    version: v1beta1
    kind: Ceilometer
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: ceilometer}}
cinder:
  resource: cinders
  spec:
    group: cinder.openstack.org
    version: v1beta1
    kind: Cinder
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: cinder}}
cloudkitty:
  resource: cloudkitties
  spec:
    group: telemetry.openstack.org
    version: v1beta1
    kind: CloudKitty
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: cloudkitty}}
cyborg:
  resource: cyborgs
  spec:
    group: cyborg.openstack.org
    version: v1beta1
    kind: Cyborg
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods:
      matchExpressions:
        - key: service
          operator: In
          values: [cyborg-api, cyborg-conductor]
designate:
  resource: designates
  spec:
    group: designate.openstack.org
    version: v1beta1
    kind: Designate
    secretPaths: [spec.designateAPI.auth.applicationCredentialSecret]
    pods: {matchLabels: {component: designate-api}}
designateapi:
  resource: designateapis
  spec:
    group: designate.openstack.org
    version: v1beta1
    kind: DesignateAPI
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {component: designate-api}}
glance:
  resource: glances
  spec:
    group: glance.openstack.org
    version: v1beta1
    kind: Glance
    secretPaths: [spec.glanceAPIs.*.auth.applicationCredentialSecret]
    pods: {matchLabels: {service: glance}}
glanceapi:
  resource: glanceapis
  spec:
    group: glance.openstack.org
    version: v1beta1
    kind: GlanceAPI
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: glance}, nameLabel: owner}
heat:
  resource: heats
  spec:
    group: heat.openstack.org
    version: v1beta1
    kind: Heat
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: heat}}
instanceha:
  resource: instancehas
  spec:
    group: instanceha.openstack.org
    version: v1beta1
    kind: InstanceHa
    secretPaths: [spec.auth.applicationCredentialSecret]
    pods: {nameLabel: service}
ironic:
  resource: ironics
  spec:
    group: ironic.openstack.org
    version: v1beta1
    kind: Ironic
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods:
      matchLabels: {service: ironic}
      matchExpressions: [{key: component, operator: NotIn, values: [inspector]}]
ironic-inspector:
  resource: ironics
  spec:
    group: ironic.openstack.org
    version: v1beta1
    kind: Ironic
    secretPaths: [spec.ironicInspector.auth.applicationCredentialSecret]
    statusPaths: [status.inspectorApplicationCredentialSecret]
    pods: {matchLabels: {service: ironic, component: inspector}}
manila:
  resource: manilas
  spec:
    group: manila.openstack.org
    version: v1beta1
    kind: Manila
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: manila}}
neutronapi:
  resource: neutronapis
  spec:
    group: neutron.openstack.org
    version: v1beta1
    kind: NeutronAPI
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: neutron}}
nova:
  resource: nova
  spec:
    group: nova.openstack.org
    version: v1beta1
    kind: Nova
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods:
      matchExpressions:
        - key: service
          operator: In
          values: [nova-api, nova-compute, nova-conductor, nova-metadata, nova-novncproxy, nova-scheduler]
octavia:
  resource: octavias
  spec:
    group: octavia.openstack.org
    version: v1beta1
    kind: Octavia
    secretPaths:
      - spec.auth.applicationCredentialSecret
      - spec.octaviaAPI.auth.applicationCredentialSecret
      - spec.octaviaWorker.auth.applicationCredentialSecret
      - spec.octaviaHousekeeping.auth.applicationCredentialSecret
      - spec.octaviaHealthManager.auth.applicationCredentialSecret
    pods:
      matchExpressions:
        - key: service
          operator: In
          values: [octavia, octavia-healthmanager, octavia-housekeeping, octavia-worker]
octaviaapi:
  resource: octaviaapis
  spec:
    group: octavia.openstack.org
    version: v1beta1
    kind: OctaviaAPI
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: octavia}}
placementapi:
  resource: placementapis
  spec:
    group: placement.openstack.org
    version: v1beta1
    kind: PlacementAPI
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: placement}}
swift:
  resource: swifts
  spec:
    group: swift.openstack.org
    version: v1beta1
    kind: Swift
    secretPaths: [spec.swiftProxy.auth.applicationCredentialSecret]
    pods: {matchLabels: {service: swift, component: swift-proxy}}
swiftproxy:
  resource: swiftproxies
  spec:
    group: swift.openstack.org
    version: v1beta1
    kind: SwiftProxy
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods: {matchLabels: {service: swift, component: swift-proxy}}
watcher:
  resource: watchers
  spec:
    group: watcher.openstack.org
    version: v1beta1
    kind: Watcher
    secretPaths: [spec.auth.applicationCredentialSecret]
    statusPaths: [status.applicationCredentialSecret]
    pods:
      matchExpressions:
        - key: service
          operator: In
          values: [watcher-api, watcher-applier, watcher-decision-engine]
# With no version, the newest is read. Only from v1beta2 on does Ready say which generation it is about.
openstackcluster:
  resource: openstackclusters
  spec:
    group: infrastructure.cluster.x-k8s.io
    kind: OpenStackCluster
    secretPaths: [spec.identityRef.name]
    rereadsSecret: true
