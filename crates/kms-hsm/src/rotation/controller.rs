//! The loop: read, plan, do one step, store the status.
//!
//! There is one resource, and every decision about it needs a live read, so watches only say when to look.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use handover_common::{
    conditions::{self, READY},
    duration, one_line,
};
use handover_runtime::{
    calls::{store_status, throttled_for},
    clock,
    output::causes,
    process::{self, Check, Component, EventType, Manager, RunArgs, connect},
};
use jiff::{SignedDuration, Timestamp};
use kube::{Api, Client, Resource, ResourceExt};
use tracing::{info, warn};

use super::{
    clocks,
    evidence::{Member, Roll, Snapshot},
    meter::{Meter, Reading},
    metrics::Metrics,
    pace::Pace,
    plan::{Next, Plan, plan},
    rewrite::{self, Throttled},
    rival::Rival,
    roll,
    survey::survey,
    triggers::Triggers,
};
use crate::api::{EncryptionStatus, EtcdEncryption, KEY_EXPIRING, KeyState, MANAGER, NAME};

/// The Events of a cluster-scoped resource go to `default`, where tenants may read them, so they name no key or object.
const EVENT_NOTE: &str = "the details are in the resource's status and the controller's log";
const SERVED_ELSEWHERE: &str = "ServedElsewhere";
const LONGEST_PAUSE_IF_THROTTLED: Duration = Duration::from_secs(30);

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
    process::run(component, &args.process, async |manager| {
        let mut controller = Controller {
            args,
            manager: &manager,
            metrics: Metrics::new(manager.registry())?,
            readable: manager.check("the EtcdEncryption resource"),
            meter: Meter::default(),
            version: None,
            rival: Rival::new(own_lease(&args.process, component, &manager)),
            idle: None,
            cluster_ahead: None,
        };
        let (mut triggers, mut pace) = (Triggers::start(&manager), Pace::default());
        loop {
            let leads = manager.is_leader();
            let result = controller.turn(leads, triggers.heard()).await;
            controller.metrics.turns.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
            let decided = result.inspect_err(|error| warn!(error = causes(error.as_ref()), "will try again"));
            let (decided, Reading { requests, quiet_until }) = (decided.ok().flatten(), controller.meter.take());
            let mut pause = pace.after(decided.as_ref(), requests, args.write_drain, controller.now());
            // No change cuts a `Retry-After` short. One that arrives meanwhile must not wait out a long pause as well.
            if let Some(end) = quiet_until {
                tokio::select! {
                    () = manager.stopping() => return Ok(()),
                    () = triggers.follow(end) => pause = pause.min(LONGEST_PAUSE_IF_THROTTLED),
                }
            }
            let keys = decided.into_iter().flat_map(|decided| decided.status.keys);
            let claimed: Vec<_> = keys.filter(|key| key.state != KeyState::ReadOnly).map(|key| key.url).collect();
            tokio::select! {
                biased;
                () = manager.stopping() => return Ok(()),
                changed = triggers.wait(pause, leads, controller.version.as_deref(), &claimed) => if changed {
                    pace.reset();
                },
            }
        }
    })
    .await
}

fn own_lease(args: &RunArgs, component: Component, manager: &Manager) -> Option<String> {
    let client = manager.client();
    let namespace = args.lease_namespace.as_deref().unwrap_or(client.default_namespace());
    args.leader_elect.then(|| format!("{namespace}/{}", args.lease_name.as_deref().unwrap_or(component.name)))
}

struct Controller<'a> {
    args: &'a ControllerArgs,
    manager: &'a Manager,
    metrics: Metrics,
    readable: Check,
    meter: Meter,
    /// The resource's version as this turn leaves it.
    version: Option<String>,
    rival: Rival,
    /// Why the last turn served nothing.
    idle: Option<&'static str>,
    /// How far the cluster's clock is ahead of this machine's, while the apiservers' clocks differ.
    cluster_ahead: Option<SignedDuration>,
}

