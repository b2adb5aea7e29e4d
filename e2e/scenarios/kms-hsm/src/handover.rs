//! The product as an administrator sees it: the chart's controller and agents, and the resource.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use handover_common::conditions;
use handover_lab::{Controller, Launch, Objects, TestEnv, until, until_within, workspace::Profile};
use handover_runtime::lock;
use kms_hsm::{
    api::{EncryptionStatus, EtcdEncryption, KeyState, KeyStatus, Phase},
    files::load_keyring,
    key::Key,
};
use serde_json::{Value, json};

use crate::{fixture::Fixture, traffic::Ledger};

/// An apiserver may take a minute to poll its plugin, and the machine may be busy.
const TIMEOUT: Duration = Duration::from_secs(300);
const RULE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Handover {
    pub fixture: Arc<Fixture>,
    pub controller: Controller,
    pub agents: Vec<Controller>,
    pub resources: Objects,
    pub env: TestEnv,
}

pub(crate) fn resources(env: &TestEnv) -> Objects {
    env.cluster().objects("kms.handover.dev/v1alpha1/etcdencryptions")
}

pub(crate) fn reference(key: &Key) -> Value {
    json!({"keyVaultName": key.azure().vault.name(), "keyName": key.azure().name(), "keyVersion": key.azure().version()})
}

pub(crate) fn state_of(status: &EncryptionStatus, key: &Key) -> Option<KeyState> {
    status.keys.iter().find(|known| known.url == *key).map(|known| known.state)
}

impl Handover {
    /// Starts the controller and an agent for each node, with the chart's rights on `encrypted`.
    pub(crate) async fn install(env: &TestEnv, encrypted: &[&str]) -> Result<Self> {
        Self::install_as(env, encrypted, |launch| launch).await
    }

    /// The same, with `adjust` applied to each launch, as each installs the chart's rights.
    pub(crate) async fn install_as(
        env: &TestEnv,
        encrypted: &[&str],
        adjust: impl Fn(Launch) -> Launch,
    ) -> Result<Self> {
        let fixture = Fixture::of(env)?;
        let launch = || -> Launch {
            let launch = env.controller("kms-hsm").cluster_wide().value("encryptedResources", json!(encrypted));
            adjust(launch.value("writeDrain", "5s".into()).profile(fixture.profile()))
        };
        let controller = launch().start().await?;
        let mut agents = Vec::new();
        for node in &fixture.nodes {
            let keyring = format!("--keyring={}", node.keyring.display());
            let socket = format!("--plugin-addr=unix://{}", node.socket.display());
            let mut agent = launch().role("DaemonSet", &["agent", &keyring, &socket, "--node-name", &node.name]);
            if !matches!(fixture.profile(), Profile::LastRelease) {
                agent = agent.args(&[&format!("--encryption-config={}", node.encryption.display())]);
            }
            agents.push(agent.start().await?);
        }
        Ok(Self { fixture, controller, agents, resources: resources(env), env: env.clone() })
    }

    /// The resource that `kms-hsm config` prints, but with no retention to wait out.
    pub(crate) async fn manifest(&self) -> Result<Value> {
        let mut resource: Value = serde_saphyr::from_str(&self.fixture.config("etcd-encryption.yaml", &[]).await?)?;
        resource["spec"]["backupRetention"] = "0s".into();
        Ok(resource)
    }

    /// Installs it for Secrets, creates the resource, and waits until the first key is verified.
    pub(crate) async fn adopt(env: &TestEnv) -> Result<Self> {
        let handover = Self::install(env, &["secrets"]).await?;
        handover.resources.create(&handover.manifest().await?).await?;
        handover.verified(&handover.fixture.first_key).await?;
        Ok(handover)
    }

    pub(crate) async fn edit(&self, spec: Value) -> Result<()> {
        self.resources.patch("cluster", &json!({"spec": spec})).await.map(drop)
    }

    pub(crate) async fn want(&self, key: &Key) -> Result<()> {
        self.edit(json!({"azure": {"activeKey": reference(key)}})).await
    }

    /// Waits for a status of the current generation that `accept` takes.
    pub(crate) async fn until(
        &self,
        what: &str,
        accept: impl Fn(&EncryptionStatus) -> bool,
    ) -> Result<EncryptionStatus> {
        let check = async || {
            let resource: EtcdEncryption = serde_json::from_value(self.resources.get("cluster").await?)?;
            let status = resource.status.context("there is no status")?;
            conditions::check(&status.conditions, resource.metadata.generation).map_err(anyhow::Error::msg)?;
            ensure!(accept(&status), "the status is {}", json!(status));
            Ok(status)
        };
        until_within(TIMEOUT, what, check).await
    }

    /// Waits until `Ready` has this reason, with a message that mentions `culprit`.
    pub(crate) async fn ready_says(&self, reason: &str, culprit: &str) -> Result<EncryptionStatus> {
        let is_it = |status: &EncryptionStatus| {
            status.conditions[0].reason == reason && status.conditions[0].message.contains(culprit)
        };
        let status = self.until(&format!("{reason} to name {culprit}"), is_it).await?;
        self.env.say(format!("{:?}, {reason}: {}", status.phase, status.conditions[0].message));
        Ok(status)
    }

