//! The spec of a pod or a workload, and the Secrets and ConfigMaps that it refers to.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::IgnoredAny};

/// The spec of a pod, or of any kind of workload.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// How many pods a workload wants, if its kind has that field.
    pub replicas: Option<usize>,
    /// Whether a Deployment or an Argo Rollout is paused.
    pub paused: bool,
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Template>>,
    update_strategy: UpdateStrategy,
    workload_ref: Option<IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    volumes: Vec<Volume>,
    #[serde(deserialize_with = "or_default")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "or_default")]
    ephemeral_containers: Vec<Container>,
}

/// A pod template.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Template {
    metadata: TemplateMetadata,
    /// The pods' spec.
    pub spec: Spec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    #[serde(deserialize_with = "or_default")]
    labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct RollingUpdate {
    partition: usize,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Volume {
    name: String,
    secret: Option<Named>,
    #[serde(rename = "configMap")]
    config_map: Option<Named>,
    #[serde(deserialize_with = "or_default")]
    projected: Projected,
    csi: Option<DriverSource>,
    #[serde(alias = "flexVolume")]
    cinder: Option<DriverSource>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Projected {
    #[serde(deserialize_with = "or_default")]
    sources: Vec<Source>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DriverSource {
    driver: String,
    #[serde(alias = "nodePublishSecretRef")]
    secret_ref: Option<Named>,
}

/// A projection, an `envFrom` entry or a `valueFrom`: the same choice under three pairs of names.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Source {
    #[serde(alias = "secretRef", alias = "secretKeyRef")]
    secret: Option<Named>,
    #[serde(rename = "configMap", alias = "configMapRef", alias = "configMapKeyRef")]
    config_map: Option<Named>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "secretName")]
    name: Box<str>,
    #[serde(deserialize_with = "or_default")]
    optional: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    #[serde(deserialize_with = "or_default")]
    env: Vec<Variable>,
    #[serde(deserialize_with = "or_default")]
    env_from: Vec<Source>,
    #[serde(deserialize_with = "or_default")]
    volume_mounts: Vec<Named>,
    #[serde(deserialize_with = "or_default")]
    ports: Vec<Port>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    value_from: Option<Box<Source>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    container_port: u16,
}

/// Go writes some empty lists as null, and a custom resource keeps a null wherever its schema is open.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// One place where a pod's spec names a Secret or a ConfigMap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reference<'a> {
    /// Which of the two.
    pub kind: ReferenceKind,
    /// Its name.
    pub name: &'a str,
    /// Whether the pod starts without it.
    pub optional: bool,
    /// What reads it.
    pub used_by: Use,
}

/// What a [`Reference`] names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReferenceKind {
    /// A Secret.
    Secret,
    /// A ConfigMap.
    ConfigMap,
}

/// What reads the object that a [`Reference`] names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// A container or an init container, as variables or a mounted volume.
    Container,
    /// No container of the spec mounts its volume. An injected one may.
    UnmountedVolume,
    /// An ephemeral container, as variables.
    EphemeralContainer,
    /// The driver of a volume, to attach it.
    VolumeDriver,
}

impl Template {
    /// The pods' labels.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.metadata.labels
    }

    /// The pods' annotations.
    pub fn annotations(&self) -> &BTreeMap<String, String> {
        &self.metadata.annotations
    }
}

impl Spec {
    /// A workload's pod template. A CronJob has it inside its Job template.
    pub fn template(&self) -> Option<&Template> {
        std::iter::successors(self.template.as_deref(), |outer| outer.spec.template.as_deref()).last()
    }

    /// Whether it is an Argo Rollout that takes its template from a Deployment.
    pub fn has_workload_ref(&self) -> bool {
        self.workload_ref.is_some()
    }

    /// Whether a StatefulSet or a DaemonSet replaces a pod only when someone deletes it.
    pub fn updates_on_delete(&self) -> bool {
        self.update_strategy.r#type == "OnDelete"
    }

    /// How many pods of a StatefulSet keep their old template.
    pub fn partition(&self) -> usize {
        self.update_strategy.rolling_update.partition
    }

