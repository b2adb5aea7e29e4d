//! What the apiservers' own counters prove, and what they disprove.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::conditions::Because;
use jiff::{SignedDuration, Timestamp};

use crate::{
    api::Baseline,
    apiserver::{
        ApiServerMetrics, Counters, Counts, KMS_PREFIX, Scrape,
        clocks::{READING_ERROR, corrected},
        metric_hash, prefix,
    },
    heartbeat::Lease,
    key::Key,
    keyring::Keyring,
    rotation::reason::{Finding, Reason, list},
};

/// KMS v2 is stable from this version on.
const OLDEST_VERSION: (u32, u32) = (1, 29);

/// Covers the rounding of an apiserver's times, and the way from its plugin's answer to its own count.
const COUNTING_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// How the data should be stored.
pub(super) struct Goal<'a> {
    pub provider: &'a str,
    pub resources: &'a [String],
    pub keyring: &'a Keyring,
}

/// How the counters have moved since they were last read.
#[derive(Debug, Default)]
pub(super) struct CounterChanges {
    /// An apiserver joined or restarted, or wrote in an old way.
    pub voids_promotion: bool,
    /// The key id hashes, and the resources with a prefix, that were read or written.
    pub old_uses: BTreeSet<String>,
    /// Which apiserver failed to decrypt what.
    pub failure: Option<Finding>,
}

/// Pairs each Lease with its apiserver's metrics, if those were read.
pub(super) fn identify<'a>(leases: &[&'a Lease], scrape: &'a Scrape) -> Vec<(&'a Lease, &'a ApiServerMetrics)> {
    let server = |lease: &Lease| {
        let hash = Some(metric_hash(&lease.name));
        scrape.servers.iter().find(|server| server.id_hash == hash)
    };
    leases.iter().filter_map(|lease| Some((*lease, server(lease)?))).collect()
}

/// Checks that every live apiserver was reached, no other was, and each speaks KMS v2 with our provider.
pub(super) fn all_scraped(leases: &[&Lease], scrape: &Scrape, provider: &str) -> Result<(), Finding> {
    let seen = identify(leases, scrape);
    let unseen = list(leases.iter().filter(|lease| !seen.iter().any(|(other, _)| other.name == lease.name)));
    for server in &scrape.servers {
        let lease = seen.iter().find(|(_, other)| other.id_hash == server.id_hash).map(|(lease, _)| lease.to_string());
        let who = lease.map_or_else(|| format!("an apiserver (among: {unseen})"), |name| format!("apiserver {name}"));
        let version = server.version.as_deref().unwrap_or_default();
        match parse_version(version) {
            None => return Err(Reason::VersionUnknown.because(format!("{who} gives its version as {version:?}"))),
            Some(found) if found < OLDEST_VERSION => {
                return Err(Reason::ApiServerTooOld.because(format!("{who} is {version}; KMS v2 needs v1.29")));
            }
            Some(_) => {}
        }
        if server.counters.lacks_resources {
            return Err(Reason::EvidenceUnavailable
                .because(format!("the metrics of {who}, {version}, do not say which resources it encrypts")));
        }
        if !server.providers.contains(provider) {
            return Err(Reason::ProviderNotConfigured.because(format!(
                "{who} has had no answer from a KMS v2 provider named {provider}; check its EncryptionConfiguration"
            )));
        }
    }
    if seen.len() < leases.len() {
        let why = scrape.error.as_deref().unwrap_or("new connections led only to the others");
        if scrape.throttled {
            return Err(Reason::Throttled.because(why));
        }
        return Err(Reason::ApiServerUnreachable.because(format!("cannot read the metrics of {unseen}: {why}")));
    }
    if scrape.servers.len() > leases.len() {
        return Err(Reason::MembersDisagree.because(format!(
            "more apiservers answer than hold a live Lease ({}); each needs its own host name",
            list(leases)
        )));
    }
    Ok(())
}

/// Reads `v1.34.3-rc.1+vendor` as 1.34.
fn parse_version(text: &str) -> Option<(u32, u32)> {
    let mut parts = text.strip_prefix('v').unwrap_or(text).split(|c: char| !c.is_ascii_digit());
    // A build without version information calls itself v0.0.0, which says nothing about its age.
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?)).filter(|(major, _)| *major > 0)
}

