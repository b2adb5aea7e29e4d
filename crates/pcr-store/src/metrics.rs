//! pcr-store's own metrics.

use handover_runtime::process::register;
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
    pub unknown: IntGaugeVec,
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
            unknown: gauges("unknown", "1 if something in the namespace cannot be read or tested", &["namespace"])?,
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
