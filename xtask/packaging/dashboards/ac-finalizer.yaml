- title: The guard
  panels:
    - title: First expiry of a held credential
      about: Known for the credentials of keystone-operator.
      stat: {goodFrom: 604800}
      unit: dtdurations
      queries:
        "": min(handover_ac_held_expiry_timestamp_seconds{job="NAME", $scope}) - time()
    - title: What cannot be seen or held
      stat: {badFrom: 1}
      queries:
        failures: sum(handover_ac_guard_failures{job="NAME", $scope})
        unprotected: sum(handover_ac_unprotected_references{job="NAME", $scope})
    - title: Holds
      about: A blocked hold is on an old credential whose consumer has not provably moved on.
      queries:
        "{{namespace}} {{state}}": sum by (namespace, state) (handover_ac_holds{job="NAME", $scope})
    - title: Age of the oldest hold
      unit: dtdurations
      queries:
        "{{namespace}} {{state}}": time() - min by (namespace, state) (handover_ac_oldest_hold_timestamp_seconds{job="NAME", $scope})
    - title: Holds placed and released in the last hour
      queries:
        placed: sum(increase(handover_ac_holds_placed_total{job="NAME", $scope}[1h]))
        released: sum(increase(handover_ac_holds_released_total{job="NAME", $scope}[1h]))
- title: The issuer
  panels:
    - title: Credentials that are not Ready
      stat: {badFrom: 1}
      queries:
        "": sum(1 - handover_ac_credential_condition{job="NAME", type="Ready", $scope})
    - title: Superseded and not yet revoked
      stat: {}
      queries:
        "": sum(handover_ac_previous_credentials{job="NAME", $scope})
    - title: Time left, for the ten that expire first
      unit: dtdurations
      queries:
        "{{namespace}}/{{name}} {{state}}": bottomk(10, min by (namespace, name, state) (handover_ac_credential_expiry_timestamp_seconds{job="NAME", $scope}) - time())
    - title: The issuer's work in the last hour
      queries:
        "issued: {{reason}}": sum by (reason) (increase(handover_ac_credentials_issued_total{job="NAME", $scope}[1h]))
        "revoked: {{reason}}": sum by (reason) (increase(handover_ac_revocations_total{job="NAME", $scope}[1h]))
        "failed: {{reason}}": sum by (reason) (increase(handover_ac_issuer_errors_total{job="NAME", $scope}[1h]))
        restarts: sum(increase(handover_ac_restarts_total{job="NAME", $scope}[1h]))
