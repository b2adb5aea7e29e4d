//! Pods: whose they are, and since when.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::IpAddr,
    sync::Arc,
};

use handover_runtime::{cache::Key, egress, workload::RawManifest};
use jiff::{SignedDuration, Timestamp};
use kube::Resource;

use super::{Kind, WorkloadId, references::references};
use crate::source::SourceId;

/// A kubelet sets a pod's `startTime` within this time of its binding, unless its clock is wrong.
const LONGEST_START_DELAY: SignedDuration = SignedDuration::from_secs(10);

/// A pod of a kind of workload that we roll, unless it has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pod {
    /// The start of its UID: enough to tell it from the pods of its workload that were created in the same second.
    pub uid_prefix: u32,
    /// By the apiserver's clock, and before it can have read anything.
    pub created: Timestamp,
    /// The resourceVersion of its creation, if we saw that happen.
    pub created_version: Option<u64>,
    /// When it was known to have its volumes or to run, by the same clock. `None` while it may still wait for a source.
    pub started: Option<Timestamp>,
    pub address: Option<IpAddr>,
    pub ready: bool,
    /// It has not been ready at any time.
    pub never_ready: bool,
    /// When its grace period ends, if it is terminating.
    pub deleted: Option<Timestamp>,
    /// Hashes of the sources that it refers to, if they are known.
    pub uses: Option<Arc<[u64]>>,
}

impl Pod {
    /// A running pod of which nothing is known but when it was created.
    pub fn assumed(created: Timestamp) -> Self {
        let (created_version, started, address) = (None, Some(created), None);
        Self {
            uid_prefix: 0,
            created,
            created_version,
            started,
            address,
            ready: true,
            never_ready: false,
            deleted: None,
            uses: None,
        }
    }

    /// Whether it is known not to refer to this source.
    pub fn lacks(&self, source: &SourceId) -> bool {
        self.uses.as_ref().is_some_and(|uses| !uses.contains(&hash(source)))
    }

    /// Whether its status names an address that is never called. Whoever may write a status chooses it.
    pub fn has_refused_address(&self) -> bool {
        self.address.is_some_and(egress::is_link_local)
    }

    /// Where to ask which certificate it serves, or why not to.
    pub fn address_to_probe(&self) -> Result<IpAddr, &'static str> {
        if self.has_refused_address() {
            return Err("its address is link-local");
        }
        self.address.filter(|_| self.ready).ok_or("it is not ready")
    }

    /// The pod and its owner.
    pub fn parse(object: &RawManifest) -> Option<(WorkloadId, Self)> {
        let meta = object.meta();
        let owner = owner(object)?;
        // A pod whose status we cannot read still counts, as one that is not ready.
        let status = object.decode_status().unwrap_or_default();
        if status.has_ended() {
            return None;
        }
        let created = meta.creation_timestamp.as_ref()?.0;
        let mounted = status.true_condition("PodReadyToStartContainers");
        // The apiserver dates the binding, and the kubelet everything after it.
        let bound =
            status.condition("PodScheduled").and_then(|condition| condition.last_transition_time).unwrap_or(created);
        let skew = status
            .start_time
            .map(|start_time| start_time.duration_since(bound))
            .filter(|skew| skew.abs() > LONGEST_START_DELAY);
        let corrected = |time: Option<Timestamp>| Some(time?.checked_sub(skew.unwrap_or_default()).unwrap_or(created));
        let started = (status.container_statuses.iter().chain(&status.init_container_statuses))
            .filter_map(|c| if c.restart_count > 0 { Some(created) } else { corrected(c.started_at()) })
            .chain(mounted.and_then(|condition| corrected(condition.last_transition_time)))
            .min();
        let condition = status.condition("Ready");
        let ready = status.true_condition("Ready").is_some();
        // The kubelet first says "not ready" at `startTime`. A later date means that it was ready in between.
        let flipped = (condition.and_then(|condition| condition.last_transition_time).zip(status.start_time))
            .is_some_and(|(flipped, start_time)| flipped.duration_since(start_time) > SignedDuration::from_secs(5));
        let pod = Self {
            uid_prefix: meta
                .uid
                .as_ref()
                .and_then(|uid| u32::from_str_radix(uid.get(..8)?, 16).ok())
                .unwrap_or_default(),
            created,
            created_version: None,
            started,
            address: status.pod_ip.parse().ok(),
            ready,
            never_ready: !ready && !flipped,
            deleted: meta.deletion_timestamp.as_ref().map(|time| time.0),
            uses: object.decode_spec().ok().map(|spec| references(&spec).keys().map(hash).collect()),
        };
        Some((owner, pod))
    }
}

fn hash(source: &SourceId) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(source)
}

fn owner(pod: &RawManifest) -> Option<WorkloadId> {
    let owner = pod.controller()?;
    let (kind, name) = match (owner.api_version.as_str(), owner.kind.as_str()) {
        ("apps/v1", "StatefulSet") => (Kind::StatefulSet, owner.name.as_str()),
        ("apps/v1", "DaemonSet") => (Kind::DaemonSet, owner.name.as_str()),
        ("apps/v1", "ReplicaSet") => {
            (pod.rollout().map(|name| (Kind::Rollout, name))).or_else(|| Some((Kind::Deployment, pod.deployment()?)))?
        }
        _ => return None,
    };
    Some(WorkloadId { key: Key::new(pod.meta().namespace.as_deref()?, name), kind })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn pod(status: &Value) -> Pod {
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "a", "uid": "1", "controller": true});
        let metadata = json!({"name": "a", "namespace": "a", "creationTimestamp": at(900), "ownerReferences": [owner]});
        let object = json!({"metadata": metadata, "status": status}).to_string();
        Pod::parse(&serde_json::from_str(&object).unwrap()).unwrap().1
    }

    #[test]
    fn a_start_is_dated_by_the_apiservers_clock_whatever_the_kubelets_says() {
        for skew in [-300, 0, 300] {
            let status = json!({
                "conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": at(1000)}],
                "startTime": at(1000 + skew),
                "containerStatuses": [{"state": {"running": {"startedAt": at(1020 + skew)}}}],
            });
            assert_eq!(pod(&status).started, Some(at(1020)), "{skew}");
        }
    }

    /// Nothing is sent to any of these: the rule is a pure function.
    #[test]
    fn a_link_local_address_is_not_one_to_probe() {
        let is_probed = |address| {
            let status = json!({"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]});
            pod(&status).address_to_probe().is_ok()
        };
        assert_eq!(["169.254.0.1", "fe80::1", "::ffff:169.254.0.1"].map(is_probed), [false; 3]);
        assert_eq!(["10.0.0.1", "fd00::1"].map(is_probed), [true; 2]);
    }
}
