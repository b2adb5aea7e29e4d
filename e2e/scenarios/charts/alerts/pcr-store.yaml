# promtool test rules pcr-store.yaml
rule_files: [../../../../deploy/pcr-store/alerts.yaml]
tests:
  - name: a Trustee falls out of step, and a restart of one does not count
    interval: 1m
    input_series:
      - series: handover_pcr_store_trustee_ready{job="pcr-store", namespace="lost"}
        values: 0x10 1x9
      - series: handover_pcr_store_trustee_ready{job="pcr-store", namespace="restarted"}
        values: 1x5 0x2 1x11
    alert_rule_test:
      - alertname: HandoverTrusteeOutOfStep
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: pcr-store, namespace: lost}
            exp_annotations:
              runbook: docs/pcr-store/troubleshooting.md#handovertrusteeoutofstep
              summary: "The Trustee of lost may not be enforcing the approved values"
      - {alertname: HandoverTrusteeOutOfStep, eval_time: 15m, exp_alerts: []}

  - name: an image stays unpublished
    interval: 1m
    input_series:
      - series: handover_pcr_store_objects{job="pcr-store", namespace="edge", kind="ApprovedImage", state="uncommitted"}
        values: 1x30 stale
      - series: handover_pcr_store_objects{job="pcr-store", namespace="edge", kind="ApprovedImage", state="unpublished"}
        values: _x31 1x40 stale
      - series: handover_pcr_store_objects{job="pcr-store", namespace="edge", kind="ApprovedImage", state="ready"}
        values: 4x90
      - series: handover_pcr_store_objects{job="pcr-store", namespace="edge", kind="AttestationKey", state="ready"}
        values: 9x90
    alert_rule_test:
      - alertname: HandoverApprovalStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, job: pcr-store, namespace: edge, kind: ApprovedImage}
            exp_annotations:
              runbook: docs/pcr-store/troubleshooting.md#handoverapprovalstuck
              summary: "An ApprovedImage in edge is still waiting to be published or withdrawn"
      - {alertname: HandoverApprovalStuck, eval_time: 80m, exp_alerts: []}

  - name: a namespace stays unknown, and a short throttling does not count
    interval: 1m
    input_series:
      - series: handover_pcr_store_unknown{job="pcr-store", namespace="unread"}
        values: 1x20 0x9
      - series: handover_pcr_store_unknown{job="pcr-store", namespace="throttled"}
        values: 0x9 1x9 0x10
    alert_rule_test:
      - alertname: HandoverAttestationUnknown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: pcr-store, namespace: unread}
            exp_annotations:
              runbook: docs/pcr-store/troubleshooting.md#handoverattestationunknown
              summary: "pcr-store cannot tell what unread approves, or what its Trustee enforces"
      - {alertname: HandoverAttestationUnknown, eval_time: 25m, exp_alerts: []}

  - name: the values near the limit, until it is raised
    interval: 1m
    input_series:
      - series: handover_pcr_store_request_bytes{job="pcr-store", namespace="edge"}
        values: 1800000x30
      - series: handover_pcr_store_request_limit_bytes{job="pcr-store", namespace="edge"}
        values: 2097152x20 4194304x9
    alert_rule_test:
      - alertname: HandoverTrusteeNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: pcr-store, namespace: edge}
            exp_annotations:
              runbook: docs/pcr-store/troubleshooting.md#handovertrusteenearlimit
              summary: "The approved values of edge are close to Trustee's request size limit"
      - {alertname: HandoverTrusteeNearLimit, eval_time: 25m, exp_alerts: []}
