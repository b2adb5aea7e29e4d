//! Pods and the workloads that make them, parsed no further than we need.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use jiff::Timestamp;
use kube::{
    Resource,
    api::{ApiResource, GroupVersionKind, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Serialize};

use super::{labels::Labels, metadata::Metadata};
use crate::api::RESTART_PREFIX;

/// An object in the namespace at hand.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub kind: Box<str>,
    pub name: Box<str>,
}

impl Holder {
    pub fn new(kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), name: name.into() }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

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

/// A pod or a workload as the apiserver sends it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<i64>,
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Manifest>>,
    volumes: Vec<Volume>,
    containers: Option<Vec<Container>>,
    init_containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    env: Vec<Source>,
    env_from: Vec<Source>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    secret: Option<Named>,
    projected: Option<Projected>,
    #[serde(alias = "cinder", alias = "flexVolume")]
    csi: Option<Source>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Projected {
    sources: Option<Vec<Source>>,
}

/// Each of the shapes that wrap a Secret's name. An object has at most one of the aliased fields.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    #[serde(alias = "secretRef", alias = "secretKeyRef", alias = "nodePublishSecretRef")]
    secret: Option<Named>,
    value_from: Option<Box<Source>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "secretName")]
    name: Box<str>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    observed_generation: i64,
    #[serde(alias = "desiredNumberScheduled")]
    replicas: i64,
    #[serde(alias = "updatedNumberScheduled")]
    updated_replicas: i64,
    #[serde(alias = "numberReady")]
    ready_replicas: i64,
    conditions: Vec<StatusCondition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct StatusCondition {
    r#type: String,
    status: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: i64,
    state: BTreeMap<String, ContainerState>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerState {
    started_at: Option<Timestamp>,
}

impl Manifest {
    pub fn pod_resource() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"))
    }

    pub fn into_pod(self) -> Option<Pod> {
        if matches!(self.status.phase.as_str(), "Succeeded" | "Failed") {
            return None;
        }
        let labels = Labels::new(self.metadata.object.labels.as_ref());
        let owner = self.controller().map(|owner| {
            let hash = labels.get("pod-template-hash").filter(|_| &*owner.kind == "ReplicaSet");
            let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'));
            deployment.map_or_else(|| owner.clone(), |name| Holder::new("Deployment", name))
        });
        let restarts = self.status.container_statuses.iter().filter(|container| container.restart_count > 0);
        Some(Pod {
            restarted: restarts.flat_map(|container| container.state.values()).filter_map(|s| s.started_at).max(),
            secrets: self.spec.secrets(),
            name: self.metadata.object.name?.into(),
            uid: self.metadata.object.uid?.into(),
            created: self.metadata.object.creation_timestamp.map_or(Timestamp::MIN, |time| time.0),
            terminating: self.metadata.object.deletion_timestamp.is_some(),
            labels,
            owner,
        })
    }

    /// Finished Jobs make no more pods, and nor do the empty ReplicaSets that a Deployment keeps as its history.
    pub fn into_workload(self, kind: WorkloadKind) -> Option<Workload> {
        let (Self { spec, status, .. }, metadata, owner) = (&self, &self.metadata.object, self.controller());
        let is_true = |type_| status.conditions.iter().any(|found| found.r#type == type_ && found.status == "True");
        let spent = match kind {
            WorkloadKind::Job => is_true("Complete") || is_true("Failed"),
            WorkloadKind::ReplicaSet | WorkloadKind::ReplicationController => {
                let at_rest = Some(status.observed_generation) == metadata.generation && status.replicas == 0;
                owner.is_some() && spec.replicas == Some(0) && at_rest
            }
            _ => false,
        };
        let template = std::iter::successors(spec.template.as_deref(), |outer| outer.spec.template.as_deref()).last();
        let template = template.filter(|_| !spent)?;
        let generation = metadata.generation.unwrap_or_default();
        let pods = status.replicas.max(spec.replicas.unwrap_or_default());
        let rolled = status.observed_generation >= generation
            && status.updated_replicas >= pods
            && status.ready_replicas >= pods;
        let stamps =
            template.metadata.object.annotations.iter().flatten().filter(|(key, _)| key.starts_with(RESTART_PREFIX));
        Some(Workload {
            kind,
            id: Holder::new(&format!("{kind:?}"), metadata.name.as_deref()?),
            owner,
            terminating: metadata.deletion_timestamp.is_some(),
            labels: Labels::new(template.metadata.object.labels.as_ref()),
            secrets: template.spec.secrets(),
            rolling: kind.rolls() && !rolled,
            written: self.metadata.template_written,
            edited: generation > 1,
            restarted_for: stamps.map(|(_, id)| id.as_str().into()).collect(),
        })
    }

    fn controller(&self) -> Option<Holder> {
        let owner =
            self.metadata.object.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
        // A static pod's mirror is owned by its Node, which consumes nothing.
        (owner.kind != "Node").then(|| Holder::new(&owner.kind, &owner.name))
    }
}

impl Spec {
    fn secrets(&self) -> Box<[Box<str>]> {
        let containers =
            self.containers.iter().flatten().chain(&self.init_containers).chain(&self.ephemeral_containers);
        let variables = containers.flat_map(|container| container.env.iter().chain(&container.env_from));
        let projected = self.volumes.iter().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
        let drivers = self.volumes.iter().filter_map(|volume| volume.csi.as_ref());
        let mut names: Vec<Box<str>> = (variables.chain(projected).chain(drivers))
            .filter_map(|source| source.value_from.as_deref().unwrap_or(source).secret.as_ref())
            .chain(self.volumes.iter().filter_map(|volume| volume.secret.as_ref()))
            .map(|secret| secret.name.clone())
            .collect();
        names.sort();
        names.dedup();
        names.into()
    }
}

impl Resource for Manifest {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata.object
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata.object
    }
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
    fn every_way_to_refer_to_a_secret_is_found() {
        let spec = json!({
            "containers": [{"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "a"}}}, {"name": "B"}]}],
            "initContainers": [{"envFrom": [{"secretRef": {"name": "b"}}, {"configMapRef": {"name": "no"}}]}],
            "ephemeralContainers": [{"envFrom": [{"secretRef": {"name": "c"}}]}],
            "volumes": [
                {"secret": {"secretName": "d"}},
                {"projected": {"sources": [{"secret": {"name": "e"}}, {"configMap": {"name": "no"}}]}},
                {"csi": {"nodePublishSecretRef": {"name": "f"}}},
                {"cinder": {"secretRef": {"name": "g"}}},
            ],
        });
        let pod = manifest(spec.clone(), json!({})).into_pod().unwrap();
        assert_eq!(pod.secrets.concat(), "abcdefg");
        assert_eq!(pod.owner, Some(Holder::new("Deployment", "csi")));

        let cron = manifest(json!({"jobTemplate": {"spec": {"template": {"spec": spec}}}}), json!({}));
        assert_eq!(cron.into_workload(WorkloadKind::CronJob).unwrap().secrets, pod.secrets);
    }

    #[test]
    fn what_will_never_run_again_is_left_out() {
        let scaled =
            |replicas| manifest(json!({"replicas": replicas, "template": {}}), json!({"observedGeneration": 1}));
        assert!(scaled(0).into_workload(WorkloadKind::ReplicaSet).is_none());
        assert!(scaled(1).into_workload(WorkloadKind::ReplicaSet).is_some());
        assert!(scaled(0).into_workload(WorkloadKind::Deployment).is_some());
        let done = json!({"phase": "Succeeded", "conditions": [{"type": "Complete", "status": "True"}]});
        assert!(manifest(json!({"template": {}}), done.clone()).into_workload(WorkloadKind::Job).is_none());
        assert!(manifest(json!({}), done).into_pod().is_none());
    }
}
