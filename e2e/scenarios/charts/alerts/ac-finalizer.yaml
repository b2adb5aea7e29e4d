# promtool test rules ac-finalizer.yaml
rule_files: [../../../../deploy/ac-finalizer/alerts.yaml]
tests:
  - name: a held credential nears its end, and is then released
    interval: 1m
    input_series:
      - series: handover_ac_held_expiry_timestamp_seconds{job="ac-finalizer", namespace="soon"}
        values: 259200x30 7776000x10
      - series: handover_ac_held_expiry_timestamp_seconds{job="ac-finalizer", namespace="later"}
        values: 7776000x40
    alert_rule_test:
      - alertname: HandoverHeldCredentialExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: ac-finalizer, namespace: soon}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverheldcredentialexpiring
              summary: "A credential that is held in soon expires within a week"
      - {alertname: HandoverHeldCredentialExpiring, eval_time: 35m, exp_alerts: []}

  - name: a renewal fails until the credential is near its end, and then works
    interval: 1m
    input_series:
      - series: handover_ac_credential_condition{job="ac-finalizer", namespace="cloud", name="csi", type="Ready"}
        values: 0x60 1x10
      - series: handover_ac_credential_condition{job="ac-finalizer", namespace="cloud", name="csi", type="CredentialExpiring"}
        values: 0x30 1x29 0x10
      - series: handover_ac_credential_condition{job="ac-finalizer", namespace="cloud", name="fine", type="Ready"}
        values: 1x70
      - series: handover_ac_credential_condition{job="ac-finalizer", namespace="cloud", name="fine", type="CredentialExpiring"}
        values: 0x70
    alert_rule_test:
      - {alertname: HandoverIssuedCredentialExpiring, eval_time: 30m, exp_alerts: []}
      - alertname: HandoverIssuedCredentialExpiring
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: ac-finalizer, namespace: cloud, name: csi}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverissuedcredentialexpiring
              summary: "ApplicationCredential cloud/csi has a credential in use that expires soon or has expired"
      - alertname: HandoverCredentialNotReady
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: ac-finalizer, namespace: cloud, name: csi}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handovercredentialnotready
              summary: "ApplicationCredential cloud/csi is not Ready"
      - {alertname: HandoverCredentialNotReady, eval_time: 65m, exp_alerts: []}

  - name: the issuer is turned off, and the same gauges come from a new pod
    interval: 1m
    input_series:
      - series: handover_ac_credential_condition{job="ac-finalizer", pod="issuer", namespace="cloud", name="csi", type="CredentialExpiring"}
        values: 0x10 stale
      - series: handover_ac_credential_condition{job="ac-finalizer", pod="guard", namespace="cloud", name="csi", type="CredentialExpiring"}
        values: _x11 0x10 1x30
    alert_rule_test:
      - {alertname: HandoverIssuedCredentialExpiring, eval_time: 20m, exp_alerts: []}
      - alertname: HandoverIssuedCredentialExpiring
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical, job: ac-finalizer, namespace: cloud, name: csi}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverissuedcredentialexpiring
              summary: "ApplicationCredential cloud/csi has a credential in use that expires soon or has expired"

  - name: only a blocked hold grows too old
    interval: 1m
    input_series:
      - series: handover_ac_oldest_hold_timestamp_seconds{job="ac-finalizer", namespace="stuck", state="blocked"}
        values: 0x1600
      - series: handover_ac_oldest_hold_timestamp_seconds{job="ac-finalizer", namespace="fine", state="in_use"}
        values: 0x1600
    alert_rule_test:
      - {alertname: HandoverHoldBlocked, eval_time: 23h, exp_alerts: []}
      - alertname: HandoverHoldBlocked
        eval_time: 26h
        exp_alerts:
          - exp_labels: {severity: warning, job: ac-finalizer, namespace: stuck}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverholdblocked
              summary: "A consumer in stuck may still use its old credential"

  - name: a failure or an unprotected reference is enough
    interval: 1m
    input_series:
      - series: handover_ac_guard_failures{job="ac-finalizer", namespace="blind"}
        values: 1x20 0x10
      - series: handover_ac_unprotected_references{job="ac-finalizer", namespace="blind"}
        values: 0x30
      - series: handover_ac_guard_failures{job="ac-finalizer", namespace="open"}
        values: 0x30
      - series: handover_ac_unprotected_references{job="ac-finalizer", namespace="open"}
        values: 2x20 0x10
    alert_rule_test:
      - alertname: HandoverGuardFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: ac-finalizer, namespace: blind}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverguardfailing
              summary: "A guard in blind cannot read its consumers, or cannot hold or release a Secret"
          - exp_labels: {severity: warning, job: ac-finalizer, namespace: open}
            exp_annotations:
              runbook: docs/ac-finalizer/troubleshooting.md#handoverguardfailing
              summary: "A guard in open cannot read its consumers, or cannot hold or release a Secret"
      - {alertname: HandoverGuardFailing, eval_time: 25m, exp_alerts: []}
