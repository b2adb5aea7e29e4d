//! Looks for holders by what their holds recorded, without a profile.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, PartialObjectMeta},
};

use super::{
    discovery::Discovery,
    failure::{Failure, Known},
    live,
};
use crate::{
    api::{ApplicationCredential, Claim, GuardReason, Hold},
    name,
};

/// A request for what no watch of the guard shows.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lookup {
    /// The objects of a kind that no profile reads.
    Holders { group: String, resource: String, kind: Box<str> },
    /// The Secrets that `ApplicationCredential`s log in with.
    Logins,
}

/// The objects of one kind, by name.
pub type Listing = BTreeMap<Box<str>, Presence>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Gone,
    Present,
    Terminating,
}

impl Lookup {
    /// Finds the holder of a consumer's hold.
    pub fn of(hold: &Hold) -> Option<Self> {
        let Claim { group, resource, .. } = hold.claim()?;
        Some(Self::Holders { group: group.clone(), resource: resource.clone(), kind: hold.holder.kind.clone() })
    }
}

/// One list answers for all holders of a kind.
pub async fn look_up(client: &Client, namespace: &str, lookups: &BTreeSet<Lookup>) -> BTreeMap<Lookup, Known<Listing>> {
    let discovery = Discovery::new(client);
    let mut answers = BTreeMap::new();
    for lookup in lookups {
        answers.insert(lookup.clone(), listing(client, &discovery, namespace, lookup).await);
    }
    answers
}

async fn listing(client: &Client, discovery: &Discovery, namespace: &str, lookup: &Lookup) -> Known<Listing> {
    let Lookup::Holders { group, resource, kind } = lookup else { return logins(client, namespace).await };
    let full_name = format!("{resource}.{group}");
    let answer = match discovery.find(group, kind, None).await? {
        Some((served, _)) => {
            let api = Api::<PartialObjectMeta<DynamicObject>>::namespaced_with(client.clone(), namespace, &served);
            let listed = live::list(&api, |found| {
                let is_going = found.metadata.deletion_timestamp.is_some();
                Some((found.name_any().into(), if is_going { Presence::Terminating } else { Presence::Present }))
            });
            listed.await.map(Listing::from_iter).map_err(|error| Failure::reading(&served.plural, &error))
        }
        // The record is an annotation, which anyone who may write the Secret can edit.
        None if !name::is_valid(&full_name) => {
            Err(Failure::new(GuardReason::KindNotServed, format!("{full_name} is not the name of a resource")))
        }
        None => match live::is_defined(client, &full_name).await {
            Ok(false) => Ok(Listing::new()),
            Ok(true) => Err(Failure::new(GuardReason::KindNotServed, live::not_served(&full_name))),
            Err(error) => Err(Failure::reading(&format!("the definition of {full_name}"), &error)),
        },
    };
    if answer.is_err() && is_emptied_of(client, namespace, &full_name).await { Ok(Listing::new()) } else { answer }
}

async fn logins(client: &Client, namespace: &str) -> Known<Listing> {
    let api = Api::namespaced(client.clone(), namespace);
    let listed = live::list_ours(&api, |found: ApplicationCredential| {
        let of_ledger = found.status.iter().flat_map(|status| status.ledger()).map(|origin| &origin.auth_secret_ref);
        Some(Vec::from_iter(of_ledger.chain([&found.spec.auth_secret_ref]).map(|login| login.name.as_str().into())))
    });
    let names = listed.await.map_err(|error| Failure::reading("applicationcredentials", &error))?;
    Ok(names.into_iter().flatten().map(|name| (name, Presence::Present)).collect())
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
fn is_left_out(message: &str, full_name: &str) -> bool {
    remaining_kinds(message).is_some_and(|kinds| kinds.contains(&"secrets.") && !kinds.contains(&full_name))
}

/// The `resource.group` of each kind in the message of `NamespaceContentRemaining`, for which Kubernetes has no field.
/// `None` unless every word is understood.
fn remaining_kinds(message: &str) -> Option<Vec<&str>> {
    let entries = message.strip_prefix("Some resources are remaining: ")?.split(", ");
    entries
        .map(|entry| {
            let (kind, count) = entry.strip_suffix(" resource instances")?.split_once(" has ")?;
            (count.parse::<u64>().is_ok() && kind.contains('.') && name::is_valid(kind.trim_end_matches('.')))
                .then_some(kind)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_pods_alone_says_nothing_of_other_kinds() {
        let is_gone =
            |kinds: &str| is_left_out(&format!("Some resources are remaining: {kinds}"), "heats.example.test");
        assert!(!is_gone("pods. has 2 resource instances"));
        assert!(!is_gone("heats.example.test has 1 resource instances, secrets. has 1 resource instances"));
        assert!(is_gone("secrets. has 1 resource instances"));
        assert!(is_gone("novas.example.test has 3 resource instances, secrets. has 1 resource instances"));
    }

    #[test]
    fn unknown_words_justify_no_release() {
        for message in [
            "",
            "Remaining: secrets. has 1 resource instances",
            "Some resources are remaining: secrets. has 1 resource instances, and 4 more",
            "Some resources are remaining: secrets. has many resource instances",
            "Some resources are remaining: Heat has 1 resource instances, secrets. has 1 resource instances",
        ] {
            assert!(!is_left_out(message, "heats.example.test"), "{message}");
        }
    }
}
