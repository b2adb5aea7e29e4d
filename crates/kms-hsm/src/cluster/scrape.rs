//! Reaches each apiserver behind the cluster's one address, by opening new connections until all were seen.

use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, ensure};
use handover_runtime::{
    calls::{patched_by, throttled_for},
    clock, lock,
    output::causes,
    process::{NotLeading, ReplyLimit, lost_lease},
};
use http::header::DATE;
use jiff::{SignedDuration, fmt::rfc2822::DateTimeParser};
use kube::{
    Client,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::objects::Collection;
use crate::{
    api::{EncryptionSpec, MANAGER},
    apiserver::{ApiServerMetrics, Scrape, parse::parse},
};

const CANARY_NAME: &str = "kms-hsm-canary";
const CANARY_ANNOTATION: &str = "kms.handover.dev/canary";
/// A balancer that picks at random misses one of five apiservers in fewer than one scrape in ten thousand.
const ATTEMPTS_PER_APISERVER: usize = 10;
const FAILURES_PER_APISERVER: usize = 3;
/// The page grows with the number of kinds, and has a few MiB with the built-in ones.
const LARGEST_METRICS: ReplyLimit = ReplyLimit(64 << 20);

/// What to write through each apiserver, so that its metrics show which key it writes with.
#[derive(Clone, Copy)]
pub(super) struct Canary<'a> {
    pub spec: &'a EncryptionSpec,
    pub namespace: &'a str,
}

/// Scrapes the `expected` number of apiservers, and measures their clocks against this machine's.
pub(super) async fn all(
    connect: impl AsyncFn() -> anyhow::Result<Client>,
    expected: usize,
    canary: Option<Canary<'_>>,
) -> Result<Scrape, NotLeading> {
    let mut scrape = Scrape::default();
    let mut failures = 0;
    for _ in 0..expected * ATTEMPTS_PER_APISERVER {
        match one(&connect, canary, &scrape.servers).await {
            Ok(server) => scrape.servers.extend(server),
            Err(error) if lost_lease(error.as_ref()) => return Err(NotLeading),
            Err(error) => {
                failures += 1;
                (scrape.error, scrape.throttled) =
                    (Some(causes(error.as_ref())), throttled_for(error.as_ref()).is_some());
            }
        }
        if scrape.throttled || scrape.servers.len() >= expected || failures >= expected * FAILURES_PER_APISERVER {
            break;
        }
    }
    Ok(scrape)
}

/// `None` means that the connection led to an apiserver that was already seen.
async fn one(
    connect: impl AsyncFn() -> anyhow::Result<Client>,
    canary: Option<Canary<'_>>,
    seen: &[ApiServerMetrics],
) -> anyhow::Result<Option<ApiServerMetrics>> {
    // A new client has a pool of its own, and requests in sequence stay on its one connection.
    let client = connect().await?;
    let before = metrics(&client).await?;
    if seen.iter().any(|other| is_same_process(other, &before)) {
        return Ok(None);
    }
    let Some(Canary { spec, namespace }) = canary else { return Ok(Some(before)) };
    // This health check makes the apiserver poll its plugin, and not wait out the minute. Its answer does not matter.
    client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.ok();
    let written = match write_canaries(&client, spec, namespace, &before).await {
        Err(error) if lost_lease(error.as_ref()) || throttled_for(error.as_ref()).is_some() => return Err(error),
        written => written,
    };
    let after = metrics(&client).await?;
    ensure!(is_same_process(&before, &after), "one connection led to two apiservers; use a TCP load balancer");
    let canary = Some(written.map(|()| before.counters).map_err(|error| causes(error.as_ref())));
    Ok(Some(ApiServerMetrics { canary, ..after }))
}

fn is_same_process(a: &ApiServerMetrics, b: &ApiServerMetrics) -> bool {
    (&a.id_hash, &a.started) == (&b.id_hash, &b.started)
}

async fn metrics(client: &Client) -> anyhow::Result<ApiServerMetrics> {
    let (client, clocks) = with_clocks(client);
    let page = client.request_text(http::Request::get("/metrics").extension(LARGEST_METRICS).body(Vec::new())?).await?;
    // This thread also serves the probes and the Lease.
    let server = tokio::task::spawn_blocking(move || parse(&page)).await?.map_err(|why| anyhow!(why))?;
    let ahead = lock(&clocks).context("its reply has no Date, so its clock cannot be read")?;
    Ok(ApiServerMetrics { ahead, ..server })
}

/// The same client, and how far the `Date` of its last reply was ahead of this machine's clock.
fn with_clocks(client: &Client) -> (Client, Arc<Mutex<Option<SignedDuration>>>) {
    let (inner, ahead) = (client.clone(), Arc::new(Mutex::new(None)));
    let noted = ahead.clone();
    let service = tower::service_fn(move |request| {
        let (inner, noted) = (inner.clone(), noted.clone());
        async move {
            let response = inner.send(request).await?;
            let date = response.headers().get(DATE).and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
            // The header is cut to the second.
            *lock(&noted) = date.map(|date| date.duration_since(clock::local()) + SignedDuration::from_millis(500));
            Ok::<_, kube::Error>(response)
        }
    });
    (Client::new(service, client.default_namespace()), ahead)
}

async fn write_canaries(
    client: &Client,
    spec: &EncryptionSpec,
    namespace: &str,
    before: &ApiServerMetrics,
) -> anyhow::Result<()> {
    let is_ours = |resource: &String| resource == "secrets" || resource == "configmaps";
    let mut key_is_shown = spec.resources.iter().any(is_ours);
    for resource in &spec.resources {
        let written = if is_ours(resource) {
            write_own(&Collection::find(client, resource).await?, namespace).await
        } else if !key_is_shown || !before.counters.writes.shows(resource, &spec.provider_name) {
            key_is_shown = true;
            touch_any(&Collection::find(client, resource).await?).await
        } else {
            continue;
        };
        written.with_context(|| format!("cannot write a canary among {resource}"))?;
    }
    Ok(())
}

fn stamp() -> Value {
    json!({CANARY_ANNOTATION: clock::now().to_string()})
}

async fn write_own(collection: &Collection, namespace: &str) -> anyhow::Result<()> {
    let metadata = json!({"name": CANARY_NAME, "annotations": stamp()});
    let object = json!({"apiVersion": "v1", "kind": collection.kind(), "metadata": metadata});
    let params = PatchParams::apply(MANAGER).force();
    collection.api(Some(namespace)).patch_metadata(CANARY_NAME, &params, &Patch::Apply(object)).await?;
    Ok(())
}

/// We cannot make an object of an arbitrary kind, so one of the user's gets an annotation and loses it again.
async fn touch_any(collection: &Collection) -> anyhow::Result<()> {
    let found = collection.api(None).list_metadata(&ListParams::default().limit(1)).await?.items.pop();
    let object = found.context("there is no object to write, so its encryption cannot be shown; create one")?.metadata;
    let (api, name) = (collection.api(object.namespace.as_deref()), object.name.unwrap_or_default());
    let params = patched_by(MANAGER);
    for annotations in [stamp(), json!({CANARY_ANNOTATION: null})] {
        api.patch_metadata(&name, &params, &Patch::Merge(json!({"metadata": {"annotations": annotations}}))).await?;
    }
    Ok(())
}
