# This chart's own alerts. docs/ac-finalizer/troubleshooting.md has an entry for each.
# deploy/ac-finalizer/alerts.yaml is made from them.
# Every selector names its job, which is where the chart narrows it to one release.
- alert: HandoverHeldCredentialExpiring
  expr: min by (job, namespace) (handover_ac_held_expiry_timestamp_seconds{job="ac-finalizer"}) - time() < 7 * 86400
  for: 15m
  labels: {severity: critical}
  annotations:
    summary: "A credential that is held in {{ $labels.namespace }} expires within a week"
- alert: HandoverIssuedCredentialExpiring
  expr: max by (job, namespace, name) (handover_ac_credential_condition{job="ac-finalizer", type="CredentialExpiring"}) == 1
  for: 15m
  labels: {severity: critical}
  annotations:
    summary: "ApplicationCredential {{ $labels.namespace }}/{{ $labels.name }} has a credential in use that expires soon or has expired"
- alert: HandoverCredentialNotReady
  expr: max by (job, namespace, name) (handover_ac_credential_condition{job="ac-finalizer", type="Ready"}) == 0
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "ApplicationCredential {{ $labels.namespace }}/{{ $labels.name }} is not Ready"
- alert: HandoverHoldBlocked
  expr: time() - min by (job, namespace) (handover_ac_oldest_hold_timestamp_seconds{job="ac-finalizer", state="blocked"}) > 86400
  # A hold of a consumer without pods is dated from its placing, so it is old as soon as it is blocked.
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: "A consumer in {{ $labels.namespace }} may still use its old credential"
- alert: HandoverGuardFailing
  expr: |
    max by (job, namespace) (
      handover_ac_guard_failures{job="ac-finalizer"} > 0 or handover_ac_unprotected_references{job="ac-finalizer"} > 0
    )
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "A guard in {{ $labels.namespace }} cannot read its consumers, or cannot hold or release a Secret"
