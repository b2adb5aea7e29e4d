//! The metrics that every controller exports.

use prometheus::{HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Registry, Result};

use super::Component;

crate::metrics! {
    /// Always 1. The labels name the running program and its version.
    BUILD_INFO = "handover_build_info" ["component", "version"];
    /// 1 if this replica is the one that may write.
    LEADER = "handover_leader" [];
    /// 1 if `/readyz` passes.
    READY = "handover_ready" [];
    /// Finished reconciles. The result is `success`, `conflict` or `error`.
    RECONCILES = "handover_reconciles_total" ["controller", "result"];
    /// A histogram of the time that a reconcile takes.
    RECONCILE_SECONDS = "handover_reconcile_duration_seconds" ["controller"];
    /// Objects that are due to be reconciled, and are waiting for a worker.
    QUEUE_DEPTH = "handover_queue_depth" ["controller"];
    /// Requests to the apiserver, apart from those for the leader's Lease.
    REQUESTS = "handover_api_requests_total" ["method", "code"];
    /// Lists and watches that failed.
    WATCH_ERRORS = "handover_watch_errors_total" ["resource"];
    /// 1 if the watch is connected. An empty namespace means all. Absent for a kind that is not installed.
    WATCH_UP = "handover_watch_up" ["resource", "watched_namespace"];
}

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
        register_build_info(&registry, component.name, component.version)?;
        Ok(Self {
            leader: LEADER.register(&registry)?,
            ready: READY.register(&registry)?,
            requests: REQUESTS.register(&registry)?,
            watch_errors: WATCH_ERRORS.register(&registry)?,
            watch_up: WATCH_UP.register(&registry)?,
            reconciles: RECONCILES.register(&registry)?,
            reconcile_seconds: RECONCILE_SECONDS.register(&registry)?,
            queue_depth: QUEUE_DEPTH.register(&registry)?,
            registry,
        })
    }
}

/// Registers `handover_build_info`.
pub fn register_build_info(registry: &Registry, component: &str, version: &str) -> Result<()> {
    BUILD_INFO.register::<IntGaugeVec>(registry)?.with_label_values(&[component, version]).set(1);
    Ok(())
}
