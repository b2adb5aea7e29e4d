//! The reconciler of a namespace: its Trustee, and whether that holds the namespace's images and keys.
//!
//! A pass lists the namespace, delivers and reports. Between passes, each check only tests Trustee, and asks the
//! apiserver next to nothing.

mod apply;
mod comparison;
mod departure;
mod link;
mod nodes;
mod operator;
mod snapshot;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, OnceLock},
    time::Instant,
};

use handover_runtime::{
    clock, lock,
    process::{Manager, Next, WatchHealth},
};
use kube::Api;
use tokio::sync::{Notify, Semaphore};

use self::link::{Link, Turns};
use super::{
    connection,
    record::Owner,
    report::{self, Evidence},
    wanted::keys,
};
use crate::{
    controller::{Error, Settings},
    metrics::Metrics,
    pace::{self, Backoff, Pace},
    status::{Reason, Verdict},
    upstream::{self, KeySecrets},
    writer::{Refusals, Writer},
};

/// How many namespaces are listed at once. A pass that waits for its Trustee is not among them.
const PARALLEL_LISTS: usize = 8;

pub struct Publisher {
    manager: Manager,
    metrics: Arc<Metrics>,
    settings: Settings,
    pace: Pace,
    /// The watches that tell of a change.
    watches: Vec<WatchHealth>,
    upstream_watches: OnceLock<Vec<WatchHealth>>,
    changed: Mutex<BTreeSet<Arc<str>>>,
    memories: Mutex<BTreeMap<Arc<str>, Memory>>,
    lists: Semaphore,
    turns: Turns,
    upstream_found: Notify,
}

/// How the last pass left a namespace. It saves work, and justifies no withdrawal.
#[derive(Default)]
struct Memory {
    link: Option<Link>,
    /// Whether the Trustees could not be listed, so that there is nothing to test for.
    is_blind: bool,
    /// Since when a watch is down, and whether the status says so.
    unwatched_since: Option<Instant>,
    reported_unwatched: bool,
    /// How many images and keys there were when they were last listed.
    counts: BTreeMap<&'static str, usize>,
    key_secrets: KeySecrets,
    waits: nodes::Waits,
    refusals: Refusals,
    retry: Backoff,
}

impl Publisher {
    pub fn new(manager: Manager, metrics: Arc<Metrics>, settings: Settings, watches: Vec<WatchHealth>) -> Self {
        Self {
            manager,
            metrics,
            pace: Pace::of(settings.check_interval),
            settings,
            watches,
            upstream_watches: OnceLock::new(),
            changed: Mutex::default(),
            memories: Mutex::default(),
            lists: Semaphore::new(PARALLEL_LISTS),
            turns: Turns::default(),
            upstream_found: Notify::new(),
        }
    }

    /// Says that an object of the namespace has changed.
    pub fn note_change(&self, namespace: &Arc<str>) {
        lock(&self.changed).insert(namespace.clone());
    }

