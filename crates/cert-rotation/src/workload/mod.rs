//! The four kinds of workload, reduced to one shape.

mod pod;
mod references;

use std::{collections::BTreeMap, fmt, sync::Arc};

use handover_runtime::{
    cache::Key,
    workload::{RawManifest, Spec, Status, Template},
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Resource,
    api::{ApiResource, GroupVersionKind},
};
use serde::Serialize;

pub use self::{
    pod::Pod,
    references::{Reference, references},
};
use crate::{
    annotation,
    optin::{self, OptIn},
    record::Record,
};

pub type Annotations = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    /// Argo's.
    Rollout,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Rollout];

    pub fn name(self) -> &'static str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::Rollout => "Rollout",
        }
    }

    pub fn resource(self) -> ApiResource {
        let (group, version) = if self == Self::Rollout { ("argoproj.io", "v1alpha1") } else { ("apps", "v1") };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, self.name()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId {
    pub key: Key,
    pub kind: Kind,
}

impl fmt::Display for WorkloadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), self.key)
    }
}

/// Why a changed template does not replace every pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    OnDelete,
    Partition,
    Paused,
    /// An Argo Rollout waits at a step of its canary or blue-green.
    Step,
}

/// What the workload's own controller reports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// Whether the counts are of the present spec. `None` if no controller has ever reported.
    pub observed: Option<bool>,
    pub desired: usize,
    pub replicas: usize,
    /// How many of `replicas` have the present template.
    pub updated: usize,
    pub obstacle: Option<Obstacle>,
    /// It has given up on the rollout.
    pub failed: bool,
}

/// A workload that is followed, or still carries our record.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub uid: Box<str>,
    pub version: Box<str>,
    /// `None` if it does not opt in.
    pub opt_in: Option<OptIn>,
    /// It has the record's annotation, readable or not.
    pub annotated: bool,
    pub record: Option<Arc<Record>>,
    /// The hash annotation of its template.
    pub stamp: Option<Box<str>>,
    pub progress: Progress,
}

impl Workload {
    /// `None` for a workload that is none of our business.
    pub fn parse(kind: Kind, object: &RawManifest, rules: &optin::Rules, hash_annotation: &str) -> Option<Self> {
        let meta = object.meta();
        let empty = Annotations::new();
        let annotations = meta.annotations.as_ref().unwrap_or(&empty);
        let recorded = annotations.get(annotation::RECORD);
        let namespace = meta.namespace.as_deref()?;
        if meta.deletion_timestamp.is_some() || !rules.may_apply(namespace, annotations) {
            return None;
        }
        let (spec, unreadable) = match object.decode_spec() {
            Ok(spec) => (spec, false),
            Err(_) => (Spec::default(), true),
        };
        let no_template = Template::default();
        let template = spec.template().unwrap_or(&no_template);
        let subject =
            optin::Subject { namespace, kind, annotations, template, borrows_template: spec.has_workload_ref() };
        let mut opt_in = rules.read(&subject);
        if let Some(opt_in) = opt_in.as_mut().filter(|_| unreadable) {
            opt_in.policy.paused = true;
            opt_in.complain("the workload's spec does not have the shape of its kind".to_owned());
        }
        (opt_in.is_some() || recorded.is_some()).then(|| Self {
            uid: meta.uid.as_deref().unwrap_or_default().into(),
            version: meta.resource_version.as_deref().unwrap_or_default().into(),
            opt_in,
            annotated: recorded.is_some(),
            record: recorded.and_then(|text| Record::parse(text)).map(Arc::new),
            stamp: template.annotations().get(hash_annotation).map(|stamp| stamp.as_str().into()),
            progress: progress(meta.generation, &spec, &object.decode_status().unwrap_or_default()),
        })
    }

    /// What an Event about it refers to.
    pub fn reference(&self, id: &WorkloadId) -> ObjectReference {
        ObjectReference {
            api_version: Some(id.kind.resource().api_version),
            kind: Some(id.kind.name().to_owned()),
            namespace: Some(id.key.namespace.to_string()),
            name: Some(id.key.name.to_string()),
            uid: Some(self.uid.to_string()),
            ..ObjectReference::default()
        }
    }
}

fn progress(generation: Option<i64>, spec: &Spec, status: &Status) -> Progress {
    let observed = status.observed_generation().map(|seen| Some(seen) == generation);
    let obstacle = if spec.paused {
        Some(Obstacle::Paused)
    } else if status.phase == "Paused" {
        Some(Obstacle::Step)
    } else if spec.updates_on_delete() {
        Some(Obstacle::OnDelete)
    } else {
        (spec.partition() > 0).then_some(Obstacle::Partition)
    };
    let gave_up =
        status.phase == "Degraded" || status.conditions.iter().any(|c| c.reason == "ProgressDeadlineExceeded");
    Progress {
        observed,
        desired: status.desired_number_scheduled.or(spec.replicas).unwrap_or(1),
        replicas: status.replicas,
        updated: status.updated_replicas,
        obstacle,
        failed: gave_up && observed == Some(true),
    }
}
