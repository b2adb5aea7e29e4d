//! The loop: read, plan, do one step, store the status.
//!
//! It polls and keeps no cache. There is one resource, and every decision about it needs a live read anyway.

use std::time::Duration;

use anyhow::{Context, anyhow};
use handover_common::{
    calls::store_status,
    conditions::{self, READY},
    duration,
    output::causes,
    process::{self, Component, EventType, RunArgs, Shell},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1 as coordination;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
    core::DeserializeGuard,
};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    evidence::{Lease, Roll, Snapshot},
    metrics::Metrics,
    plan::{Next, Plan, plan},
    rewrite,
    survey::survey,
};
use crate::api::{EncryptionStatus, EtcdEncryption, KEY_EXPIRING, KeyState, KeyringReport, MANAGER, NAME};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// While nothing changes, the pause between surveys doubles from the first of these to the second.
const SURVEY_PAUSE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
const FORGET_REPORTS_AFTER: SignedDuration = SignedDuration::from_hours(7 * 24);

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
        let resources: Api<EtcdEncryption> = Api::all(shell.client());
        let readable = shell.check("the EtcdEncryption resource");
        let mut controller = Controller { args, metrics: Metrics::new(shell.registry())?, shell: &shell, rest: None };
        loop {
            let found = resources.get_opt(NAME).await.context("cannot read the EtcdEncryption");
            readable.set(found.is_ok());
            let result = match found {
                Ok(Some(resource)) if shell.is_leader() => controller.reconcile(resource).await,
                Ok(_) => {
                    controller.metrics.show(None);
                    Ok(POLL_INTERVAL)
                }
                Err(error) => Err(error),
            };
            controller.metrics.turns.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
            let pause = result.unwrap_or_else(|error| {
                warn!(error = causes(error.as_ref()), "will try again");
                POLL_INTERVAL
            });
            tokio::select! {
                biased;
                () = shell.stopping() => return Ok(()),
                () = sleep(pause) => {}
            }
        }
    })
    .await
}

struct Controller<'a> {
    args: &'a ControllerArgs,
    shell: &'a Shell,
    metrics: Metrics,
    rest: Option<Rest>,
}

/// The last survey changed nothing, so the next one can wait for as long as the question stays the same.
struct Rest {
    question: EncryptionStatus,
    until: Instant,
    pause: Duration,
}

impl Controller<'_> {
    /// Returns how long to pause.
    async fn reconcile(&mut self, resource: EtcdEncryption) -> anyhow::Result<Duration> {
        let mut snapshot = Snapshot {
            generation: resource.metadata.generation,
            spec: resource.spec.clone(),
            status: resource.status.clone().unwrap_or_default(),
            roll: self.call_roll().await.map_err(|error| causes(error.as_ref())),
            survey: None,
            write_drain: self.args.write_drain,
        };
        let mut decided = plan(&snapshot, Timestamp::now());
        let mut rest = None;
        if let Next::Survey { canary } = decided.next {
            let question = EncryptionStatus { conditions: Vec::new(), api_servers: Vec::new(), ..decided.status };
            let earlier = self.rest.as_ref().filter(|rest| rest.question == question);
            if earlier.is_some_and(|rest| rest.until > Instant::now()) {
                return Ok(POLL_INTERVAL);
            }
            let pause = earlier.map_or(SURVEY_PAUSE.0, |rest| SURVEY_PAUSE.1.min(rest.pause * 2));
            let namespace = self.args.canary_namespace.clone();
            let namespace = canary.then(|| namespace.unwrap_or_else(|| self.shell.client().default_namespace().into()));
            snapshot.survey = Some(survey(&self.args.process.cluster, &snapshot.spec, namespace.as_deref()).await);
            decided = plan(&snapshot, Timestamp::now());
            // Waiting for an apiserver's next poll takes seconds, and is not worth backing off for.
            let pause = if decided.reason.is_progress() { pause.min(SURVEY_PAUSE.0 * 2) } else { pause };
            rest = (decided.next != Next::Rewrite).then(|| Rest { question, until: Instant::now() + pause, pause });
        }
        let pause = self.work(&mut decided, &snapshot).await?;
        self.store(resource, &decided).await?;
        self.rest = rest;
        Ok(pause)
    }

    async fn work(&self, decided: &mut Plan, snapshot: &Snapshot) -> anyhow::Result<Duration> {
        let Some(progress) = &mut decided.status.progress else { return Ok(POLL_INTERVAL) };
        match decided.next {
            Next::Rewrite => {
                let per_second = snapshot.spec.rewrites_per_second.unsigned_abs();
                rewrite::step(&self.shell.client(), progress, per_second).await;
                // Going straight on is for within a pass: between passes it could become a busy loop.
                if progress.error.is_none() && !progress.pending.is_empty() {
                    return Ok(Duration::ZERO);
                }
            }
            Next::Retry => rewrite::retry(&self.shell.client(), progress).await?,
            Next::Wait | Next::Survey { .. } => {}
        }
        Ok(POLL_INTERVAL)
    }

    async fn call_roll(&self) -> anyhow::Result<Roll> {
        let reports: Api<DeserializeGuard<KeyringReport>> = Api::all(self.shell.client());
        let leases: Api<coordination::Lease> = Api::namespaced(self.shell.client(), "kube-system");
        let identities = ListParams::default().labels("apiserver.kubernetes.io/identity=kube-apiserver");
        let mut roll = Roll::default();
        for report in reports.list(&ListParams::default()).await.context("cannot list the KeyringReports")? {
            // It cannot be skipped, since its node may write with an old key.
            let report = report.0.map_err(|invalid| {
                let name = invalid.metadata.name.unwrap_or_default();
                anyhow!("KeyringReport {name} cannot be read, so delete it: {}", invalid.error)
            })?;
            if Timestamp::now().duration_since(report.spec.reported_at) > FORGET_REPORTS_AFTER {
                let same = Preconditions { uid: report.uid(), resource_version: report.resource_version() };
                // It is tried again on the next turn, and a report that stays does no harm.
                reports.delete(&report.name_any(), &DeleteParams::default().preconditions(same)).await.ok();
            }
            roll.reports.insert(report.name_any(), report.spec);
        }
        for lease in leases.list(&identities).await.context("cannot list the apiservers' Leases")? {
            let Some(renewed) = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()) else { continue };
            let host = lease.labels().get("kubernetes.io/hostname").cloned();
            roll.leases.push(Lease { name: lease.name_any(), host, renewed: renewed.0 });
        }
        Ok(roll)
    }

    /// Stores the status, provided that the resource is still the one that it was planned from.
    async fn store(&self, resource: EtcdEncryption, decided: &Plan) -> anyhow::Result<()> {
        let resources = Api::all(self.shell.client());
        store_status(&resources, &resource, decided.status.clone(), MANAGER)
            .await
            .context("cannot store the status")?;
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
        if key.state == KeyState::Retired && former.state != KeyState::Retired {
            let note = format!("{} is safe to disable; do not delete the key, which takes all its versions", key.url);
            events.push((EventType::Normal, "KeyRetired".to_owned(), note));
        } else if key.state == KeyState::ReadOnly && former.unused_since.is_some() {
            events.push((EventType::Warning, "KeyNeededAgain".to_owned(), format!("keep {} enabled", key.url)));
        }
    }
    events
}
