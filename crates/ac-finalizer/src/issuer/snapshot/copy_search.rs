//! Finds the copies of a resource's Secrets, by live reads of every namespace that the issuer works in.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use handover_runtime::{cache::Key, clock, output::causes, process::Manager};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, PartialObjectMeta},
    core::NamespaceResourceScope,
};
use serde::de::DeserializeOwned;

use super::Snapshot;
use crate::{
    api::{ApplicationCredential, ApplicationCredentialStatus, ISSUED, Stamp, stamp},
    cluster::live,
    issuer::{
        context::Clients,
        copies::{self, CopySource, FoundCopy, Location},
        error::Result,
        target,
        usage::Usage,
    },
    keystone::Owner,
    render::ID_KEY,
};

pub struct CopySearch<'a> {
    manager: &'a Manager,
    client: Client,
    /// The resource whose credentials are looked for.
    key: &'a Key,
    owner: &'a Owner,
    status: &'a ApplicationCredentialStatus,
}

impl<'a> CopySearch<'a> {
    pub fn new(clients: &Clients<'a>, snapshot: &'a Snapshot) -> Result<Self> {
        let (manager, client) = (clients.context.manager, clients.kube.clone());
        Ok(Self { manager, client, key: &snapshot.key, owner: snapshot.owner()?, status: &snapshot.status })
    }

    /// Reads again the copies that credentials wait for. One that cannot be read is left to the next search.
    pub async fn refresh(&self, before: &BTreeMap<String, Location>) -> BTreeMap<String, Location> {
        let mut after = BTreeMap::new();
        for source in before.values().map(|location| &location.source).collect::<BTreeSet<_>>() {
            let Ok(Some(copy)) = self.read_copy(source).await else { continue };
            let waiting =
                self.status.published().filter(|it| before.get(&it.id).is_some_and(|at| at.source == *source));
            after.extend(waiting.filter_map(|it| Some((it.id.clone(), copy.location(it, self.status)?))));
        }
        after
    }

    /// The doubts about namespaces whose watches fail. That is known without reading any of the others.
    pub async fn unwatched_namespaces(&self) -> Usage {
        let (manager, mut usage) = (self.manager, Usage::default());
        for namespace in manager.namespaces().iter().filter(|namespace| **namespace != *self.key.namespace) {
            if let Some(why) = manager.unseen(namespace) {
                usage.add(self.doubt_about(namespace, &why).await);
            }
        }
        usage
    }

    /// A namespace that is gone takes our rights in it along, and has no pods.
    async fn doubt_about(&self, namespace: &str, why: &str) -> Usage {
        match Api::<Namespace>::all(self.client.clone()).get_metadata_opt(namespace).await {
            Ok(None) => Usage::default(),
            Ok(Some(_)) | Err(_) => copies::unreadable(namespace, why),
        }
    }

    /// Every copy, by namespace, and the doubts about where none could be looked for.
    pub async fn find_all(&self) -> Result<(Vec<FoundCopy>, Usage)> {
        let (mut found, mut doubts) = (Vec::new(), Usage::default());
        if self.manager.namespaces().is_empty() {
            found = self.copies_in(None).await?;
        }
        for namespace in self.manager.namespaces() {
            match self.copies_in(Some(namespace)).await {
                Ok(copies) => found.extend(copies),
                Err(error) => doubts.add(self.doubt_about(namespace, &causes(&error)).await),
            }
        }
        found.sort_by(|a, b| a.key().cmp(b.key()));
        Ok((found, doubts))
    }

    async fn copies_in(&self, namespace: Option<&str>) -> kube::Result<Vec<FoundCopy>> {
        let candidate = |secret: PartialObjectMeta<Secret>| {
            Some(Key::of(&secret.metadata)).filter(|key| self.may_be_copy(key, &secret.metadata))
        };
        let mut found = Vec::new();
        for key in self.list(namespace, candidate).await? {
            found.extend(self.read_copy(&CopySource::Secret(key)).await?);
        }
        found.extend(self.list(namespace, |resource| self.as_ledger(resource)).await?);
        Ok(found)
    }

    async fn list<K, T>(&self, namespace: Option<&str>, extract: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
    {
        let client = self.client.clone();
        live::list(
            &namespace.map_or_else(|| Api::all(client.clone()), |it| Api::namespaced(client.clone(), it)),
            extract,
        )
        .await
    }

    /// Some tools copy labels and no annotations, and some the reverse.
    fn may_be_copy(&self, key: &Key, meta: &ObjectMeta) -> bool {
        let is_own = key.namespace == self.key.namespace && self.status.ledger().any(|it| it.secret_name == *key.name);
        let is_labelled = meta.labels.as_ref().is_some_and(|labels| labels.contains_key(ISSUED));
        !is_own && Stamp::in_metadata(meta).map_or(is_labelled, |stamp| self.series_of(&stamp).is_some())
    }

    fn series_of(&self, stamp: &Stamp) -> Option<&str> {
        copies::series_of(&stamp.id, &stamp.name, self.owner, self.status)
    }

    async fn read_copy(&self, source: &CopySource) -> kube::Result<Option<FoundCopy>> {
        Ok(match source {
            CopySource::Secret(key) => {
                let secret = Api::namespaced(self.client.clone(), &key.namespace).get_opt(&key.name).await?;
                secret.and_then(|secret| self.as_copy(&secret))
            }
            CopySource::Ledger(key) => {
                let resource = Api::namespaced(self.client.clone(), &key.namespace).get_opt(&key.name).await?;
                resource.and_then(|resource| self.as_ledger(resource))
            }
        })
    }

    fn as_copy(&self, secret: &Secret) -> Option<FoundCopy> {
        let stamp = Stamp::of(secret);
        let series = stamp.as_ref().and_then(|stamp| self.series_of(stamp));
        let offered = stamp::value(secret, ID_KEY).map(|id| String::from_utf8_lossy(id).trim().to_owned());
        // Without a date from the apiserver, every pod that runs now counts as earlier.
        let written = target::written_at(secret).unwrap_or_else(clock::latest);
        FoundCopy::of_secret(
            Key::of(&secret.metadata),
            offered.or(stamp.map(|stamp| stamp.id))?,
            series,
            written,
            self.status,
        )
    }

    fn as_ledger(&self, resource: ApplicationCredential) -> Option<FoundCopy> {
        let key = Some(Key::of(&resource.metadata)).filter(|key| key != self.key)?;
        FoundCopy::of_ledger(key, &resource.status?, self.status)
    }
}
