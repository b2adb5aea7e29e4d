# This chart's own alerts. docs/kms-hsm/troubleshooting.md has an entry for each.
# deploy/kms-hsm/alerts.yaml is made from them.
# Every selector names its job, which is where the chart narrows it to one release.
- alert: HandoverKeyRotationStuck
  # The reason is left out, so that a change of reason does not start the wait again.
  expr: |
    max by (job, handover_release) (
      handover_kms_condition{job="kms-hsm", type="EtcdDataEncryptionUpToDate", status!="True", reason!="Suspended"}
    ) == 1
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: For an hour, etcd's data has not been verified as encrypted with the wanted key
- alert: HandoverKeyUnusable
  expr: |
    max by (job, handover_release, reason) (
      handover_kms_condition{job="kms-hsm", type="Ready", reason=~"KeyUnusable|KeyUnreadable"}
    ) == 1
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "The vault refuses a key that etcd's data needs or is moving to ({{ $labels.reason }}): restart no apiserver"
- alert: HandoverKeyExpiring
  expr: max by (job, handover_release) (handover_kms_condition{job="kms-hsm", type="KeyExpiring", status="True"}) == 1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The key that encrypts etcd expires soon or has expired
- alert: HandoverKeyExpiryUnknown
  expr: |
    max by (job, handover_release) (handover_kms_condition{job="kms-hsm", type="KeyExpiring", status="Unknown"}) == 1
  for: 2h
  labels: {severity: warning}
  annotations:
    summary: For two hours, no plugin could read the expiry date of the key that encrypts etcd
- alert: HandoverKmsIdle
  expr: max by (job, handover_release, reason) (handover_kms_idle{job="kms-hsm"}) == 1
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: "For an hour, this release of kms-hsm has served no EtcdEncryption ({{ $labels.reason }})"
- alert: HandoverKmsPluginUnhealthy
  expr: |
    min by (job, handover_release, instance, pod) (
      handover_kms_plugin_healthy{job="kms-hsm-plugin"} == 0 or up{job="kms-hsm-plugin"} == 0
    )
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "The KMS plugin at {{ $labels.instance }} is down, or cannot use its key"
- alert: HandoverKmsAgentDown
  expr: |
    min by (job, handover_release, instance, pod) (
      handover_ready{job="kms-hsm-agent"} == 0 or up{job="kms-hsm-agent"} == 0
    )
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "The KMS agent at {{ $labels.instance }} is down or not ready, which blocks every rotation"
