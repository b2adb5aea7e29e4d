# This chart's own alerts. docs/pcr-store/troubleshooting.md has an entry for each.
# deploy/pcr-store/alerts.yaml is made from them.
# Every selector names its job, which is where the chart narrows it to one release.
- alert: HandoverTrusteeOutOfStep
  expr: min by (job, namespace) (handover_pcr_store_trustee_ready{job="pcr-store"}) == 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "The Trustee of {{ $labels.namespace }} may not be enforcing the approved values"
- alert: HandoverApprovalStuck
  expr: sum by (job, namespace, kind) (handover_pcr_store_objects{job="pcr-store", state!="ready"}) > 0
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: "An {{ $labels.kind }} in {{ $labels.namespace }} is still waiting to be published or withdrawn"
- alert: HandoverAttestationUnknown
  expr: max by (job, namespace) (handover_pcr_store_unknown{job="pcr-store"}) == 1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "pcr-store cannot tell what {{ $labels.namespace }} approves, or what its Trustee enforces"
- alert: HandoverTrusteeNearLimit
  expr: |
    max by (job, namespace) (
      handover_pcr_store_request_bytes{job="pcr-store"} / handover_pcr_store_request_limit_bytes{job="pcr-store"}
    ) >= 0.8
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "The approved values of {{ $labels.namespace }} are close to Trustee's request size limit"
