//! Decides which keyring the nodes should have, what is proven of the data, and when a key is safe to disable.
//!
//! # When a key is safe to disable
//!
//! Only when it is `Retired`, which `retirement` alone says, anew in every reconcile. All of this must be true:
//!
//! 1. It is not the write key, nor about to be.
//! 2. All live data is verified, right now, to be under the write key: `Planner::verify_data` gets to its end. It does
//!    not while the resource is suspended, a node is missing or behind, or the plugins' flags disagree.
//! 3. No plugin has been asked to decrypt with it since the last reconcile.
//! 4. It has been unused for `spec.backupRetention`, so that no backup needs it. Any use starts that time again, as do
//!    a restored status, a keyring on a node that the status does not know, and an undeclared resource.
//! 5. It has no [`Blocker`].
//!
//! Whatever cannot be read counts against the key. A stopped controller cannot take `Retired` back: check
//! `status.keysCheckedAt`, or run `kms-hsm keyring`, which distrusts a status older than 15 minutes. Disable the key's
//! version, which can be undone, and do not delete the key.
//!
//! # How the data comes to be verified
//!
//! 1. **Stage.** Every plugin wraps and unwraps with the new key, then gets a keyring that reads with it.
//! 2. **Promote.** Once all of them serve that keyring, the key becomes the write key. A canary write through each
//!    apiserver must show up under it in that apiserver's own metrics.
//! 3. **Rewrite.** Every object is patched with `{}`.
//! 4. **Verify.** Passes repeat until one, begun after earlier writes have landed, gets through every object while no
//!    apiserver restarts, joins, or counts a single read or write under another key. Any of those voids it later too.
//!
//! A change of encoding takes steps 2 to 4 twice; `conversion` says why.

mod configuration;
mod conversion;
mod keyrings;
pub(super) mod members;
mod proof;
mod summary;
mod target;
#[cfg(test)]
mod tests;
mod uses;
pub mod warnings;

use std::time::Duration;

use handover_common::conditions::Because;
use jiff::{SignedDuration, Timestamp};

pub use self::uses::new_uses;
use self::{members::Members, target::Wanted, warnings::Expiry};
use super::{
    reason::{Finding, Reason, list},
    snapshot::{OtherLease, Snapshot},
};
use crate::{
    api::{EncryptionStatus, KeyState, KeyStatus, OutsideUse, Progress, Proof, Rotation},
    apiserver::{Scrape, metric_hash},
    key::Key,
    keyring::Keyring,
    report::PluginReport,
};

const DELETE_REPORTS_AFTER: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A decision.
#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    /// The keyring, the proof and each key's state. `status::describe` adds the parts that only people read.
    pub status: EncryptionStatus,
    /// What keeps keys from being retired, apart from time.
    pub blockers: Vec<(Key, Blocker)>,
    /// Whether all live data is under the wanted key, or why not.
    pub up_to_date: Finding,
    /// The same, unless a key that is needed does not work.
    pub ready: Finding,
    /// When the write key expires.
    pub expiry: Expiry,
    /// The nodes whose reports are to be deleted.
    pub expired_reports: Vec<String>,
    /// What to do.
    pub step: Step,
    /// When this was decided.
    pub now: Timestamp,
}

/// What the controller should do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Nothing.
    Wait,
    /// Read every apiserver's metrics, and plan again with them.
    Scrape {
        /// Whether to write through each apiserver as well.
        canary: bool,
    },
    /// Go on with the pass in `status.progress`.
    Rewrite,
    /// Patch the objects that were refused again.
    Retry,
}

/// Why a key is not retired, however long it has been unused.
#[derive(Debug, Clone, PartialEq)]
pub enum Blocker {
    /// Another client of a plugin has used it, and `spec.outsideDataRewrittenAt` is not later.
    OutsideUse(OutsideUse),
    /// An apiserver is not proven to run with an EncryptionConfiguration that has only `spec.resources` under KMS.
    ConfigurationUnproven(String),
    /// The plugins on these nodes do not count uses, so one would go unseen.
    UsesNotCounted(Vec<String>),
    /// The plugins on these nodes would write with it if they lost their keyring.
    Fallback(Vec<String>),
    /// This field of the spec names it.
    NamedBySpec(String),
}

/// Whether to leave the resource to another release. Each has a Lease of its own, so the status names the Lease of the
/// one that serves it, and the others stand by until that is gone or has lapsed.
///
/// This is asked before [`plan`], so that a release that stands by reads nothing more.
pub(super) fn stands_by(other: Option<OtherLease>) -> bool {
    other.is_some_and(|lease| lease.unchanged_for < lease.duration)
}