    /// Completes once upstream's kinds were found to exist. They are looked for at the start too, as its objects may
    /// have our finalizer in a namespace that has nothing of ours left.
    pub async fn upstream_found(&self) {
        let client = self.manager.client();
        let at_start = async {
            for kind in upstream::NODE_KINDS {
                loop {
                    match upstream::served_as(&client, kind).await {
                        Ok(Some(_)) => return,
                        Ok(None) => break,
                        Err(_) => tokio::time::sleep(self.pace.discovery()).await,
                    }
                }
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = at_start => {}
            () = self.upstream_found.notified() => {}
        }
    }

    /// Says which watches follow those kinds from now on.
    pub fn follow_upstream(&self, watches: Vec<WatchHealth>) {
        self.upstream_watches.get_or_init(|| watches);
    }

    /// Drops what is known of a namespace that another release serves, and its metrics.
    pub fn forget(&self, namespace: &str) {
        lock(&self.memories).remove(namespace);
        self.metrics.forget(namespace);
        self.metrics.replace(namespace, &[]);
    }

    pub async fn reconcile(&self, namespace: Arc<str>) -> Result<Next, Error> {
        let mut changed = lock(&self.changed).remove(&namespace);
        let mut memory = lock(&self.memories).remove(&namespace).unwrap_or_default();
        let secrets = Api::namespaced(self.manager.client(), &namespace);
        changed |= memory.key_secrets.take_turn(&secrets, self.settings.check_interval, self.pace.secrets()).await;
        let unwatched = self.unwatched(&namespace, &mut memory);
        let is_due = changed || memory.retry.is_due(Instant::now()) || unwatched.is_some() != memory.reported_unwatched;
        let needs_pass = match &mut memory.link {
            Some(link) if !is_due && !memory.is_blind => !self.is_as_left(link).await,
            _ => is_due,
        };
        let error = if needs_pass { self.pass(&namespace, &mut memory, unwatched).await } else { None };

        let mut next = Next::OnChange;
        if memory.link.is_some() || memory.retry.due().is_some() {
            let (interval, is_contested) =
                (self.settings.check_interval, memory.link.as_ref().is_some_and(|it| it.is_contested));
            next = Next::After(if is_contested { pace::beside_operator(interval) } else { interval });
            lock(&self.memories).insert(namespace, memory);
        }
        error.map_or(Ok(next), Err)
    }

    /// Why a change in the namespace would go unnoticed, if that has lasted.
    fn unwatched(&self, namespace: &str, memory: &mut Memory) -> Option<Verdict> {
        let upstream = self.upstream_watches.get().filter(|_| memory.link.as_ref().is_some_and(Link::follows_upstream));
        let upstream = upstream.map_or(&[][..], Vec::as_slice);
        let down = self.watches.iter().chain(upstream).find_map(|watch| watch.in_namespace(namespace).error());
        memory.unwatched_since = down.as_ref().map(|_| memory.unwatched_since.unwrap_or_else(Instant::now));
        let why = down.filter(|_| memory.unwatched_since.is_some_and(|since| since.elapsed() >= self.pace.outage()))?;
        let is_throttled =
            self.watches.iter().chain(upstream).any(|watch| watch.in_namespace(namespace).is_throttled());
        let reason = if is_throttled { Reason::Throttled } else { Reason::WatchFailed };
        Some(reason.because(format!("a change may go unnoticed for minutes, as a watch is down: {why}")))
    }

    /// Every step goes on with what the ones before have left it, so the report is never skipped.
    async fn pass(&self, namespace: &str, memory: &mut Memory, unwatched: Option<Verdict>) -> Option<Error> {
        let began = Instant::now();
        let mut writer = Writer::new(&self.manager, &mut memory.refusals, memory.retry.is_due(began));
        let mut snapshot = self.snapshot(namespace, &mut memory.key_secrets, &mut writer).await;
        let (mut tally, mut may_pass) = (apply::Tally::default(), snapshot.awaits_crd() || snapshot.nodes.is_err());
        let (trustees, crds) = (snapshot.trustees.clone(), snapshot.crds.clone());
        let found = match snapshot.removal {
            Some(_) => Ok(None),
            None => trustees.as_deref().map(|all| Some((all, report::active(all)?))),
        };
        (memory.is_blind, memory.reported_unwatched) = (found.is_err(), unwatched.is_some());
        if let (Some(link), Ok(found)) = (&memory.link, found) {
            self.report_departure(link, found.map(|(_, active)| active), &snapshot).await;
        }

        match (found, snapshot.namespace.clone(), &crds) {
            (Ok(Some((all, trustee))), Some(uid), Some(crds)) => {
                let owner = uid.map(|uid| Owner::new(trustee, &uid, &connection::url(trustee)));
                crds.qualify(&mut snapshot.approved, trustee, owner.as_ref().is_ok_and(Owner::is_claiming));
                self.tie_copies(trustee, &mut snapshot, &mut writer).await;
                let unheld = self.hold_nodes(trustee, &snapshot, None, &mut writer).await;
                let (approved, earlier) = (&snapshot.approved, memory.link.take());
                let (mut link, visit) = self.visit(trustee, &owner, approved, snapshot.lacks_upstream, earlier).await;
                let (evidence, owner) = (Evidence { trustee, delivered: &visit.delivered }, owner.as_ref().ok());
                let unheld = unheld.or(self.hold_nodes(trustee, &snapshot, Some(&evidence), &mut writer).await);
                let releases = snapshot.removals(&evidence);
                let stuck = releases
                    .iter()
                    .flatten()
                    .find_map(|(_, why)| why.clone().filter(|it| it.reason == Reason::StillTrusted));
                let remark = crds.complaint(&visit.delivered.wanted.left, owner).or(unwatched).or(stuck).or(unheld);
                let remark = remark.or(approved.operator.doubt().cloned());
                let remark = remark.or_else(|| keys::disowned(approved, trustee));
                let mut status =
                    report::trustee(&evidence, owner, visit.rollout.as_ref(), remark.as_ref(), clock::now());
                status.crds = crds.to_record(trustee, approved, &visit.delivered);
                link.differences = self.compare_upstream(&evidence, approved, &mut status).await;
                may_pass |= link.differences.as_ref().is_some_and(|why| why.reason != Reason::DiffersFromUpstream);
                (memory.link, may_pass) = (Some(link), may_pass || visit.may_pass());
                may_pass |= approved.operator.doubt().is_some();
                tally.trustee(&evidence, &status);
                self.report_delivery(&evidence).await;
                // First, so that a kill cannot let a key go before its paths are in the status. Trustee has them in
                // any case.
                self.report_trustees(trustee, status, all, &mut writer).await;
                self.report_objects(&snapshot, Ok(Some(&evidence)), &mut tally, &mut writer).await;
                self.release_nodes(namespace, &snapshot, releases, &mut memory.waits, &mut writer).await;
            }
            (Ok(_), ..) => {
                memory.link = None;
                self.metrics.forget(namespace);
                self.report_leaving(&snapshot, &mut writer).await;
                self.report_objects(&snapshot, Ok(None), &mut tally, &mut writer).await;
                self.release_nodes(namespace, &snapshot, None, &mut memory.waits, &mut writer).await;
            }
            (Err(why), ..) => {
                if let Some(link) = &memory.link {
                    tally.unknown_trustee();
                    self.report_unlisted(&link.trustee, why, &mut writer).await;
                }
                self.report_objects(&snapshot, Err(why), &mut tally, &mut writer).await;
            }
        }
        tally.publish(&self.metrics, namespace, &snapshot, &mut memory.counts);

        let ending = writer.finish();
        memory.retry.note(ending.is_unfinished || may_pass, began, self.pace);
        ending.error
    }
}
