//! Lists and rewrites the objects of any resource.
//!
//! A merge patch of `{}` makes an apiserver read the object from etcd and, only if it is stale, store it again. The
//! patch carries no content and no version, so it cannot undo anyone's write.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use handover_common::truncate;
use handover_runtime::{
    backoff::Backoff,
    calls::{is_lost_race, patched_by, throttled_for},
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

use crate::api::{MANAGER, Refusal};

const CONCURRENT_PATCHES: usize = 16;
const RETRIES: u32 = 3;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(300), Duration::from_millis(1200));
/// After this many attempts at a page in which no patch got through, the step ends, so that the status can say so.
const ATTEMPTS_WITHOUT_PROGRESS: u32 = 2;

/// All objects of one resource.
pub(crate) struct Collection {
    client: Client,
    pub name: String,
    resource: ApiResource,
}

/// A page of a list, with nothing kept but names: annotations can hold a Secret's content.
#[derive(Deserialize)]
pub(crate) struct Page {
    pub metadata: Position,
    pub items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Position {
    pub r#continue: Option<String>,
    pub remaining_item_count: Option<i64>,
}

#[derive(Deserialize)]
pub(crate) struct Item {
    pub metadata: Name,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Name {
    pub namespace: Option<String>,
    pub name: String,
}

impl Collection {
    /// Looks up a resource by its name in an EncryptionConfiguration.
    pub(crate) async fn find(client: &Client, name: &str) -> anyhow::Result<Self> {
        let (plural, group) = name.split_once('.').unwrap_or((name, ""));
        let group = discovery::group(client, group).await.with_context(|| format!("cannot look up {name}"))?;
        let found = group.resources_by_stability().into_iter().find(|(resource, _)| resource.plural == plural);
        let (resource, _) = found.with_context(|| format!("the apiserver serves no resource named {name}"))?;
        Ok(Self { client: client.clone(), name: name.to_owned(), resource })
    }

    pub(crate) fn kind(&self) -> &str {
        &self.resource.kind
    }

    pub(crate) fn api(&self, namespace: Option<&str>) -> Api<DynamicObject> {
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

    pub(crate) async fn page(&self, cursor: Option<String>, limit: u32) -> kube::Result<Page> {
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
    pub(crate) async fn settle(&self, object: &Name) -> kube::Result<Option<Refusal>> {
        let mut tries = 0;
        loop {
            let Err(error) = self.patch(object).await else { return Ok(None) };
            let is_transient = match &error {
                _ if lost_lease(&error) || throttled_for(&error).is_some() => return Err(error),
                kube::Error::Api(status) if self.says_gone(status, &object.name) => return Ok(None),
                kube::Error::Api(status) => is_lost_race(&error) || matches!(status.code, 502..=504),
                _ => true,
            };
            if !is_transient || tries == RETRIES {
                let message = truncate(&causes(&error), 400).to_owned();
                let Name { namespace, name } = object.clone();
                return Ok(Some(Refusal { resource: self.name.clone(), namespace, name, message }));
            }
            sleep(BACKOFF.delay(tries)).await;
            tries += 1;
        }
    }

    /// Settles the objects of a page, `spacing` apart. Those that meet a 429 are tried again after its `Retry-After`,
    /// one at a time, for as long as that gets some through: a busy apiserver slows a pass, and does not stop it.
    pub(crate) async fn settle_all(
        &self,
        mut left: Vec<Name>,
        spacing: Duration,
    ) -> kube::Result<Vec<Option<Refusal>>> {
        let (mut outcomes, mut at_once, mut stalled) = (Vec::new(), CONCURRENT_PATCHES, 0);
        loop {
            let (began, done, mut throttled) = (Instant::now(), outcomes.len(), None);
            let mut answers = stream::iter(std::mem::take(&mut left).into_iter().zip(1..))
                .map(|(object, index)| async move {
                    if !spacing.is_zero() {
                        sleep_until(began + spacing * index).await;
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
            stalled = if outcomes.len() == done { stalled + 1 } else { 0 };
            if stalled == ATTEMPTS_WITHOUT_PROGRESS {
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
        assert!(throttled_for(&error).is_some());
    }

    #[tokio::test]
    async fn a_lost_lease_is_no_refusal() {
        let refusing =
            tower::service_fn(|_| std::future::ready(Err::<http::Response<kube::client::Body>, _>(NotLeading)));
        let secrets = Collection { client: Client::new(refusing, "default"), ..secrets(Vec::new()) };
        let settled = secrets.settle(&Name { namespace: None, name: "db".to_owned() }).await;
        assert!(lost_lease(&settled.unwrap_err()));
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
