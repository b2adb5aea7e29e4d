//! Reads from the apiserver itself, past every cache.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use handover_common::calls;
use k8s_openapi::{
    api::core::v1::{Namespace, Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResourceExt, ResourceExt,
    api::{DynamicObject, PartialObjectMeta},
};
use serde::de::DeserializeOwned;

use super::{
    Consumers, Failure, Inquiry, Known, PAGE_SIZE, Presence, Profile, Reason, Runtime, SecretInfo, Snapshot,
    WorkloadKind, discovery::Discovery, workload::Manifest,
};
use crate::api::{ConsumerProfile, CredentialGuard};

/// Lists in small pages, keeping only what `extract` returns.
pub async fn list<K, T>(api: &Api<K>, extract: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    calls::list(api, PAGE_SIZE, extract).await
}

/// The metadata of a namespace's Secrets.
pub fn secret_metadata(client: &Client, namespace: &str) -> Api<PartialObjectMeta<Secret>> {
    Api::namespaced(client.clone(), namespace)
}

/// Reads a namespace. Its `secrets` may come from a cache, since each write to one names the version that was seen.
pub async fn snapshot(client: &Client, namespace: &str, secrets: Vec<Arc<SecretInfo>>) -> kube::Result<Snapshot> {
    let guards = guards(client, namespace).await?;
    let all = secrets.iter().any(|secret| secret.is_issued());
    let holds = secrets.iter().flat_map(|secret| secret.holds()).filter_map(|hold| Some(&hold.claim()?.profile));
    let listed = guards.iter().flat_map(|guard| &guard.spec.profiles);
    let wanted: Vec<&String> = listed.chain(holds).collect();
    // What makes pods is read before the pods, and the namespace after the guards that its deletion takes away.
    let profiles = profiles(client, namespace, |name| all || wanted.contains(&name)).await;
    let runtime = runtime(client, namespace).await;
    let terminating = is_terminating(client, namespace).await?;
    Ok(Snapshot { terminating, guards, secrets, runtime, profiles, presence: BTreeMap::new() })
}

/// No guards means no holds, so a 404 counts as none only if their definition is gone too.
async fn guards(client: &Client, namespace: &str) -> kube::Result<Vec<Arc<CredentialGuard>>> {
    match list(&Api::namespaced(client.clone(), namespace), |guard| Some(Arc::new(guard))).await {
        Err(kube::Error::Api(mut status)) if status.code == 404 => {
            if !is_defined(client, CredentialGuard::crd_name()).await? {
                return Ok(Vec::new());
            }
            status.message = not_served(CredentialGuard::crd_name());
            Err(kube::Error::Api(status))
        }
        listed => listed,
    }
}

/// A definition can stop serving its objects and still have them.
async fn is_defined(client: &Client, full_name: &str) -> kube::Result<bool> {
    Ok(Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone()).get_opt(full_name).await?.is_some())
}

fn not_served(full_name: &str) -> String {
    format!("{full_name} exists but is not served")
}

/// Reads everything that could be using a Secret of this namespace, and nothing else.
pub async fn users(client: &Client, namespace: &str) -> kube::Result<Snapshot> {
    let profiles = profiles(client, namespace, |_| true).await;
    let runtime = runtime(client, namespace).await;
    let terminating = is_terminating(client, namespace).await?;
    Ok(Snapshot { terminating, guards: Vec::new(), secrets: Vec::new(), runtime, profiles, presence: BTreeMap::new() })
}

pub async fn is_terminating(client: &Client, namespace: &str) -> kube::Result<bool> {
    match Api::<Namespace>::all(client.clone()).get_opt(namespace).await {
        Ok(found) => Ok(found.is_none_or(|found| found.metadata.deletion_timestamp.is_some())),
        // Deleting a guard must work without this right. Its consumers are then judged by their own state.
        Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(false),
        Err(error) => Err(error),
    }
}

pub async fn pods(client: &Client, namespace: &str) -> Known<Vec<Arc<super::Pod>>> {
    let api = Api::<Manifest>::namespaced_with(client.clone(), namespace, &Manifest::pod_resource());
    list(&api, |pod| pod.into_pod().map(Arc::new)).await.map_err(|error| Failure::reading("pods", &error))
}

