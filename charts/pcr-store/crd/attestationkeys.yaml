apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: attestationkeys.attestation.handover.dev
spec:
  group: attestation.handover.dev
  names:
    categories:
    - handover
    kind: AttestationKey
    plural: attestationkeys
    singular: attestationkey
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The attestation key of a trusted node's TPM.
        properties:
          spec:
            description: The attestation key of a trusted node's TPM.
            properties:
              publicKey:
                description: The RSA public key in PEM, of at least 2048 bits.
                maxLength: 8192
                type: string
              resources:
                description: |-
                  The paths of this node's secrets in Trustee, as REPOSITORY/TYPE/TAG, where any part may be `*`. Only keys that
                  list a path can read it, and it stays reserved after they are deleted. The default is `default/NAME/*`, with
                  this key's name or, for an imported key, its Machine's id.
                items:
                  description: A path of Trustee's resources, in which a part may be *.
                  maxLength: 320
                  pattern: ^((\*|[\w-][\w.-]*)/){2}(\*|[\w-][\w.-]*)$
                  type: string
                maxItems: 16
                nullable: true
                type: array
            required:
            - publicKey
            type: object
          status:
            nullable: true
            properties:
              akPublic:
                description: >-
                  The key that was last confirmed in Trustee. It stays trusted while the spec has
                  no valid key.
                nullable: true
                type: string
              conditions:
                default: []
                description: Ready means that Trustee trusts the key and reserves its paths.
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
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              superseded:
                description: Whether this is an imported key whose original the operator no longer admits.
                type: boolean
            type: object
        required:
        - spec
        title: AttestationKey
        type: object
    served: true
    storage: true
    subresources:
      status: {}
