//! Who takes part, and whether every one of them is accounted for.

use handover_common::conditions::Because;
use jiff::Timestamp;

use crate::{
    api::ReportSpec,
    heartbeat::{Lease, Member, is_fresh},
    key::Key,
    keyring::Keyring,
    report::PluginReport,
    rotation::{
        reason::{Finding, Reason, list},
        snapshot::Membership,
    },
};

/// The agents and apiservers whose heartbeats are fresh.
pub(crate) struct Members<'a> {
    pub reports: Vec<(&'a str, &'a ReportSpec)>,
    pub leases: Vec<&'a Lease>,
    silent: Vec<&'a str>,
}

impl<'a> Members<'a> {
    pub(crate) fn of(membership: &'a Membership, now: Timestamp) -> Self {
        let lives = |member, at| is_fresh(&member, at, &membership.heard, now);
        let named = membership.reports.iter().map(|(name, report)| (name.as_str(), report));
        let (reports, silent): (Vec<_>, Vec<_>) =
            named.partition(|(name, report)| lives(Member::Agent((*name).to_owned()), report.reported_at));
        Self {
            reports,
            leases: membership
                .leases
                .iter()
                .filter(|lease| lives(Member::ApiServer(lease.name.clone()), lease.renewed))
                .collect(),
            silent: silent.into_iter().map(|(name, _)| name).collect(),
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'a str> {
        self.reports.iter().map(|(name, _)| *name)
    }

    pub(super) fn plugins(&self) -> impl Iterator<Item = (&'a str, &'a PluginReport)> {
        self.reports.iter().filter_map(|(name, report)| Some((*name, report.plugin.as_ref()?)))
    }

    /// Reports, Leases and the declared number agree, and every plugin answers.
    pub(super) fn all_present(&self, declared: i32) -> Result<(), Finding> {
        if usize::try_from(declared) != Ok(self.reports.len()) || self.reports.len() != self.leases.len() {
            return Err(Reason::MembersDisagree.because(format!(
                "spec.apiServers is {declared}; fresh reports: {}; stale reports: {}; live apiservers: {}",
                list(self.names()),
                list(&self.silent),
                list(&self.leases)
            )));
        }
        match self.reports.iter().find(|(_, report)| report.plugin.is_none()) {
            None => Ok(()),
            Some((name, report)) if report.foreign_plugin => {
                Err(Reason::PluginTooOld.because(format!("node {name} runs a plugin without keyrings; replace it")))
            }
            Some((name, report)) => Err(Reason::PluginUnreachable.because(format!(
                "node {name}: {}",
                report.problem.as_deref().unwrap_or("the plugin does not answer")
            ))),
        }
    }

    /// Every plugin serves exactly `keyring`. After a restore two keyrings can share an epoch, so that is not enough.
    pub(super) fn all_serve(&self, keyring: &Keyring) -> Result<(), Finding> {
        let behind: Vec<String> = (self.reports.iter())
            .filter(|(_, report)| report.served() != Some(keyring))
            .map(|(name, report)| {
                report.any_problem().map_or_else(|| (*name).to_owned(), |why| format!("{name} ({why})"))
            })
            .collect();
        if behind.is_empty() {
            return Ok(());
        }
        Err(Reason::WaitingForNodes.because(format!("keyring {} is not yet served on {}", keyring.epoch, list(behind))))
    }

    /// Every plugin has wrapped and unwrapped with `key`.
    pub(super) fn all_use(&self, key: &Key) -> Result<(), Finding> {
        for (name, plugin) in self.plugins() {
            if let Some(failure) = plugin.key_check(key).and_then(|check| check.failure.as_ref()) {
                let reason =
                    if failure.cause.is_definite() { Reason::KeyUnusable } else { Reason::EvidenceUnavailable };
                return Err(reason.because(format!("node {name}: {}", failure.message)));
            }
        }
        let untried: Vec<_> =
            self.plugins().filter(|(_, plugin)| plugin.key_check(key).is_none()).map(|(n, _)| n).collect();
        if untried.is_empty() {
            return Ok(());
        }
        Err(Reason::WaitingForNodes.because(format!("{key} has not yet been tried on {}", list(untried))))
    }

    /// Whether every plugin that still writes with `from` reads with `to`, and has wrapped and unwrapped with it.
    pub(super) fn can_switch(&self, from: &Key, to: &Key) -> bool {
        self.plugins().all(|(_, plugin)| {
            let works = plugin.key_check(to).is_some_and(|check| check.failure.is_none());
            plugin.keyring.as_ref().is_some_and(|served| served.write != *from || (served.contains(to) && works))
        })
    }

    /// No plugin's flags name a key that its owner may believe to be in use. `coming` is about to be.
    pub(super) fn flags_agree(&self, keyring: &Keyring, coming: Option<&Key>) -> Result<(), Finding> {
        let others = self.plugins().filter(|(_, plugin)| plugin.flagged_key() != coming);
        let mut found = others.filter_map(|(name, plugin)| Some((name, key_disagreement(plugin, keyring)?)));
        found.next().map_or(Ok(()), |(name, why)| Err(Reason::FlagsDisagree.because(format!("node {name}: {why}"))))
    }

    /// Whether the key store has refused `key` to any plugin.
    pub(super) fn refused(&self, key: &Key) -> bool {
        self.plugins()
            .filter_map(|(_, plugin)| plugin.key_check(key)?.failure.as_ref())
            .any(|failure| failure.cause.is_definite())
    }
}

fn key_disagreement(plugin: &PluginReport, keyring: &Keyring) -> Option<String> {
    let flagged = plugin.flagged_key().filter(|key| !keyring.has_written_with(key))?;
    Some(format!(
        "the plugin's flags name {flagged}, but the write key is {}; keep both enabled, and either correct the \
         flags or set spec.azure.activeKey to their key",
        keyring.write
    ))
}

/// What a plugin's flags ask for, and its keyring overrules.
pub(crate) fn overruled(report: &ReportSpec) -> Option<String> {
    let (plugin, keyring) = (report.plugin.as_ref()?, report.served()?);
    key_disagreement(plugin, keyring).or_else(|| {
        let (flag, written) = plugin.encoding.as_ref()?.flag.zip(keyring.encoding).filter(|(a, b)| a != b)?;
        Some(format!("--ciphertext-encoding is {flag}, but the keyring has it write {written}"))
    })
}
