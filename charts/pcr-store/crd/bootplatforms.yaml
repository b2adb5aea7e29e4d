apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bootplatforms.attestation.handover.dev
spec:
  group: attestation.handover.dev
  names:
    categories:
    - handover
    kind: BootPlatform
    plural: bootplatforms
    singular: bootplatform
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.secureBoot
      name: Secure Boot
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The firmware variables and state of a kind of machine.
        properties:
          spec:
            description: >-
              The firmware variables and state of a kind of machine. `pcr-store platform`
              prints one.
            properties:
              failedBootOptions:
                default: 0
                description: How many boot options fail before the one that works, such as an empty CD drive.
                format: uint8
                maximum: 32.0
                minimum: 0.0
                type: integer
              mokList:
                description: >-
                  The enrolled machine owner keys (MOK), as signature lists in base64. Leave out
                  those built into shim.
                type: string
              mokListX:
                description: The enrolled MOK revocations, in the same format.
                type: string
              phases:
                description: |-
                  The phases that systemd has measured when a node attests: os-separator, enter-initrd, leave-initrd, sysinit or
                  ready. If unset, the image's units decide. Set it to approve one stage only, or if a unit exists only in the
                  initrd.
                items:
                  description: "A word that systemd measures: os-separator into PCRs 4, 7, 12 and 14, the others into a UKI's PCR 11."
                  enum:
                  - os-separator
                  - enter-initrd
                  - leave-initrd
                  - sysinit
                  - ready
                  type: string
                nullable: true
                type: array
              sbatLevel:
                description: >-
                  The SbatLevel that the machine has stored. Shim measures it unless its own
                  level is newer.
                nullable: true
                type: string
              secureBoot:
                description: Whether Secure Boot is on.
                type: boolean
              ukiAdditions:
                description: |-
                  What these machines add to a UKI, in the order in which PCR 12 measures it. A boot with any other addition is
                  refused.
                items:
                  description: One measurement in PCR 12. It has exactly one of the two fields.
                  properties:
                    commandLine:
                      description: >-
                        A command line that the loader, an add-on or SMBIOS passes, exactly as it is
                        passed.
                      nullable: true
                      type: string
                    digest:
                      description: The event log's digest of any other addition, such as credentials.
                      nullable: true
                      pattern: ^[0-9a-f]{64}$
                      type: string
                  type: object
                type: array
              variables:
                description: |-
                  The firmware's Secure Boot keys, each in base64 and without the four attribute bytes of efivarfs. Without them
                  PCR 7 is not checked, so a trusted node can turn Secure Boot off, boot anything and fake an approved PCR 4.
                nullable: true
                properties:
                  db:
                    default: ""
                    description: The signatures that are allowed.
                    type: string
                  dbx:
                    default: ""
                    description: The signatures that are revoked.
                    type: string
                  kek:
                    default: ""
                    description: The key exchange keys.
                    type: string
                  pk:
                    default: ""
                    description: The platform key.
                    type: string
                type: object
            required:
            - secureBoot
            type: object
        required:
        - spec
        title: BootPlatform
        type: object
    served: true
    storage: true
