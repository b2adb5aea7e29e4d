apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: applicationcredentials.credentials.handover.dev
spec:
  group: credentials.handover.dev
  names:
    categories:
    - handover
    kind: ApplicationCredential
    plural: applicationcredentials
    singular: applicationcredential
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.secretName
      name: Secret
      type: string
    - jsonPath: .status.current.expiresAt
      name: Expires
      type: string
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
          Keeps a Keystone application credential in a Secret, renews it, and revokes the
          old ones.
        properties:
          spec:
            description: >-
              Describes a Keystone application credential that the issuer keeps in a Secret
              and renews.
            properties:
              accessRules:
                description: Limits the credential to these API calls.
                items:
                  description: An API call that a credential may make.
                  properties:
                    method:
                      description: The HTTP method.
                      pattern: ^(GET|HEAD|POST|PUT|PATCH|DELETE)$
                      type: string
                    path:
                      description: The path, of up to 225 characters. `*` matches one segment and `**` any number.
                      maxLength: 225
                      pattern: ^/
                      type: string
                    service:
                      description: The type of the service, such as `compute`, in up to 64 characters.
                      maxLength: 64
                      minLength: 1
                      type: string
                  required:
                  - method
                  - path
                  - service
                  type: object
                type: array
              authSecretRef:
                description: >-
                  The login Secret of the Keystone user who owns the credential. It is held until
                  the last credential is revoked.
                properties:
                  cloud:
                    description: Which cloud to use, if the file has several.
                    nullable: true
                    type: string
                  name:
                    description: The name of the login Secret, in this namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              deletionPolicy:
                default: Revoke
                description: |-
                  What deleting this resource does. `Revoke` revokes its credentials and deletes their Secrets once nothing uses
                  them. `Orphan` leaves both in place.
                enum:
                - Revoke
                - Orphan
                type: string
              lifetime:
                default: 720h
                description: How long each credential is valid, such as `720h` or `30d`. The minimum is `5s`.
                pattern: ^ *([0-9]+(\.[0-9]+)?([dDhHmMsS]|ms))+ *$
                type: string
              renewBefore:
                description: |-
                  How long before its expiry in Keystone a credential is renewed. The default is a third of the lifetime. A
                  credential that is published with less time left is renewed after two thirds of that time.
                nullable: true
                pattern: ^ *([0-9]+(\.[0-9]+)?([dDhHmMsS]|ms))+ *$
                type: string
              restartConsumers:
                default: false
                description: |-
                  Restarts the Deployments, StatefulSets and DaemonSets whose pods may have an older credential. It cannot be
                  combined with `target.immutable`.
                type: boolean
              revoke:
                default: AtExpiry
                description: |-
                  When an old credential is revoked. `WhenUnused` does not wait for its expiry, so use it only if the issuer can
                  see every consumer. Both wait for the pods that use the target Secret.
                enum:
                - AtExpiry
                - WhenUnused
                type: string
              roles:
                description: |-
                  The names of the credential's roles. Keystone adds the implied ones. When empty, it gets all the roles that the
                  user has in the project.
                items:
                  type: string
                type: array
              suspend:
                default: false
                description: Stops issuing, restarting and revoking. Holds and deletion still work.
                type: boolean
              target:
                description: |-
                  The Secret that receives the credential. It always has `AC_ID`, `AC_SECRET` and `clouds.yaml`, and `cacert` if
                  the login has one. It names no project, because Keystone refuses a credential with a scope.
                properties:
                  adopt:
                    default: false
                    description: |-
                      Merges the credential into a Secret that already exists. A Secret that is immutable, keystone-operator's, or
                      another ApplicationCredential's login or target is never adopted.
                    type: boolean
                  caFile:
                    description: >-
                      The path at which consumers mount the key `cacert`. It is written into their
                      configuration.
                    nullable: true
                    type: string
                  cloud:
                    description: >-
                      The name of the cloud in the target's `clouds.yaml`. The default is its name in
                      the login.
                    nullable: true
                    type: string
                  env:
                    description: Adds a key for each `OS_*` environment variable, for `envFrom`.
                    type: boolean
                  immutable:
                    default: false
                    description: >-
                      Creates a new immutable Secret for each credential. Point consumers at
                      `status.secretName`.
                    type: boolean
                  name:
                    description: >-
                      The name of the Secret, of up to 240 characters. With `immutable`, it is the
                      prefix of each name.
                    maxLength: 240
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  templates:
                    additionalProperties:
                      type: string
                    description: Additional keys, such as `cloud.conf`, each with its Jinja template.
                    type: object
                required:
                - name
                type: object
              unrestricted:
                default: false
                description: Lets the credential create and delete other credentials and trusts.
                type: boolean
            required:
            - authSecretRef
            - target
            type: object
            x-kubernetes-validations:
            - message: "a restart cannot move a consumer to another Secret: unset restartConsumers or target.immutable"
              rule: "!(self.restartConsumers && self.target.immutable)"
            - message: the target cannot be the Secret that holds the login
              rule: self.target.name != self.authSecretRef.name
          status:
            description: The ledger of the credentials that exist, or are about to.
            nullable: true
            properties:
              conditions:
                description: "`Ready` and `ConsumersCurrent`; `CredentialExpiring`, `Inherited` and `Stalled` while they are true."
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
              current:
                description: The credential that is published.
                nullable: true
                properties:
                  authSecretRef:
                    description: The login that makes it, and that will revoke it.
                    properties:
                      cloud:
                        description: Which cloud to use, if the file has several.
                        nullable: true
                        type: string
                      name:
                        description: The name of the login Secret, in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                  authUrl:
                    description: The Keystone that has it.
                    type: string
                  blockedBy:
                    description: What keeps it from being revoked.
                    nullable: true
                    type: string
                  expiresAt:
                    description: When it expires, as Keystone reported it.
                    format: date-time
                    type: string
                  gaveWay:
                    description: |-
                      It has expired, and was deleted in Keystone to make room under `user_limit`. It stays listed while a pod may
                      have it.
                    type: boolean
                  id:
                    description: Its ID in Keystone.
                    type: string
                  issuedAt:
                    description: When it was published.
                    format: date-time
                    type: string
                  name:
                    description: Its name in Keystone.
                    type: string
                  overwritten:
                    description: When it was itself replaced in its Secret. Only pods from before can have it.
                    nullable: true
                    properties:
                      tiedPods:
                        description: >-
                          The UIDs of the pods that their creation time cannot place, and that count as
                          created before.
                        items:
                          type: string
                        type: array
                      time:
                        description: The second in which it fell.
                        format: date-time
                        type: string
                    required:
                    - time
                    type: object
                  owner:
                    description: "The resource that issued it: the UID of its Namespace, a slash, and its name. Keystone's record decides."
                    nullable: true
                    type: string
                  reason:
                    description: Why it was asked for.
                    type: string
                  renew:
                    description: The value that the renewal annotation had. Above 256 bytes, its SHA-256.
                    nullable: true
                    type: string
                  replacedContent:
                    description: When it replaced other content of its Secret. Pods from before may not have it.
                    nullable: true
                    properties:
                      tiedPods:
                        description: >-
                          The UIDs of the pods that their creation time cannot place, and that count as
                          created before.
                        items:
                          type: string
                        type: array
                      time:
                        description: The second in which it fell.
                        format: date-time
                        type: string
                    required:
                    - time
                    type: object
                  secretName:
                    description: The Secret that it is published in.
                    type: string
                  specHash:
                    description: A digest of the settings that it is made from.
                    type: string
                  userId:
                    description: The user who owns it.
                    type: string
                required:
                - authSecretRef
                - authUrl
                - expiresAt
                - id
                - issuedAt
                - name
                - reason
                - secretName
                - specHash
                - userId
                type: object
              lastHandledRenew:
                description: |-
                  The last value of the annotation `credentials.handover.dev/renew` that was acted on. A value above 256 bytes is
                  stored as its SHA-256.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              pending:
                description: >-
                  The credential that is being created. If the spec or login changes before it is
                  published, it is deleted.
                nullable: true
                properties:
                  authSecretRef:
                    description: The login that makes it, and that will revoke it.
                    properties:
                      cloud:
                        description: Which cloud to use, if the file has several.
                        nullable: true
                        type: string
                      name:
                        description: The name of the login Secret, in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                  authUrl:
                    description: The Keystone that has it.
                    type: string
                  name:
                    description: Its name in Keystone.
                    type: string
                  owner:
                    description: "The resource that issued it: the UID of its Namespace, a slash, and its name. Keystone's record decides."
                    nullable: true
                    type: string
                  reason:
                    description: Why it was asked for.
                    type: string
                  renew:
                    description: The value that the renewal annotation had. Above 256 bytes, its SHA-256.
                    nullable: true
                    type: string
                  secretName:
                    description: The Secret that it is published in.
                    type: string
                  specHash:
                    description: A digest of the settings that it is made from.
                    type: string
                  userId:
                    description: The user who owns it.
                    type: string
                required:
                - authSecretRef
                - authUrl
                - name
                - reason
                - secretName
                - specHash
                - userId
                type: object
              previous:
                description: >-
                  Old credentials that are not yet revoked, oldest first. `blockedBy` says what
                  each one waits for.
                items:
                  description: A credential that was published.
                  properties:
                    authSecretRef:
                      description: The login that makes it, and that will revoke it.
                      properties:
                        cloud:
                          description: Which cloud to use, if the file has several.
                          nullable: true
                          type: string
                        name:
                          description: The name of the login Secret, in this namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                    authUrl:
                      description: The Keystone that has it.
                      type: string
                    blockedBy:
                      description: What keeps it from being revoked.
                      nullable: true
                      type: string
                    expiresAt:
                      description: When it expires, as Keystone reported it.
                      format: date-time
                      type: string
                    gaveWay:
                      description: |-
                        It has expired, and was deleted in Keystone to make room under `user_limit`. It stays listed while a pod may
                        have it.
                      type: boolean
                    id:
                      description: Its ID in Keystone.
                      type: string
                    issuedAt:
                      description: When it was published.
                      format: date-time
                      type: string
                    name:
                      description: Its name in Keystone.
                      type: string
                    overwritten:
                      description: When it was itself replaced in its Secret. Only pods from before can have it.
                      nullable: true
                      properties:
                        tiedPods:
                          description: >-
                            The UIDs of the pods that their creation time cannot place, and that count as
                            created before.
                          items:
                            type: string
                          type: array
                        time:
                          description: The second in which it fell.
                          format: date-time
                          type: string
                      required:
                      - time
                      type: object
                    owner:
                      description: "The resource that issued it: the UID of its Namespace, a slash, and its name. Keystone's record decides."
                      nullable: true
                      type: string
                    reason:
                      description: Why it was asked for.
                      type: string
                    renew:
                      description: The value that the renewal annotation had. Above 256 bytes, its SHA-256.
                      nullable: true
                      type: string
                    replacedContent:
                      description: When it replaced other content of its Secret. Pods from before may not have it.
                      nullable: true
                      properties:
                        tiedPods:
                          description: >-
                            The UIDs of the pods that their creation time cannot place, and that count as
                            created before.
                          items:
                            type: string
                          type: array
                        time:
                          description: The second in which it fell.
                          format: date-time
                          type: string
                      required:
                      - time
                      type: object
                    secretName:
                      description: The Secret that it is published in.
                      type: string
                    specHash:
                      description: A digest of the settings that it is made from.
                      type: string
                    userId:
                      description: The user who owns it.
                      type: string
                  required:
                  - authSecretRef
                  - authUrl
                  - expiresAt
                  - id
                  - issuedAt
                  - name
                  - reason
                  - secretName
                  - specHash
                  - userId
                  type: object
                type: array
              refusedLogins:
                description: |-
                  The logins whose password Keystone has refused, each with the time of its next try. An entry without an `answer`
                  is a try that is under way or was interrupted.
                items:
                  description: >-
                    A login whose password Keystone has refused, or has been sent and not yet
                    answered.
                  properties:
                    answer:
                      description: What Keystone answered, if that is known.
                      nullable: true
                      type: string
                    authSecretRef:
                      description: The login.
                      properties:
                        cloud:
                          description: Which cloud to use, if the file has several.
                          nullable: true
                          type: string
                        name:
                          description: The name of the login Secret, in this namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                    retryAt:
                      description: When it may be tried again.
                      format: date-time
                      type: string
                    secretVersion:
                      description: The `resourceVersion` of its Secret.
                      type: string
                    tries:
                      description: How often the password has been tried, for any resource.
                      format: uint32
                      minimum: 0.0
                      type: integer
                  required:
                  - authSecretRef
                  - retryAt
                  - secretVersion
                  - tries
                  type: object
                type: array
              renewAt:
                description: When the current credential will be replaced.
                format: date-time
                nullable: true
                type: string
              secretName:
                description: The Secret with the current credential.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ApplicationCredential
        type: object
    served: true
    storage: true
    subresources:
      status: {}
