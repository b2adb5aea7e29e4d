//! Pods: whose they are, and since when.

use std::net::IpAddr;

use handover_common::cache::Key;
use jiff::{SignedDuration, Timestamp};
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::{Kind, Lean, WorkloadId, lean};

/// A pod of a kind of workload that we roll, unless it has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pod {
    /// The start of its UID: enough to tell it from the pods of its workload that were created in the same second.
    pub tag: u32,
    /// By the apiserver's clock, and before it can have read anything.
    pub created: Timestamp,
    /// The resourceVersion of its creation, if we saw that happen.
    pub born: Option<u64>,
    /// No container ran before this. `None` while none has run.
    pub started: Option<Timestamp>,
    pub address: Option<IpAddr>,
    pub ready: bool,
    /// It has not been ready at any time.
    pub never_ready: bool,
    pub terminating: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status<'a> {
    phase: &'a str,
    #[serde(rename = "podIP")]
    pod_ip: &'a str,
    start_time: Option<Timestamp>,
    conditions: Vec<Condition>,
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    restart_count: i64,
    state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    #[serde(alias = "terminated")]
    running: Option<Run>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Run {
    started_at: Option<Timestamp>,
}

impl Pod {
    /// A running pod of which nothing is known but when it was created.
    pub fn supposed(created: Timestamp) -> Self {
        let (born, started, address) = (None, Some(created), None);
        Self { tag: 0, created, born, started, address, ready: true, never_ready: false, terminating: false }
    }

    /// The pod and its owner.
    pub fn parse(object: &Lean) -> Option<(WorkloadId, Self)> {
        let meta = &object.metadata;
        let owner = owner(meta)?;
        // A pod whose status we cannot read still counts, as one that is not ready.
        let status: Status<'_> = lean::decode(object.status.as_deref()).unwrap_or_default();
        if ["Succeeded", "Failed"].contains(&status.phase) {
            return None;
        }
        let created = meta.creation_timestamp.as_ref()?.0;
        let started = (status.container_statuses.iter().chain(&status.init_container_statuses))
            .filter_map(|c| if c.restart_count > 0 { Some(created) } else { c.state.running.as_ref()?.started_at })
            .min();
        let condition = status.conditions.iter().find(|condition| condition.r#type == "Ready");
        let ready = condition.is_some_and(|condition| condition.status == "True");
        // The kubelet first says "not ready" as it takes the pod on. A later date means that it was ready in between.
        let flipped = (condition.and_then(|condition| condition.last_transition_time).zip(status.start_time))
            .is_some_and(|(flipped, taken_on)| flipped.duration_since(taken_on) > SignedDuration::from_secs(5));
        let pod = Self {
            tag: meta.uid.as_ref().and_then(|uid| u32::from_str_radix(uid.get(..8)?, 16).ok()).unwrap_or_default(),
            created,
            born: None,
            started,
            address: status.pod_ip.parse().ok(),
            ready,
            never_ready: !ready && !flipped,
            terminating: meta.deletion_timestamp.is_some(),
        };
        Some((owner, pod))
    }
}

/// A ReplicaSet is named after its owner and the hash in its pods' labels, so we need not watch ReplicaSets.
fn owner(meta: &ObjectMeta) -> Option<WorkloadId> {
    let owner = meta.owner_references.as_ref()?.iter().find(|owner| owner.controller == Some(true))?;
    let through = |kind, label| {
        let hash = meta.labels.as_ref()?.get(label)?;
        Some((kind, owner.name.strip_suffix(hash.as_str())?.strip_suffix('-')?))
    };
    let (kind, name) = match (owner.api_version.as_str(), owner.kind.as_str()) {
        ("apps/v1", "StatefulSet") => (Kind::StatefulSet, owner.name.as_str()),
        ("apps/v1", "DaemonSet") => (Kind::DaemonSet, owner.name.as_str()),
        ("apps/v1", "ReplicaSet") => through(Kind::Rollout, "rollouts-pod-template-hash")
            .or_else(|| through(Kind::Deployment, "pod-template-hash"))?,
        _ => return None,
    };
    Some(WorkloadId { key: Key::new(meta.namespace.as_deref()?, name), kind })
}
