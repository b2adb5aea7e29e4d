//! The loop: read, plan, do one step, store the status.
//!
//! There is one resource, and every decision about it needs a live read, so watches only say when to look.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use handover_common::{
    calls::store_status,
    clock,
    conditions::{self, READY},
    duration,
    output::causes,
    process::{self, Check, Component, EventType, RunArgs, Shell, connect},
};
use kube::{Api, Client, Resource, ResourceExt};
use tracing::warn;

use super::{
    evidence::Snapshot,
    metrics::Metrics,
    pace::Pace,
    plan::{Next, Plan, plan},
    rewrite, roll,
    survey::survey,
    triggers::Triggers,
};
use crate::api::{EncryptionStatus, EtcdEncryption, KEY_EXPIRING, KeyState, MANAGER, NAME};

/// The flags of `run`.
#[derive(Debug, Clone, clap::Args)]
pub struct ControllerArgs {
    /// The longest that a write can be in flight. Keep it above the apiservers' --request-timeout.
    #[arg(long, env = "HANDOVER_WRITE_DRAIN", default_value = "65s", value_name = "DURATION", value_parser = duration::parse)]
    write_drain: Duration,
    /// Where to keep the canary Secret or ConfigMap [default: the pod's own namespace, or the kubeconfig's].
    #[arg(long, env = "HANDOVER_CANARY_NAMESPACE", value_name = "NAMESPACE")]
    canary_namespace: Option<String>,
    #[command(flatten)]
    process: RunArgs,
}

/// Runs the controller until the process is told to stop.
pub async fn run(args: &ControllerArgs) -> anyhow::Result<()> {
    anyhow::ensure!(
        args.process.namespaces().is_empty(),
        "--namespaces cannot be honoured: a key is unused only if no object in any namespace needs it"
    );
    let component = Component { name: "kms-hsm", version: crate::VERSION };
    process::run(component, &args.process, async |shell| {
        let mut controller = Controller {
            args,
            shell: &shell,
            metrics: Metrics::new(shell.registry())?,
            readable: shell.check("the EtcdEncryption resource"),
            requests: Arc::default(),
            version: None,
        };
        let (mut triggers, mut pace) = (Triggers::start(&shell), Pace::default());
        loop {
            let leads = shell.is_leader();
            let result = controller.turn(leads).await;
            controller.metrics.turns.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
            let decided = result.inspect_err(|error| warn!(error = causes(error.as_ref()), "will try again"));
            let (decided, requests) = (decided.ok().flatten(), controller.requests.swap(0, Ordering::Relaxed));
            let pause = pace.after(decided.as_ref(), requests, args.write_drain, clock::now());
            let keys = decided.into_iter().flat_map(|decided| decided.status.keys);
            let claimed: Vec<_> = keys.filter(|key| key.state != KeyState::ReadOnly).map(|key| key.url).collect();
            tokio::select! {
                biased;
                () = shell.stopping() => return Ok(()),
                changed = triggers.wait(pause, leads, controller.version.as_deref(), &claimed) => if changed {
                    pace.reset();
                },
            }
        }
    })
    .await
}

struct Controller<'a> {
    args: &'a ControllerArgs,
    shell: &'a Shell,
    metrics: Metrics,
    readable: Check,
    /// How many this turn has made.
    requests: Arc<AtomicU32>,
    /// The resource's version as this turn leaves it.
    version: Option<String>,
}

