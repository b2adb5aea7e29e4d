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
            description: How to read one kind of consumer.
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
                  The pods that use the credential, all of which are replaced when it changes. Without it, the only evidence
                  is readiness, and that no pod refers to the Secret.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that their labels meet.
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
                    description: Labels that the pods have.
                    nullable: true
                    type: object
                  nameLabel:
                    description: >-
                      A label whose value is the consumer's name, to tell several consumers of one
                      kind apart.
                    nullable: true
                    type: string
                type: object
              readyCondition:
                default: Ready
                description: The condition that is true once a rollout is over.
                type: string
              rereadsSecret:
                description: >-
                  The consumer reads the Secret anew for each use, so it never keeps a credential
                  that was overwritten.
                type: boolean
              secretPaths:
                description: >-
                  The fields that name a Secret, such as `spec.auth.applicationCredentialSecret`.
                  `*` is any key or index.
                items:
                  type: string
                maxItems: 32
                minItems: 1
                type: array
              statusPaths:
                description: |-
                  The fields in which the consumer's own operator remembers the previous Secret. They are only read, to find a
                  rotation that began before the guard did.
                items:
                  type: string
                maxItems: 32
                type: array
              version:
                description: The version to read. When absent, the one that the apiserver prefers.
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
