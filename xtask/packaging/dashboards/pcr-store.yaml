- title: Reference values
  panels:
    - title: Trustee in step
      stat: {goodFrom: 1}
      queries:
        "{{namespace}}": min by (namespace) (handover_pcr_store_trustee_ready{job="NAME", $scope})
    - title: Cannot be read or tested
      stat: {badFrom: 1}
      queries:
        "{{namespace}}": max by (namespace) (handover_pcr_store_unknown{job="NAME", $scope})
    - title: Approved combinations
      stat: {}
      queries:
        "{{namespace}}": max by (namespace) (handover_pcr_store_combinations{job="NAME", $scope})
    - title: Share of Trustee's request limit
      stat: {badFrom: 0.8}
      unit: percentunit
      queries:
        "{{namespace}}": max by (namespace) (handover_pcr_store_request_bytes{job="NAME", $scope} / handover_pcr_store_request_limit_bytes{job="NAME", $scope})
    - title: Images and keys by state
      queries:
        "{{kind}} {{state}}": sum by (kind, state) (handover_pcr_store_objects{job="NAME", $scope})
    - title: Writes to Trustee in the last hour
      about: A repair puts back values or a policy that Trustee had lost.
      queries:
        "values: {{namespace}}": sum by (namespace) (increase(handover_pcr_store_trustee_writes_total{job="NAME", $scope}[1h]))
        "repairs: {{namespace}}": sum by (namespace) (increase(handover_pcr_store_trustee_repairs_total{job="NAME", $scope}[1h]))
- title: Prediction
  panels:
    - title: Predictions in the last hour
      queries:
        "{{result}}": sum by (result) (increase(handover_pcr_store_predictions_total{job="NAME", $scope}[1h]))
    - title: Prediction time, 90th percentile
      unit: s
      queries:
        "": histogram_quantile(0.9, sum by (le) (rate(handover_pcr_store_prediction_duration_seconds_bucket{job="NAME", $scope}[1h])))
    - title: Layers downloaded
      unit: Bps
      queries:
        "": sum(rate(handover_pcr_store_layer_bytes_total{job="NAME", $scope}[5m]))
