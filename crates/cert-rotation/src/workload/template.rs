//! What a pod template uses: sources, ports and CSI drivers.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::source::{SourceId, SourceKind};

pub type Annotations = BTreeMap<String, String>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Template {
    pub metadata: TemplateMeta,
    spec: PodSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TemplateMeta {
    pub annotations: Annotations,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    volumes: Vec<Volume>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    secret: Option<Named>,
    config_map: Option<Named>,
    projected: Projected,
    csi: Option<Csi>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Projected {
    sources: Vec<Either>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Csi {
    driver: String,
}

/// A projection, an `envFrom` entry or a `valueFrom`: the same choice under three pairs of names.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Either {
    #[serde(alias = "secretRef", alias = "secretKeyRef")]
    secret: Option<Named>,
    #[serde(rename = "configMap", alias = "configMapRef", alias = "configMapKeyRef")]
    config_map: Option<Named>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "secretName")]
    name: String,
    optional: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    env: Vec<Variable>,
    env_from: Vec<Either>,
    volume_mounts: Vec<Named>,
    ports: Vec<Port>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    value_from: Either,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    container_port: u16,
}

/// How the pods use a source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Reference {
    /// A container of the template reads it. A volume that none mounts may still be meant for an injected one.
    pub mounted: bool,
    /// No pod starts without it.
    pub required: bool,
}

impl PodSpec {
    pub(super) fn references(&self) -> BTreeMap<SourceId, Reference> {
        let mut found: BTreeMap<SourceId, Reference> = BTreeMap::new();
        let mut note = |secret: &Option<Named>, config_map: &Option<Named>, mounted: bool| {
            for (kind, named) in [(SourceKind::Secret, secret), (SourceKind::ConfigMap, config_map)] {
                let Some(named) = named.as_ref().filter(|named| !named.name.is_empty()) else { continue };
                let reference = found.entry(SourceId::new(kind, &named.name)).or_default();
                reference.mounted |= mounted;
                reference.required |= mounted && !named.optional;
            }
        };
        for volume in &self.volumes {
            let mounted = self.containers().flat_map(|c| &c.volume_mounts).any(|mount| mount.name == volume.name);
            note(&volume.secret, &volume.config_map, mounted);
            volume.projected.sources.iter().for_each(|source| note(&source.secret, &source.config_map, mounted));
        }
        for container in self.containers() {
            let variables = container.env.iter().map(|variable| &variable.value_from);
            variables.chain(&container.env_from).for_each(|source| note(&source.secret, &source.config_map, true));
        }
        found
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(&self.init_containers)
    }
}

impl Template {
    /// Every source that the pods refer to.
    pub fn references(&self) -> BTreeMap<SourceId, Reference> {
        self.spec.references()
    }

    /// The number of the container port with this name.
    pub fn port(&self, name: &str) -> Option<u16> {
        self.spec.containers().flat_map(|c| &c.ports).find(|port| port.name == name).map(|port| port.container_port)
    }

    /// The drivers of its inline CSI volumes.
    pub fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.spec.volumes.iter().filter_map(|volume| Some(volume.csi.as_ref()?.driver.as_str()))
    }
}
