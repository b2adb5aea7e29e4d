//! What cert-rotation's scenarios are written with.

mod app;
mod claims;
mod ledger;
mod pair;
pub mod server;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, Launch, Objects, Stage, kubelet::Behaviour, until};
use handover_runtime::lock;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use self::ledger::Ledger;
pub use self::{
    app::App,
    ledger::rule,
    pair::{Pair, in_days},
};

pub const NAME: &str = "cert-rotation";
pub const PREFIX: &str = "cert-rotation.handover.dev/";
pub const HASH: &str = "cert-rotation.handover.dev/hash";
pub const RECORD: &str = "cert-rotation.handover.dev/record";
const SENTINEL: &str = "sentinel";

/// A stage, seen from cert-rotation's side. Workloads are known by name, whatever their kind.
pub struct Scene {
    pub stage: Stage,
    ledger: Arc<Ledger>,
}

pub fn second_of(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// Waits until the apiserver's timestamps can tell what follows from what came before.
pub async fn next_second() -> Result<()> {
    let began = Timestamp::now().as_second();
    until("the next second", async || (Timestamp::now().as_second() > began).then_some(()).context("not yet")).await
}

impl Scene {
    pub fn on(stage: &Stage) -> Self {
        Self { stage: stage.clone(), ledger: stage.state() }
    }

    /// The controller, without a settling time.
    pub fn launch(&self) -> Launch {
        self.stage.controller(NAME).value("settle", json!("0s"))
    }

    /// The controller that was started last.
    pub fn controller(&self) -> Result<Controller> {
        self.stage.controllers().pop().context("no controller was started")
    }

    pub fn secrets(&self) -> Objects {
        self.stage.objects("v1/secrets")
    }

    /// Tells the safety rule that this workload, or those that name this source, may roll once more.
    pub fn give_cause(&self, name: &str) {
        lock(&self.ledger.0).causes.push(name.to_owned());
    }

    /// Creates or updates a TLS Secret with a pair that pods may be rolled onto.
    pub async fn write(&self, name: &str, pair: &Pair) -> Result<()> {
        // No pod can have started before its Secret's first content.
        if self.secrets().find(name).await?.is_some() || !lock(&self.ledger.0).workloads.is_empty() {
            self.give_cause(name);
        }
        self.store(name, pair).await
    }

    /// Writes a new valid pair, and returns it.
    pub async fn renew(&self, name: &str) -> Result<Pair> {
        let pair = Pair::new()?;
        self.write(name, &pair).await?;
        Ok(pair)
    }

    /// Writes a pair that no pod may ever be rolled onto.
    pub async fn spoil(&self, name: &str, pair: &Pair) -> Result<()> {
        lock(&self.ledger.0).unusable.insert(pair.hash());
        self.store(name, pair).await
    }

    async fn store(&self, name: &str, pair: &Pair) -> Result<()> {
        // The last full line of a key is all secret; the first is mostly the same in every key.
        let key = String::from_utf8_lossy(&pair.key);
        key.lines().rfind(|line| line.len() >= 64).into_iter().for_each(|line| self.stage.conceal(line));
        let encoded = pair.data()["tls.key"].as_str().filter(|text| text.len() > 64).map(str::to_owned);
        encoded.into_iter().for_each(|text| self.stage.conceal(text));
        let began = Timestamp::now();
        let revision = claims::revision(&self.secrets().apply(&pair.secret(name)).await?);
        let write = claims::Write { secret: name.to_owned(), expires: pair.expires, began, revision };
        lock(&self.stage.state::<claims::Writes>().0).push(write);
        Ok(())
    }

    /// Has the ledger follow a workload that something else creates.
    pub fn expect(&self, app: &App) {
        self.ledger.follow(&self.stage, app);
    }

    /// Creates workloads and waits until their pods are ready.
    pub async fn deploy(&self, apps: impl IntoIterator<Item = App>) -> Result<()> {
        let apps: Vec<App> = apps.into_iter().collect();
        for app in &apps {
            self.expect(app);
            self.stage.objects(&app.resource()).create(&app.0).await?;
        }
        for app in &apps {
            self.rolled_out(app.name()).await?;
        }
        Ok(())
    }

    /// Gives each workload a Secret of its own name, deploys them, starts the controller and waits for their adoption.
    pub async fn open(&self, launch: Launch, apps: impl IntoIterator<Item = App>) -> Result<Controller> {
        let apps: Vec<App> = apps.into_iter().collect();
        for app in &apps {
            self.store(app.name(), &Pair::new()?).await?;
        }
        self.deploy(apps.clone()).await?;
        let controller = launch.start().await?;
        for app in &apps {
            self.state(app.name(), "current").await?;
        }
        Ok(controller)
    }

    pub fn all_are_adopted(&self) -> bool {
        self.ledger.all_are_adopted()
    }

    /// The workloads that were deployed.
    pub fn names(&self) -> Vec<String> {
        lock(&self.ledger.0).workloads.keys().cloned().collect()
    }

    fn collection(&self, name: &str) -> Result<Objects> {
        let entries = lock(&self.ledger.0);
        Ok(self
            .stage
            .objects(&entries.workloads.get(name).with_context(|| format!("{name} was not deployed"))?.resource))
    }

    pub async fn get(&self, name: &str) -> Result<Value> {
        self.collection(name)?.get(name).await
    }

    /// The workload's record, or null.
    pub async fn record(&self, name: &str) -> Result<Value> {
        let text = self.get(name).await?["metadata"]["annotations"][RECORD].take();
        Ok(text.as_str().map(serde_json::from_str).transpose()?.unwrap_or_default())
    }

    pub async fn patch(&self, name: &str, patch: Value) -> Result<()> {
        self.collection(name)?.patch(name, &patch).await.map(drop)
    }

    /// Sets one of our annotations on a workload, or removes it.
    pub async fn annotate(&self, name: &str, key: &str, value: Option<&str>) -> Result<()> {
        self.patch(name, json!({"metadata": {"annotations": {format!("{PREFIX}{key}"): value}}})).await
    }

    pub async fn pods(&self, name: &str) -> Result<Vec<Value>> {
        self.stage.objects("v1/pods").list_where(&format!("labelSelector=app={name}")).await
    }

    /// From now on, new pods of these workloads never become ready. Those of all others do.
    pub fn jam(&self, names: &[&str]) {
        let names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
        self.stage.cluster().kubelet.behave(self.stage.namespace(), move |pod| {
            if pod.labels().get("app").is_some_and(|app| names.contains(app)) {
                Behaviour::Stuck
            } else {
                Behaviour::Ready
            }
        });
    }

    /// Waits until all of a workload's pods are ready and of its present template.
    pub async fn rolled_out(&self, name: &str) -> Result<()> {
        until(&format!("the rollout of {name}"), async || {
            let workload = self.get(name).await?;
            let (status, wanted) = (&workload["status"], workload["spec"]["replicas"].as_u64().unwrap_or(1));
            let count = |fields: [&str; 2]| fields.iter().find_map(|field| status[field].as_u64()).unwrap_or(0);
            let counts = [["updatedReplicas", "updatedNumberScheduled"], ["readyReplicas", "numberReady"]].map(count);
            ensure!(
                status["observedGeneration"] == workload["metadata"]["generation"] && counts == [wanted; 2],
                "{status}"
            );
            ensure!(self.pods(name).await?.len() as u64 == wanted, "old pods remain");
            Ok(())
        })
        .await?;
        self.rolls(name).await.map(drop)
    }

    /// How often the workload's template has changed, by anyone's hand.
    pub async fn rolls(&self, name: &str) -> Result<usize> {
        let generation = self.get(name).await?["metadata"]["generation"].as_i64();
        until("the ledger to catch up", async || {
            let entries = lock(&self.ledger.0);
            let versions = entries.workloads.get(name).filter(|versions| Some(versions.generation) >= generation);
            Ok(versions.context("it is behind")?.templates.len().saturating_sub(1))
        })
        .await
    }

    pub async fn has_rolled(&self, name: &str, times: usize) -> Result<()> {
        let rolls = self.rolls(name).await?;
        ensure!(rolls == times, "{name} has rolled {rolls} times, not {times}");
        Ok(())
    }

    /// Waits until the workload's template carries the pair's hash.
    pub async fn stamped(&self, name: &str, pair: &Pair) -> Result<()> {
        until(&format!("the stamp of {name}"), async || {
            let workload = self.get(name).await?;
            let stamp = &workload["spec"]["template"]["metadata"]["annotations"][HASH];
            ensure!(*stamp == pair.hash(), "it is {stamp}");
            Ok(())
        })
        .await
    }

    /// Waits until the workload has rolled this often in all, and is current.
    pub async fn lands(&self, name: &str, times: usize) -> Result<()> {
        until(&format!("roll {times} of {name}"), async || {
            (self.rolls(name).await? >= times).then_some(()).context("none yet")
        })
        .await?;
        self.rolled_out(name).await?;
        self.state(name, "current").await?;
        self.has_rolled(name, times).await
    }

    /// One of the controller's series about a workload.
    pub async fn metric(&self, metric: &str, name: &str, labels: &[(&str, &str)]) -> Result<Option<f64>> {
        let labels = [&[("workload", name)], labels].concat();
        self.controller()?.metric(&format!("handover_cert_rotation_{metric}"), &labels).await
    }

    /// Waits until the controller exports this state (in lower case) or this reason for the workload.
    pub async fn state(&self, name: &str, wanted: &str) -> Result<()> {
        let series = format!("workload=\"{name}\"");
        until(&format!("{name} to be {wanted}"), async || {
            let metrics = self.controller()?.get("/metrics").await?;
            let is_its_state =
                |line: &&str| line.starts_with("handover_cert_rotation_workload_state{") && line.contains(&series);
            let line = metrics.lines().find(is_its_state).context("it has no state")?;
            ensure!(line.contains(&format!("=\"{wanted}\"")), "{line}");
            Ok(())
        })
        .await
    }

    /// Waits for an Event on the workload whose note contains `words`, and returns the note.
    pub async fn event(&self, name: &str, reason: &str, words: &str) -> Result<String> {
        if self.stage.has_faults() {
            return Ok("(a fault may lose it)".to_owned());
        }
        until(&format!("{reason} on {name} with {words:?}"), async || {
            let notes = self.stage.events(name, reason).await?;
            notes.iter().find(|note| note.contains(words)).cloned().with_context(|| format!("there are {notes:?}"))
        })
        .await
    }

    /// The workload's row of `cert-rotation status`, once it shows this reason.
    pub async fn status(&self, name: &str, reason: &str) -> Result<Value> {
        until(&format!("`status` to say {reason} of {name}"), async || {
            let rows: Vec<Value> = serde_json::from_str(&self.stage.cli(NAME, &["status", "-o", "json"], "").await?)?;
            let row = rows.into_iter().find(|row| row["name"] == name).context("it is not listed")?;
            ensure!(row["reason"] == reason, "{row}");
            Ok(row)
        })
        .await
    }

    /// Returns once the controller has dealt with all that was written so far, so that "it did not roll" can be
    /// checked: a later change to a workload of our own has gone all the way through it.
    pub async fn catch_up(&self) -> Result<()> {
        if !lock(&self.ledger.0).workloads.contains_key(SENTINEL) {
            self.store(SENTINEL, &Pair::new()?).await?;
            self.deploy([App::new(SENTINEL, SENTINEL)]).await?;
        }
        self.state(SENTINEL, "current").await?;
        let rolls = self.rolls(SENTINEL).await?;
        self.renew(SENTINEL).await?;
        self.lands(SENTINEL, rolls + 1).await
    }

    /// Checks that the workload has rolled exactly this often, after [`Scene::catch_up`].
    pub async fn stays_at(&self, names: &[&str], times: usize) -> Result<()> {
        self.catch_up().await?;
        for name in names {
            self.has_rolled(name, times).await?;
        }
        Ok(())
    }
}
