//! The watches that end a pause early. They only trigger: a turn reads everything live.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use handover_runtime::{cache::Update, clock, process::Manager};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::watcher::{Config, Event},
};
use tokio::time::{Instant, sleep_until};

use super::{
    evidence::Member,
    members::{FRESH_FOR, is_fresh},
    roll::{IDENTITY_LABEL, IDENTITY_NAMESPACE},
};
use crate::{
    api::{EtcdEncryption, KeyringReport, ReportSpec},
    key::Key,
};

const TICK: Duration = Duration::from_secs(1);
/// An apiserver renews its Lease every 10 s, so a longer gap is likely a restart.
const RENEWAL_GAP: SignedDuration = SignedDuration::from_secs(15);

type Updates<K> = BoxStream<'static, Update<K>>;

pub(super) struct Triggers {
    manager: Manager,
    resources: Updates<DeserializeGuard<EtcdEncryption>>,
    reports: Updates<DeserializeGuard<KeyringReport>>,
    leases: Updates<Lease>,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    version: Option<String>,
    /// `None` is a report that cannot be read.
    reports: BTreeMap<String, Option<ReportSpec>>,
    renewals: BTreeMap<String, Timestamp>,
    restarts: u64,
    /// When each one's last heartbeat arrived.
    heartbeats: BTreeMap<Member, Instant>,
}

/// What matters of the members. A heartbeat changes none of it.
#[derive(PartialEq)]
struct Gist {
    reports: Vec<(String, Option<(bool, ReportSpec)>)>,
    live_leases: Vec<String>,
    restarts: u64,
}

impl Triggers {
    pub(super) fn start(manager: &Manager) -> Self {
        let (all, identities) = (Config::default(), Config::default().labels(IDENTITY_LABEL));
        Self {
            manager: manager.clone(),
            resources: manager.watch_cluster(&(), &all).optional().updates,
            reports: manager.watch_cluster(&(), &all).optional().updates,
            leases: manager.watch_namespace(&(), IDENTITY_NAMESPACE, &identities).optional().updates,
            seen: Seen::default(),
        }
    }

    /// Waits for `pause`, or for a change, and returns whether there was one. The turn before has `led` or not, and has
    /// left the resource at `version`. Only a use of the `claimed` keys is news.
    pub(super) async fn wait(&mut self, pause: Duration, led: bool, version: Option<&str>, claimed: &[Key]) -> bool {
        let (end, former_version) = (Instant::now() + pause, self.seen.version.clone());
        let before = self.seen.gist(claimed);
        loop {
            self.follow(end.min(Instant::now() + TICK)).await;
            let edited = self.seen.version != former_version && self.seen.version.as_deref() != version;
            let leads = self.manager.is_leader();
            let changed = leads != led || (leads && (edited || self.seen.gist(claimed) != before));
            if changed || Instant::now() >= end {
                return changed;
            }
        }
    }

    /// Whose heartbeats are arriving.
    pub(super) fn heard(&self) -> BTreeSet<Member> {
        self.seen.heard()
    }

    /// Takes in what the watches show `until` then.
    pub(super) async fn follow(&mut self, until: Instant) {
        loop {
            tokio::select! {
                biased;
                Some(update) = self.resources.next() => {
                    if let Some((_, resource)) = change(update) {
                        self.seen.version = resource.and_then(|resource| resource.resource_version());
                    }
                }
                Some(update) = self.reports.next() => self.seen.take_report(update),
                Some(update) = self.leases.next() => self.seen.take_lease(update),
                () = sleep_until(until) => return,
            }
        }
    }
}

/// An object's name, and the object unless it is gone. A deletion that a relist hides is found by the next turn.
fn change<K: Resource>(update: Update<K>) -> Option<(String, Option<K>)> {
    match update.event {
        Event::Apply(object) | Event::InitApply(object) => Some((object.name_any(), Some(object))),
        Event::Delete(object) => Some((object.name_any(), None)),
        Event::Init | Event::InitDone => None,
    }
}

impl Seen {
    fn take_report(&mut self, update: Update<DeserializeGuard<KeyringReport>>) {
        let is_live = matches!(update.event, Event::Apply(_));
        match change(update) {
            Some((name, Some(report))) => {
                let report = report.0.ok().map(|report| report.spec);
                let stamp = report.as_ref().map(|report| report.reported_at);
                let before = self.reports.insert(name.clone(), report).flatten();
                if is_live && before.is_some_and(|before| Some(before.reported_at) != stamp) {
                    self.hear(Member::Agent(name));
                }
            }
            Some((name, None)) => _ = self.reports.remove(&name),
            None => {}
        }
    }

    fn take_lease(&mut self, update: Update<Lease>) {
        let is_live = matches!(update.event, Event::Apply(_));
        let Some((name, lease)) = change(update) else { return };
        let before = self.renewals.remove(&name);
        if let Some(renewed) = lease.and_then(|lease| lease.spec?.renew_time) {
            self.restarts += u64::from(before.is_some_and(|before| renewed.0.duration_since(before) > RENEWAL_GAP));
            if is_live && before.is_some_and(|before| before != renewed.0) {
                self.hear(Member::ApiServer(name.clone()));
            }
            self.renewals.insert(name, renewed.0);
        }
    }

    fn hear(&mut self, member: Member) {
        self.heartbeats.retain(|_, at| at.elapsed() < FRESH_FOR.unsigned_abs());
        self.heartbeats.insert(member, Instant::now());
    }

    fn heard(&self) -> BTreeSet<Member> {
        let recent = self.heartbeats.iter().filter(|(_, at)| at.elapsed() < FRESH_FOR.unsigned_abs());
        recent.map(|(member, _)| member.clone()).collect()
    }

    fn gist(&self, claimed: &[Key]) -> Gist {
        let (now, heard) = (clock::now(), self.heard());
        let of_report = |name: &str, report: &ReportSpec| {
            let mut gist = ReportSpec { reported_at: Timestamp::UNIX_EPOCH, node_time: None, ..report.clone() };
            gist.outside_uses.clear();
            if let Some(plugin) = &mut gist.plugin {
                plugin.uses.iter_mut().for_each(|uses| uses.retain(|latest| claimed.contains(&latest.key)));
                // The vault's wording may differ each time.
                plugin.trials.iter_mut().flat_map(|trial| &mut trial.failure).for_each(|no| no.message.clear());
                plugin.newest_problem.iter_mut().for_each(String::clear);
            }
            (is_fresh(&Member::Agent(name.to_owned()), report.reported_at, &heard, now), gist)
        };
        let live =
            self.renewals.iter().filter(|(name, at)| is_fresh(&Member::ApiServer((*name).clone()), **at, &heard, now));
        Gist {
            reports: self
                .reports
                .iter()
                .map(|(name, report)| (name.clone(), report.as_ref().map(|it| of_report(name, it))))
                .collect(),
            live_leases: live.map(|(name, _)| name.clone()).collect(),
            restarts: self.restarts,
        }
    }
}
