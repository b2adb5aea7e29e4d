//! One pass over a namespace: look up what no watch shows, release, and report, also when a step failed.
//!
//! The report is always of the caches' plan, corrected by what is remembered of live reads and writes. So a pass that
//! an unrelated event starts makes no request, and tells the same as the one before.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::{
    calls::store_status,
    clock, lock,
    process::{EventType, Next},
};
use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use kube::{Api, Resource, ResourceExt};

use super::{
    controller::{Guard, SETTLE_DELAY, Setback},
    expiry::Expiries,
    plan::{Plan, plan},
    release::Releases,
    status,
};
use crate::{
    NAME, announce,
    api::{CredentialGuard, CredentialGuardStatus},
    cluster::{Failure, Inquiry, Known, Reason, Roster, Snapshot, live, presence},
    retry::{Pace, Retry},
};

/// How long the holds of a deleted guard wait for one that takes its place.
const HEIR_GRACE: Duration = Duration::from_secs(10);
/// How long a status waits for writes that are under way, or for a watch to come back.
const PATIENCE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(1);
const POLL: Pace = Pace::seconds(5, 60);
/// How many Secrets of a namespace get an Event about a failure that lasts.
const MOST_ANNOUNCED: usize = 10;
const STATUS_FAILED: Pace = Pace::seconds(1, 60);

/// What the passes over one namespace remember. Losing it costs requests and time, and never a hold.
#[derive(Default)]
pub struct Memory {
    /// The UIDs of the guards, and when one was last missed. At a start, one may have gone a moment ago.
    guards: Option<(BTreeSet<String>, Instant)>,
    terminating: bool,
    presence: BTreeMap<Inquiry, Known<Roster>>,
    poll: Retry,
    releases: Releases,
    expiries: Expiries,
    announced: BTreeMap<Box<str>, Reason>,
    /// By guard, the version whose status could not be stored.
    statuses: BTreeMap<String, (Option<String>, Retry)>,
    /// Since when each Secret has lacked holds, the status has waited, and the Secrets have been out of sight.
    placing: BTreeMap<Box<str>, Instant>,
    waiting_since: Option<Instant>,
    unseen_since: Option<Instant>,
}

impl Memory {
    fn note_guards(&mut self, snapshot: &Snapshot) {
        let now = uids(snapshot);
        let (before, missed) = self.guards.get_or_insert_with(|| (BTreeSet::new(), Instant::now()));
        if !before.is_subset(&now) {
            *missed = Instant::now();
        }
        // A namespace that is being deleted takes no new guard.
        self.terminating &= now.is_subset(before);
        if *before != now {
            self.poll = Retry::default();
        }
        *before = now;
    }

    fn awaits_heir(&self, snapshot: &Snapshot) -> bool {
        let is_recent = |(known, missed): &(BTreeSet<_>, Instant)| {
            missed.elapsed() < HEIR_GRACE || !known.is_subset(&uids(snapshot))
        };
        !snapshot.terminating && self.guards.as_ref().is_none_or(is_recent)
    }

    fn plan(&self, snapshot: &mut Snapshot) -> Plan {
        (snapshot.terminating, snapshot.presence) = (self.terminating, self.presence.clone());
        plan(snapshot, clock::now(), self.awaits_heir(snapshot))
    }

    fn is_patient(&mut self) -> bool {
        self.waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
    }
}

fn uids(snapshot: &Snapshot) -> BTreeSet<String> {
    let in_force = snapshot.guards.iter().filter(|guard| guard.metadata.deletion_timestamp.is_none());
    in_force.filter_map(|guard| guard.uid()).collect()
}

struct Pass<'a> {
    guard: &'a Guard<'a>,
    namespace: Arc<str>,
    memory: Memory,
    next: Option<Duration>,
    /// The first request of this pass that failed.
    failure: Option<Failure>,
}

impl Guard<'_> {
    pub(super) async fn settle(&self, namespace: Arc<str>) -> Result<Next, Failure> {
        let memory = lock(&self.memories).remove(&namespace).unwrap_or_default();
        let (secrets, guards) = (self.index.gap_in_secrets(&namespace), self.index.gap_in_guards(&namespace));
        if guards.is_none() {
            lock(&self.listed).remove(&namespace);
        }
        if secrets.is_none() && guards.is_none() && !self.index.is_in_use(&namespace) {
            self.metrics.forget_namespace(&namespace);
            return Ok(Next::OnChange);
        }
        let mut pass = Pass { guard: self, namespace, memory, next: None, failure: None };
        match secrets {
            Some(gap) => pass.report_unseen(&gap).await,
            None => pass.run(guards).await,
        }
        lock(&self.memories).insert(pass.namespace, pass.memory);
        pass.failure.map_or(Ok(pass.next.map_or(Next::OnChange, |wait| Next::After(wait.max(SETTLE_DELAY)))), Err)
    }
}

