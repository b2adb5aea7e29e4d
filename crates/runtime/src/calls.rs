//! The calls to the apiserver that every controller makes in the same way.

use std::{error::Error, fmt::Debug, time::Duration};

use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, PatchParams, PostParams},
    core::object::HasStatus,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::output::chain;
use handover_common::finalizer;

/// The HTTP status with which the apiserver answered the call behind `error`, if it answered.
pub fn status_code(error: &(dyn Error + 'static)) -> Option<u16> {
    chain(error).find_map(|cause| match cause.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    })
}

/// How long the apiserver asks us to wait, if it is throttling the call behind `error`.
pub fn throttled_for(error: &(dyn Error + 'static)) -> Option<Duration> {
    chain(error).find_map(|cause| match cause.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 429 => {
            Some(Duration::from_secs(status.details.as_ref().map_or(1, |details| details.retry_after_seconds).into()))
        }
        _ => None,
    })
}

/// Whether someone else wrote or created the object since we read it. That is how preconditions work, and no fault.
pub fn is_lost_race(error: &(dyn Error + 'static)) -> bool {
    status_code(error) == Some(409)
}

/// Whether RBAC, admission or validation turned the call down, as they will until someone changes something.
pub fn is_refusal(error: &(dyn Error + 'static)) -> bool {
    matches!(status_code(error), Some(400 | 403 | 413 | 422))
        || chain(error).any(|cause| matches!(cause.downcast_ref(), Some(finalizer::Error::Undone(_))))
}

/// The parameters of a create or a replace by this field manager.
pub fn written_by(manager: &str) -> PostParams {
    PostParams { field_manager: Some(manager.to_owned()), ..PostParams::default() }
}

/// The parameters of a merge patch by this field manager.
pub fn patched_by(manager: &str) -> PatchParams {
    PatchParams { field_manager: Some(manager.to_owned()), ..PatchParams::default() }
}

/// Lists page by page, keeping only what `extract` returns.
pub async fn list<K, T>(api: &Api<K>, page_size: u32, mut extract: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    let mut params = ListParams::default().limit(page_size);
    let mut found = Vec::new();
    loop {
        let page = api.list(&params).await?;
        found.extend(page.items.into_iter().filter_map(&mut extract));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}

/// A kind that is not installed has no objects.
pub fn or_none<T>(listed: kube::Result<Vec<T>>) -> kube::Result<Vec<T>> {
    match listed {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        listed => listed,
    }
}

/// Stores `status`, provided that the object is still as it was `seen`. `None` means that it had that status already.
pub async fn store_status<K>(api: &Api<K>, seen: &K, status: K::Status, manager: &str) -> kube::Result<Option<K>>
where
    K: Resource + HasStatus<Status: PartialEq> + Clone + Debug + Serialize + DeserializeOwned,
{
    if seen.status() == Some(&status) {
        return Ok(None);
    }
    let mut object = seen.clone();
    *object.status_mut() = Some(status);
    api.replace_status(&seen.name_any(), &written_by(manager), &object).await.map(Some)
}
