apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: credentialguards.credentials.handover.dev
spec:
  group: credentials.handover.dev
  names:
    categories:
    - handover
    kind: CredentialGuard
    plural: credentialguards
    singular: credentialguard
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.holds
      name: Holds
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Keeps each credential Secret in its namespace until every consumer has rolled
          off it.
        properties:
          spec:
            description: Selects the consumers whose credential Secrets are held in this namespace.
            properties:
              finalizer:
                default: openstack.org/handover-ac-consumer
                description: |-
                  The finalizer of this guard's holds. keystone-operator honours only `openstack.org/*-ac-consumer`: any other
                  name keeps the Secret but not the credential. Never use an operator's own, such as
                  `openstack.org/heat-ac-consumer`, because each would remove the other's.
                pattern: >-
                  ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                type: string
              pods:
                description: Also holds the selected Secrets for any pod or workload that refers to them.
                nullable: true
                properties:
                  secretSelector:
                    description: Selects Secrets by their labels. `{}` selects all.
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                required:
                - secretSelector
                type: object
              profiles:
                description: |-
                  The ConsumerProfiles whose consumers are guarded. Removing one releases its holds, once no pod uses their
                  Secrets and no rotation is under way.
                items:
                  type: string
                type: array
            type: object
            x-kubernetes-validations:
            - message: name at least one profile, or set pods
              rule: (has(self.profiles) && size(self.profiles) > 0) || has(self.pods)
          status:
            description: What a guard holds, and why.
            nullable: true
            properties:
              conditions:
                description: "`Ready`; `CredentialExpiring` and `Stalled` while they are true."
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
              consumers:
                description: |-
                  Each consumer, with up to 200 Secrets in `held` and in `unprotected`, and in `blockedBy` what delays a release.
                  Beyond 2,000 consumers or 1 MiB the list is cut, starting with those that have nothing to report. No hold is
                  lost.
                items:
                  description: One consumer.
                  properties:
                    applicationCredentialSecret:
                      description: The Secret that is proven in use. Of several, the first.
                      nullable: true
                      type: string
                    blockedBy:
                      description: What keeps each Secret that it no longer names from being released.
                      nullable: true
                      type: string
                    held:
                      description: The Secrets that are held for it, up to 200.
                      items:
                        type: string
                      type: array
                    kind:
                      description: Its kind.
                      type: string
                    name:
                      description: Its name.
                      type: string
                    profile:
                      description: The profile by which it is read. Absent for pods and workloads.
                      nullable: true
                      type: string
                    unprotected:
                      description: |-
                        Secrets that it names and that cannot be held, because they are missing, are already being deleted or refuse
                        the write.
                      items:
                        type: string
                      type: array
                  required:
                  - kind
                  - name
                  type: object
                type: array
              firstExpiry:
                description: The earliest expiry among the held credentials of keystone-operator.
                format: date-time
                nullable: true
                type: string
              holds:
                default: 0
                description: How many holds the guard has.
                format: int64
                type: integer
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: CredentialGuard
        type: object
    served: true
    storage: true
    subresources:
      status: {}