impl Goal<'_> {
    /// The counts of everything but our key and our provider.
    fn old(&self, counts: &Counts) -> BTreeMap<String, i64> {
        let (hash, ours) = (metric_hash(&self.keyring.write_id()), prefix(self.provider));
        let keys =
            counts.by_key.iter().filter(|(other, _)| **other != hash).map(|(hash, count)| (hash.clone(), *count));
        let prefixes = (counts.by_prefix.iter())
            .filter(|((resource, prefix), _)| *prefix != ours && self.resources.contains(resource))
            .map(|((resource, prefix), count)| (format!("{resource} {}", readable(prefix)), *count));
        keys.chain(prefixes).filter(|(_, count)| *count > 0).collect()
    }

    /// Brings `baselines` up to date with the apiservers that were seen, and says what changed.
    pub(super) fn compare(
        &self,
        baselines: &mut Vec<Baseline>,
        seen: &[(&Lease, &ApiServerMetrics)],
    ) -> CounterChanges {
        let mut changes = CounterChanges::default();
        for (lease, server) in seen {
            let now = Baseline {
                lease: lease.name.clone(),
                started: server.started.clone(),
                old_reads: self.old(&server.counters.reads),
                old_writes: self.old(&server.counters.writes),
                failed_reads: failed_reads(server),
            };
            let before = baselines.extract_if(.., |baseline| baseline.lease == now.lease).last();
            let before = before.filter(|before| before.started == now.started);
            changes.voids_promotion |= before.is_none();
            let before = before.unwrap_or_default();
            let written: Vec<_> = moved(&before.old_writes, &now.old_writes).collect();
            changes.voids_promotion |= !written.is_empty();
            changes.old_uses.extend(written.into_iter().chain(moved(&before.old_reads, &now.old_reads)).cloned());
            let failed: Vec<_> = moved(&before.failed_reads, &now.failed_reads).collect();
            if !failed.is_empty() {
                let message = format!("apiserver {lease} fails to decrypt {}; its log says why", list(failed));
                changes.failure.get_or_insert(Reason::DecryptionFailed.because(message));
            }
            baselines.push(now);
        }
        baselines.sort_by(|a, b| a.lease.cmp(&b.lease));
        changes
    }

    /// Whether the canary shows every resource in this apiserver's EncryptionConfiguration. It counts no other.
    pub(super) fn covered_by(&self, lease: &Lease, server: &ApiServerMetrics) -> Result<(), Finding> {
        let (before, after) = around_canary(lease, server)?;
        let is_counted = |resource: &String| {
            after.shows(resource, self.provider)
                || moved(&before.by_prefix, &after.by_prefix).any(|(name, _)| name == resource)
        };
        let Some(resource) = self.resources.iter().find(|resource| !is_counted(resource)) else { return Ok(()) };
        Err(Reason::ResourceNotEncrypted.because(format!(
            "the EncryptionConfiguration of apiserver {lease} lacks {resource}; add it with identity before {}, on all \
             apiservers, before any of them encrypts it",
            self.provider
        )))
    }

    /// Whether the canary shows this apiserver writing every resource under our provider, with our key alone.
    pub(super) fn written_by(&self, lease: &Lease, server: &ApiServerMetrics) -> Result<(), Finding> {
        self.covered_by(lease, server)?;
        let ((before, after), ours) = (around_canary(lease, server)?, prefix(self.provider));
        let mut written = moved(&before.by_prefix, &after.by_prefix);
        if let Some((resource, other)) = written.find(|(name, other)| self.resources.contains(name) && *other != ours) {
            return Err(Reason::ResourceNotEncrypted.because(format!(
                "every apiserver has the provider {}, but {lease} writes {resource} as {}; list it first for that \
                 resource",
                self.provider,
                readable(other)
            )));
        }
        let hash = metric_hash(&self.keyring.write_id());
        if moved(&before.by_key, &after.by_key).eq([&hash]) {
            return Ok(());
        }
        let key = &self.keyring.write;
        Err(Reason::WaitingForApiServers.because(format!("apiserver {lease} does not yet write with {key}")))
    }
}

fn failed_reads(server: &ApiServerMetrics) -> BTreeMap<String, i64> {
    let mut by_resource = BTreeMap::<String, i64>::new();
    for ((resource, _), count) in &server.counters.failed_reads {
        let total = by_resource.entry(resource.clone()).or_default();
        *total = total.saturating_add(*count);
    }
    by_resource
}

/// What an apiserver had written before the canary, and after it.
fn around_canary<'a>(lease: &Lease, server: &'a ApiServerMetrics) -> Result<(&'a Counts, &'a Counts), Finding> {
    match &server.canary {
        Some(Ok(before)) => Ok((&before.writes, &server.counters.writes)),
        Some(Err(why)) => Err(Reason::CanaryFailed.because(format!("apiserver {lease}: {why}"))),
        None => Err(Reason::WaitingForApiServers.because(format!("apiserver {lease} needs a test write"))),
    }
}

/// Every resource that an apiserver has kept under any KMS provider. Another provider's name may hide our keys.
pub(super) fn under_kms(scrape: &Scrape) -> impl Iterator<Item = &String> {
    (scrape.servers.iter().map(|server| &server.counters))
        .flat_map(|counters| [&counters.reads.by_prefix, &counters.writes.by_prefix, &counters.failed_reads])
        .flat_map(BTreeMap::keys)
        .filter_map(|(resource, prefix)| prefix.starts_with(KMS_PREFIX).then_some(resource))
}

/// The last moment at which any of these apiservers can have had a plugin decrypt with `key`, if their metrics tell.
/// It is by the cluster's clock.
pub(super) fn last_read(scrape: &Scrape, key: &Key) -> Option<Timestamp> {
    let mut last = Timestamp::UNIX_EPOCH;
    for server in &scrape.servers {
        let Counters { reads, last_reads, failed_reads, .. } = &server.counters;
        // Neither a failure nor a read under KMS v1 is counted by key.
        let v1 = format!("{KMS_PREFIX}v1:");
        if !failed_reads.is_empty() || reads.by_prefix.keys().any(|(_, prefix)| prefix.starts_with(&v1)) {
            return None;
        }
        // What its predecessor read is not known.
        let mut own = server.start()?;
        for hash in key.every_id().map(|id| metric_hash(&id)).filter(|hash| reads.by_key.contains_key(hash)) {
            own = own.max(Timestamp::from_second(*last_reads.get(&hash)?).ok()?);
        }
        let error = if server.ahead.is_zero() { SignedDuration::ZERO } else { READING_ERROR };
        last = last.max(corrected(own, server.ahead - error));
    }
    last.checked_add(COUNTING_DELAY).ok()
}

fn moved<'a, K: Ord>(before: &'a BTreeMap<K, i64>, after: &'a BTreeMap<K, i64>) -> impl Iterator<Item = &'a K> {
    after.iter().filter(|(name, count)| before.get(name).unwrap_or(&0) != *count).map(|(name, _)| name)
}

fn readable(prefix: &str) -> &str {
    if prefix.is_empty() { "identity" } else { prefix }
}
