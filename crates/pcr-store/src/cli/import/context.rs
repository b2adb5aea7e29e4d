//! The namespace that a command works in.

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, Resource, api::DynamicObject, core::NamespaceResourceScope};

use crate::upstream;

/// One run.
#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub namespace: String,
    /// Whether nothing is written.
    pub dry_run: bool,
}

impl Context {
    pub async fn upstream(&self, kind: &str) -> Result<Vec<DynamicObject>> {
        let listed = upstream::list(self.client.clone(), &self.namespace, kind).await;
        let listed = listed.with_context(|| format!("cannot list upstream's {kind}s"))?;
        listed.with_context(|| format!("this cluster has no kind {kind}.{}, so no such operator", upstream::GROUP))
    }

    pub async fn config_value(&self, name: &str, key: &str) -> Result<Option<String>> {
        let map = self.api::<ConfigMap>().get_opt(name).await.with_context(|| format!("cannot read {name}"))?;
        Ok(map.and_then(|map| map.data?.remove(key)))
    }

    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}
