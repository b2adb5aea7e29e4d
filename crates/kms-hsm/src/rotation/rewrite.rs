//! The pass over the data.
//!
//! A merge patch of `{}` makes an apiserver read the object from etcd and, only if it is stale, store it again. The
//! patch carries no content and no version, so it cannot undo anyone's write.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use handover_common::truncate;
use handover_runtime::{
    calls::{patched_by, throttled_for},
    output::causes,
    process::lost_lease,
};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, ListParams, Patch},
    core::Request,
    discovery,
};
use serde::Deserialize;
use tokio::time::{Instant, sleep, sleep_until};

use crate::api::{MANAGER, Progress, Refusal};

const PAGE_SIZE: u32 = 500;
const CONCURRENT_PATCHES: usize = 16;
/// After this long the controller stores the progress and looks at the members again.
const STEP: Duration = Duration::from_secs(2);
const NAMED_REFUSALS: usize = 20;
const RETRIES: u32 = 3;
/// After this many rounds in which no patch got through, the step ends, so that the status can say so.
const FRUITLESS_ROUNDS: u32 = 2;

/// All objects of one resource.
pub(super) struct Collection {
    client: Client,
    name: String,
    resource: ApiResource,
}

/// A page of a list, with nothing kept but names: annotations can hold a Secret's content.
#[derive(Deserialize)]
struct Page {
    metadata: Position,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Position {
    r#continue: Option<String>,
    remaining_item_count: Option<i64>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Name,
}

#[derive(Clone, Deserialize)]
struct Name {
    namespace: Option<String>,
    name: String,
}

impl Collection {
    /// Looks up a resource by its name in an EncryptionConfiguration.
    pub(super) async fn find(client: &Client, name: &str) -> anyhow::Result<Self> {
        let (plural, group) = name.split_once('.').unwrap_or((name, ""));
        let group = discovery::group(client, group).await.with_context(|| format!("cannot look up {name}"))?;
        let found = group.resources_by_stability().into_iter().find(|(resource, _)| resource.plural == plural);
        let (resource, _) = found.with_context(|| format!("the apiserver serves no resource named {name}"))?;
        Ok(Self { client: client.clone(), name: name.to_owned(), resource })
    }

    pub(super) fn kind(&self) -> &str {
        &self.resource.kind
    }

    pub(super) fn api(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
            None => Api::all_with(self.client.clone(), &self.resource),
        }
    }

    fn request(&self, namespace: Option<&str>) -> Request {
        Request::new(DynamicObject::url_path(&self.resource, namespace))
    }

    async fn list(&self, cursor: Option<String>, limit: u32) -> kube::Result<Page> {
        let params = ListParams { limit: Some(limit), continue_token: cursor, ..ListParams::default() };
        self.client.request(self.request(None).list_metadata(&params).map_err(kube::Error::BuildRequest)?).await
    }

    async fn page(&self, cursor: Option<String>, limit: u32) -> kube::Result<Page> {
        match self.list(cursor.clone(), limit).await {
            // A cursor expires with etcd's compaction. The answer brings one that goes on from the same name in the
            // present, and whatever was created behind it meanwhile is under the new key already.
            Err(kube::Error::Api(status)) if cursor.is_some() && matches!(status.code, 400 | 410) => {
                let fresh = status.metadata.and_then(|metadata| metadata.continue_);
                self.list(fresh.filter(|cursor| !cursor.is_empty()), limit).await
            }
            result => result,
        }
    }

    async fn patch(&self, object: &Name) -> kube::Result<()> {
        // There is no field to validate, and strict decoding costs the apiserver time.
        let params = patched_by(MANAGER).validation_ignore();
        let nothing = Patch::Merge(serde_json::Map::new());
        let request = self.request(object.namespace.as_deref()).patch_metadata(&object.name, &params, &nothing);
        self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
    }

