//! The I/O around the plan: watches, reads, probes, one write, Events and metrics.

mod announce;
mod claim;
mod contents;
mod coverage;
mod index;
mod key;
mod memory;
mod metrics;
mod presence;
mod probes;
mod reconcile;
mod rekey;
mod store;
mod watches;

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use handover_runtime::{
    cache::Key,
    calls::{is_refusal, throttled_for},
    clock, lock,
    output::causes,
    process::{Manager, Queue, RunArgs, lost_lease},
};

use self::{
    contents::Contents, coverage::Coverage, index::Index, key::KeyStore, memory::Memory, metrics::Metrics,
    presence::Presence,
};
use crate::{
    NAME, annotation,
    gate::{Gate, Limits},
    optin::Rules,
    plan::{Pace, Reason},
    source::{DigestKey, SourceId},
    workload::WorkloadId,
};

const RECONCILES_AT_ONCE: usize = 16;

/// The flags of `run`.
#[derive(Debug, Clone, clap::Args)]
pub struct Args {
    /// The pod template annotation to stamp.
    #[arg(long, env = "HANDOVER_HASH_ANNOTATION", default_value = annotation::HASH, value_name = "KEY")]
    #[arg(value_parser = crate::cli::annotation_key)]
    hash_annotation: String,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    limits: Limits,
    /// The Secret, in our own namespace, for the key that keeps digests of passwords unguessable. We make it.
    #[arg(long, env = "HANDOVER_KEY_SECRET", default_value = "cert-rotation-key", value_name = "NAME")]
    #[arg(value_parser = crate::cli::object_name)]
    key_secret: String,
    /// Take a workload over from another release once that has not answered for this long.
    #[arg(long, env = "HANDOVER_TAKEOVER_AFTER", default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = crate::cli::seconds_or_more)]
    takeover_after: Duration,
    /// Work only in namespaces with these labels.
    #[arg(long, env = "HANDOVER_NAMESPACE_SELECTOR", value_name = "SELECTOR", value_parser = crate::cli::selector)]
    namespace_selector: Option<String>,
    #[command(flatten)]
    rules: Rules,
    #[command(flatten)]
    pub process: RunArgs,
}

/// Why a reconcile must be tried again.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0}")]
    Read(SourceId, #[source] kube::Error),
    #[error("cannot patch the workload")]
    Write(#[source] kube::Error),
    #[error("cannot read or create the Secret {0}")]
    Key(Key, #[source] kube::Error),
    #[error("the Secret {0} has no value `key` of {length} bytes or more; delete it, and a new one is made", length = DigestKey::LENGTH)]
    BadKey(Key),
    #[error("the system gave no random bytes for a new key")]
    NoRandomness,
}

impl Error {
    /// What to report. `None` for a lost race, which the next try mends.
    fn reason(&self) -> Option<Reason> {
        match self {
            Self::Write(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => None,
            _ if lost_lease(self) => None,
            _ if throttled_for(self).is_some() => Some(Reason::Throttled),
            Self::Write(_) if self.is_lasting() => Some(Reason::WriteRefused),
            Self::Write(_) => Some(Reason::WriteFailed),
            _ => Some(Reason::SourceUnreadable),
        }
    }

    /// What an Event may say of it. Those who read a workload's Events have no business in our namespace.
    fn note(&self) -> String {
        match self {
            Self::Key(..) | Self::BadKey(_) => "the controller cannot get its key; its log says why".to_owned(),
            _ => causes(self),
        }
    }

    /// Whether it will recur until someone changes something.
    fn is_lasting(&self) -> bool {
        is_refusal(self) || matches!(self, Self::BadKey(_))
    }
}

struct Controller {
    manager: Manager,
    args: Args,
    queue: Queue<WorkloadId>,
    index: Mutex<Index>,
    coverage: Coverage,
    contents: Contents,
    keys: KeyStore,
    presence: Presence,
    gate: Mutex<Gate>,
    memories: Mutex<BTreeMap<WorkloadId, Memory>>,
    metrics: Metrics,
}

/// Runs until the process is told to stop.
pub async fn run(manager: Manager, args: Args) -> anyhow::Result<()> {
    let index = Index::new(args.rules.reloader.resource_label_selector.is_some(), args.namespace_selector.is_some());
    let coverage = Coverage::new(manager.clone());
    let keys = KeyStore::new(manager.client(), &args.key_secret);
    let controller = Controller {
        queue: Queue::shared_fairly(|id| id.key.namespace.clone()),
        index: Mutex::new(index),
        contents: Contents::default(),
        presence: Presence::new(manager.client(), keys.secret.to_string(), args.takeover_after),
        keys,
        gate: Mutex::new(Gate::new(args.limits)),
        memories: Mutex::default(),
        metrics: Metrics::new(manager.registry(), coverage.clone())?,
        coverage,
        manager,
        args,
    };
    tokio::select! {
        () = controller.watch() => anyhow::bail!("the watches ended"),
        () = controller.work() => Ok(()),
    }
}

impl Controller {
    async fn work(&self) {
        if self.manager.take_charge().await {
            self.expect_workloads();
            tokio::join!(
                self.queue.run(&self.manager, NAME, RECONCILES_AT_ONCE, |id| self.reconcile(id)),
                self.presence.queue.run(&self.manager, "presence", RECONCILES_AT_ONCE, |lease| self.answer(lease)),
            );
        }
    }

    fn expect_workloads(&self) {
        let (mut gate, index, now) = (lock(&self.gate), lock(&self.index), clock::now());
        gate.expect(index.ids().map(|id| {
            let record = index.workload(&id).and_then(|workload| workload.record.as_ref());
            (id, record.is_some_and(|record| record.may_hold_a_place(now)))
        }));
    }

    /// Tells the gate something, and calls up those whose turn it then is.
    fn at_gate(&self, tell: impl FnOnce(&mut Gate) -> Vec<WorkloadId>) {
        let mut gate = lock(&self.gate);
        tell(&mut gate).into_iter().for_each(|id| self.queue.add(id));
        self.metrics.in_progress.set(gate.in_progress().try_into().unwrap_or(i64::MAX));
    }
}