/// Decides. It does no I/O, and claims nothing that `snapshot` does not prove.
pub fn plan(snapshot: &Snapshot, now: Timestamp) -> Plan {
    let (wanted, members) = (Wanted::parse(&snapshot.spec, now), &Members::of(&snapshot.membership, now));
    let mut planner = Planner::new(snapshot, members, now);
    let unverified = wanted.as_ref().map_err(Finding::clone).and_then(|wanted| planner.verify_data(wanted)).err();
    let (keys, blockers) = planner.key_states(wanted.as_ref().ok(), unverified.is_none());

    let Planner { mut status, step, target, objection, all_can_read, .. } = planner;
    (status.keys, status.phase) = (keys, summary::phase(&status, target.as_ref(), all_can_read));
    // An objection comes first, since no wait ends it.
    let up_to_date = objection.or(unverified).unwrap_or_else(|| summary::verified(&status, target.as_ref()));
    let ready = warnings::broken_key(&status, members)
        .or_else(|| warnings::unrefuted_warning(snapshot, members, &up_to_date))
        .unwrap_or_else(|| up_to_date.clone());
    let expiry = warnings::expiry(&status, wanted.as_ref().ok(), members, now);
    let reports = snapshot.membership.reports.iter();
    let expired = reports.filter(|(_, report)| now.duration_since(report.reported_at) > DELETE_REPORTS_AFTER);
    let expired_reports = expired.map(|(node, _)| node.clone()).collect();
    Plan { status, blockers, up_to_date, ready, expiry, expired_reports, step, now }
}

/// All that bears on a key that does not write.
#[derive(Debug)]
struct Evidence {
    /// Whether every object of `spec.resources` is proven, as of now, to be under the write key.
    verified: bool,
    /// Whether a plugin has been asked for it since the last reconcile.
    just_used: bool,
    /// Since when it has been known to be unused.
    unused_since: Option<Timestamp>,
    /// Absent if the spec makes no sense.
    retention: Option<Duration>,
    blockers: Vec<Blocker>,
}

/// The key's state, since when it is unused, and when its retention ends.
fn retirement(key: &Evidence, now: Timestamp) -> (KeyState, Option<Timestamp>, Option<Timestamp>) {
    let needed = key.just_used || key.blockers.iter().any(|blocker| matches!(blocker, Blocker::OutsideUse(_)));
    let unused_since = key.unused_since.or((key.verified && !needed).then_some(now));
    let retires_at = unused_since.zip(key.retention).and_then(|(since, kept)| since.checked_add(kept).ok());
    let state = if needed || unused_since.is_none() {
        KeyState::ReadOnly
    } else if !key.verified {
        KeyState::Unverified
    } else if key.blockers.is_empty() && retires_at.is_some_and(|end| end <= now) {
        KeyState::Retired
    } else {
        KeyState::Unused
    };
    (state, unused_since, retires_at)
}

struct Planner<'a> {
    snapshot: &'a Snapshot,
    members: &'a Members<'a>,
    now: Timestamp,
    status: EncryptionStatus,
    step: Step,
    /// The key that is to become the write key.
    target: Option<Key>,
    /// Why the spec's key is not followed. The data is verified under the write key all the same.
    objection: Option<Finding>,
    /// Whether every apiserver was seen to have the provider, and every plugin to work.
    all_can_read: bool,
    /// Why `spec.resources` is not proven to be all that the apiservers encrypt.
    configuration_gap: Option<String>,
    /// A failure to decrypt that this scrape has shown.
    failure: Option<Finding>,
}

impl<'a> Planner<'a> {
    fn new(snapshot: &'a Snapshot, members: &'a Members<'a>, now: Timestamp) -> Self {
        let (status, step) = (own_status(snapshot), Step::Wait);
        let (target, objection, all_can_read, configuration_gap, failure) = Default::default();
        Self { snapshot, members, now, status, step, target, objection, all_can_read, configuration_gap, failure }
    }

