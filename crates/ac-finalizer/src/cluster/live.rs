//! Reads from the apiserver itself, past every cache.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use handover_runtime::{calls, workload::Manifest};
use k8s_openapi::{
    api::core::v1::{Namespace, Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResourceExt, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, PartialObjectMeta},
};
use serde::de::DeserializeOwned;

use super::{
    consumer::Profile,
    discovery::Discovery,
    failure::{Failure, Known},
    view::{Consumers, NamespaceView, Workloads},
    watch::PAGE_SIZE,
    workload::{Pod, Workload, WorkloadKind},
};
use crate::api::{ConsumerProfile, CredentialGuard};

/// Lists in small pages, keeping only what `extract` returns.
pub async fn list<K, T>(api: &Api<K>, extract: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    calls::list(api, PAGE_SIZE, extract).await
}

/// Whether a list of this kind would be answered, at the cost of one small request.
pub async fn can_list(client: &Client, namespace: &str, resource: &ApiResource) -> bool {
    let api = Api::<PartialObjectMeta<DynamicObject>>::namespaced_with(client.clone(), namespace, resource);
    // Any other answer, such as that the kind has gone, is for a full read to make sense of.
    let listed = api.list(&ListParams::default().limit(1)).await;
    listed.err().is_none_or(|error| calls::status_code(&error) == Some(404))
}

/// The metadata of a namespace's Secrets.
pub fn secret_metadata(client: &Client, namespace: &str) -> Api<PartialObjectMeta<Secret>> {
    Api::namespaced(client.clone(), namespace)
}

pub async fn guards(client: &Client, namespace: &str) -> kube::Result<Vec<Arc<CredentialGuard>>> {
    list_ours(&Api::namespaced(client.clone(), namespace), |guard| Some(Arc::new(guard))).await
}

/// Lists a kind of our own. None of it means no holds, so a 404 counts as none only if its definition is gone too.
pub(super) async fn list_ours<K, T>(api: &Api<K>, extract: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Resource + CustomResourceExt + Clone + DeserializeOwned + Debug,
{
    match list(api, extract).await {
        Err(kube::Error::Api(mut status)) if status.code == 404 => {
            if !is_defined(&api.clone().into_client(), K::crd_name()).await? {
                return Ok(Vec::new());
            }
            status.message = not_served(K::crd_name());
            Err(kube::Error::Api(status))
        }
        listed => listed,
    }
}

/// A definition can stop serving its objects and still have them.
pub(super) async fn is_defined(client: &Client, full_name: &str) -> kube::Result<bool> {
    Ok(Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone()).get_opt(full_name).await?.is_some())
}

/// Whether the CRD of a kind of our own is being deleted, or is gone. Its objects then go by nobody's choice.
pub async fn is_being_removed<K: CustomResourceExt>(client: &Client) -> kube::Result<bool> {
    let found = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone()).get_opt(K::crd_name()).await?;
    Ok(found.is_none_or(|found| found.metadata.deletion_timestamp.is_some()))
}

pub(super) fn not_served(full_name: &str) -> String {
    format!("{full_name} exists but is not served")
}

/// Reads everything that could be using a Secret of this namespace, and nothing else.
pub async fn users(client: &Client, namespace: &str) -> kube::Result<NamespaceView> {
    let profiles = consumers(client, namespace, |_| true).await;
    let workloads = workloads(client, namespace).await.complete();
    let terminating = is_terminating(client, namespace).await?;
    Ok(NamespaceView { terminating, secrets: Vec::new(), workloads, profiles })
}

pub async fn is_terminating(client: &Client, namespace: &str) -> kube::Result<bool> {
    match Api::<Namespace>::all(client.clone()).get_opt(namespace).await {
        Ok(found) => Ok(found.is_none_or(|found| found.metadata.deletion_timestamp.is_some())),
        // Deleting a guard must work without this right. Its consumers are then judged by their own state.
        Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(false),
        Err(error) => Err(error),
    }
}

pub async fn pods(client: &Client, namespace: &str) -> Known<Vec<Arc<Pod>>> {
    let resource = Pod::resource();
    let api = Api::<Manifest>::namespaced_with(client.clone(), namespace, &resource);
    list(&api, |pod| Pod::parse(pod).map(Arc::new)).await.map_err(|error| Failure::listing(&resource, &error))
}

pub async fn workloads(client: &Client, namespace: &str) -> Workloads {
    let mut workloads = Vec::new();
    for kind in WorkloadKind::ALL {
        let resource = kind.resource();
        let api = Api::<Manifest>::namespaced_with(client.clone(), namespace, &resource);
        let listed = list(&api, |workload| Workload::parse(kind, workload).map(Arc::new)).await;
        workloads.push((kind, listed.map_err(|error| Failure::listing(&resource, &error))));
    }
    Workloads::partial(pods(client, namespace).await, workloads)
}

/// The consumers of the `wanted` profiles.
pub async fn consumers(
    client: &Client,
    namespace: &str,
    wanted: impl Fn(&str) -> bool,
) -> Known<BTreeMap<String, Known<Consumers>>> {
    let api = Api::<ConsumerProfile>::all(client.clone());
    let listed = list_ours(&api, |found| Some((found.name_any(), found.spec)).filter(|(name, _)| wanted(name))).await;
    let discovery = Discovery::new(client);
    let mut all = BTreeMap::new();
    for (name, spec) in listed.map_err(|error| Failure::reading("consumerprofiles", &error))? {
        let consumers = async {
            let profile = Arc::new(Profile::parse(&name, &spec)?);
            let resource = discovery.resolve(&profile).await?;
            let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
            let listed = list(&api, |object| Some(Arc::new(profile.read(object)))).await;
            let mut items = listed.map_err(|error| Failure::listing(&resource, &error))?;
            items.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(Consumers { profile, resource: resource.plural, items })
        };
        let consumers = consumers.await;
        all.insert(name, consumers);
    }
    Ok(all)
}
