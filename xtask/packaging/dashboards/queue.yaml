- title: The work queue
  panels:
    - title: Reconciles
      unit: ops
      queries:
        "{{controller}} {{result}}": sum by (controller, result) (rate(handover_reconciles_total{job="NAME", $scope}[5m]))
    - title: Reconcile time, 99th percentile
      unit: s
      queries:
        "{{controller}}": histogram_quantile(0.99, sum by (controller, le) (rate(handover_reconcile_duration_seconds_bucket{job="NAME", $scope}[5m])))
    - title: Objects that are due
      queries:
        "{{controller}}": sum by (controller) (handover_queue_depth{job="NAME", $scope})
    - title: Failed lists and watches
      unit: ops
      queries:
        "": sum(rate(handover_watch_errors_total{job="NAME", $scope}[5m])) or 0 * sum(handover_ready{job="NAME", $scope})
    - title: Watches that are down
      queries:
        "{{watched_namespace}}": sum by (watched_namespace) (1 - max by (resource, watched_namespace) (handover_watch_up{job="NAME", $scope}))
