- title: Certificates
  panels:
    - title: First expiry of a certificate in use
      stat: {goodFrom: 604800}
      unit: dtdurations
      queries:
        "": min(handover_cert_rotation_in_use_expiry_timestamp_seconds{job="NAME", $scope}) - time()
    - title: Rejected Secrets
      stat: {badFrom: 1}
      queries:
        "": count(count by (namespace, secret) (handover_cert_rotation_rejected{job="NAME", $scope})) or 0 * sum(handover_leader{job="NAME", $scope} == 1)
    - title: Workloads by state
      stat: {}
      queries:
        "{{state}}": sum by (state) (handover_cert_rotation_workload_state{job="NAME", $scope})
    - title: Time left, for the ten that expire first
      about: A gap between the stored certificate and the one in use is a renewal that has not landed.
      unit: dtdurations
      queries:
        "in use: {{namespace}}/{{workload}} {{secret}}": bottomk(10, min by (namespace, workload, secret) (handover_cert_rotation_in_use_expiry_timestamp_seconds{job="NAME", $scope}) - time())
        "stored: {{namespace}}/{{secret}}": bottomk(10, min by (namespace, secret) (handover_cert_rotation_stored_expiry_timestamp_seconds{job="NAME", $scope}) - time())
    - title: Workloads by reason
      queries:
        "{{state}}: {{reason}}": sum by (state, reason) (handover_cert_rotation_workload_state{job="NAME", $scope})
    - title: Old pods, for the ten workloads with most
      about: Pods that are not proven to have the present content.
      queries:
        "{{namespace}}/{{workload}}": topk(10, sum by (namespace, workload) (handover_cert_rotation_old_pods{job="NAME", $scope}))
    - title: Rolls
      queries:
        "begun in the last hour: {{kind}}": sum by (kind) (increase(handover_cert_rotation_rolls_total{job="NAME", $scope}[1h]))
        in progress: sum(handover_cert_rotation_rollouts_in_progress{job="NAME", $scope})
