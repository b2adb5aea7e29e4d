//! The watches on the resource, the reports and the Leases. They only trigger a reconcile, which reads everything live.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use futures::StreamExt;
use handover_runtime::{cache::Update, clock, lock, process::Manager};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::watcher::{Config, Event},
};
use tokio::time::Instant;

use crate::{
    api::{EtcdEncryption, KeyringReport, ReportSpec},
    heartbeat::{FRESH_FOR, Member, is_fresh},
    key::Key,
};

pub(super) const IDENTITY_NAMESPACE: &str = "kube-system";
pub(super) const IDENTITY_LABEL: &str = "apiserver.kubernetes.io/identity=kube-apiserver";
/// An apiserver renews its Lease every 10 s, so a longer gap is likely a restart.
const RENEWAL_GAP: SignedDuration = SignedDuration::from_secs(15);

/// What the watches have shown.
#[derive(Default)]
pub(crate) struct Cache {
    /// Each resource's version, by its name.
    versions: BTreeMap<String, String>,
    /// `None` is a report that cannot be read.
    reports: BTreeMap<String, Option<ReportSpec>>,
    renewals: BTreeMap<String, Timestamp>,
    restarts: u64,
    /// When each member's last heartbeat arrived.
    heartbeats: BTreeMap<Member, Instant>,
}

/// The cache at one moment, without what changes on every heartbeat.
pub(crate) struct Digest {
    version: Option<String>,
    /// Each report, and whether it is fresh.
    reports: Vec<(String, Option<(bool, ReportSpec)>)>,
    live_leases: Vec<String>,
    restarts: u64,
}

impl Digest {
    /// Whether anything has happened since `before` that calls for a reconcile. The last one left the resource at
    /// `own_version`. A plugin's use of a key counts only if that is among the `watched_keys`.
    pub(crate) fn differs_from(&self, before: &Self, own_version: Option<&str>, watched_keys: &[Key]) -> bool {
        let reports = |digest: &Self| {
            let mut reports = digest.reports.clone();
            let plugins = reports.iter_mut().filter_map(|(_, report)| report.as_mut()?.1.plugin.as_mut());
            for uses in plugins.flat_map(|plugin| &mut plugin.uses) {
                uses.retain(|latest| watched_keys.contains(&latest.key));
            }
            reports
        };
        let is_edited = self.version != before.version && self.version.as_deref() != own_version;
        is_edited
            || (&self.live_leases, self.restarts) != (&before.live_leases, before.restarts)
            // This runs every second, so the reports are copied only if they differ at all.
            || (self.reports != before.reports && reports(self) != reports(before))
    }
}

/// Keeps `cache` current for as long as it is awaited.
pub(crate) async fn follow(manager: &Manager, cache: &Mutex<Cache>) {
    let (all, identities) = (Config::default(), Config::default().labels(IDENTITY_LABEL));
    let mut resources = manager.watch_cluster(&(), &all).optional().updates;
    let mut reports = manager.watch_cluster(&(), &all).optional().updates;
    let mut leases = manager.watch_namespace(&(), IDENTITY_NAMESPACE, &identities).optional().updates;
    loop {
        tokio::select! {
            Some(update) = resources.next() => lock(cache).take_resource(update),
            Some(update) = reports.next() => lock(cache).take_report(update),
            Some(update) = leases.next() => lock(cache).take_lease(update),
            else => return,
        }
    }
}

/// An object's name, and the object unless it is gone. A deletion that a relist hides is found by the next reconcile.
fn change<K: Resource>(update: Update<K>) -> Option<(String, Option<K>)> {
    match update.event {
        Event::Apply(object) | Event::InitApply(object) => Some((object.name_any(), Some(object))),
        Event::Delete(object) => Some((object.name_any(), None)),
        Event::Init | Event::InitDone => None,
    }
}

impl Cache {
    fn take_resource(&mut self, update: Update<DeserializeGuard<EtcdEncryption>>) {
        let Some((name, resource)) = change(update) else { return };
        match resource.and_then(|resource| resource.resource_version()) {
            Some(version) => self.versions.insert(name, version),
            None => self.versions.remove(&name),
        };
    }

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

    /// Whose heartbeats are arriving.
    pub(crate) fn heard(&self) -> BTreeSet<Member> {
        let recent = self.heartbeats.iter().filter(|(_, at)| at.elapsed() < FRESH_FOR.unsigned_abs());
        recent.map(|(member, _)| member.clone()).collect()
    }

    pub(crate) fn digest(&self, resource: &str) -> Digest {
        let (now, heard) = (clock::now(), self.heard());
        let of_report = |name: &str, report: &ReportSpec| {
            let mut stable = ReportSpec { reported_at: Timestamp::UNIX_EPOCH, node_time: None, ..report.clone() };
            stable.outside_uses.clear();
            if let Some(plugin) = &mut stable.plugin {
                // The key store's wording may differ each time.
                plugin
                    .trials
                    .iter_mut()
                    .flat_map(|check| &mut check.failure)
                    .for_each(|failure| failure.message.clear());
                plugin.newest_problem.iter_mut().for_each(String::clear);
            }
            (is_fresh(&Member::Agent(name.to_owned()), report.reported_at, &heard, now), stable)
        };
        let live =
            self.renewals.iter().filter(|(name, at)| is_fresh(&Member::ApiServer((*name).clone()), **at, &heard, now));
        Digest {
            version: self.versions.get(resource).cloned(),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        key::example,
        report::{KeyUse, PluginReport},
    };

    fn digest(version: &str, used: &[&str]) -> Digest {
        let at = Timestamp::UNIX_EPOCH;
        let uses = used.iter().map(|key| KeyUse { key: example(key), count: 1, last_used_at: at, failed: false });
        let plugin = Some(PluginReport { uses: Some(uses.collect()), ..PluginReport::default() });
        let reports = vec![("a".to_owned(), Some((true, ReportSpec { plugin, ..ReportSpec::default() })))];
        Digest { version: Some(version.to_owned()), reports, live_leases: Vec::new(), restarts: 0 }
    }

    #[test]
    fn an_edit_or_a_use_of_a_watched_key_calls_for_a_reconcile_and_our_own_write_does_not() {
        for (case, now, expected) in [
            ("nothing", digest("1", &[]), false),
            ("our own write", digest("2", &[]), false),
            ("an edit", digest("3", &[]), true),
            ("a deletion", Digest { version: None, ..digest("1", &[]) }, true),
            ("a restart", Digest { restarts: 1, ..digest("1", &[]) }, true),
            ("a use of a watched key", digest("1", &["retired"]), true),
            ("a use of another", digest("1", &["needed"]), false),
        ] {
            assert_eq!(now.differs_from(&digest("1", &[]), Some("2"), &[example("retired")]), expected, "{case}");
        }
    }
}