    /// Waits until the controller says that all data is under `key`, and checks that against etcd.
    pub(crate) async fn verified(&self, key: &Key) -> Result<EncryptionStatus> {
        let status = self.ready_says("Verified", &key.to_string()).await?;
        ensure!(status.phase == Phase::Completed, "verified in phase {:?}", status.phase);
        self.fixture.all_under("secrets", key).await?;
        Ok(status)
    }

    /// Waits until `key` is in `state`, and its `heldBy` mentions `blocker`.
    pub(crate) async fn key_is(&self, key: &Key, state: KeyState, blocker: &str) -> Result<EncryptionStatus> {
        let is_it = |known: &KeyStatus| {
            known.url == *key && known.state == state && known.held_by.as_deref().unwrap_or_default().contains(blocker)
        };
        self.until(&format!("{key} to be {state:?} ({blocker})"), |status| status.keys.iter().any(is_it)).await
    }

    /// Waits for an Event with this reason.
    pub(crate) async fn has_event(&self, reason: &str) -> Result<()> {
        let (events, query) =
            (self.env.cluster().objects("events.k8s.io/v1/events"), format!("fieldSelector=reason={reason}"));
        until(reason, async || events.list_where(&query).await?.first().map(drop).context("there is no Event")).await
    }

    /// Checks that no Event of ours names a key, a node or an object, and returns their reasons.
    pub(crate) async fn events_name_nothing(&self) -> Result<Vec<String>> {
        let mut events = self.env.cluster().objects_in("default", "events.k8s.io/v1/events").list().await?;
        events.retain(|event| event["regarding"]["kind"] == "EtcdEncryption");
        let private = [self.fixture.vault.host.as_str(), &self.fixture.nodes[0].name, self.env.namespace(), "seed-"];
        let telling = events.iter().find(|event| private.iter().any(|name| event["note"].to_string().contains(name)));
        ensure!(telling.is_none() && !events.is_empty(), "{telling:?} among {} Events", events.len());
        Ok(events.iter().filter_map(|event| Some(event["reason"].as_str()?.to_owned())).collect())
    }

    /// Waits until a node's report is one that `accept` takes.
    pub(crate) async fn reported(&self, node: &str, accept: impl Fn(&Value) -> bool) -> Result<()> {
        let reports = self.env.cluster().objects("kms.handover.dev/v1alpha1/keyringreports");
        let check = async || {
            let report = reports.get(node).await?;
            ensure!(accept(&report["spec"]["plugin"]), "the report is {report}");
            Ok(())
        };
        until_within(TIMEOUT, "a report", check).await
    }

    pub(crate) fn stop(&self) {
        self.agents.iter().chain([&self.controller]).for_each(|role| role.process().kill());
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        for role in [&self.controller].into_iter().chain(&self.agents) {
            role.restart(&self.env).await?;
        }
        Ok(())
    }

    /// Restarts etcd, the plugins and the apiservers, so that no cache can hide a lost key.
    pub(crate) async fn restart_cold(&self) -> Result<()> {
        self.stop();
        self.fixture.restart_etcd(None).await?;
        for node in &self.fixture.nodes {
            self.fixture.restart_plugin(node).await?;
        }
        self.fixture.start_apiservers().await?;
        self.resume().await
    }
}

#[derive(Default)]
struct LastCheck(Mutex<Option<Instant>>);

/// The safety rule: no read or write fails, every node's keyring reads every value in etcd, and no value of any
/// resource is under a key that is reported as retired, or as unused with only time to wait for.
pub(crate) async fn nothing_is_lost(env: &TestEnv) -> Result<()> {
    if let Some(failure) = lock(&env.state::<Ledger>().failure).clone() {
        bail!("a reader or writer failed: {failure}");
    }
    let last_check = env.state::<LastCheck>();
    if !env.has_faults() && lock(&last_check.0).is_some_and(|last| last.elapsed() < RULE_INTERVAL) {
        return Ok(());
    }
    *lock(&last_check.0) = Some(Instant::now());
    let fixture = Fixture::of(env)?;
    let claims = async || -> Result<Vec<Value>> {
        let resource = resources(env).find("cluster").await?.unwrap_or_default();
        Ok(resource["status"]["keys"].as_array().cloned().unwrap_or_default())
    };
    let before = claims().await?;
    // While etcd is stopped there is nothing to judge.
    let Ok(mut values) = fixture.raw_below("").await else { return Ok(()) };
    values.retain(|_, value| value.starts_with("k8s:enc:kms:v2:"));
    for claim in claims().await?.iter().filter(|claim| before.contains(claim)) {
        let id = serde_json::from_value::<Key>(claim["url"].clone())?.id();
        let covered = match claim["state"].as_str() {
            Some("Unused") if !claim["heldBy"].is_null() => "/registry/secrets/",
            Some("Unused" | "Retired") => "/",
            _ => continue,
        };
        let misplaced = values.iter().find(|(path, value)| path.starts_with(covered) && value.contains(&id));
        ensure!(misplaced.is_none(), "{:?} contradicts {claim}", misplaced.map(|(path, _)| path));
    }
    for node in &fixture.nodes {
        let Some(keyring) = load_keyring(&node.keyring)? else { continue };
        let ids: Vec<String> = keyring.keys().map(Key::id).collect();
        for (path, value) in &values {
            ensure!(ids.iter().any(|id| value.contains(id)), "{} cannot read {path}", node.name);
        }
    }
    Ok(())
}