    /// The status of every key, and the blockers of those that do not write.
    fn key_states(&self, wanted: Option<&Wanted>, verified: bool) -> (Vec<KeyStatus>, Vec<(Key, Blocker)>) {
        let (mut keys, mut blockers) = (Vec::new(), Vec::new());
        let Some(keyring) = &self.status.keyring else { return (keys, blockers) };
        for key in keyring.keys().chain(self.target.iter().filter(|target| !keyring.contains(target))) {
            let [stored, known] =
                [&self.snapshot.status, &self.status].map(|it| it.keys.iter().find(|it| it.url == *key));
            let outside_use = known.and_then(|known| known.outside_use.clone());
            let (state, unused_since, retires_at) = if *key == keyring.write {
                (KeyState::Active, None, None)
            } else if self.target.as_ref() == Some(key) {
                (if keyring.contains(key) { KeyState::Staged } else { KeyState::Pending }, None, None)
            } else {
                let evidence = Evidence {
                    verified,
                    just_used: stored.is_some_and(|it| !new_uses(it, &self.snapshot.membership.reports).is_empty()),
                    unused_since: known.and_then(|known| known.unused_since),
                    retention: wanted.map(|wanted| wanted.retention),
                    blockers: self.blockers(key, outside_use.as_ref(), wanted),
                };
                blockers.extend(evidence.blockers.iter().map(|blocker| (key.clone(), blocker.clone())));
                retirement(&evidence, self.now)
            };
            keys.push(KeyStatus {
                url: key.clone(),
                fingerprint: key.fingerprint(),
                state,
                unused_since,
                retires_at,
                once_retired: state == KeyState::Retired || known.is_some_and(|known| known.once_retired),
                held_by: None,
                expires_at: warnings::expiry_date(key, self.members).unwrap_or_else(|| known?.expires_at),
                last_uses: known.map(|known| known.last_uses.clone()).unwrap_or_default(),
                outside_use,
            });
        }
        (keys, blockers)
    }

    fn blockers(&self, key: &Key, outside_use: Option<&OutsideUse>, wanted: Option<&Wanted>) -> Vec<Blocker> {
        let nodes_where = |concerned: &dyn Fn(&PluginReport) -> bool| {
            let nodes = self.members.plugins().filter(|(_, plugin)| concerned(plugin));
            Some(Vec::from_iter(nodes.map(|(node, _)| node.to_owned()))).filter(|nodes| !nodes.is_empty())
        };
        let blockers = [
            outside_use.cloned().map(Blocker::OutsideUse),
            self.configuration_gap.clone().map(Blocker::ConfigurationUnproven),
            nodes_where(&|plugin| plugin.uses.is_none()).map(Blocker::UsesNotCounted),
            nodes_where(&|plugin| plugin.fallback.as_ref() == Some(key)).map(Blocker::Fallback),
            wanted.and_then(|wanted| wanted.field_naming(key)).map(Blocker::NamedBySpec),
        ];
        blockers.into_iter().flatten().collect()
    }

    /// Takes the steps in order, and stops at the first that is not done. `Ok` means that all live data is verified.
    fn verify_data(&mut self, wanted: &Wanted) -> Result<(), Finding> {
        let (Snapshot { spec, membership, api_servers, .. }, members) = (self.snapshot, self.members);
        if let Some(why) = &membership.gap {
            let coming = |key: &&KeyStatus| matches!(key.state, KeyState::Pending | KeyState::Staged);
            self.target = self.status.keys.iter().find(coming).map(|key| key.url.clone());
            return Err(if membership.throttled { Reason::Throttled } else { Reason::EvidenceUnavailable }.because(why));
        }
        self.track_resources(wanted);
        let keyring = keyrings::merge_nodes(&mut self.status, self.snapshot, wanted, members, self.now)?;
        self.void_outdated_proof(wanted, &keyring);
        (self.target, self.objection) = target::choose(&mut self.status, wanted, &keyring, members);
        conversion::record(&mut self.status.conversion, &keyring, members);
        self.status.conversion.last_strays.retain(|node, _| membership.reports.contains_key(node));
        if spec.suspend {
            return Err(Reason::Suspended.because("spec.suspend is set"));
        }
        members.all_present(*api_servers)?;
        let encoding = conversion::wanted(wanted.encoding, &keyring, members)?;
        members.all_serve(&keyring)?;

        if let Some(interim) = conversion::begin(encoding, &self.status.conversion, &keyring) {
            // A new key id stops the writes unless the key works. If it does not, a rotation goes first.
            match members.all_use(&keyring.write) {
                Ok(()) => return Err(conversion::switch_to(&mut self.status, &interim)),
                Err(finding) if self.target.is_none() => return Err(finding),
                Err(_) => {}
            }
        }
        if let Some(target) = self.target.clone() {
            members.all_use(&target)?;
            self.take_scrape(wanted, &keyring, false)?;
            // A key that is staged becomes the write key now.
            self.target.take_if(|target| keyring.contains(target));
            return Err(keyrings::stage_or_promote(&mut self.status, keyring, &target, self.now));
        }
        if self.status.progress.as_ref().is_some_and(|progress| !progress.pending.is_empty()) {
            return Err(self.rewrite(wanted));
        }
        let scrape = self.take_scrape(wanted, &keyring, self.status.proof.is_none())?;
        self.prove_promotion(wanted, &keyring, scrape)?;
        self.verify(wanted, &keyring)?;
        if keyring.interim {
            members.all_use(&keyring.write)?;
            let plain = Keyring { epoch: keyring.epoch.saturating_add(1), interim: false, ..keyring };
            return Err(conversion::switch_to(&mut self.status, &plain));
        }
        members.flags_agree(&keyring, self.target.as_ref())
    }

