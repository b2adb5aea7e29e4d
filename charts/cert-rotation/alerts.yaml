# This chart's own alerts. docs/cert-rotation/troubleshooting.md has an entry for each.
# deploy/cert-rotation/alerts.yaml is made from them.
# Every selector names its job, which is where the chart narrows it to one release.
- alert: HandoverCertificateExpiring
  # Where no pod's certificate is known, the stored one is the best that they can have.
  expr: |
    min by (job, namespace, kind, workload, secret) (
      handover_cert_rotation_in_use_expiry_timestamp_seconds{job="cert-rotation"}
      or handover_cert_rotation_stored_expiry_timestamp_seconds{job="cert-rotation"}
    ) - time() < 7 * 86400
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.workload }} uses a certificate from {{ $labels.secret }} with under a week left"
- alert: HandoverCertificateAboutToExpire
  expr: |
    min by (job, namespace, kind, workload, secret) (
      handover_cert_rotation_in_use_expiry_timestamp_seconds{job="cert-rotation"}
      or handover_cert_rotation_stored_expiry_timestamp_seconds{job="cert-rotation"}
    ) - time() < 6 * 3600
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.workload }} uses a certificate from {{ $labels.secret }} with under 6 hours left"
- alert: HandoverCertificateRejected
  expr: max by (job, namespace, secret, cause) (handover_cert_rotation_rejected{job="cert-rotation"}) == 1
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: "Secret {{ $labels.namespace }}/{{ $labels.secret }} is unusable ({{ $labels.cause }}), and any new pod will get it"
- alert: HandoverPodsStale
  # The reason is left out, so that a change of reason does not start the wait again.
  expr: |
    max by (job, namespace, kind, workload) (
      handover_cert_rotation_workload_state{job="cert-rotation", state="stale"}
      or handover_cert_rotation_workload_state{job="cert-rotation", reason=~"SourceMissing|HeldBack|WriteRefused|WriteFailed"}
    ) == 1
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.workload }} has old pods that are not being replaced"
- alert: HandoverPodsUnknown
  # With NothingFollowed there is no content to be in doubt about.
  expr: |
    max by (job, namespace, kind, workload) (
      handover_cert_rotation_workload_state{job="cert-rotation", state="unknown", reason!="NothingFollowed"}
    ) == 1
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.workload }} has pods that may have an old certificate"