impl Controller<'_> {
    fn now(&self) -> Timestamp {
        self.cluster_ahead.and_then(|ahead| clock::local().checked_add(ahead).ok()).unwrap_or_else(clock::now)
    }

    /// Returns what was stored, if there is a resource and this replica serves it.
    async fn turn(&mut self, leads: bool, heard: BTreeSet<Member>) -> anyhow::Result<Option<Plan>> {
        let client = self.meter.attach(self.manager.client());
        let found = Api::<EtcdEncryption>::all(client.clone()).get_opt(NAME).await;
        if found.as_ref().err().is_none_or(|error| throttled_for(error).is_none()) {
            self.readable.set(found.is_ok());
        }
        let found = found.context("cannot read the EtcdEncryption")?;
        self.version = found.as_ref().and_then(ResourceExt::resource_version);
        if !leads {
            self.metrics.show(None);
            return Ok(None);
        }
        let Some(resource) = found else {
            if self.becomes_idle("NoResource") {
                warn!(
                    "there is no EtcdEncryption, or no CRD for it: the nodes keep their keys, and nothing watches them"
                );
            }
            return Ok(None);
        };
        let served_by = resource.status.as_ref().and_then(|status| status.served_by.as_deref());
        if self.rival.serves(&client, served_by).await? {
            if self.becomes_idle(SERVED_ELSEWHERE) {
                let note = "a second release stands by until the one in status.servedBy stops";
                self.manager.event(resource.object_ref(&()), EventType::Warning, SERVED_ELSEWHERE, note).await;
            }
            return Ok(None);
        }
        self.idle = None;
        let mut snapshot = Snapshot {
            uid: resource.uid(),
            created: resource.creation_timestamp().map(|time| time.0),
            generation: resource.metadata.generation,
            spec: resource.spec.clone(),
            status: EncryptionStatus {
                served_by: self.rival.own.clone(),
                ..resource.status.clone().unwrap_or_default()
            },
            roll: Roll { heard, ..roll::call(&client).await },
            survey: None,
            write_drain: self.args.write_drain,
        };
        let mut decided = self.decide(&client, &mut snapshot).await?;
        // A step that fails says so in the progress, so the status is stored all the same.
        let stepped = match (decided.next, &mut decided.status.progress) {
            (Next::Rewrite, Some(progress)) => {
                rewrite::step(&client, progress, resource.spec.rewrites_per_second.unsigned_abs()).await
            }
            (Next::Retry, Some(progress)) => rewrite::retry(&client, progress).await,
            _ => Ok(()),
        };
        if let Err(Throttled(why)) = stepped {
            let roll = Roll { gap: Some(why), throttled: true, ..snapshot.roll };
            decided = plan(&Snapshot { status: decided.status, roll, survey: None, ..snapshot }, self.now());
        }
        self.store(client, resource, &decided).await?;
        Ok(Some(decided))
    }

    /// Shows that nothing is served, and returns whether that is news.
    fn becomes_idle(&mut self, reason: &'static str) -> bool {
        self.metrics.show_idle(reason);
        self.idle.replace(reason) != Some(reason)
    }

    async fn decide(&mut self, client: &Client, snapshot: &mut Snapshot) -> anyhow::Result<Plan> {
        let decided = plan(snapshot, self.now());
        let Next::Survey { canary } = decided.next else { return Ok(decided) };
        let namespace = self.args.canary_namespace.as_deref().unwrap_or(client.default_namespace());
        let connect = async || Ok(self.meter.attach(self.manager.gate(connect(&self.args.process.cluster).await?)));
        let mut survey = survey(connect, &snapshot.spec, canary.then_some(namespace)).await?;
        self.cluster_ahead = clocks::agree(&mut survey.visits);
        snapshot.survey = Some(survey);
        Ok(plan(snapshot, self.now()))
    }

    /// Stores the status, provided that the resource is still the one that it was planned from.
    async fn store(&mut self, client: Client, resource: EtcdEncryption, decided: &Plan) -> anyhow::Result<()> {
        let stored = store_status(&Api::all(client), &resource, decided.status.clone(), MANAGER).await;
        // An alert need not wait for the apiserver.
        if stored.as_ref().err().is_none_or(|error| throttled_for(error).is_some()) {
            self.metrics.show(Some(&decided.status));
        }
        if let Some(stored) = stored.context("cannot store the status")? {
            self.version = stored.resource_version();
        }
        let before = resource.status.clone().unwrap_or_default();
        for (type_, reason, details) in events(&before, decided) {
            match type_ {
                EventType::Warning => warn!(reason, "{}", one_line(&details)),
                EventType::Normal => info!(reason, "{}", one_line(&details)),
            }
            self.manager.event(resource.object_ref(&()), type_, &reason, EVENT_NOTE).await;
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
