//! pcr-store's own metrics.

use handover_common::process::register;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, core::Collector,
    exponential_buckets,
};

/// Each is described where it is registered.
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
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(format!("handover_pcr_store_{name}"), help);
        let counters = |name, help, labels| register(registry, IntCounterVec::new(opts(name, help), labels));
        let gauges = |name, help, labels| register(registry, IntGaugeVec::new(opts(name, help), labels));
        let seconds = HistogramOpts::from(opts("prediction_duration_seconds", "How long reading and predicting took"));
        Ok(Self {
            predictions: counters("predictions_total", "Attempts to predict an image's PCRs", &["result"])?,
            prediction_seconds: register(
                registry,
                Histogram::with_opts(seconds.buckets(exponential_buckets(0.1, 3.0, 9)?)),
            )?,
            layer_bytes: register(
                registry,
                IntCounter::with_opts(opts("layer_bytes_total", "Bytes of layers downloaded")),
            )?,
            writes: counters("trustee_writes_total", "Reference values written to Trustee", &["namespace"])?,
            repairs: counters(
                "trustee_repairs_total",
                "Times that Trustee lost values or policies and got them back",
                &["namespace"],
            )?,
            objects: gauges("objects", "Images and keys by the state of Ready", &["namespace", "kind", "state"])?,
            combinations: gauges("combinations", "Approved combinations of PCR values", &["namespace"])?,
            request_bytes: gauges(
                "request_bytes",
                "The largest request that the approved values need",
                &["namespace"],
            )?,
            request_limit: gauges("request_limit_bytes", "The largest request that Trustee takes", &["namespace"])?,
            in_step: gauges("trustee_ready", "1 if the namespace's Trustee is Ready", &["namespace"])?,
        })
    }

    /// Drops all the series of a namespace that has no Trustee.
    pub fn forget(&self, namespace: &str) {
        self.clear(namespace);
        for counters in [&self.writes, &self.repairs] {
            // The only failure is that it was not there.
            let _ = counters.remove_label_values(&[namespace]);
        }
    }

    /// Drops a namespace's gauges, before they are set anew or because it has nothing of ours left.
    pub fn clear(&self, namespace: &str) {
        for gauges in [&self.objects, &self.combinations, &self.request_bytes, &self.request_limit, &self.in_step] {
            for series in gauges.collect().iter().flat_map(|family| family.get_metric()) {
                let labels: std::collections::HashMap<&str, &str> =
                    series.get_label().iter().map(|label| (label.name(), label.value())).collect();
                if labels.get("namespace") == Some(&namespace) {
                    // The only failure is that it is gone already.
                    let _ = gauges.remove(&labels);
                }
            }
        }
    }
}
