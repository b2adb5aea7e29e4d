//! The series about workloads. They are made at each scrape from the latest reports, so they go with their workload.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{lock, metric::register};
use prometheus::{
    GaugeVec, IntCounterVec, IntGauge, Registry, Result,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use crate::{
    api::{Reason, Report, SourceReport},
    cluster::Coverage,
    source::SourceKind,
    workload::{Kind, WorkloadId},
};

handover_runtime::metrics! {
    /// Always 1. The labels give the workload's state and the reason.
    STATE = "handover_cert_rotation_workload_state" ["namespace", "kind", "workload", "state", "reason"];
    /// Pods that are not proven to have the current content of their Secrets and ConfigMaps.
    OLD_PODS = "handover_cert_rotation_old_pods" ["namespace", "kind", "workload"];
    /// The earliest expiry among the certificates that the pods started with. Absent if no pod's certificate is known.
    IN_USE_EXPIRY = "handover_cert_rotation_in_use_expiry_timestamp_seconds" ["namespace", "kind", "workload", "secret"];
    /// When the certificate in the Secret expires.
    STORED_EXPIRY = "handover_cert_rotation_stored_expiry_timestamp_seconds" ["namespace", "kind", "workload", "secret"];
    /// 1 while the Secret is rejected, so that the workload is not rolled.
    REJECTED = "handover_cert_rotation_rejected" ["namespace", "kind", "workload", "secret", "cause"];
    /// Rolls that were started.
    ROLLS = "handover_cert_rotation_rolls_total" ["kind"];
    /// Rollouts that count against `--max-rollouts`.
    IN_PROGRESS = "handover_cert_rotation_rollouts_in_progress" [];
}

pub struct Metrics {
    pub rolls: IntCounterVec,
    pub in_progress: IntGauge,
    workloads: Workloads,
}

impl Metrics {
    pub fn new(registry: &Registry, coverage: Coverage) -> Result<Self> {
        let rolls: IntCounterVec = ROLLS.register(registry)?;
        // A counter that appears with its first increment hides that increment from `rate`.
        Kind::ALL.iter().for_each(|kind| rolls.with_label_values(&[kind.name()]).reset());
        let workloads = Workloads { gauges: Gauges::new()?, reports: Arc::default(), coverage };
        Ok(Self { rolls, in_progress: IN_PROGRESS.register(registry)?, workloads: register(registry, workloads)? })
    }

    pub fn report(&self, id: &WorkloadId, report: Report) {
        let last =
            LastReport { reason: report.finding.reason, old_pods: report.old_pods, sources: report.sources.into() };
        lock(&self.workloads.reports).insert(id.clone(), last);
    }

    /// Replaces a workload's reason, and keeps what was last known of its pods and sources. After a start, that
    /// is what was `recorded`.
    pub fn overrule(&self, id: &WorkloadId, reason: Reason, recorded: Vec<SourceReport>) {
        let mut reports = lock(&self.workloads.reports);
        let last = reports.entry(id.clone()).or_insert(LastReport { reason, old_pods: 0, sources: recorded.into() });
        last.reason = last.reason.overruled_by(reason);
    }

    pub fn forget(&self, id: &WorkloadId) {
        lock(&self.workloads.reports).remove(id);
    }
}

struct LastReport {
    reason: Reason,
    old_pods: usize,
    sources: Box<[SourceReport]>,
}

#[derive(Clone)]
struct Workloads {
    reports: Arc<Mutex<BTreeMap<WorkloadId, LastReport>>>,
    coverage: Coverage,
    /// Empty between scrapes.
    gauges: Gauges,
}

#[derive(Clone)]
struct Gauges {
    state: GaugeVec,
    old_pods: GaugeVec,
    in_use_expiry: GaugeVec,
    stored_expiry: GaugeVec,
    rejected: GaugeVec,
}

impl Gauges {
    fn new() -> Result<Self> {
        Ok(Self {
            state: STATE.collector()?,
            old_pods: OLD_PODS.collector()?,
            in_use_expiry: IN_USE_EXPIRY.collector()?,
            stored_expiry: STORED_EXPIRY.collector()?,
            rejected: REJECTED.collector()?,
        })
    }

    fn all(&self) -> [&GaugeVec; 5] {
        [&self.state, &self.old_pods, &self.in_use_expiry, &self.stored_expiry, &self.rejected]
    }

    fn fill(&self, id: &WorkloadId, reason: Reason, last: &LastReport) {
        let set = |gauge: &GaugeVec, labels: &[&str], value: f64| {
            gauge.with_label_values(&[&[&*id.key.namespace, id.kind.name(), &id.key.name], labels].concat()).set(value);
        };
        set(&self.state, &[reason.state().name(), &format!("{reason:?}")], 1.0);
        set(&self.old_pods, &[], last.old_pods as f64);
        for source in &last.sources {
            let name = &*source.source.name;
            for (gauge, expiry) in
                [(&self.in_use_expiry, source.in_use_expiry), (&self.stored_expiry, source.stored_expiry)]
            {
                expiry.inspect(|expiry| set(gauge, &[name], expiry.as_second() as f64));
            }
            source.rejected.inspect(|cause| set(&self.rejected, &[name, &format!("{cause:?}")], 1.0));
        }
    }
}

impl Collector for Workloads {
    fn desc(&self) -> Vec<&Desc> {
        self.gauges.all().into_iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let reports = lock(&self.reports);
        for (id, last) in reports.iter() {
            // A watch that fails calls for no reconcile, so the last report would stand.
            let has_config_maps = last.sources.iter().any(|report| report.source.kind == SourceKind::ConfigMap);
            let reason =
                self.coverage.gap(id, has_config_maps).map_or(last.reason, |gap| last.reason.overruled_by(gap));
            self.gauges.fill(id, reason, last);
        }
        let drain = |gauge: &GaugeVec| {
            let families = gauge.collect();
            gauge.reset();
            families
        };
        self.gauges.all().into_iter().flat_map(drain).collect()
    }
}