async fn runtime(client: &Client, namespace: &str) -> Known<Runtime> {
    let mut workloads = Vec::new();
    for kind in WorkloadKind::ALL {
        let resource = kind.resource();
        let api = Api::<Manifest>::namespaced_with(client.clone(), namespace, &resource);
        let listed = list(&api, |workload| workload.into_workload(kind).map(Arc::new)).await;
        workloads.extend(listed.map_err(|error| Failure::reading(&resource.plural, &error))?);
    }
    Ok(Runtime::new(pods(client, namespace).await?, workloads))
}

async fn profiles(
    client: &Client,
    namespace: &str,
    wanted: impl Fn(&String) -> bool,
) -> Known<BTreeMap<String, Known<Consumers>>> {
    let api = Api::<ConsumerProfile>::all(client.clone());
    let listed = list(&api, |found| Some((found.name_any(), found.spec)).filter(|(name, _)| wanted(name))).await;
    let discovery = Discovery::new(client);
    let mut all = BTreeMap::new();
    for (name, spec) in listed.map_err(|error| Failure::reading("consumerprofiles", &error))? {
        let consumers = async {
            let profile = Arc::new(Profile::parse(&name, &spec)?);
            let resource = discovery.resolve(&profile).await?;
            let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
            let listed = list(&api, |object| Some(Arc::new(profile.read(object)))).await;
            let mut items = listed.map_err(|error| Failure::reading(&resource.plural, &error))?;
            items.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(Consumers { profile, resource: resource.plural, items })
        };
        let consumers = consumers.await;
        all.insert(name, consumers);
    }
    Ok(all)
}

/// Looks for a holder by what its hold recorded, without a profile.
pub async fn presence(client: &Client, namespace: &str, inquiry: &Inquiry) -> Known<Presence> {
    let Inquiry { group, resource, holder } = inquiry;
    let full_name = format!("{resource}.{group}");
    let answer = match Discovery::new(client).find(group, &holder.kind, None).await? {
        Some((served, _)) => {
            let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &served);
            match api.get_opt(&holder.name).await {
                Ok(None) => Ok(Presence::Gone),
                Ok(Some(found)) if found.metadata.deletion_timestamp.is_some() => Ok(Presence::Terminating),
                Ok(Some(_)) => Ok(Presence::Present),
                Err(error) => Err(Failure::reading(&holder.to_string(), &error)),
            }
        }
        None => match is_defined(client, &full_name).await {
            Ok(false) => Ok(Presence::Gone),
            Ok(true) => Err(Failure::new(Reason::KindNotServed, not_served(&full_name))),
            Err(error) => Err(Failure::reading(&format!("the definition of {full_name}"), &error)),
        },
    };
    if answer.is_err() && is_emptied_of(client, namespace, &full_name).await { Ok(Presence::Gone) } else { answer }
}

/// A namespace that is being deleted lists the kinds that it still waits for, which tells of those we may not read.
async fn is_emptied_of(client: &Client, namespace: &str, full_name: &str) -> bool {
    let Ok(found) = Api::<Namespace>::all(client.clone()).get(namespace).await else { return false };
    let conditions = found.status.and_then(|status| status.conditions).unwrap_or_default();
    let find = |type_: &str| conditions.iter().find(|condition| condition.type_ == type_);
    let went_well = |type_| find(type_).is_some_and(|condition| condition.status == "False");
    let remaining = find("NamespaceContentRemaining").and_then(|condition| condition.message.as_deref());
    went_well("NamespaceDeletionDiscoveryFailure")
        && went_well("NamespaceDeletionContentFailure")
        && remaining.is_some_and(|kinds| is_left_out(kinds, full_name))
}

/// While pods remain, Kubernetes looks at nothing else and lists only them. A list that covers every kind also has
/// Secrets in it, since we hold one.
fn is_left_out(remaining: &str, full_name: &str) -> bool {
    remaining.contains(" secrets. has ") && !remaining.contains(full_name)
}

#[cfg(test)]
mod tests {
    use super::is_left_out;

    #[test]
    fn a_list_of_pods_alone_says_nothing_of_other_kinds() {
        let is_gone =
            |kinds: &str| is_left_out(&format!("Some resources are remaining: {kinds}"), "heats.example.test");
        assert!(!is_gone("pods. has 2 resource instances"));
        assert!(!is_gone("heats.example.test has 1 resource instances, secrets. has 1 resource instances"));
        assert!(is_gone("secrets. has 1 resource instances"));
    }
}