    /// A resource that leaves the spec is still encrypted, and a restarted apiserver's metrics may not show that.
    fn track_resources(&mut self, wanted: &Wanted) {
        let EncryptionStatus { proof, undeclared_resources, unchecked_resources, .. } = &mut self.status;
        undeclared_resources.extend(proof.iter().flat_map(|proof| &proof.resources).cloned());
        for lacking in [undeclared_resources, unchecked_resources] {
            lacking.retain(|resource| !wanted.resources.contains(resource));
        }
    }

    fn verify_again(&mut self) {
        // A pass with refusals verifies nothing anyway, and its list is needed.
        self.status.progress.take_if(|progress| progress.refusals.is_empty());
        self.status.proof.iter_mut().for_each(|proof| proof.verified_at = None);
    }

    /// Voids the proof if the spec, the reports or the Leases show that it no longer covers the cluster.
    fn void_outdated_proof(&mut self, wanted: &Wanted, keyring: &Keyring) {
        let Members { reports, leases, .. } = self.members;
        let writers: Vec<&Key> = reports.iter().filter_map(|(_, report)| Some(&report.served()?.write)).collect();
        // A node that still writes with an old key restarts that key's retention here: no scrape may ever show it.
        self.status.restart_retention(|key| writers.contains(&key));
        let Some(proof) = &self.status.proof else { return };
        let is_current = proof.provider_name == wanted.provider
            && proof.resources == wanted.resources
            && reports.iter().all(|(name, _)| proof.nodes.iter().any(|known| known == name))
            && writers.iter().all(|key| **key == keyring.write)
            && leases.iter().all(|lease| self.status.api_servers.iter().any(|known| known.lease == lease.name));
        if !is_current {
            self.status.void_proof();
        }
    }

    /// Asks for a scrape, or takes in the snapshot's. What a part of it disproves counts even if the rest is missing.
    fn take_scrape(&mut self, wanted: &Wanted, keyring: &Keyring, canary: bool) -> Result<&'a Scrape, Finding> {
        let Some(scrape) = &self.snapshot.scrape else {
            self.step = Step::Scrape { canary };
            return Err(Reason::WaitingForApiServers.because("reading the apiservers' metrics"));
        };
        let (leases, goal) = (&self.members.leases, wanted.goal(keyring));
        let seen = proof::identify(leases, scrape);
        let changes = goal.compare(&mut self.status.api_servers, &seen);
        if changes.voids_promotion {
            self.status.void_proof();
        }
        changes.old_uses.iter().for_each(|label| self.note_old_use(label));
        // A failed decryption names no key, and is common while a node boots, so it restarts no key's retention.
        self.failure = changes.failure;
        if !changes.old_uses.is_empty() || self.failure.is_some() {
            self.verify_again();
        }
        let undeclared = proof::under_kms(scrape).filter(|resource| !wanted.resources.contains(resource));
        self.status.undeclared_resources.extend(undeclared.cloned());
        self.configuration_gap =
            configuration::gap(&seen, &self.members.reports, &wanted.resources, &mut self.status.unchecked_resources);

