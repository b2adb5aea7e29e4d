apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: approvedimages.attestation.handover.dev
spec:
  group: attestation.handover.dev
  names:
    categories:
    - handover
    kind: ApprovedImage
    plural: approvedimages
    singular: approvedimage
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Committed")].status
      name: Committed
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.image
      name: Image
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A bootable image that nodes may run.
        properties:
          spec:
            description: A bootable image that nodes may run.
            properties:
              chain:
                description: The boot chain. Set it if the image's files allow more than one.
                enum:
                - auto
                - shim-grub
                - shim-uki
                - uki
                - systemd-boot
                - shim-systemd-boot
                - null
                nullable: true
                type: string
              image:
                description: The image, as NAME@sha256:DIGEST. It cannot be changed.
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: "image is immutable: approve another one"
                  rule: self == oldSelf
                - message: image must end in @sha256:DIGEST
                  rule: self.matches('^[^@ ]+@sha256:[0-9a-f]{64}$')
              imagePullSecrets:
                description: Secrets of type kubernetes.io/dockerconfigjson with logins for the registry.
                items:
                  description: Another object in the same namespace.
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      minLength: 1
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
              overrides:
                description: >-
                  Settings for boot binaries whose version pcr-store does not know. Check them
                  with pcr-store explain.
                nullable: true
                properties:
                  kernelEvents:
                    description: >-
                      How many times the kernel is measured into PCR 4, from 0 to 2. It applies to
                      every platform.
                    format: uint8
                    maximum: 2.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  shimVersion:
                    description: Treat shim as this version, such as 16.1.
                    nullable: true
                    type: string
                  systemdVersion:
                    description: Treat systemd-stub and systemd-boot as this version, such as 257.
                    format: uint16
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
              platformRefs:
                description: |-
                  The BootPlatforms of the machines that boot this image. If empty, the one named default is used. If that does
                  not exist either, the image is not published.
                items:
                  description: Another object in the same namespace.
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      minLength: 1
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
            required:
            - image
            type: object
          status:
            description: The PCR values of one image, on one platform, at one stage of the boot.
            nullable: true
            properties:
              chain:
                description: The boot chain that was used.
                enum:
                - auto
                - shim-grub
                - shim-uki
                - uki
                - systemd-boot
                - shim-systemd-boot
                - null
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  Committed means that the predicted values are stored here. Ready means that Trustee enforces them. Stalled means
                  that the image is refused.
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
              files:
                description: The boot files that were used.
                items:
                  description: A file that a prediction rests on.
                  properties:
                    digest:
                      description: Its Authenticode digest.
                      pattern: ^[0-9a-f]{64}$
                      type: string
                    path:
                      description: Its path in the image.
                      type: string
                    role:
                      description: "Its part in the chain: shim, grub, kernel, systemd-boot or uki."
                      type: string
                  required:
                  - digest
                  - path
                  - role
                  type: object
                type: array
              handoff:
                description: >-
                  The data needed to combine this image's loader and kernel with those of other
                  images.
                nullable: true
                properties:
                  authorities:
                    description: >-
                      The PCR 7 digests that vouch for the kernel or UKI, even those that an earlier
                      binary caused already.
                    items:
                      pattern: ^[0-9a-f]{64}$
                      type: string
                    type: array
                  kernel:
                    description: The digest of the kernel that GRUB starts, whether or not it is measured.
                    nullable: true
                    pattern: ^[0-9a-f]{64}$
                    type: string
                  shimKeys:
                    description: How this image's shim logs each certificate that it trusts.
                    items:
                      description: A certificate that shim trusts. Two shims may log the same one differently.
                      properties:
                        certificate:
                          description: The digest of the certificate.
                          pattern: ^[0-9a-f]{64}$
                          type: string
                        hash:
                          description: What extends PCR 7 when it vouches for a binary.
                          pattern: ^[0-9a-f]{64}$
                          type: string
                      required:
                      - certificate
                      - hash
                      type: object
                    type: array
                type: object
              imported:
                description: Whether the values came from pcr-store import instead of a prediction.
                type: boolean
              inputs:
                description: >-
                  A digest of the spec, the platforms and pcr-store's version. The values are
                  computed again when it changes.
                nullable: true
                pattern: ^[0-9a-f]{64}$
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              pcrs:
                description: The PCR values for the first platform, and the events that produce them.
                items:
                  description: A PCR's value and the events that lead to it.
                  properties:
                    events:
                      default: []
                      description: The events, in order.
                      items:
                        description: One measurement.
                        properties:
                          hash:
                            description: The digest that extends it.
                            pattern: ^[0-9a-f]{64}$
                            type: string
                          id:
                            description: What is measured, such as Pcr4Shim.
                            type: string
                          name:
                            description: The type of the event.
                            type: string
                          pcr:
                            description: The PCR that it extends.
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                        required:
                        - hash
                        - id
                        - name
                        - pcr
                        type: object
                      type: array
                    id:
                      description: The PCR's number.
                      format: uint8
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                    value:
                      description: Its value in the SHA-256 bank.
                      pattern: ^[0-9a-f]{64}$
                      type: string
                  required:
                  - id
                  - value
                  type: object
                type: array
              phases:
                description: >-
                  The systemd phases that these values include. With none, they are the values
                  when the kernel starts.
                items:
                  description: "A word that systemd measures: os-separator into PCRs 4, 7, 12 and 14, the others into a UKI's PCR 11."
                  enum:
                  - os-separator
                  - enter-initrd
                  - leave-initrd
                  - sysinit
                  - ready
                  type: string
                type: array
              platform:
                description: >-
                  The BootPlatform that these values are for. Without one, they assume Secure
                  Boot and no enrolled keys.
                nullable: true
                type: string
              published:
                description: Whether this image's values were ever confirmed in a Trustee.
                type: boolean
              rejectedLogins:
                description: >-
                  The logins that the registry rejected. Each is tried again within an hour, or
                  when its Secret changes.
                items:
                  properties:
                    at:
                      description: When it was rejected.
                      format: date-time
                      nullable: true
                      type: string
                    entry:
                      description: Which of its logins for this image, from 0 for the most specific.
                      format: uint8
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                    resourceVersion:
                      description: The version of it that was read.
                      type: string
                    secret:
                      description: The pull secret.
                      type: string
                  required:
                  - entry
                  - resourceVersion
                  - secret
                  type: object
                type: array
              variants:
                description: The values for further platforms and boot stages.
                items:
                  description: The PCR values of one image, on one platform, at one stage of the boot.
                  properties:
                    handoff:
                      description: >-
                        The data needed to combine this image's loader and kernel with those of other
                        images.
                      nullable: true
                      properties:
                        authorities:
                          description: >-
                            The PCR 7 digests that vouch for the kernel or UKI, even those that an earlier
                            binary caused already.
                          items:
                            pattern: ^[0-9a-f]{64}$
                            type: string
                          type: array
                        kernel:
                          description: The digest of the kernel that GRUB starts, whether or not it is measured.
                          nullable: true
                          pattern: ^[0-9a-f]{64}$
                          type: string
                        shimKeys:
                          description: How this image's shim logs each certificate that it trusts.
                          items:
                            description: A certificate that shim trusts. Two shims may log the same one differently.
                            properties:
                              certificate:
                                description: The digest of the certificate.
                                pattern: ^[0-9a-f]{64}$
                                type: string
                              hash:
                                description: What extends PCR 7 when it vouches for a binary.
                                pattern: ^[0-9a-f]{64}$
                                type: string
                            required:
                            - certificate
                            - hash
                            type: object
                          type: array
                      type: object
                    imported:
                      description: Whether the values came from pcr-store import instead of a prediction.
                      type: boolean
                    pcrs:
                      description: The PCR values for the first platform, and the events that produce them.
                      items:
                        description: A PCR's value and the events that lead to it.
                        properties:
                          events:
                            default: []
                            description: The events, in order.
                            items:
                              description: One measurement.
                              properties:
                                hash:
                                  description: The digest that extends it.
                                  pattern: ^[0-9a-f]{64}$
                                  type: string
                                id:
                                  description: What is measured, such as Pcr4Shim.
                                  type: string
                                name:
                                  description: The type of the event.
                                  type: string
                                pcr:
                                  description: The PCR that it extends.
                                  format: uint8
                                  maximum: 255.0
                                  minimum: 0.0
                                  type: integer
                              required:
                              - hash
                              - id
                              - name
                              - pcr
                              type: object
                            type: array
                          id:
                            description: The PCR's number.
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                          value:
                            description: Its value in the SHA-256 bank.
                            pattern: ^[0-9a-f]{64}$
                            type: string
                        required:
                        - id
                        - value
                        type: object
                      type: array
                    phases:
                      description: >-
                        The systemd phases that these values include. With none, they are the values
                        when the kernel starts.
                      items:
                        description: "A word that systemd measures: os-separator into PCRs 4, 7, 12 and 14, the others into a UKI's PCR 11."
                        enum:
                        - os-separator
                        - enter-initrd
                        - leave-initrd
                        - sysinit
                        - ready
                        type: string
                      type: array
                    platform:
                      description: >-
                        The BootPlatform that these values are for. Without one, they assume Secure
                        Boot and no enrolled keys.
                      nullable: true
                      type: string
                  type: object
                type: array
            type: object
        required:
        - spec
        title: ApprovedImage
        type: object
    served: true
    storage: true
    subresources:
      status: {}
