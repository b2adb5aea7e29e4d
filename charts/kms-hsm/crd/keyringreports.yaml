apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: keyringreports.kms.handover.dev
spec:
  group: kms.handover.dev
  names:
    kind: KeyringReport
    plural: keyringreports
    singular: keyringreport
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.plugin.keyring.epoch
      name: Epoch
      type: integer
    - jsonPath: .spec.plugin.keyring.write
      name: Write key
      type: string
    - jsonPath: .spec.problem
      name: Problem
      type: string
    - jsonPath: .spec.reportedAt
      name: Reported
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The state of one node's KMS plugin. Its agent writes it, under the node's name.
        properties:
          spec:
            description: >-
              The state of one node's plugin. The node's agent writes it, and you only read
              it.
            properties:
              encryptionConfig:
                description: >-
                  The names in the apiserver's EncryptionConfiguration, with its hash and the
                  time of its last change.
                nullable: true
                properties:
                  changedAt:
                    description: When the file last changed, by the node's clock.
                    type: string
                  entries:
                    description: Its entries, in order.
                    items:
                      description: Resources that share a list of providers.
                      properties:
                        providers:
                          description: Such as `identity`, `aescbc` or `kms:v2:NAME`. The first one writes.
                          items:
                            type: string
                          type: array
                        resources:
                          description: Names and wildcards.
                          items:
                            type: string
                          type: array
                      required:
                      - providers
                      - resources
                      type: object
                    type: array
                  hash:
                    description: The file's hash, as an apiserver's metrics give it.
                    type: string
                required:
                - changedAt
                - entries
                - hash
                type: object
              encryptionConfigProblem:
                description: Why the EncryptionConfiguration cannot be read.
                nullable: true
                type: string
              foreignPlugin:
                description: Whether the socket is served by a plugin that does not support keyrings.
                type: boolean
              nodeTime:
                description: "`reportedAt` by the node's clock, which is used to correct the other times in the report."
                nullable: true
                type: string
              outsideUses:
                additionalProperties:
                  description: A use of a key by another client of a plugin, such as an aggregated apiserver.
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
                description: >-
                  The node's copy of each key's `outsideUse`, by the key's URL. It survives the
                  loss of the status.
                type: object
              plugin:
                description: The plugin's answer. Absent if it gave none.
                nullable: true
                properties:
                  encoding:
                    description: How it stores ciphertext. Absent if it cannot be told how to.
                    nullable: true
                    properties:
                      flag:
                        description: Its `--ciphertext-encoding`.
                        enum:
                        - azure
                        - openshift
                        - null
                        nullable: true
                        type: string
                      strays:
                        description: The keys under which it has met the other encoding.
                        items:
                          description: >-
                            A data key that was decrypted, or had been wrapped, in another encoding than
                            the one being written.
                          properties:
                            at:
                              description: When the last one was, by the node's clock.
                              type: string
                            key:
                              description: The key's URL.
                              type: string
                          required:
                          - at
                          - key
                          type: object
                        type: array
                      writes:
                        description: The one that it writes. Absent while it waits for a keyring.
                        enum:
                        - azure
                        - openshift
                        - null
                        nullable: true
                        type: string
                    type: object
                  fallback:
                    description: The key that it would write with if it started without its keyring file.
                    nullable: true
                    type: string
                  flagged:
                    description: The key in its flags, which it always decrypts with.
                    nullable: true
                    type: string
                  keyring:
                    description: The keyring that it serves. Absent while it waits for one.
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
                  keyringProblem:
                    description: Why it does not use the keyring file as that now stands.
                    nullable: true
                    type: string
                  newest:
                    description: The newest version of the write key, if the agent asked for it.
                    nullable: true
                    type: string
                  newestProblem:
                    description: Why it could not look that up.
                    nullable: true
                    type: string
                  trials:
                    default: []
                    description: The keys that it has tried.
                    items:
                      description: The outcome of wrapping and unwrapping random bytes with a key.
                      properties:
                        expiresAt:
                          description: When the key stops encrypting.
                          nullable: true
                          type: string
                        expiryUnknown:
                          description: >-
                            Whether the plugin could not read the key's attributes, and so cannot tell when
                            it expires.
                          type: boolean
                        failure:
                          description: Why it failed. Absent if it worked.
                          nullable: true
                          properties:
                            cause:
                              description: The kind of failure, such as `KeyDisabled`.
                              type: string
                            message:
                              description: The details, and what to do.
                              type: string
                          required:
                          - cause
                          - message
                          type: object
                        key:
                          description: The key's URL.
                          type: string
                      required:
                      - key
                      type: object
                    type: array
                  uses:
                    description: >-
                      The keys, but for the write key, that its clients have asked it to decrypt
                      with. Absent if it does not count.
                    items:
                      description: The decryptions that a plugin was asked for with one key.
                      properties:
                        count:
                          description: How many the process that had the last one has had.
                          format: int64
                          type: integer
                        failed:
                          description: Whether the last one failed.
                          type: boolean
                        key:
                          description: The key's URL.
                          type: string
                        lastUsedAt:
                          description: When the last one was, by the node's clock.
                          type: string
                      required:
                      - count
                      - key
                      - lastUsedAt
                      type: object
                    nullable: true
                    type: array
                  version:
                    default: ""
                    description: The plugin's version.
                    type: string
                type: object
              problem:
                description: >-
                  Why the plugin did not answer, or why the agent did not write the wanted
                  keyring.
                nullable: true
                type: string
              reportedAt:
                description: When the agent asked the plugin, by the apiserver's clock.
                type: string
              unserved:
                description: The keyring in the node's file, if the plugin does not serve it.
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
            required:
            - reportedAt
            type: object
        required:
        - spec
        title: KeyringReport
        type: object
    served: true
    storage: true
