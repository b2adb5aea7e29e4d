# promtool test rules kms-hsm.yaml
rule_files: [../../../../deploy/kms-hsm/alerts.yaml]
tests:
  - name: a rotation is stuck through a change of reason, and then ends
    interval: 1m
    input_series:
      - series: handover_kms_condition{job="kms-hsm", type="EtcdDataEncryptionUpToDate", status="False", reason="Rewriting"}
        values: 1x30 stale
      - series: handover_kms_condition{job="kms-hsm", type="EtcdDataEncryptionUpToDate", status="Unknown", reason="MembersDisagree"}
        values: _x31 1x40 stale
      - series: handover_kms_condition{job="kms-hsm", type="EtcdDataEncryptionUpToDate", status="True", reason="Verified"}
        values: _x72 1x10
    alert_rule_test:
      - {alertname: HandoverKeyRotationStuck, eval_time: 55m, exp_alerts: []}
      - alertname: HandoverKeyRotationStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkeyrotationstuck
              summary: "For an hour, etcd's data has not been verified as encrypted with the wanted key"
      - {alertname: HandoverKeyRotationStuck, eval_time: 80m, exp_alerts: []}

  - name: a suspended rotation and a key that does not expire wake nobody
    interval: 1m
    input_series:
      - series: handover_kms_condition{job="kms-hsm", type="EtcdDataEncryptionUpToDate", status="Unknown", reason="Suspended"}
        values: 1x90
      - series: handover_kms_condition{job="kms-hsm", type="Ready", status="Unknown", reason="Suspended"}
        values: 1x90
      - series: handover_kms_condition{job="kms-hsm", type="KeyExpiring", status="False", reason="NoExpiry"}
        values: 1x90
    alert_rule_test:
      - {alertname: HandoverKeyRotationStuck, eval_time: 90m, exp_alerts: []}
      - {alertname: HandoverKeyUnusable, eval_time: 90m, exp_alerts: []}
      - {alertname: HandoverKeyExpiring, eval_time: 90m, exp_alerts: []}

  - name: the vault refuses one key, and another nears its end
    interval: 1m
    input_series:
      - series: handover_kms_condition{job="kms-hsm", type="Ready", status="False", reason="KeyUnreadable"}
        values: 1x20
      - series: handover_kms_condition{job="kms-hsm", type="KeyExpiring", status="True", reason="ExpiresSoon"}
        values: 1x20
    alert_rule_test:
      - alertname: HandoverKeyUnusable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: kms-hsm, reason: KeyUnreadable}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkeyunusable
              summary: "The vault refuses a key that etcd's data needs or is moving to (KeyUnreadable): restart no apiserver"
      - alertname: HandoverKeyExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkeyexpiring
              summary: "The key that encrypts etcd expires soon or has expired"

  - name: an expiry stays unknown, and a release stays idle
    interval: 1m
    input_series:
      - series: handover_kms_condition{job="kms-hsm", type="KeyExpiring", status="Unknown", reason="ExpiryUnknown"}
        values: 1x130 stale
      - series: handover_kms_idle{job="kms-hsm", reason="NoResource"}
        values: 1x70 stale
    alert_rule_test:
      - {alertname: HandoverKeyExpiryUnknown, eval_time: 115m, exp_alerts: []}
      - alertname: HandoverKeyExpiryUnknown
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkeyexpiryunknown
              summary: "For two hours, no plugin could read the expiry date of the key that encrypts etcd"
      - {alertname: HandoverKeyExpiryUnknown, eval_time: 135m, exp_alerts: []}
      - {alertname: HandoverKmsIdle, eval_time: 55m, exp_alerts: []}
      - alertname: HandoverKmsIdle
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm, reason: NoResource}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkmsidle
              summary: "For an hour, this release of kms-hsm has served no EtcdEncryption (NoResource)"
      - {alertname: HandoverKmsIdle, eval_time: 75m, exp_alerts: []}

  - name: a plugin is unhealthy or down, and a short outage passes
    interval: 1m
    input_series:
      - series: up{job="kms-hsm-plugin", instance="sick"}
        values: 1x20
      - series: handover_kms_plugin_healthy{job="kms-hsm-plugin", instance="sick"}
        values: 0x10 1x9
      - series: up{job="kms-hsm-plugin", instance="dead"}
        values: 0x10 1x9
      - series: up{job="kms-hsm-plugin", instance="brief"}
        values: 1x20
      - series: handover_kms_plugin_healthy{job="kms-hsm-plugin", instance="brief"}
        values: 1x5 0x2 1x11
    alert_rule_test:
      - alertname: HandoverKmsPluginUnhealthy
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: kms-hsm-plugin, instance: sick}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkmspluginunhealthy
              summary: "The KMS plugin at sick is down, or cannot use its key"
          - exp_labels: {severity: critical, job: kms-hsm-plugin, instance: dead}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkmspluginunhealthy
              summary: "The KMS plugin at dead is down, or cannot use its key"
      - {alertname: HandoverKmsPluginUnhealthy, eval_time: 15m, exp_alerts: []}

  - name: an agent is not ready or down
    interval: 1m
    input_series:
      - series: up{job="kms-hsm-agent", instance="blind"}
        values: 1x30
      - series: handover_ready{job="kms-hsm-agent", instance="blind"}
        values: 0x20 1x9
      - series: up{job="kms-hsm-agent", instance="dead"}
        values: 0x20 1x9
    alert_rule_test:
      - alertname: HandoverKmsAgentDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm-agent, instance: blind}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkmsagentdown
              summary: "The KMS agent at blind is down or not ready, which blocks every rotation"
          - exp_labels: {severity: warning, job: kms-hsm-agent, instance: dead}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverkmsagentdown
              summary: "The KMS agent at dead is down or not ready, which blocks every rotation"
      - {alertname: HandoverKmsAgentDown, eval_time: 25m, exp_alerts: []}

  - name: reconciles that two counters count fire one alert
    interval: 1m
    input_series:
      - series: handover_kms_reconciles_total{job="kms-hsm", result="error"}
        values: 0+30x60
      - series: handover_reconciles_total{job="kms-hsm", controller="rotation", result="error"}
        values: 0+30x60
    alert_rule_test:
      - alertname: HandoverReconcilesFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm, controller: rotation}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverreconcilesfailing
              summary: "Most reconciles of kms-hsm fail"

  - name: the apiserver keeps throttling the agents
    interval: 1m
    input_series:
      - series: handover_api_requests_total{job="kms-hsm-agent", method="PATCH", code="429"}
        values: 0+2x60
    alert_rule_test:
      - alertname: HandoverThrottled
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: kms-hsm-agent}
            exp_annotations:
              runbook: docs/kms-hsm/troubleshooting.md#handoverthrottled
              summary: "The apiserver keeps throttling kms-hsm"
