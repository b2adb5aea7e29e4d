//! Finds where the apiserver serves a kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{
    Client,
    api::{ApiResource, GroupVersionKind},
};
use tokio::sync::OnceCell;

use super::{
    consumer::Profile,
    failure::{Failure, Known},
};
use crate::api::GuardReason;

/// Lists the API groups once, so make a new one for each batch of questions.
pub struct Discovery {
    client: Client,
    groups: OnceCell<Known<Vec<APIGroup>>>,
}

impl Discovery {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), groups: OnceCell::new() }
    }

    pub async fn resolve(&self, profile: &Profile) -> Known<ApiResource> {
        let (group, kind, version) = (&profile.spec.group, &profile.spec.kind, profile.spec.version.as_deref());
        let failure = |reason, why: &str| Failure::new(reason, format!("ConsumerProfile {}: {why}", profile.name));
        match self.find(group, kind, version).await? {
            None => {
                Err(failure(GuardReason::KindNotServed, &format!("the apiserver serves no {kind} in group {group:?}")))
            }
            Some((_, false)) => Err(failure(GuardReason::InvalidProfile, &format!("{kind} is not namespaced"))),
            Some((found, true)) if version.is_some_and(|version| version != found.version) => {
                let why = format!("{kind} is served as {}, not as {}", found.version, version.unwrap_or_default());
                Err(failure(GuardReason::InvalidProfile, &why))
            }
            Some((found, true)) => Ok(found),
        }
    }

    /// The kind at the `wanted` version or else at any, and whether it is namespaced.
    pub async fn find(&self, group: &str, kind: &str, wanted: Option<&str>) -> Known<Option<(ApiResource, bool)>> {
        let mut versions = self.versions(group).await?;
        versions.sort_by_key(|version| Some(*version) != wanted);
        for version in versions {
            let listed = match group {
                "" => self.client.list_core_api_resources(version).await,
                _ => self.client.list_api_group_resources(&format!("{group}/{version}")).await,
            };
            let resources =
                listed.map_err(|error| Failure::reading(&format!("the kinds of {group}"), &error))?.resources;
            // Subresources repeat the kind of their parent.
            let found =
                resources.iter().find(|found| found.kind.eq_ignore_ascii_case(kind) && !found.name.contains('/'));
            if let Some(found) = found {
                let kind = GroupVersionKind::gvk(group, version, &found.kind);
                return Ok(Some((ApiResource::from_gvk_with_plural(&kind, &found.name), found.namespaced)));
            }
        }
        Ok(None)
    }

    /// The apiserver lists the preferred version first.
    async fn versions(&self, group: &str) -> Known<Vec<&str>> {
        if group.is_empty() {
            return Ok(vec!["v1"]);
        }
        let list = async || match self.client.list_api_groups().await {
            Ok(list) => Ok(list.groups),
            Err(error) => Err(Failure::reading("the API groups", &error)),
        };
        let groups = self.groups.get_or_init(list).await.as_ref().map_err(Clone::clone)?;
        let versions = groups.iter().filter(|found| found.name == group).flat_map(|found| &found.versions);
        Ok(versions.map(|version| version.version.as_str()).collect())
    }
}
