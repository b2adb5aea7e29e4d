//! pcr-store's own metrics.

use handover_runtime::metric::register;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Registry, core::Collector, exponential_buckets,
};

handover_runtime::metrics! {
    /// Images and keys. The state is `ready`, `uncommitted`, `unpublished`, `withdrawing` or `unknown`.
    OBJECTS = "handover_pcr_store_objects" ["namespace", "kind", "state"];
    /// 1 if the Trustee is `Ready`. 0 if it is not, or if that cannot be checked.
    IN_STEP = "handover_pcr_store_trustee_ready" ["namespace"];
    /// 1 while a kind cannot be listed or its CRD is missing, a condition of the Trustee is `Unknown`, or an image or
    /// key is in the state `unknown`.
    UNKNOWN = "handover_pcr_store_unknown" ["namespace"];
    /// Approved combinations of PCR values.
    COMBINATIONS = "handover_pcr_store_combinations" ["namespace"];
    /// The size of the largest request that the approved values need. Far beyond the limit, it is a lower bound.
    REQUEST_BYTES = "handover_pcr_store_request_bytes" ["namespace"];
    /// The size of the largest request that Trustee accepts.
    REQUEST_LIMIT = "handover_pcr_store_request_limit_bytes" ["namespace"];
    /// Reference values that were written to Trustee.
    WRITES = "handover_pcr_store_trustee_writes_total" ["namespace"];
    /// Times that values or a policy were put back after Trustee had lost them.
    REPAIRS = "handover_pcr_store_trustee_repairs_total" ["namespace"];
    /// Attempts to predict an image's PCRs. The result is `committed`, `failed`, `unavailable` or `refused`.
    PREDICTIONS = "handover_pcr_store_predictions_total" ["result"];
    /// A histogram of the time taken to read an image and predict its PCRs.
    PREDICTION_SECONDS = "handover_pcr_store_prediction_duration_seconds" [];
    /// Bytes of image layers that were downloaded.
    LAYER_BYTES = "handover_pcr_store_layer_bytes_total" [];
}

pub struct Metrics {
    pub predictions: IntCounterVec,
    pub prediction_seconds: Histogram,
    pub layer_bytes: IntCounter,
    pub writes: IntCounterVec,
    pub repairs: IntCounterVec,
    pub objects: IntGaugeVec,
    pub combinations: IntGaugeVec,
    pub request_bytes: IntGaugeVec,
    pub request_limit: IntGaugeVec,
    pub in_step: IntGaugeVec,
    pub unknown: IntGaugeVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let seconds = HistogramOpts::from(PREDICTION_SECONDS.opts()).buckets(exponential_buckets(0.1, 3.0, 9)?);
        Ok(Self {
            predictions: PREDICTIONS.register(registry)?,
            prediction_seconds: register(registry, Histogram::with_opts(seconds)?)?,
            layer_bytes: LAYER_BYTES.register(registry)?,
            writes: WRITES.register(registry)?,
            repairs: REPAIRS.register(registry)?,
            objects: OBJECTS.register(registry)?,
            combinations: COMBINATIONS.register(registry)?,
            request_bytes: REQUEST_BYTES.register(registry)?,
            request_limit: REQUEST_LIMIT.register(registry)?,
            in_step: IN_STEP.register(registry)?,
            unknown: UNKNOWN.register(registry)?,
        })
    }

    /// Drops the counters of a namespace that has no Trustee.
    pub fn forget(&self, namespace: &str) {
        for counters in [&self.writes, &self.repairs] {
            // The only failure is that it was not there.
            let _ = counters.remove_label_values(&[namespace]);
        }
    }

    /// Makes these the namespace's gauges. One that stays is never missing meanwhile, as a scrape may come at any time.
    pub fn replace(&self, namespace: &str, desired: &[(&IntGaugeVec, Vec<&str>, usize)]) {
        for (gauges, labels, value) in desired {
            gauges.with_label_values(labels).set((*value).try_into().unwrap_or(i64::MAX));
        }
        for gauges in
            [&self.objects, &self.combinations, &self.request_bytes, &self.request_limit, &self.in_step, &self.unknown]
        {
            let names = gauges.desc().first().map(|it| it.variable_labels.clone()).unwrap_or_default();
            for series in gauges.collect().iter().flat_map(|family| family.get_metric()) {
                let value = |name: &String| series.get_label().iter().find(|it| it.name() == name).map(|it| it.value());
                let labels = Vec::from_iter(names.iter().filter_map(value));
                let stays = desired.iter().any(|(of, others, _)| std::ptr::eq(*of, gauges) && *others == labels);
                if labels.first() == Some(&namespace) && !stays {
                    // The only failure is that it is gone already.
                    let _ = gauges.remove_label_values(&labels);
                }
            }
        }
    }
}