        proof::all_scraped(leases, scrape, &wanted.provider)?;
        let known = self.status.api_servers.len();
        self.status.api_servers.retain(|baseline| leases.iter().any(|lease| lease.name == baseline.lease));
        if self.status.api_servers.len() != known {
            // An apiserver has left, and took the record of its last writes with it.
            self.status.void_proof();
        }
        let rewritten_at = wanted.outside_data_rewritten_at;
        if uses::record(&mut self.status, &self.snapshot.membership, self.members, scrape, rewritten_at) {
            self.verify_again();
        }
        Ok(scrape)
    }

    /// A key that was just used may be in today's backup. A use that names no known key could be of any.
    fn note_old_use(&mut self, label: &str) {
        let named = |key: &Key| key.every_id().any(|id| metric_hash(&id) == label);
        let known = self.status.keys.iter().any(|key| named(&key.url));
        self.status.restart_retention(|key| !known || named(key));
    }

    /// Proves, by a canary, that every apiserver writes every resource with the write key.
    fn prove_promotion(&mut self, wanted: &Wanted, keyring: &Keyring, scrape: &Scrape) -> Result<(), Finding> {
        if self.status.proof.is_some() {
            return Ok(());
        }
        self.members.all_use(&keyring.write)?;
        let (seen, goal) = (proof::identify(&self.members.leases, scrape), wanted.goal(keyring));
        // All must read every resource before any is told to write it.
        seen.iter().try_for_each(|(lease, server)| goal.covered_by(lease, server))?;
        self.all_can_read = true;
        seen.iter().try_for_each(|(lease, server)| goal.written_by(lease, server))?;
        self.status.proof = Some(Proof {
            since: self.now,
            provider_name: wanted.provider.clone(),
            resources: wanted.resources.clone(),
            nodes: self.members.names().map(str::to_owned).collect(),
            passes: 0,
            verified_at: None,
        });
        Ok(())
    }

    fn rewrite(&mut self, wanted: &Wanted) -> Finding {
        self.step = Step::Rewrite;
        match self.status.progress.as_ref().and_then(|progress| progress.error.as_ref()) {
            Some(why) => Reason::ListFailed.because(why),
            None => Reason::Rewriting.because(format!("rewriting and checking {}", list(&wanted.resources))),
        }
    }

    /// Judges the pass that has ended, or begins one. The scrape has already discarded a pass that met an old key.
    fn verify(&mut self, wanted: &Wanted, keyring: &Keyring) -> Result<(), Finding> {
        let Some(proof) = &mut self.status.proof else { return Err(self.rewrite(wanted)) };
        if let Some(progress) = self.status.progress.as_ref().filter(|progress| !progress.refusals.is_empty()) {
            self.step = Step::Retry;
            return Err(summary::refused(progress));
        }
        // The declared resources get their one pass, but nothing can be verified.
        if proof.passes > 0 && !self.status.undeclared_resources.is_empty() {
            proof.verified_at = None;
            self.status.progress = None;
            self.status.restart_retention(|_| true);
            return Err(Reason::UndeclaredResource.because(format!(
                "the apiservers also encrypt {} with KMS; add that to spec.resources",
                list(&self.status.undeclared_resources)
            )));
        }
        // No pass can verify while decryptions fail. The first one still rewrites what can be read.
        if let Some(failure) = self.failure.take().filter(|_| proof.passes > 0) {
            return Err(failure);
        }
        if proof.verified_at.is_some() {
            return Ok(());
        }
        if self.status.progress.as_ref().is_some_and(|progress| progress.conclusive && progress.refused == 0) {
            proof.verified_at = Some(self.now);
            let first = Rotation { from: None, to: keyring.write.clone(), started_at: proof.since, completed_at: None };
            if !keyring.interim {
                keyrings::complete_rotation(&mut self.status, first, self.now);
                self.target = self.status.queued_key.take().or(self.target.take());
            }
            return Ok(());
        }
        let drained = proof.since.checked_add(self.snapshot.write_drain).is_ok_and(|end| end <= self.now);
        if proof.passes > 0 && !drained {
            let why = "waiting for writes with an old key to finish before checking the data";
            return Err(Reason::Draining.because(why));
        }
        proof.passes = proof.passes.saturating_add(1);
        let pending = wanted.resources.clone();
        self.status.progress = Some(Progress { conclusive: drained, pending, ..Progress::default() });
        Err(self.rewrite(wanted))
    }
}

/// A status that was restored onto a new resource has missed whatever happened since its backup, and may be of another
/// cluster. Its evidence against a key is kept, and its claims are dropped.
fn own_status(snapshot: &Snapshot) -> EncryptionStatus {
    let mut status = snapshot.status.clone();
    let is_restored = match status.observed_uid {
        Some(_) => status.observed_uid != snapshot.uid,
        // An earlier version noted no UID.
        None => status.keys.iter().filter_map(|key| key.unused_since).any(|since| Some(since) < snapshot.created),
    };
    if is_restored {
        status.void_proof();
        status.restart_retention(|_| true);
    }
    EncryptionStatus { observed_uid: snapshot.uid.clone(), ..status }
}