impl Pass<'_> {
    fn again_within(&mut self, wait: impl Into<Option<Duration>>) {
        self.next = self.next.into_iter().chain(wait.into()).min();
    }

    fn failed(&mut self, failure: Option<Failure>) {
        self.failure = self.failure.take().or(failure);
    }

    /// `unwatched` is why the guards' watch is down, if it is.
    async fn run(&mut self, unwatched: Option<Failure>) {
        let (guard, namespace) = (self.guard, self.namespace.clone());
        let mut snapshot = guard.cached(&namespace);
        self.memory.unseen_since = None;
        let is_loading = unwatched.as_ref().is_some_and(|gap| gap.reason == Reason::Loading) || snapshot.is_loading();
        if is_loading && self.memory.is_patient() {
            return self.again_within(SETTLE_DELAY);
        }
        self.memory.note_guards(&snapshot);
        let mut plan = self.memory.plan(&mut snapshot);
        if self.poll(&plan, unwatched.is_some()).await {
            snapshot = guard.cached(&namespace);
            self.memory.note_guards(&snapshot);
            plan = self.memory.plan(&mut snapshot);
        }

        let mut releases = std::mem::take(&mut self.memory.releases);
        releases.follow(&plan);
        let (live, failure) =
            guard.release(&namespace, &plan, &mut releases, |live| self.memory.awaits_heir(live)).await;
        self.failed(failure);
        if let Some(Snapshot { terminating, presence, .. }) = live
            && (terminating != self.memory.terminating || !presence.is_empty())
        {
            self.memory.terminating = terminating;
            self.memory.presence.extend(presence);
            plan = self.memory.plan(&mut snapshot);
            releases.follow(&plan);
            self.again_within(TICK);
        }
        self.again_within(releases.next_due());
        self.again_within(plan.counts_down.then_some(TICK));
        let unreleased = releases.correct(&mut plan);
        self.memory.releases = releases;

        let is_placing = self.correct_placements(&mut plan);
        // A status tells what is so, and therefore waits a little for the writes that are under way.
        if is_placing || !unreleased.is_empty() {
            self.again_within(SETTLE_DELAY);
            if self.memory.is_patient() {
                return;
            }
        }
        self.memory.waiting_since.take_if(|_| !is_loading);
        unreleased.iter().for_each(|name| plan.withhold(name, "its release is being written"));
        self.report(&snapshot, plan, unwatched).await;
    }

    /// Takes back the holds that failed or are overdue. Returns whether others are yet to be written.
    fn correct_placements(&mut self, plan: &mut Plan) -> bool {
        let (unplaced, before) = (self.guard.unplaced(&self.namespace), &self.memory.placing);
        let lacking = plan.secrets.iter().filter(|(_, planned)| planned.adds).map(|(name, _)| name);
        self.memory.placing =
            lacking.map(|name| (name.clone(), *before.get(name).unwrap_or(&Instant::now()))).collect();
        let overdue = Failure::new(Reason::Placing, "some holds are still being written");
        let mut is_placing = false;
        for (name, since) in &self.memory.placing {
            match unplaced.get(name).or((since.elapsed() >= PATIENCE).then_some(&overdue)) {
                Some(failure) => plan.unplace(name, failure),
                None => is_placing = true,
            }
        }
        is_placing
    }

    /// Looks up what the plan depends on and no watch shows, if that is due. Returns whether it did.
    async fn poll(&mut self, plan: &Plan, lists_guards: bool) -> bool {
        let (client, namespace) = (self.guard.manager.client(), self.namespace.clone());
        self.memory.presence.retain(|inquiry, _| plan.inquiries.contains(inquiry));
        let lists_guards = lists_guards && self.guard.index.is_in_use(&namespace);
        let asks_after_namespace = plan.asks_after_namespace || self.memory.terminating;
        if plan.inquiries.is_empty() && !asks_after_namespace && !lists_guards {
            self.memory.poll = Retry::default();
            return false;
        }
        let is_due = self.memory.poll.is_due() || self.memory.presence.len() < plan.inquiries.len();
        if is_due {
            if lists_guards {
                let listed = live::guards(&client, &namespace).await;
                self.failed(listed.as_ref().err().map(|error| Failure::reading("credentialguards", error)));
                lock(&self.guard.listed).extend(listed.map(|guards| (namespace.clone(), guards)));
            }
            if asks_after_namespace {
                match live::is_terminating(&client, &namespace).await {
                    Ok(terminating) => self.memory.terminating = terminating,
                    Err(error) => self.failed(Some(Failure::reading("the namespace", &error))),
                }
            }
            self.memory.presence = presence::look_up(&client, &namespace, &plan.inquiries).await;
            let unanswered = self.memory.presence.values().filter_map(|roster| roster.as_ref().err());
            let longest = unanswered.chain(&self.failure).max_by_key(|failure| failure.retry_after);
            self.memory.poll.put_off_after(POLL, longest);
        }
        self.again_within(self.memory.poll.left());
        is_due
    }

    async fn report(&mut self, snapshot: &Snapshot, mut plan: Plan, unwatched: Option<Failure>) {
        let Guard { manager, metrics, .. } = self.guard;
        let next = self.memory.expiries.refresh(&manager.client(), &self.namespace, &plan).await;
        self.again_within(next);
        if let Some(failure) = &self.memory.expiries.failure {
            plan.reports.values_mut().for_each(|report| report.failures.push(failure.clone()));
        }
        let first_expiry = self.memory.expiries.first(&snapshot.guards);
        match unwatched {
            None => metrics.observe_namespace(&self.namespace, &plan, first_expiry),
            Some(gap) => {
                metrics.observe_unseen(&self.namespace, first_expiry);
                plan.reports.values_mut().for_each(|report| report.failures.push(gap.clone()));
                // No change of a watch triggers a namespace that is not in use.
                self.again_within(PATIENCE);
            }
        }
        self.announce(snapshot, &plan).await;
        self.memory.statuses.retain(|name, _| plan.reports.contains_key(name));
        for guard in &snapshot.guards {
            if let Some(status) = status::status(guard, &plan, &self.memory.expiries, clock::now()) {
                self.store(guard, status).await;
            }
        }
    }

    /// A failure that no guard's status tells of becomes an Event on its Secret.
    async fn announce(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let announced = &mut self.memory.announced;
        announced.retain(|name, reason| plan.unreported.get(name).is_some_and(|failure| failure.reason == *reason));
        for (name, Failure { reason, message, .. }) in &plan.unreported {
            if announced.len() < MOST_ANNOUNCED && announced.insert(name.clone(), *reason).is_none() {
                let metadata = snapshot.secret(name).map(|secret| secret.precondition()).unwrap_or_default();
                let secret = Secret { metadata, ..Secret::default() }.object_ref(&());
                let regarding = ObjectReference { namespace: Some(self.namespace.to_string()), ..secret };
                announce::event(self.guard.manager, regarding, EventType::Warning, &format!("{reason:?}"), message)
                    .await;
            }
        }
    }

    /// Without its Secrets nothing is known of a namespace, so nothing is placed, released or counted there.
    async fn report_unseen(&mut self, gap: &Failure) {
        let is_patient = self.memory.unseen_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        self.again_within(if is_patient { TICK } else { PATIENCE });
        let guards = self.guard.cached(&self.namespace).guards;
        if !is_patient || gap.reason != Reason::Loading {
            self.memory.expiries.is_partial = true;
            self.guard.metrics.observe_unseen(&self.namespace, self.memory.expiries.first(&guards));
        }
        if !is_patient {
            for guard in &guards {
                self.store(guard, status::unseen(guard, gap, clock::now())).await;
            }
        }
    }

    /// A status that cannot be stored delays no other, and is put off until its guard changes.
    async fn store(&mut self, guard: &CredentialGuard, status: CredentialGuardStatus) {
        let (manager, name, version) = (self.guard.manager, guard.name_any(), guard.resource_version());
        let earlier = self.memory.statuses.remove(&name).filter(|(tried, _)| *tried == version);
        let mut retry = earlier.map(|(_, retry)| retry).unwrap_or_default();
        if retry.is_due() {
            let before = guard.status.as_ref().map(|status| &*status.conditions).unwrap_or_default();
            let after = status.conditions.clone();
            let api = Api::<CredentialGuard>::namespaced(manager.client(), &self.namespace);
            let mut unstored = None;
            match store_status(&api, guard, status, NAME).await {
                Ok(None) => return,
                // Until the cache shows the new version, another write could only conflict.
                Ok(Some(_)) => announce::changes(manager, guard.object_ref(&()), before, &after).await,
                Err(error) => {
                    match Setback::of(&format!("cannot store the status of CredentialGuard {name}"), &error) {
                        Setback::Lost => {}
                        Setback::Failed(failure) | Setback::Refused(failure) => unstored = Some(failure),
                    }
                }
            }
            retry.put_off_after(STATUS_FAILED, unstored.as_ref());
            self.failed(unstored);
        }
        self.again_within(retry.left());
        self.memory.statuses.insert(name, (version, retry));
    }
}
