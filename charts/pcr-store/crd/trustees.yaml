apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trustees.attestation.handover.dev
spec:
  group: attestation.handover.dev
  names:
    categories:
    - handover
    kind: Trustee
    plural: trustees
    singular: trustee
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Enforcing")].status
      name: Enforcing
      type: string
    - jsonPath: .status.conditions[?(@.type=="PolicyInstalled")].reason
      name: Policy
      type: string
    - jsonPath: .status.combinations
      name: Combinations
      type: integer
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The Trustee server to which this namespace's images and keys are published.
        properties:
          spec:
            description: The Trustee server to which this namespace's images and keys are published.
            properties:
              external:
                description: >-
                  Connects to a Trustee that someone else runs. Set exactly one of external and
                  managed. You cannot switch later.
                nullable: true
                properties:
                  adminKeySecretRef:
                    description: A Secret whose private.key is an administrator's Ed25519 key, in PEM.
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
                  audience:
                    description: >-
                      The aud claim of pcr-store's admin tokens, if Trustee requires one. v0.20.0
                      rejects a token that has it.
                    maxLength: 1024
                    nullable: true
                    type: string
                  caBundle:
                    description: >-
                      The certificate authorities to trust for this Trustee, in PEM. They replace the
                      system's.
                    nullable: true
                    type: string
                  issuer:
                    description: |-
                      The iss claim of pcr-store's admin tokens, if Trustee requires one. Trustee's chart requires TrusteeInHelm, and
                      its compose file TrusteeInDocker.
                    maxLength: 1024
                    nullable: true
                    type: string
                  takeOver:
                    description: |-
                      Installs pcr-store's policies, and overwrites values that others wrote. The first time, it waits while any node
                      would gain or lose access.
                    type: boolean
                  url:
                    description: >-
                      The address of Trustee's Key Broker Service, without /kbs/v0. Redirects are not
                      followed.
                    pattern: ^https?://[^@?# ]+$
                    type: string
                required:
                - adminKeySecretRef
                - url
                type: object
              ignoreUpstreamKeys:
                description: |-
                  Stops trusting the keys that the trusted-execution-clusters operator approves in this namespace, including those
                  left after its CRD was deleted.
                type: boolean
              keepResourcePolicy:
                description: |-
                  Keeps your own resource policy, which then decides which key gets which secret. It must require an affirming
                  verdict. pcr-store only tests that it denies an unknown key.
                type: boolean
              managed:
                description: >-
                  Has pcr-store deploy a Trustee from the chart's trusteeImage, and keep it up to
                  date.
                nullable: true
                properties:
                  adminSchema:
                    description: |-
                      How the image configures administrators: Personas in Trustee v0.20, and Roles later. If unset, the pod detects
                      it.
                    enum:
                    - Personas
                    - Roles
                    - null
                    nullable: true
                    type: string
                  affinity:
                    additionalProperties: true
                    description: |-
                      The pod's affinity. Trustee publishes no arm64 image, so the pod runs on amd64 unless you set a nodeAffinity
                      here or an architecture in nodeSelector.
                    type: object
                  claimRef:
                    description: |-
                      Your own PersistentVolumeClaim for Trustee's storage, which the pod's user or group must be able to write to. If
                      unset, pcr-store creates one and never deletes it.
                    nullable: true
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
                  imagePullSecrets:
                    description: Secrets for pulling Trustee's image.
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
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: The pod's node selector.
                    type: object
                  plainHttp:
                    description: >-
                      Serves plain HTTP. Anyone who sees the traffic gets an admin token that is
                      valid for 5 to 20 minutes.
                    type: boolean
                  priorityClassName:
                    description: The pod's priority class.
                    nullable: true
                    type: string
                  resources:
                    description: The container's requests and limits.
                    nullable: true
                    properties:
                      claims:
                        description: |-
                          Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.

                          This is an alpha field and requires enabling the DynamicResourceAllocation feature gate.

                          This field is immutable. It can only be set for containers.
                        items:
                          description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                          properties:
                            name:
                              description: >-
                                Name must match the name of one entry in pod.spec.resourceClaims of the Pod
                                where this field is used. It makes that resource available inside a container.
                              type: string
                            request:
                              description: >-
                                Request is the name chosen for a request in the referenced claim. If empty,
                                everything from the claim is made available, otherwise only the result of this
                                request.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          description: |-
                            Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                            The serialization format is:

                            ``` <quantity>        ::= <signedNumber><suffix>

                            	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                            <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                            	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                            <decimalSI>       ::= m | "" | k | M | G | T | P | E

                            	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                            <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                            No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                            When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                            Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                            - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                            The sign will be omitted unless the number is negative.

                            Examples:

                            - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                            Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                            Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                            This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                          x-kubernetes-int-or-string: true
                        description: "Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                      requests:
                        additionalProperties:
                          description: |-
                            Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                            The serialization format is:

                            ``` <quantity>        ::= <signedNumber><suffix>

                            	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                            <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                            	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                            <decimalSI>       ::= m | "" | k | M | G | T | P | E

                            	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                            <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                            No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                            When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                            Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                            - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                            The sign will be omitted unless the number is negative.

                            Examples:

                            - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                            Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                            Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                            This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                          x-kubernetes-int-or-string: true
                        description: "Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                    type: object
                  runAsUser:
                    description: >-
                      The user and group to run as. The default is 65532. Set 0 to let OpenShift
                      choose.
                    format: uint32
                    maximum: 2147483647.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  serverNames:
                    description: |-
                      The host names and IP addresses at which nodes reach Trustee. They are added to the certificate that pcr-store
                      makes.
                    items:
                      maxLength: 253
                      pattern: ^(\*\.)?[\w.-]+$|^[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*$
                      type: string
                    maxItems: 32
                    type: array
                  stopped:
                    description: |-
                      Stops the pod, for example while you back up or restore its volume. pcr-store undoes any scaling of the
                      Deployment.
                    type: boolean
                  storageClassName:
                    description: The storage class of the claim that pcr-store makes.
                    nullable: true
                    type: string
                  tlsSecretRef:
                    description: |-
                      A TLS Secret to serve instead of pcr-store's certificate. It must also be valid for NAME-kbs.NAMESPACE.svc, or
                      for the host in url. pcr-store trusts the Secret's ca.crt, or else the system's authorities. The pod restarts
                      within a minute of a change.
                    nullable: true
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
                  tolerations:
                    description: The pod's tolerations.
                    items:
                      description: >-
                        The pod this Toleration is attached to tolerates any taint that matches the
                        triple <key,value,effect> using the matching operator <operator>.
                      properties:
                        effect:
                          description: >-
                            Effect indicates the taint effect to match. Empty means match all taint
                            effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                          type: string
                        key:
                          description: >-
                            Key is the taint key that the toleration applies to. Empty means match all
                            taint keys. If the key is empty, operator must be Exists; this combination means to
                            match all values and all keys.
                          type: string
                        operator:
                          description: >-
                            Operator represents a key's relationship to the value. Valid operators are
                            Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                            that a pod can tolerate all taints of a particular category.
                          type: string
                        tolerationSeconds:
                          description: >-
                            TolerationSeconds represents the period of time the toleration (which must be
                            of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                            default, it is not set, which means tolerate the taint forever (do not evict). Zero
                            and negative values will be treated as 0 (evict immediately) by the system.
                          format: int64
                          type: integer
                        value:
                          description: >-
                            Value is the taint value the toleration matches to. If the operator is Exists,
                            the value should be empty, otherwise just a regular string.
                          type: string
                      type: object
                    type: array
                  url:
                    description: The address at which pcr-store reaches Trustee, if not through its Service.
                    nullable: true
                    pattern: ^https?://[^@?# ]+$
                    type: string
                type: object
              requestLimitBytes:
                description: |-
                  The largest request that Trustee accepts, from 4 KiB to 32 MiB. The default is 2 MiB, as in Trustee. A managed
                  Trustee is configured to match.
                format: uint32
                maximum: 33554432.0
                minimum: 4096.0
                nullable: true
                type: integer
              requireTrustedKey:
                default: true
                description: |-
                  Admits only TPMs with a trusted key. Azure's SEV-SNP vTPM presents no key, so it needs false. With false,
                  anyone's Azure machine with approved PCRs gets every path that is not reserved, as its launch measurement is not
                  checked.
                type: boolean
              sharedResources:
                description: |-
                  Entries of status.reservedResources to share with all approved nodes again. Delete their secrets first. An entry
                  must match exactly, and has no effect while a key lists it.
                items:
                  description: A path of Trustee's resources, in which a part may be *.
                  maxLength: 320
                  pattern: ^((\*|[\w-][\w.-]*)/){2}(\*|[\w-][\w.-]*)$
                  type: string
                maxItems: 4096
                type: array
            type: object
            x-kubernetes-validations:
            - message: set exactly one of external and managed
              rule: has(self.external) != has(self.managed)
            - message: a Trustee cannot change between external and managed
              rule: has(self.managed) == has(oldSelf.managed)
            - message: set at most one of tlsSecretRef and plainHttp
              rule: "!has(self.managed) || !has(self.managed.tlsSecretRef) || !has(self.managed.plainHttp) || !self.managed.plainHttp"
          status:
            nullable: true
            properties:
              combinations:
                default: 0
                description: How many combinations of PCR values are approved.
                format: uint32
                minimum: 0.0
                type: integer
              conditions:
                default: []
                description: |-
                  Ready means that Trustee holds and enforces everything that is approved. The others are Enforcing,
                  PolicyInstalled, WithinLimit, Deployed (if managed) and MatchesUpstream (beside the operator).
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
              crds:
                additionalProperties:
                  type: string
                description: >-
                  The UID of each CRD, by name. It lets pcr-store tell a reinstalled CRD from
                  deleted objects.
                type: object
              image:
                description: The image of the managed Trustee's last available pod.
                nullable: true
                type: string
              keys:
                default: 0
                description: How many attestation keys are trusted.
                format: uint32
                minimum: 0.0
                type: integer
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              operatorVersion:
                description: The version of pcr-store that completed the managed Trustee's last rollout.
                nullable: true
                type: string
              ownership:
                description: Which Trustee resource owns the values, and whether the takeover has happened.
                nullable: true
                properties:
                  claimed:
                    description: >-
                      The value of the annotation handover.dev/claim that has taken effect. A claim
                      counts once.
                    nullable: true
                    type: string
                  owner:
                    description: The UID of the owner's Namespace, a slash, and the name of its Trustee resource.
                    type: string
                  takenOver:
                    description: >-
                      Whether the takeover has happened. From then on, policies are restored without
                      a comparison.
                    type: boolean
                  url:
                    description: The address of the Trustee.
                    type: string
                required:
                - owner
                - url
                type: object
              published:
                description: Whether Trustee was ever confirmed to hold what this namespace approves.
                type: boolean
              publishedBy:
                description: >-
                  This resource's UID when published was set. A different UID shows that the
                  status came from a backup.
                nullable: true
                type: string
              reservedResources:
                description: >-
                  The reserved paths, including those of deleted keys. Only a key that lists such
                  a path can read it.
                items:
                  description: A path of Trustee's resources, in which a part may be *.
                  maxLength: 320
                  pattern: ^((\*|[\w-][\w.-]*)/){2}(\*|[\w-][\w.-]*)$
                  type: string
                type: array
              takeoverWaits:
                description: >-
                  Whether the takeover is waiting. It then keeps waiting even if Trustee loses
                  its storage.
                type: boolean
              version:
                description: The tag or digest of the image that the managed Trustee runs.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Trustee
        type: object
    served: true
    storage: true
    subresources:
      status: {}