    /// Every Secret and ConfigMap that a pod's spec names, as often as it does.
    pub fn references(&self) -> Vec<Reference<'_>> {
        let mut found = Vec::new();
        for volume in &self.volumes {
            let is_mounted = self.containers().flat_map(|c| &c.volume_mounts).any(|mount| *mount.name == volume.name);
            let used_by = if is_mounted { Use::Container } else { Use::UnmountedVolume };
            found.extend(references(&volume.secret, &volume.config_map, used_by));
            for source in &volume.projected.sources {
                found.extend(references(&source.secret, &source.config_map, used_by));
            }
            for driver in volume.csi.iter().chain(&volume.cinder) {
                found.extend(references(&driver.secret_ref, &None, Use::VolumeDriver));
            }
        }
        let ephemeral = self.ephemeral_containers.iter().map(|container| (container, Use::EphemeralContainer));
        for (container, used_by) in self.containers().map(|container| (container, Use::Container)).chain(ephemeral) {
            let variables = container.env.iter().filter_map(|variable| variable.value_from.as_deref());
            for source in variables.chain(&container.env_from) {
                found.extend(references(&source.secret, &source.config_map, used_by));
            }
        }
        found
    }

    /// The number of a pod's container port with this name.
    pub fn port(&self, name: &str) -> Option<u16> {
        self.containers().flat_map(|c| &c.ports).find(|port| port.name == name).map(|port| port.container_port)
    }

    /// The drivers of a pod's inline CSI volumes.
    pub fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volumes.iter().filter_map(|volume| Some(volume.csi.as_ref()?.driver.as_str()))
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(&self.init_containers)
    }
}

fn references<'a>(
    secret: &'a Option<Named>,
    config_map: &'a Option<Named>,
    used_by: Use,
) -> impl Iterator<Item = Reference<'a>> {
    [(ReferenceKind::Secret, secret), (ReferenceKind::ConfigMap, config_map)].into_iter().filter_map(
        move |(kind, named)| {
            let Named { name, optional } = named.as_ref().filter(|named| !named.name.is_empty())?;
            Some(Reference { kind, name, optional: *optional, used_by })
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{ReferenceKind::*, *};

    #[test]
    fn every_way_to_name_a_secret_or_a_config_map_is_found() {
        let pod = json!({
            "containers": [{
                "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "e"}}}, {"name": "B"}],
                "volumeMounts": [{"name": "mounted"}],
            }],
            "initContainers": [{"envFrom": [{"configMapRef": {"name": "f"}}]}],
            "ephemeralContainers": [{"envFrom": [{"secretRef": {"name": "g"}}]}],
            "volumes": [
                {"name": "mounted", "secret": {"secretName": "a"}},
                {"projected": {"sources": [{"configMap": {"name": "b"}}, {"downwardAPI": {}}]}},
                {"projected": {"sources": null}},
                {"csi": {"nodePublishSecretRef": {"name": "c"}}},
                {"cinder": {"secretRef": {"name": "d"}}},
            ],
        });
        let cron_job: Spec = from_value(json!({"jobTemplate": {"spec": {"template": {"spec": pod}}}})).unwrap();
        let found = cron_job.template().unwrap().spec.references();
        assert_eq!(
            found.iter().map(|found| (found.name, found.kind, found.used_by)).collect::<Vec<_>>(),
            [
                ("a", Secret, Use::Container),
                ("b", ConfigMap, Use::UnmountedVolume),
                ("c", Secret, Use::VolumeDriver),
                ("d", Secret, Use::VolumeDriver),
                ("e", Secret, Use::Container),
                ("f", ConfigMap, Use::Container),
                ("g", Secret, Use::EphemeralContainer),
            ]
        );
    }

    #[test]
    fn a_null_in_an_argo_rollouts_template_is_an_absent_field() {
        let pod = json!({
            "containers": [{"env": null, "envFrom": null, "volumeMounts": null, "ports": null}],
            "initContainers": null,
            "ephemeralContainers": null,
            "volumes": [{"secret": {"secretName": "a", "optional": null}, "projected": null}],
        });
        let metadata = json!({"creationTimestamp": null, "labels": null, "annotations": null});
        let rollout: Spec = from_value(json!({"template": {"metadata": metadata, "spec": pod}})).unwrap();
        assert_eq!(rollout.template().unwrap().spec.references()[0].name, "a");

        let empty = json!({"spec": {"containers": null, "volumes": null}});
        let rollout: Spec = from_value(json!({"workloadRef": {"name": "web"}, "template": empty})).unwrap();
        assert!(rollout.has_workload_ref());
    }
}
