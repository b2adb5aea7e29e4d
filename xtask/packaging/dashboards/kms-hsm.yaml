- title: The rotation
  panels:
    - title: Phase
      stat: {named: true}
      queries:
        "{{phase}}": max by (phase) (handover_kms_phase{job="NAME", $scope})
        "Idle: {{reason}}": max by (reason) (handover_kms_idle{job="NAME", $scope})
    - title: Ready
      stat: {named: true}
      queries:
        "{{status}}: {{reason}}": max by (status, reason) (handover_kms_condition{job="NAME", type="Ready", $scope})
    - title: Keys by state
      about: Only a Retired key is safe to disable.
      stat: {}
      queries:
        "{{state}}": max by (state) (handover_kms_keys{job="NAME", $scope})
    - title: The write key expires in
      about: Empty for a key that never does.
      stat: {goodFrom: 2592000}
      unit: dtdurations
      queries:
        "": min(handover_kms_key_expiry_timestamp_seconds{job="NAME", $scope}) - time()
    - title: Nodes, by whether they serve the wanted keyring
      queries:
        "{{current}}": max by (current) (handover_kms_nodes{job="NAME", $scope})
    - title: Objects in the pass over the data
      about: Empty between rotations.
      queries:
        "{{outcome}}": max by (outcome) (handover_kms_pass_objects{job="NAME", $scope})
    - title: Reconciles of the controller and the agents
      unit: ops
      queries:
        "controller {{result}}": sum by (result) (rate(handover_kms_reconciles_total{job="NAME", $scope}[5m]))
        "agents {{result}}": sum by (result) (rate(handover_kms_agent_syncs_total{job="NAME-agent", $scope}[5m]))
- title: The plugins
  panels:
    - title: Healthy
      stat: {goodFrom: 1}
      queries:
        "{{instance}}": handover_kms_plugin_healthy{job="NAME-plugin", $scope}
    - title: Keyring file missing or refused
      stat: {badFrom: 1}
      queries:
        "{{instance}}": handover_kms_keyring_file_ignored{job="NAME-plugin", $scope}
    - title: Flags disagree with the keyring
      about: The keyring has never written with the key in the flags. Keep both keys enabled.
      stat: {badFrom: 1}
      queries:
        "{{instance}}": handover_kms_flags_disagree{job="NAME-plugin", $scope}
    - title: Encoding being written
      stat: {named: true}
      queries:
        "{{encoding}} ({{source}})": max by (encoding, source) (handover_kms_ciphertext_encoding{job="NAME-plugin", $scope})
    - title: Data keys met in the other encoding
      about: No other plugin reads both.
      queries:
        "{{instance}}": increase(handover_kms_other_encoding_total{job="NAME-plugin", $scope}[1h])
    - title: Keyring epoch
      queries:
        "{{instance}}": handover_kms_keyring_epoch{job="NAME-plugin", $scope}
    - title: KMS calls
      unit: reqps
      queries:
        "{{operation}} {{code}}": sum by (operation, code) (rate(handover_kms_request_duration_seconds_count{job="NAME-plugin", $scope}[5m]))
    - title: KMS call time, 99th percentile
      unit: s
      queries:
        "{{operation}}": histogram_quantile(0.99, sum by (operation, le) (rate(handover_kms_request_duration_seconds_bucket{job="NAME-plugin", $scope}[5m])))
    - title: Calls to the vault
      unit: reqps
      queries:
        "{{operation}} {{result}}": sum by (operation, result) (rate(handover_kms_vault_requests_total{job="NAME-plugin", $scope}[5m]))
