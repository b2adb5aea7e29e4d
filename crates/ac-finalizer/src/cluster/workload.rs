//! Pods and the workloads that make them, reduced to what holds a Secret.

use std::collections::BTreeSet;

use handover_runtime::workload::{ContainerStatus, Manifest, ReferenceKind, Spec};
use jiff::Timestamp;
use kube::{
    Resource,
    api::{ApiResource, GroupVersionKind},
};

use crate::{
    api::{Holder, RESTART_PREFIX},
    labels::Labels,
};

/// A pod that has not finished.
#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub name: Box<str>,
    pub uid: Box<str>,
    pub created: Timestamp,
    /// When a container last started again, and so read its configuration anew.
    pub restarted: Option<Timestamp>,
    pub terminating: bool,
    pub labels: Labels,
    /// Its controller or, past a ReplicaSet, its Deployment.
    pub owner: Option<Holder>,
    pub secrets: Box<[Box<str>]>,
}

/// Something that can still make pods.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub id: Holder,
    pub owner: Option<Holder>,
    pub terminating: bool,
    /// The labels and Secrets of its pod template.
    pub labels: Labels,
    pub secrets: Box<[Box<str>]>,
    /// Whether some of its pods are unready, or may be of an earlier template.
    pub rolling: bool,
    /// When its template can last have been written, and whether its spec has changed since it was created.
    pub written: Option<Timestamp>,
    pub edited: bool,
    /// The credentials that it has been restarted for.
    pub restarted_for: Box<[Box<str>]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    DaemonSet,
    CronJob,
    ReplicaSet,
    ReplicationController,
    Job,
}

impl WorkloadKind {
    /// Owners come before what they make, so that reading in this order misses nothing that is being handed down.
    pub const ALL: [Self; 7] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::CronJob,
        Self::ReplicaSet,
        Self::ReplicationController,
        Self::Job,
    ];

    pub fn resource(self) -> ApiResource {
        let group = match self {
            Self::CronJob | Self::Job => "batch",
            Self::ReplicationController => "",
            _ => "apps",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", &format!("{self:?}")))
    }

    /// Whether a change to the template replaces the pods.
    pub fn rolls(self) -> bool {
        matches!(self, Self::Deployment | Self::StatefulSet | Self::DaemonSet)
    }
}

impl Pod {
    pub fn resource() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"))
    }

    pub fn parse(pod: Manifest) -> Option<Self> {
        if pod.status.has_ended() {
            return None;
        }
        let metadata = pod.meta();
        let restarts = pod.status.container_statuses.iter().filter(|container| container.restart_count > 0);
        Some(Self {
            restarted: restarts.filter_map(ContainerStatus::started_at).max(),
            secrets: secrets(&pod.spec),
            name: metadata.name.as_deref()?.into(),
            uid: metadata.uid.as_deref()?.into(),
            created: metadata.creation_timestamp.as_ref().map_or(Timestamp::MIN, |time| time.0),
            terminating: metadata.deletion_timestamp.is_some(),
            labels: Labels::new(metadata.labels.as_ref()),
            owner: pod.deployment().map(|name| Holder::new("Deployment", name)).or_else(|| controller(&pod)),
        })
    }
}

impl Workload {
    /// Finished Jobs make no more pods, and nor do the empty ReplicaSets that a Deployment keeps as its history.
    pub fn parse(kind: WorkloadKind, workload: Manifest) -> Option<Self> {
        let (Manifest { spec, status, .. }, metadata, owner) = (&workload, workload.meta(), controller(&workload));
        let generation = metadata.generation.unwrap_or_default();
        let observed = status.observed_generation().unwrap_or_default();
        let is_finished = match kind {
            WorkloadKind::Job => status.true_condition("Complete").or(status.true_condition("Failed")).is_some(),
            WorkloadKind::ReplicaSet | WorkloadKind::ReplicationController => {
                let at_rest = Some(observed) == metadata.generation && status.replicas == 0;
                owner.is_some() && spec.replicas == Some(0) && at_rest
            }
            _ => false,
        };
        let template = spec.template().filter(|_| !is_finished)?;
        let pods = status.desired_number_scheduled.unwrap_or(status.replicas).max(spec.replicas.unwrap_or_default());
        let rolled = observed >= generation && status.updated_replicas >= pods && status.ready_replicas >= pods;
        let stamps = template.annotations().iter().filter(|(key, _)| key.starts_with(RESTART_PREFIX));
        Some(Self {
            kind,
            id: Holder::new(&format!("{kind:?}"), metadata.name.as_deref()?),
            owner,
            terminating: metadata.deletion_timestamp.is_some(),
            labels: Labels::new(Some(template.labels())),
            secrets: secrets(&template.spec),
            rolling: kind.rolls() && !rolled,
            written: workload.template_written(),
            edited: generation > 1,
            restarted_for: stamps.map(|(_, id)| id.as_str().into()).collect(),
        })
    }
}

fn controller(object: &Manifest) -> Option<Holder> {
    // A static pod's mirror pod is owned by its Node, which consumes nothing.
    object.controller().filter(|owner| owner.kind != "Node").map(|owner| Holder::new(&owner.kind, &owner.name))
}

fn secrets(spec: &Spec) -> Box<[Box<str>]> {
    let secrets = spec.references().into_iter().filter(|reference| reference.kind == ReferenceKind::Secret);
    secrets.map(|secret| secret.name).collect::<BTreeSet<&str>>().into_iter().map(Box::from).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn manifest(spec: Value, status: Value) -> Manifest {
        let owner =
            json!({"apiVersion": "v1", "kind": "ReplicaSet", "name": "csi-5d9", "uid": "1", "controller": true});
        let labels = json!({"pod-template-hash": "5d9"});
        let metadata = json!({"name": "x", "uid": "2", "generation": 1, "labels": labels, "ownerReferences": [owner]});
        from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn a_pod_has_its_deployment_and_each_secret_once() {
        let sources = json!([{"secretRef": {"name": "b"}}, {"configMapRef": {"name": "no"}}]);
        let volumes = json!([{"secret": {"secretName": "b"}}, {"csi": {"nodePublishSecretRef": {"name": "a"}}}]);
        let pod = Pod::parse(manifest(json!({"containers": [{"envFrom": sources}], "volumes": volumes}), json!({})));
        let Pod { secrets, owner, .. } = pod.unwrap();
        assert_eq!((secrets.concat(), owner), ("ab".to_owned(), Some(Holder::new("Deployment", "csi"))));
    }

    #[test]
    fn what_will_never_run_again_is_left_out() {
        let scaled =
            |replicas| manifest(json!({"replicas": replicas, "template": {}}), json!({"observedGeneration": 1}));
        assert!(Workload::parse(WorkloadKind::ReplicaSet, scaled(0)).is_none());
        assert!(Workload::parse(WorkloadKind::ReplicaSet, scaled(1)).is_some());
        assert!(Workload::parse(WorkloadKind::Deployment, scaled(0)).is_some());
        let done = json!({"phase": "Succeeded", "conditions": [{"type": "Complete", "status": "True"}]});
        assert!(Workload::parse(WorkloadKind::Job, manifest(json!({"template": {}}), done.clone())).is_none());
        assert!(Pod::parse(manifest(json!({}), done)).is_none());
    }
}
