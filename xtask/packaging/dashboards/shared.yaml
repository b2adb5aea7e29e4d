# The last row of every dashboard. NAME stands for the controller, and $scope for the chosen releases.
- title: The controller
  panels:
    - title: Ready leaders
      about: One for each release. Standby replicas do not count.
      stat: {goodFrom: 1}
      queries:
        "": sum(handover_leader{job="NAME", $scope} * handover_ready{job="NAME", $scope})
    - title: Replicas by version
      stat: {}
      queries:
        "{{version}}": count by (version) (handover_build_info{job="NAME", $scope})
    - title: Requests to the apiserver
      unit: reqps
      queries:
        "{{method}} {{code}}": sum by (method, code) (rate(handover_api_requests_total{job="NAME", $scope}[5m]))
    - title: Memory
      unit: bytes
      queries:
        "{{instance}}": handover_process_resident_memory_bytes{job="NAME", $scope}
    - title: Processor
      unit: percentunit
      queries:
        "{{instance}}": rate(handover_process_cpu_seconds_total{job="NAME", $scope}[5m])