    /// `None` means that the object is settled: it was patched, or it is gone. An error is no fault of the object's:
    /// the apiserver is throttling, or the Lease is lost.
    async fn settle(&self, object: &Name) -> kube::Result<Option<Refusal>> {
        let mut tries = 0;
        loop {
            let Err(error) = self.patch(object).await else { return Ok(None) };
            let passing = match &error {
                _ if lost_lease(&error) || throttled_for(&error).is_some() => return Err(error),
                kube::Error::Api(status) if self.says_gone(status, &object.name) => return Ok(None),
                kube::Error::Api(status) => matches!(status.code, 409 | 502..=504),
                _ => true,
            };
            tries += 1;
            if !passing || tries > RETRIES {
                let message = truncate(&causes(&error), 400).to_owned();
                let Name { namespace, name } = object.clone();
                return Ok(Some(Refusal { resource: self.name.clone(), namespace, name, message }));
            }
            sleep(Duration::from_millis(100 << tries).mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    /// Settles the objects of a page, `spacing` apart. Those that meet a 429 are tried again after its `Retry-After`,
    /// one at a time, for as long as that gets some through: a busy apiserver slows a pass, and does not stop it.
    async fn settle_all(&self, mut left: Vec<Name>, spacing: Duration) -> kube::Result<Vec<Option<Refusal>>> {
        let (mut outcomes, mut at_once, mut fruitless) = (Vec::new(), CONCURRENT_PATCHES, 0);
        loop {
            let (began, done, mut throttled) = (Instant::now(), outcomes.len(), None);
            let mut answers = stream::iter(std::mem::take(&mut left).into_iter().zip(1..))
                .map(|(object, turn)| async move {
                    if !spacing.is_zero() {
                        sleep_until(began + spacing * turn).await;
                    }
                    (self.settle(&object).await, object)
                })
                .buffer_unordered(at_once);
            while let Some((answer, object)) = answers.next().await {
                match answer {
                    Ok(outcome) => outcomes.push(outcome),
                    Err(error) if lost_lease(&error) => return Err(error),
                    Err(error) => {
                        left.push(object);
                        throttled = Some(error);
                    }
                }
            }
            let Some(error) = throttled else { return Ok(outcomes) };
            fruitless = if outcomes.len() == done { fruitless + 1 } else { 0 };
            if fruitless == FRUITLESS_ROUNDS {
                return Err(error);
            }
            sleep(throttled_for(&error).unwrap_or_default()).await;
            at_once = 1;
        }
    }

    /// A webhook or a missing namespace can also answer 404, for an object that is still in etcd.
    fn says_gone(&self, status: &kube::core::Status, name: &str) -> bool {
        let about = status.details.as_ref().map(|details| (details.kind.as_str(), details.name.as_str()));
        status.code == 404 && about == Some((self.resource.plural.as_str(), name))
    }
}

/// A step that the apiserver answered with 429. It says nothing of the data, and is repeated.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Throttled(pub String);

/// Goes on with the pass for a moment. `per_second` limits the patches, unless it is 0.
pub async fn step(client: &Client, progress: &mut Progress, per_second: u32) -> Result<(), Throttled> {
    let Some(resource) = progress.pending.first().cloned() else { return Ok(()) };
    let result = walk(client, &resource, progress, per_second).await;
    progress.error = obstacle(result)?;
    Ok(())
}

/// What to report of a failed step. A lost Lease is no fault of the data's, and the next leader repeats the step.
fn obstacle(result: anyhow::Result<()>) -> Result<Option<String>, Throttled> {
    let Some(error) = result.err().filter(|error| !lost_lease(error.as_ref())) else { return Ok(None) };
    let message = truncate(&causes(error.as_ref()), 1000).to_owned();
    if throttled_for(error.as_ref()).is_some() { Err(Throttled(message)) } else { Ok(Some(message)) }
}

async fn walk(client: &Client, resource: &str, progress: &mut Progress, per_second: u32) -> anyhow::Result<()> {
    let collection = &Collection::find(client, resource).await?;
    let limit = if per_second == 0 { PAGE_SIZE } else { per_second.saturating_mul(2).min(PAGE_SIZE) };
    let spacing = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
    let began = Instant::now();
    while began.elapsed() < STEP {
        let page = collection.page(progress.cursor.clone(), limit).await;
        let Page { metadata, items } = page.with_context(|| format!("cannot list {resource}"))?;
        let objects = items.into_iter().flatten().map(|item| item.metadata).collect();
        for outcome in
            collection.settle_all(objects, spacing).await.with_context(|| format!("cannot rewrite {resource}"))?
        {
            count(progress, outcome);
        }
        progress.remaining = metadata.remaining_item_count;
        progress.cursor = metadata.r#continue.filter(|cursor| !cursor.is_empty());
        if progress.cursor.is_none() {
            progress.pending.retain(|pending| pending != resource);
            break;
        }
    }
    Ok(())
}

fn count(progress: &mut Progress, outcome: Option<Refusal>) {
    let Some(refusal) = outcome else { return progress.settled = progress.settled.saturating_add(1) };
    progress.refused = progress.refused.saturating_add(1);
    if progress.refusals.len() < NAMED_REFUSALS {
        progress.refusals.push(refusal);
    }
}

/// Patches the named refusals again and drops them, up to the first that is still refused: one is enough to wait for.
/// The count stays, so a whole new pass follows.
pub async fn retry(client: &Client, progress: &mut Progress) -> Result<(), Throttled> {
    progress.error = obstacle(settle_in_order(client, &mut progress.refusals).await)?;
    Ok(())
}

async fn settle_in_order(client: &Client, refusals: &mut Vec<Refusal>) -> anyhow::Result<()> {
    let mut found: Option<Collection> = None;
    while let Some(first) = refusals.first_mut() {
        let collection = match found.take().filter(|collection| collection.name == first.resource) {
            Some(collection) => collection,
            None => Collection::find(client, &first.resource).await?,
        };
        let object = Name { namespace: first.namespace.clone(), name: first.name.clone() };
        if let Some(again) = collection.settle(&object).await? {
            *first = again;
            break;
        }
        refusals.remove(0);
        found = Some(collection);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use handover_runtime::process::NotLeading;
    use serde_json::{Value, json};

    use super::*;

    /// An apiserver that expects requests whose URI holds these parts, in this order, and gives these answers.
    fn secrets(script: Vec<(&'static str, u16, Value)>) -> Collection {
        let script = Mutex::new(script.into_iter());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (part, code, mut body) = script.lock().unwrap().next().expect("one request too many");
            assert!(request.uri().to_string().contains(part), "{}", request.uri());
            body["code"] = code.into();
            let body = kube::client::Body::from(body.to_string().into_bytes());
            std::future::ready(http::Response::builder().status(code).body(body))
        });
        let resource = ApiResource::erase::<k8s_openapi::api::core::v1::Secret>(&());
        Collection { client: Client::new(service, "default"), name: "secrets".to_owned(), resource }
    }

    #[tokio::test]
    async fn only_a_success_or_the_objects_own_absence_settles_it() {
        let missing = |kind, name| json!({"message": "not found", "details": {"kind": kind, "name": name}});
        for (answers, settles) in [
            (vec![(409, json!({})), (503, json!({})), (200, json!({}))], true),
            (vec![(404, missing("secrets", "db"))], true),
            (vec![(404, missing("namespaces", "shop"))], false),
            (vec![(404, json!({"message": "a webhook's own code"}))], false),
            (vec![(409, json!({})); 4], false),
        ] {
            let script = answers.iter().map(|(code, body)| ("shop/secrets/db", *code, body.clone())).collect();
            let object = Name { namespace: Some("shop".to_owned()), name: "db".to_owned() };
            assert_eq!(secrets(script).settle(&object).await.unwrap().is_none(), settles, "{answers:?}");
        }
    }

    #[tokio::test]
    async fn a_429_is_no_refusal_and_a_page_goes_on_while_some_patches_get_through() {
        let page = || ["a", "b"].map(|name| Name { namespace: None, name: name.to_owned() }).into();
        let script = |codes: &[u16]| codes.iter().map(|code| ("secrets/", *code, json!({"details": {}}))).collect();
        let busy = secrets(script(&[429, 429, 200, 429, 429, 200]));
        assert_eq!(busy.settle_all(page(), Duration::ZERO).await.unwrap(), [None, None]);
        let error = secrets(script(&[429; 4])).settle_all(page(), Duration::ZERO).await.unwrap_err();
        assert!(obstacle(Err(error.into())).is_err());
    }

    #[tokio::test]
    async fn a_lost_lease_is_neither_a_refusal_nor_a_failed_list() {
        let gate = tower::service_fn(|_| std::future::ready(Err::<http::Response<kube::client::Body>, _>(NotLeading)));
        let secrets = Collection { client: Client::new(gate, "default"), ..secrets(Vec::new()) };
        let settled = secrets.settle(&Name { namespace: None, name: "db".to_owned() }).await;
        assert_eq!(obstacle(Err(settled.unwrap_err().into())), Ok(None));
    }

    #[tokio::test]
    async fn an_expired_cursor_is_exchanged_for_the_one_in_the_answer() {
        let secrets = secrets(vec![
            ("continue=old", 410, json!({"reason": "Expired", "metadata": {"continue": "fresh"}})),
            ("continue=fresh", 200, json!({"metadata": {}, "items": [{"metadata": {"name": "db"}}]})),
        ]);
        assert_eq!(secrets.page(Some("old".to_owned()), 1).await.unwrap().items.unwrap()[0].metadata.name, "db");
    }
}
