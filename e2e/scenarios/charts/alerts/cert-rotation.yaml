# promtool test rules cert-rotation.yaml
rule_files: [../../../../deploy/cert-rotation/alerts.yaml]
tests:
  - name: a renewal that the pods lack does not help, until it lands
    interval: 1m
    input_series:
      - series: handover_cert_rotation_in_use_expiry_timestamp_seconds{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", secret="tls"}
        values: 259200x90 7776000x30
      - series: handover_cert_rotation_stored_expiry_timestamp_seconds{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", secret="tls"}
        values: 7776000x120
    alert_rule_test:
      - alertname: HandoverCertificateExpiring
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, namespace: shop, kind: Deployment, workload: web, secret: tls}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handovercertificateexpiring
              summary: "Deployment shop/web uses a certificate from tls with under a week left"
      - {alertname: HandoverCertificateAboutToExpire, eval_time: 70m, exp_alerts: []}
      - {alertname: HandoverCertificateExpiring, eval_time: 100m, exp_alerts: []}

  - name: the stored certificate counts only where that of the pods is unknown
    interval: 1m
    input_series:
      - series: handover_cert_rotation_stored_expiry_timestamp_seconds{job="cert-rotation", namespace="shop", kind="Deployment", workload="unknown", secret="tls"}
        values: 3600x20
      - series: handover_cert_rotation_stored_expiry_timestamp_seconds{job="cert-rotation", namespace="shop", kind="Deployment", workload="known", secret="tls"}
        values: 3600x20
      - series: handover_cert_rotation_in_use_expiry_timestamp_seconds{job="cert-rotation", namespace="shop", kind="Deployment", workload="known", secret="tls"}
        values: 7776000x20
    alert_rule_test:
      - alertname: HandoverCertificateAboutToExpire
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: cert-rotation, namespace: shop, kind: Deployment, workload: unknown, secret: tls}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handovercertificateabouttoexpire
              summary: "Deployment shop/unknown uses a certificate from tls with under 6 hours left"

  - name: a rejected Secret is one alert however many workloads follow it
    interval: 1m
    input_series:
      - series: handover_cert_rotation_rejected{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", secret="tls", cause="KeyMismatch"}
        values: 1x20 stale
      - series: handover_cert_rotation_rejected{job="cert-rotation", namespace="shop", kind="Deployment", workload="api", secret="tls", cause="KeyMismatch"}
        values: 1x20 stale
    alert_rule_test:
      - alertname: HandoverCertificateRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: cert-rotation, namespace: shop, secret: tls, cause: KeyMismatch}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handovercertificaterejected
              summary: "Secret shop/tls is unusable (KeyMismatch), and any new pod will get it"
      - {alertname: HandoverCertificateRejected, eval_time: 25m, exp_alerts: []}

  - name: stale pods stay stale through a change of reason, and a window is no obstacle
    interval: 1m
    input_series:
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", state="stale", reason="Stalled"}
        values: 1x20 stale
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", state="stale", reason="StampReverted"}
        values: _x21 1x20
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="api", state="waiting", reason="WriteRefused"}
        values: 1x40
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="night", state="waiting", reason="Window"}
        values: 1x40
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="busy", state="rolling", reason="Rollout"}
        values: 1x40
    alert_rule_test:
      - {alertname: HandoverPodsStale, eval_time: 25m, exp_alerts: []}
      - alertname: HandoverPodsStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, namespace: shop, kind: Deployment, workload: web}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverpodsstale
              summary: "Deployment shop/web has old pods that are not being replaced"
          - exp_labels: {severity: warning, job: cert-rotation, namespace: shop, kind: Deployment, workload: api}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverpodsstale
              summary: "Deployment shop/api has old pods that are not being replaced"

  - name: a state that stays unknown alerts whatever its reasons, and a takeover or a workload without certificates does not
    interval: 1m
    input_series:
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", state="unknown", reason="Throttled"}
        values: 1x20 stale
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="web", state="unknown", reason="StartedBeforeLastWrite"}
        values: _x21 1x20
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="moved", state="unknown", reason="OtherRelease"}
        values: 1x5 stale
      - series: handover_cert_rotation_workload_state{job="cert-rotation", namespace="shop", kind="Deployment", workload="plain", state="unknown", reason="NothingFollowed"}
        values: 1x40
    alert_rule_test:
      - {alertname: HandoverPodsUnknown, eval_time: 25m, exp_alerts: []}
      - alertname: HandoverPodsUnknown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: cert-rotation, namespace: shop, kind: Deployment, workload: web}
            exp_annotations:
              runbook: docs/cert-rotation/troubleshooting.md#handoverpodsunknown
              summary: "Deployment shop/web has pods that may have an old certificate"
