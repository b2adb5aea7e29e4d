apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdencryptions.kms.handover.dev
spec:
  group: kms.handover.dev
  names:
    kind: EtcdEncryption
    plural: etcdencryptions
    singular: etcdencryption
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.azure.activeKey.keyVersion
      name: Key version
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    - jsonPath: .status.keysCheckedAt
      name: Keys checked
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Which Azure key encrypts etcd, and what has been proven about the data.
        properties:
          spec:
            description: Names the key that encrypts etcd. A cluster has one, named `cluster`.
            properties:
              apiServers:
                description: The number of apiservers. The controller waits until it sees exactly that many.
                format: int32
                maximum: 100.0
                minimum: 1.0
                type: integer
              azure:
                description: The keys in Azure.
                properties:
                  activeKey:
                    description: The key to write with. Changing it starts a rotation.
                    properties:
                      keyName:
                        description: The key's name.
                        maxLength: 127
                        minLength: 1
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                      keyVaultName:
                        description: The vault's name.
                        maxLength: 24
                        minLength: 3
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                      keyVersion:
                        description: The key's version.
                        maxLength: 255
                        minLength: 1
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                    required:
                    - keyName
                    - keyVaultName
                    - keyVersion
                    type: object
                  backupKey:
                    description: >-
                      A further key to read with, in the same vault. It is not retired while it is
                      named here.
                    nullable: true
                    properties:
                      keyName:
                        description: The key's name.
                        maxLength: 127
                        minLength: 1
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                      keyVaultName:
                        description: The vault's name.
                        maxLength: 24
                        minLength: 3
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                      keyVersion:
                        description: The key's version.
                        maxLength: 255
                        minLength: 1
                        pattern: ^[A-Za-z0-9-]+$
                        type: string
                    required:
                    - keyName
                    - keyVaultName
                    - keyVersion
                    type: object
                  ciphertextEncoding:
                    description: |-
                      How RSA ciphertext is stored: `azure` for Azure's plugin to read, `openshift` for OpenShift's from 4.19. Setting
                      or changing it rewrites all data twice. Without it the plugins' flag decides, or else the data that they find.
                    enum:
                    - azure
                    - openshift
                    - null
                    nullable: true
                    type: string
                  cloud:
                    default: AzurePublicCloud
                    description: |-
                      AzurePublicCloud, AzureUSGovernmentCloud, AzureChinaCloud, AzureGermanCloud or AzureBleuCloud. It must stay
                      the cloud of the keys in use.
                    maxLength: 64
                    type: string
                  followVersions:
                    default: false
                    description: |-
                      Rotate to each new version of the active key, such as those that the vault's rotation policy makes. The plugins
                      look every 10 minutes. You need not update `activeKey` until you turn this off.
                    type: boolean
                  keyVaultType:
                    default: KeyVault
                    description: >-
                      The service that holds the keys. It cannot change, even if you recreate the
                      resource.
                    enum:
                    - KeyVault
                    - ManagedHSM
                    type: string
                required:
                - activeKey
                type: object
                x-kubernetes-validations:
                - message: keyVaultType is immutable
                  rule: self.keyVaultType == oldSelf.keyVaultType
                - message: activeKey and backupKey must be in the same vault
                  rule: "!has(self.backupKey) || self.backupKey.keyVaultName.lowerAscii() == self.activeKey.keyVaultName.lowerAscii()"
              backupRetention:
                default: 720h
                description: >-
                  How long you keep etcd backups. A key is retired once it has been unused for
                  this long.
                maxLength: 32
                pattern: ^(0|([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h|d))+)$
                type: string
              expiryWarning:
                default: 720h
                description: How long before the write key expires the condition `KeyExpiring` becomes true.
                maxLength: 32
                pattern: ^(0|([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h|d))+)$
                type: string
              outsideDataRewrittenAt:
                description: |-
                  When you last rewrote the data of the plugins' other clients, such as an aggregated apiserver, as in
                  `2026-01-31T12:00:00Z`. Their earlier uses of a key no longer keep it from retiring. It cannot be in the future.
                maxLength: 64
                nullable: true
                type: string
              providerName:
                description: >-
                  The name of the KMS v2 provider that comes first in the apiservers'
                  EncryptionConfiguration.
                maxLength: 253
                minLength: 1
                pattern: ^[^:]+$
                type: string
              resources:
                default:
                - secrets
                description: |-
                  Every encrypted resource, as the EncryptionConfiguration names it, such as `secrets` or
                  `widgets.example.com`. Wildcards are not allowed. Give the chart's `encryptedResources` the same list.
                items:
                  maxLength: 317
                  pattern: ^[a-z0-9][a-z0-9.-]*$
                  type: string
                maxItems: 100
                minItems: 1
                type: array
              rewritesPerSecond:
                default: 100
                description: How many objects to rewrite per second. 0 sets no limit.
                format: int32
                maximum: 2147483647.0
                minimum: 0.0
                type: integer
              suspend:
                default: false
                description: Pauses rotating and rewriting. The plugins keep their current keyring.
                type: boolean
            required:
            - apiServers
            - azure
            - providerName
            type: object
          status:
            description: What has been proven, and what is in the way.
            nullable: true
            properties:
              apiServers:
                description: Each apiserver's counters when they were last read.
                items:
                  description: >-
                    How often one apiserver process has used anything but the write key, by key id
                    hash or by resource and prefix.
                  properties:
                    failedReads:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: What it failed to decrypt, by resource.
                      type: object
                    lease:
                      description: The name of its identity Lease.
                      type: string
                    oldReads:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: What it read.
                      type: object
                    oldWrites:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: What it wrote.
                      type: object
                    started:
                      description: Its `process_start_time_seconds`.
                      type: string
                  required:
                  - lease
                  - started
                  type: object
                type: array
              conditions:
                description: >-
                  Ready, EtcdDataEncryptionUpToDate and KeyExpiring; Reconciling or Stalled while
                  they are true.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              conversion:
                description: >-
                  Whether the plugins have met data that must be rewritten in the keyring's
                  encoding.
                properties:
                  due:
                    description: Whether some may be in the other encoding, and the rewrite has yet to begin.
                    type: boolean
                  lastStrays:
                    additionalProperties:
                      type: string
                    description: When each node's plugin last met the other encoding, by that node's clock.
                    type: object
                type: object
              history:
                description: The last five finished rotations, newest first.
                items:
                  description: A move from one key to another.
                  properties:
                    completedAt:
                      description: When it was verified.
                      nullable: true
                      type: string
                    from:
                      description: The write key before. Absent for the first verification of a cluster.
                      nullable: true
                      type: string
                    startedAt:
                      description: When it began.
                      type: string
                    to:
                      description: The write key after.
                      type: string
                  required:
                  - startedAt
                  - to
                  type: object
                type: array
              keyring:
                description: The keyring that every node should have.
                nullable: true
                properties:
                  encoding:
                    description: >-
                      The encoding that every plugin writes, whatever its flags say. Absent if each
                      goes by its own.
                    enum:
                    - azure
                    - openshift
                    - null
                    nullable: true
                    type: string
                  epoch:
                    description: Rises with every change. 0 is a plugin that runs on its flags.
                    format: int64
                    type: integer
                  interim:
                    description: >-
                      Whether they write under the interim key id, which makes all data stale,
                      whatever its encoding.
                    type: boolean
                  read:
                    description: Keys that only decrypt, and may yet become the write key.
                    items:
                      type: string
                    type: array
                  superseded:
                    description: Former write keys, oldest first. They decrypt, and never encrypt again.
                    items:
                      type: string
                    type: array
                  version:
                    description: "The version of this format: 1."
                    format: int32
                    type: integer
                  write:
                    description: The key that encrypts.
                    type: string
                required:
                - epoch
                - version
                - write
                type: object
              keys:
                description: Each key, and whether data may need it.
                items:
                  description: One key.
                  properties:
                    expiresAt:
                      description: When it stops encrypting.
                      nullable: true
                      type: string
                    fingerprint:
                      description: Its fingerprint, as HyperShift computes it.
                      type: string
                    heldBy:
                      description: What keeps it from being retired, apart from time.
                      nullable: true
                      type: string
                    lastUses:
                      additionalProperties:
                        type: string
                      description: When each node's plugin was last asked to decrypt with it, by that node's clock.
                      type: object
                    onceRetired:
                      description: Whether it was ever reported as Retired. Such a key never becomes the write key.
                      type: boolean
                    outsideUse:
                      description: >-
                        The last use of it that no kube-apiserver counts. It holds the key until
                        `spec.outsideDataRewrittenAt` is later.
                      nullable: true
                      properties:
                        at:
                          description: When it was, by the apiservers' clock.
                          type: string
                        node:
                          description: The plugin's node.
                          type: string
                      required:
                      - at
                      - node
                      type: object
                    retiresAt:
                      description: When the last backup that needs it is gone.
                      nullable: true
                      type: string
                    state:
                      description: Only a Retired key is safe to disable.
                      enum:
                      - Pending
                      - Staged
                      - Active
                      - ReadOnly
                      - Unverified
                      - Unused
                      - Retired
                      type: string
                    unusedSince:
                      description: When live data was first proven not to need it. Any later use clears this.
                      nullable: true
                      type: string
                    url:
                      description: Its URL.
                      type: string
                  required:
                  - fingerprint
                  - state
                  - url
                  type: object
                type: array
              keysCheckedAt:
                description: |-
                  When the Unused and Retired keys were last checked. A running controller renews it every 5 to 10 minutes. If it
                  is older, do not trust those states.
                nullable: true
                type: string
              nodes:
                description: A summary of each node's report.
                items:
                  description: One node.
                  properties:
                    current:
                      description: Whether its report is fresh and shows the wanted keyring.
                      type: boolean
                    encoding:
                      description: The encoding that its plugin writes.
                      enum:
                      - azure
                      - openshift
                      - null
                      nullable: true
                      type: string
                    epoch:
                      description: The epoch that its plugin serves.
                      format: int64
                      nullable: true
                      type: integer
                    name:
                      description: Its name.
                      type: string
                    problem:
                      description: What is wrong on the node.
                      nullable: true
                      type: string
                    writeKey:
                      description: The key that its plugin writes with.
                      nullable: true
                      type: string
                  required:
                  - current
                  - name
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this describes.
                format: int64
                nullable: true
                type: integer
              observedUid:
                description: >-
                  The UID of the resource that this was written for. A status that is restored
                  onto another is verified again.
                nullable: true
                type: string
              phase:
                default: ReadOnlyDeploy
                description: The current step of the rotation.
                enum:
                - ReadOnlyDeploy
                - WritePromote
                - Migrating
                - Completed
                type: string
              progress:
                description: The latest pass over the data.
                nullable: true
                properties:
                  conclusive:
                    description: >-
                      Whether it began after the last write under an old key must have landed. Only
                      such a pass can verify.
                    type: boolean
                  cursor:
                    description: Where the list of that resource goes on.
                    nullable: true
                    type: string
                  error:
                    description: Why the current resource cannot be listed.
                    nullable: true
                    type: string
                  pending:
                    description: The resources that it has not finished, starting with the current one.
                    items:
                      type: string
                    type: array
                  refusals:
                    description: The first of those.
                    items:
                      description: An object that could not be patched.
                      properties:
                        message:
                          description: The apiserver's answer.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          nullable: true
                          type: string
                        resource:
                          description: Its resource.
                          type: string
                      required:
                      - message
                      - name
                      - resource
                      type: object
                    type: array
                  refused:
                    description: How many objects could not be patched.
                    format: int64
                    type: integer
                  remaining:
                    description: About how many objects of the current resource are left, if the apiserver says.
                    format: int64
                    nullable: true
                    type: integer
                  settled:
                    description: How many objects were patched or found gone.
                    format: int64
                    type: integer
                required:
                - conclusive
                - refused
                - settled
                type: object
              proof:
                description: Present once every apiserver is proven to write with the write key.
                nullable: true
                properties:
                  nodes:
                    description: The nodes that reported.
                    items:
                      type: string
                    type: array
                  passes:
                    description: How many passes over the data have begun since.
                    format: int32
                    type: integer
                  providerName:
                    description: The provider that they wrote under.
                    type: string
                  resources:
                    description: The resources that they wrote.
                    items:
                      type: string
                    type: array
                  since:
                    description: When every apiserver was seen to write with the write key.
                    type: string
                  verifiedAt:
                    description: When a whole pass met no other key.
                    nullable: true
                    type: string
                required:
                - nodes
                - passes
                - providerName
                - resources
                - since
                type: object
              queuedKey:
                description: The key that waits for the current rotation to end.
                nullable: true
                type: string
              rotation:
                description: The rotation under way.
                nullable: true
                properties:
                  completedAt:
                    description: When it was verified.
                    nullable: true
                    type: string
                  from:
                    description: The write key before. Absent for the first verification of a cluster.
                    nullable: true
                    type: string
                  startedAt:
                    description: When it began.
                    type: string
                  to:
                    description: The write key after.
                    type: string
                required:
                - startedAt
                - to
                type: object
              servedBy:
                description: |-
                  The Lease, as `NAMESPACE/NAME`, of the controller that serves this resource. Other releases wait while that
                  Lease is renewed.
                nullable: true
                type: string
              uncheckedResources:
                description: |-
                  Resources and wildcards that an apiserver's loaded EncryptionConfiguration has ever encrypted with KMS, and that
                  `spec.resources` lacks. No key is retired while there is one.
                items:
                  type: string
                type: array
              undeclaredResources:
                description: >-
                  Resources that an apiserver was seen to encrypt with KMS, and that
                  `spec.resources` lacks.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: EtcdEncryption
        type: object
        x-kubernetes-validations:
        - message: there is one etcd, so the name must be cluster
          rule: self.metadata.name == 'cluster'
    served: true
    storage: true
    subresources:
      status: {}
