//! The cluster's users: Secrets that must survive, and readers and writers that must never fail.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use handover_lab::{Objects, TestEnv, free_port, until};
use handover_runtime::lock;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use vault_double::Azure;

use crate::fixture::Fixture;

const PAUSE: Duration = Duration::from_millis(300);
/// Every Secret's content begins with this, so that a leak is easy to find.
const MARK: &str = "s3cr3t";

/// What each Secret must hold, by the writes that were acknowledged.
#[derive(Default)]
pub(crate) struct Ledger {
    pub contents: Mutex<BTreeMap<String, String>>,
    pub failure: Mutex<Option<String>>,
}

fn secret(name: &str, content: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {"value": BASE64.encode(content)}})
}

/// Creates the Secrets numbered `numbers`. Every tenth is immutable.
pub(crate) async fn seed(env: &TestEnv, numbers: std::ops::Range<usize>) -> Result<()> {
    env.register_secret(MARK);
    let (secrets, ledger) = (&env.objects("v1/secrets"), &env.state::<Ledger>());
    let create = async |number| {
        let (name, content) = (format!("seed-{number:06}"), format!("{MARK}-{number}"));
        let mut object = secret(&name, &content);
        object["immutable"] = (number % 10 == 0).into();
        secrets.create(&object).await?;
        lock(&ledger.contents).insert(name, content);
        Ok(())
    };
    stream::iter(numbers).map(create).buffer_unordered(16).try_collect().await
}

/// Keeps a Secret from being rewritten, until the webhook `guard` is deleted from the collection that is returned.
pub(crate) async fn guard(env: &TestEnv, name: &str) -> Result<Objects> {
    guard_among(env, &env.objects("v1/secrets"), name).await
}

/// The same for an object of any kind.
pub(crate) async fn guard_among(env: &TestEnv, objects: &Objects, name: &str) -> Result<Objects> {
    let webhooks = env.cluster().objects("admissionregistration.k8s.io/v1/validatingwebhookconfigurations");
    objects.patch(name, &json!({"metadata": {"labels": {"guarded": "true"}}})).await?;
    webhooks.create(&dead_webhook()?).await?;
    until("the webhook", async || objects.patch(name, &json!({})).await.err().context("it admits")).await?;
    Ok(webhooks)
}

fn dead_webhook() -> Result<Value> {
    Ok(json!({"metadata": {"name": "guard"}, "webhooks": [{
        "name": "guard.example.com",
        "clientConfig": {"url": format!("https://127.0.0.1:{}/", free_port()?)},
        "objectSelector": {"matchLabels": {"guarded": "true"}},
        "rules": [{"apiGroups": ["*"], "apiVersions": ["v1"], "resources": ["*"], "operations": ["UPDATE"]}],
        "failurePolicy": "Fail", "sideEffects": "None", "admissionReviewVersions": ["v1"],
    }]}))
}

async fn expect(secrets: &Objects, name: &str, content: &str) -> Result<()> {
    ensure!(secrets.get(name).await?["data"]["value"] == BASE64.encode(content), "{name} lost its last write");
    Ok(())
}

/// Reads every Secret through every apiserver, and compares it with the ledger.
pub(crate) async fn verify(env: &TestEnv) -> Result<usize> {
    let contents = lock(&env.state::<Ledger>().contents).clone();
    let fixture = Fixture::of(env)?;
    fixture.vault.azure().into_iter().flat_map(Azure::secrets).for_each(|secret| env.register_secret(secret));
    for node in &fixture.nodes {
        // The vault searches this file. A plugin that is not ours has no such port.
        if let Ok(metrics) = async { node.plugin()?.metrics().await }.await {
            fixture.vault.sandbox.write(&format!("plugin-{}.metrics", node.name), metrics)?;
        }
        let secrets = node.objects(env.namespace(), "v1/secrets")?;
        secrets.list().await?;
        for (name, content) in &contents {
            expect(&secrets, name, content).await.with_context(|| format!("through {}", node.name))?;
        }
    }
    Ok(contents.len())
}

/// Writes through each apiserver in turn, and reads through the next. Nothing is retried.
pub(crate) struct Traffic {
    stop: CancellationToken,
    task: JoinHandle<usize>,
}

impl Traffic {
    pub(crate) fn start(env: &TestEnv) -> Result<Self> {
        let fixture = Fixture::of(env)?;
        let routes = fixture.nodes.iter().map(|node| node.objects(env.namespace(), "v1/secrets"));
        let (routes, ledger, stop) = (routes.collect::<Result<_>>()?, env.state(), CancellationToken::new());
        Ok(Self { task: tokio::spawn(flow(routes, ledger, stop.clone())), stop })
    }

    /// Returns how many rounds of one write and two reads were made.
    pub(crate) async fn stop(mut self) -> Result<usize> {
        self.stop.cancel();
        let rounds = (&mut self.task).await?;
        ensure!(rounds > 0, "there was no traffic");
        Ok(rounds)
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn flow(routes: Vec<Objects>, ledger: Arc<Ledger>, stop: CancellationToken) -> usize {
    let mut rounds = 0;
    while !stop.is_cancelled() {
        if let Err(error) = round(&routes, &ledger, rounds).await {
            lock(&ledger.failure).get_or_insert(format!("{error:#}"));
        }
        rounds += 1;
        tokio::time::sleep(PAUSE).await;
    }
    rounds
}

async fn round(routes: &[Objects], ledger: &Ledger, number: usize) -> Result<()> {
    let (writer, reader) = (&routes[number % routes.len()], &routes[(number + 1) % routes.len()]);
    // Most writes replace an earlier one, and some add a Secret that is never written again.
    let name = if number.is_multiple_of(23) { format!("added-{number}") } else { format!("busy-{}", number % 5) };
    let content = format!("{MARK}-{}", jiff::Timestamp::now());
    writer.apply(&secret(&name, &content)).await?;
    let other = {
        let mut contents = lock(&ledger.contents);
        contents.insert(name.clone(), content.clone());
        contents.iter().nth(number * 7 % contents.len()).map(|(name, content)| (name.clone(), content.clone()))
    };
    for (name, content) in [(name, content)].into_iter().chain(other) {
        expect(reader, &name, &content).await?;
    }
    Ok(())
}
