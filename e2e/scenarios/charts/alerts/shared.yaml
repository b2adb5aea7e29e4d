# promtool test rules shared.yaml
rule_files: [../../../../deploy/cert-rotation/alerts.yaml]
tests:
  - name: a standby takes over from a dead leader
    interval: 1m
    input_series:
      - series: up{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 0x30
      - series: handover_leader{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 stale
      - series: handover_ready{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 stale
      - series: up{job="cert-rotation", namespace="one", instance="b"}
        values: 1x36
      - series: handover_leader{job="cert-rotation", namespace="one", instance="b"}
        values: 0x6 1x29
      - series: handover_ready{job="cert-rotation", namespace="one", instance="b"}
        values: 1x36
    alert_rule_test:
      - {alertname: HandoverControllerDown, eval_time: 30m, exp_alerts: []}

  - name: a ready standby, a leader that is not ready and another release do not count
    interval: 1m
    input_series:
      - series: up{job="cert-rotation", namespace="one", instance="a"}
        values: 1x30
      - series: handover_leader{job="cert-rotation", namespace="one", instance="a"}
        values: 1x30
      - series: handover_ready{job="cert-rotation", namespace="one", instance="a"}
        values: 0x30
      - series: up{job="cert-rotation", namespace="one", instance="b"}
        values: 1x30
      - series: handover_leader{job="cert-rotation", namespace="one", instance="b"}
        values: 0x30
      - series: handover_ready{job="cert-rotation", namespace="one", instance="b"}
        values: 1x30
      - series: up{job="cert-rotation", namespace="two", instance="c"}
        values: 1x30
      - series: handover_leader{job="cert-rotation", namespace="two", instance="c"}
        values: 1x30
      - series: handover_ready{job="cert-rotation", namespace="two", instance="c"}
        values: 1x30
    alert_rule_test:
      - {alertname: HandoverControllerDown, eval_time: 9m, exp_alerts: []}
      - alertname: HandoverControllerDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: cert-rotation, namespace: one}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handovercontrollerdown
              summary: "No replica of cert-rotation is ready and leading, so its other alerts are blind"

  - name: no pod is left to scrape
    interval: 1m
    input_series:
      - series: up{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 stale
      - series: handover_leader{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 stale
      - series: handover_ready{job="cert-rotation", namespace="one", instance="a"}
        values: 1x5 stale
    alert_rule_test:
      - alertname: HandoverControllerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: cert-rotation}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handovercontrollerdown
              summary: "No replica of cert-rotation is ready and leading, so its other alerts are blind"

  - name: most reconciles fail, and a few failures or conflicts do not count
    interval: 1m
    input_series:
      - series: handover_reconciles_total{job="cert-rotation", controller="bad", result="error"}
        values: 0+9x60
      - series: handover_reconciles_total{job="cert-rotation", controller="bad", result="success"}
        values: 0+1x60
      - series: handover_reconciles_total{job="cert-rotation", controller="good", result="error"}
        values: 0+1x60
      - series: handover_reconciles_total{job="cert-rotation", controller="good", result="conflict"}
        values: 0+9x60
    alert_rule_test:
      - {alertname: HandoverReconcilesFailing, eval_time: 25m, exp_alerts: []}
      - alertname: HandoverReconcilesFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, controller: bad}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverreconcilesfailing
              summary: "Most reconciles of cert-rotation fail"

  - name: a watch is down only if no replica has it
    interval: 1m
    input_series:
      - series: handover_watch_up{job="cert-rotation", instance="a", resource="pods", watched_namespace="gone"}
        values: 0x60
      - series: handover_watch_up{job="cert-rotation", instance="a", resource="daemonsets"}
        values: 0x60
      - series: handover_watch_up{job="cert-rotation", instance="a", resource="pods", watched_namespace="shop"}
        values: 0x60
      - series: handover_watch_up{job="cert-rotation", instance="b", resource="pods", watched_namespace="shop"}
        values: 1x60
    alert_rule_test:
      - {alertname: HandoverWatchDown, eval_time: 5m, exp_alerts: []}
      - alertname: HandoverWatchDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, resource: pods, watched_namespace: gone}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverwatchdown
              summary: "cert-rotation cannot watch pods in gone"
          - exp_labels: {severity: warning, job: cert-rotation, resource: daemonsets}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverwatchdown
              summary: "cert-rotation cannot watch daemonsets in the cluster"

  - name: throttling that lasts counts, and a burst does not
    interval: 1m
    input_series:
      - series: handover_api_requests_total{job="cert-rotation", handover_release="a/lasting", method="GET", code="429"}
        values: 0+2x60
      - series: handover_api_requests_total{job="cert-rotation", handover_release="a/burst", method="GET", code="429"}
        values: 0+100x5 500x55
      - series: handover_api_requests_total{job="cert-rotation", handover_release="a/burst", method="GET", code="200"}
        values: 0+100x60
    alert_rule_test:
      - {alertname: HandoverThrottled, eval_time: 25m, exp_alerts: []}
      - alertname: HandoverThrottled
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, handover_release: a/lasting}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverthrottled
              summary: "The apiserver keeps throttling cert-rotation"