impl Controller<'_> {
    /// Returns what was stored, if there is a resource and this replica leads.
    async fn turn(&mut self, leads: bool) -> anyhow::Result<Option<Plan>> {
        let client = self.counted(self.shell.client());
        let found = Api::<EtcdEncryption>::all(client.clone()).get_opt(NAME).await;
        self.readable.set(found.is_ok());
        let found = found.context("cannot read the EtcdEncryption")?;
        self.version = found.as_ref().and_then(ResourceExt::resource_version);
        let Some(resource) = found.filter(|_| leads) else {
            self.metrics.show(None);
            return Ok(None);
        };
        let mut decided = self.decide(&client, &resource).await?;
        // A step that fails says so in the progress, so the status is stored all the same.
        match (decided.next, &mut decided.status.progress) {
            (Next::Rewrite, Some(progress)) => {
                rewrite::step(&client, progress, resource.spec.rewrites_per_second.unsigned_abs()).await;
            }
            (Next::Retry, Some(progress)) => rewrite::retry(&client, progress).await,
            _ => {}
        }
        self.store(client, resource, &decided).await?;
        Ok(Some(decided))
    }

    async fn decide(&self, client: &Client, resource: &EtcdEncryption) -> anyhow::Result<Plan> {
        let mut snapshot = Snapshot {
            uid: resource.uid(),
            created: resource.creation_timestamp().map(|time| time.0),
            generation: resource.metadata.generation,
            spec: resource.spec.clone(),
            status: resource.status.clone().unwrap_or_default(),
            roll: roll::call(client).await,
            survey: None,
            write_drain: self.args.write_drain,
        };
        let decided = plan(&snapshot, clock::now());
        let Next::Survey { canary } = decided.next else { return Ok(decided) };
        let namespace = self.args.canary_namespace.as_deref().unwrap_or(client.default_namespace());
        let connect = async || Ok(self.counted(self.shell.gate(connect(&self.args.process.cluster).await?)));
        snapshot.survey = Some(survey(connect, &snapshot.spec, canary.then_some(namespace)).await?);
        Ok(plan(&snapshot, clock::now()))
    }

    /// The same client, with its requests counted towards this turn's.
    fn counted(&self, client: Client) -> Client {
        let (requests, namespace) = (self.requests.clone(), client.default_namespace().to_owned());
        let service = tower::service_fn(move |request| {
            requests.fetch_add(1, Ordering::Relaxed);
            let client = client.clone();
            async move { client.send(request).await }
        });
        Client::new(service, namespace)
    }

    /// Stores the status, provided that the resource is still the one that it was planned from.
    async fn store(&mut self, client: Client, resource: EtcdEncryption, decided: &Plan) -> anyhow::Result<()> {
        let stored = store_status(&Api::all(client), &resource, decided.status.clone(), MANAGER).await;
        if let Some(stored) = stored.context("cannot store the status")? {
            self.version = stored.resource_version();
        }
        let before = resource.status.clone().unwrap_or_default();
        self.metrics.show(Some(&decided.status));
        for (type_, reason, note) in events(&before, decided) {
            self.shell.event(resource.object_ref(&()), type_, &reason, &note).await;
        }
        Ok(())
    }
}

/// What is worth telling of the change from `before`.
fn events(before: &EncryptionStatus, decided: &Plan) -> Vec<(EventType, String, String)> {
    let after = &decided.status;
    let changed = |type_| {
        let former = conditions::find(&before.conditions, type_).map(|former| &former.reason);
        conditions::find(&after.conditions, type_).filter(|condition| former != Some(&condition.reason))
    };
    let mut events = Vec::new();
    if before.phase != after.phase {
        let message = conditions::find(&after.conditions, READY).map(|ready| ready.message.clone());
        events.push((EventType::Normal, format!("{:?}", after.phase), message.unwrap_or_default()));
    }
    if let Some(ready) = changed(READY).filter(|_| !decided.reason.is_progress()) {
        let type_ = if ready.status == "True" { EventType::Normal } else { EventType::Warning };
        events.push((type_, ready.reason.clone(), ready.message.clone()));
    }
    if let Some(expiry) = changed(KEY_EXPIRING).filter(|expiry| expiry.status == "True") {
        events.push((EventType::Warning, KEY_EXPIRING.to_owned(), expiry.message.clone()));
    }
    for key in &after.keys {
        let Some(former) = before.keys.iter().find(|former| former.url == key.url) else { continue };
        let (url, held_by) = (&key.url, key.held_by.as_deref());
        let keep = || format!("keep {url} enabled{}", held_by.map(|why| format!(": {why}")).unwrap_or_default());
        let (type_, reason, note) = match (former.state, key.state) {
            (was, is) if was == is && (held_by.is_none() || former.held_by == key.held_by) => continue,
            (_, KeyState::Retired) => {
                let note = format!("{url} is safe to disable; do not delete the key, which takes all its versions");
                (EventType::Normal, "KeyRetired", note)
            }
            (KeyState::Unverified | KeyState::Unused | KeyState::Retired, KeyState::ReadOnly) => {
                (EventType::Warning, "KeyNeededAgain", keep())
            }
            (_, KeyState::Unused) if held_by.is_some() => {
                (if key.once_retired { EventType::Warning } else { EventType::Normal }, "KeyHeld", keep())
            }
            _ => continue,
        };
        events.push((type_, reason.to_owned(), note));
    }
    events
}
