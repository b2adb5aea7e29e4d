apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: consumerprofiles.credentials.handover.dev
spec:
  group: credentials.handover.dev
  names:
    categories:
    - handover
    kind: ConsumerProfile
    plural: consumerprofiles
    singular: consumerprofile
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.group
      name: Group
      type: string
    - jsonPath: .spec.kind
      name: Kind
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Tells how a kind of resource names its credential Secret, and how it shows that
          a rollout is over.
        properties:
          spec:
            description: |-
              Tells the controller how one kind of consumer names its Secret, and which pods belong to it. Breaking or deleting a
              profile releases nothing.
            properties:
              group:
                default: ""
                description: The API group of the kind. Empty for the core group.
                type: string
              kind:
                description: The kind, which must be namespaced.
                minLength: 1
                type: string
              pods:
                description: |-
                  Selects the pods that use the credential. A rotation must replace all of them, through a new template if a
                  workload creates them. Without it, a release waits only for readiness, which can be stale, and for pods that
                  refer to the Secret.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that the pods' labels must meet.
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
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that the pods must have.
                    nullable: true
                    type: object
                  nameLabel:
                    description: >-
                      A pod label whose value is the consumer's name. Without it, consumers of one
                      kind wait for each other's pods.
                    nullable: true
                    type: string
                type: object
              readyCondition:
                default: Ready
                description: |-
                  The condition that is true once a rollout has finished. The status or the condition must have an
                  `observedGeneration`, and each that exists must be current. Without one, an old Secret is held until the
                  consumer is deleted.
                type: string
              rereadsSecret:
                description: |-
                  Set this if the consumer reads the Secret for each use, so that the issuer need not wait for it after an update.
                  Otherwise, without `pods`, the issuer waits until the old credential expires.
                type: boolean
              secretPaths:
                description: |-
                  Up to 32 fields that name a Secret in the consumer's namespace, such as `spec.auth.applicationCredentialSecret`.
                  `*` matches any key or index. An absent or empty field is ignored.
                items:
                  type: string
                maxItems: 32
                minItems: 1
                type: array
              statusPaths:
                description: |-
                  Up to 32 fields in which the consumer's operator records the previous Secret. They reveal a rotation that began
                  before the guard existed.
                items:
                  type: string
                maxItems: 32
                type: array
              version:
                description: The API version to read. The default is the one that the apiserver prefers.
                nullable: true
                type: string
            required:
            - kind
            - secretPaths
            type: object
        required:
        - spec
        title: ConsumerProfile
        type: object
    served: true
    storage: true
