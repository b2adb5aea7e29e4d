//! The kinds of workload that we roll.

use std::fmt;

use handover_runtime::cache::Key;
use kube::api::{ApiResource, GroupVersionKind};
use serde::Serialize;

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
