//! The metrics that every controller exports.

use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, core::Collector,
};

use super::Component;

pub(super) struct Metrics {
    pub registry: Registry,
    pub leader: IntGauge,
    pub ready: IntGauge,
    pub requests: IntCounterVec,
    pub watch_errors: IntCounterVec,
    pub watch_up: IntGaugeVec,
    pub reconciles: IntCounterVec,
    pub reconcile_seconds: HistogramVec,
    pub queue_depth: IntGaugeVec,
}

impl Metrics {
    pub(super) fn new(component: Component) -> Result<Self> {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        if let Ok(pid) = std::process::id().try_into() {
            registry.register(Box::new(prometheus::process_collector::ProcessCollector::new(pid, "handover")))?;
        }
        let build = Opts::new("handover_build_info", "The running program and its version.")
            .const_label("component", component.name)
            .const_label("version", component.version);
        register(&registry, IntGauge::with_opts(build))?.set(1);

        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let counters = |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let seconds = HistogramOpts::new("handover_reconcile_duration_seconds", "How long a reconcile takes.");
        let depth = Opts::new("handover_queue_depth", "Objects that are due and not yet being reconciled.");
        let up = Opts::new("handover_watch_up", "1 if this watch is live. An empty namespace stands for all.");
        Ok(Self {
            leader: gauge("handover_leader", "1 if this replica may write.")?,
            ready: gauge("handover_ready", "1 if the caches are filled and the watches are alive.")?,
            requests: counters("handover_api_requests_total", "Requests to the apiserver.", &["method", "code"])?,
            watch_errors: counters("handover_watch_errors_total", "Failed lists and watches.", &["resource"])?,
            watch_up: register(&registry, IntGaugeVec::new(up, &["resource", "watched_namespace"]))?,
            reconciles: counters("handover_reconciles_total", "Finished reconciles.", &["controller", "result"])?,
            reconcile_seconds: register(&registry, HistogramVec::new(seconds, &["controller"]))?,
            queue_depth: register(&registry, IntGaugeVec::new(depth, &["controller"]))?,
            registry,
        })
    }
}

/// Registers a metric that was just made, and hands it back.
pub fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: Result<M>) -> Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
