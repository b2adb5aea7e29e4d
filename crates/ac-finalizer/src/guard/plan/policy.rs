//! What one guard covers, as far as a snapshot shows it.

use std::collections::BTreeSet;

use kube::core::Expression;

use crate::{
    api::{CredentialGuard, DEFAULT_FINALIZER, GuardReason, Hold},
    cluster::{Consumers, Failure, SecretInfo},
    guard::snapshot::Snapshot,
    labels,
};

pub struct Policy<'a> {
    /// `None` for the policy that guards issued Secrets, through every profile and for every workload.
    pub guard: Option<&'a CredentialGuard>,
    pub sources: Vec<&'a Consumers>,
    pub failures: Vec<Failure>,
    secrets: Option<Vec<Expression>>,
}

impl<'a> Policy<'a> {
    /// The policies in force. A namespace that is being deleted has none, and only keeps what is already held.
    pub fn all(snapshot: &'a Snapshot) -> Vec<Self> {
        if snapshot.view.terminating {
            return Vec::new();
        }
        let guards = snapshot.guards.iter().filter(|guard| guard.metadata.deletion_timestamp.is_none());
        let issued = snapshot.view.secrets.iter().any(|secret| secret.is_issued()).then(|| Self::for_issued(snapshot));
        guards.map(|guard| Self::for_guard(guard, snapshot)).chain(issued).collect()
    }

    fn for_guard(guard: &'a CredentialGuard, snapshot: &'a Snapshot) -> Self {
        let mut policy = Self { guard: Some(guard), sources: Vec::new(), failures: Vec::new(), secrets: None };
        match guard.spec.pods.as_ref().map(|pods| labels::parse_selector(&pods.secret_selector)).transpose() {
            Ok(selector) => policy.secrets = selector,
            Err(why) => {
                policy.failures.push(Failure::new(GuardReason::InvalidSpec, format!("pods.secretSelector: {why}")));
            }
        }
        policy.read(&guard.spec.profiles, snapshot)
    }

    fn for_issued(snapshot: &'a Snapshot) -> Self {
        let failures = snapshot.view.profiles.as_ref().err().cloned().into_iter().collect();
        let names = snapshot.view.profiles.iter().flat_map(|profiles| profiles.keys());
        Self { guard: None, sources: Vec::new(), failures, secrets: Some(Vec::new()) }.read(names, snapshot)
    }

    fn read(mut self, profiles: impl IntoIterator<Item = &'a String>, snapshot: &'a Snapshot) -> Self {
        for name in profiles.into_iter().collect::<BTreeSet<_>>() {
            match snapshot.view.consumers(name) {
                Ok(consumers) => {
                    self.failures.extend(consumers.unreadable());
                    self.sources.push(consumers);
                }
                Err(failure) => self.failures.push(failure),
            }
        }
        let needs_workloads = self.secrets.is_some() || self.sources.iter().any(|source| source.profile.finds_pods());
        match &snapshot.view.workloads {
            Ok(workloads) if needs_workloads => self.failures.extend(workloads.failures().cloned()),
            Ok(workloads) => self.failures.extend(workloads.pods_failure().cloned()),
            Err(failure) => self.failures.push(failure.clone()),
        }
        self
    }

    pub fn name(&self) -> Option<&'a str> {
        self.guard?.metadata.name.as_deref()
    }

    pub fn finalizer(&self) -> &'a str {
        self.guard.map_or(DEFAULT_FINALIZER, |guard| &guard.spec.finalizer)
    }

    /// Whether a consumer that names this Secret gets a hold on it.
    pub fn applies_to(&self, secret: &SecretInfo) -> bool {
        self.guard.is_some() || secret.is_issued()
    }

    /// Whether a workload that refers to this Secret does.
    pub fn selects(&self, secret: &SecretInfo) -> bool {
        self.applies_to(secret) && self.secrets.as_ref().is_some_and(|selector| secret.labels.matches(selector))
    }

    /// Whether the user still asks for holds like this one. A broken selector or profile counts as asking.
    pub fn covers(&self, secret: &SecretInfo, hold: &Hold) -> bool {
        hold.guard.as_deref() == self.name() && self.asks_for(secret, hold)
    }

    fn asks_for(&self, secret: &SecretInfo, hold: &Hold) -> bool {
        match (hold.claim(), self.guard) {
            (_, None) => secret.is_issued(),
            (Some(claim), Some(guard)) => guard.spec.profiles.contains(&claim.profile),
            (None, Some(guard)) => self.selects(secret) || (guard.spec.pods.is_some() && self.secrets.is_none()),
        }
    }

    /// The hold as this guard's own, if it guards the same holder: by the same profile, or by one that reads the same.
    pub fn adopt(&self, secret: &SecretInfo, hold: &Hold) -> Option<Hold> {
        let mut own = Hold { guard: Some(self.name()?.to_owned()), ..hold.clone() };
        if !self.asks_for(secret, hold) {
            let claim = own.claim_mut()?;
            let source = self.sources.iter().find(|source| source.has_kind_of(claim) && source.profile.reads(claim))?;
            claim.profile.clone_from(&source.profile.name);
        }
        if secret.can_carry(self.finalizer()) {
            self.finalizer().clone_into(&mut own.finalizer);
        }
        Some(own)
    }

    /// Why some consumer could not be read. It could name any Secret, so nothing is released meanwhile.
    pub fn read_failure(&self) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.hides_consumers())
    }
}
