//! The series about workloads. They are made at each scrape from the latest reports, so they go with their workload.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{lock, process::register};
use prometheus::{
    GaugeVec, IntCounterVec, IntGauge, Opts, Registry, Result,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use crate::{
    api::{Reason, Report, SourceReport},
    cluster::Coverage,
    source::SourceKind,
    workload::{Kind, WorkloadId},
};

pub struct Metrics {
    pub rolls: IntCounterVec,
    pub in_progress: IntGauge,
    workloads: Workloads,
}

impl Metrics {
    pub fn new(registry: &Registry, coverage: Coverage) -> Result<Self> {
        let rolls = register(registry, IntCounterVec::new(opts("rolls_total", "Rolls that were begun."), &["kind"]))?;
        // A counter that appears with its first increment hides that increment from `rate`.
        Kind::ALL.iter().for_each(|kind| rolls.with_label_values(&[kind.name()]).reset());
        let in_progress = IntGauge::with_opts(opts("rollouts_in_progress", "Rollouts that count against the cap."));
        let workloads = Workloads { gauges: Gauges::new()?, reports: Arc::default(), coverage };
        Ok(Self { rolls, in_progress: register(registry, in_progress)?, workloads: register(registry, Ok(workloads))? })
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

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("handover").subsystem("cert_rotation")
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
        let gauge = |name, help, labels: &[&str]| {
            GaugeVec::new(opts(name, help), &[&["namespace", "kind", "workload"], labels].concat())
        };
        Ok(Self {
            state: gauge(
                "workload_state",
                "1, labelled with the workload's state and the reason.",
                &["state", "reason"],
            )?,
            old_pods: gauge("old_pods", "Pods that are not proven to have the present content.", &[])?,
            in_use_expiry: gauge(
                "in_use_expiry_timestamp_seconds",
                "When the first certificate that a pod started with expires.",
                &["secret"],
            )?,
            stored_expiry: gauge(
                "stored_expiry_timestamp_seconds",
                "When the Secret's certificate expires.",
                &["secret"],
            )?,
            rejected: gauge("rejected", "1 while no pod may be rolled onto the Secret.", &["secret", "cause"])?,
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
