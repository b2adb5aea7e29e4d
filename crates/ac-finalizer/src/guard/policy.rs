//! What one guard covers, as far as a snapshot shows it.

use std::collections::BTreeSet;

use super::holds::{Basis, Hold};
use crate::{
    api::{CredentialGuard, DEFAULT_FINALIZER},
    cluster::{Consumers, Failure, Reason, SecretInfo, Selector, Snapshot},
};

pub struct Policy<'a> {
    /// `None` for the policy that guards issued Secrets, through every profile and for every workload.
    pub guard: Option<&'a CredentialGuard>,
    pub sources: Vec<&'a Consumers>,
    pub failures: Vec<Failure>,
    secrets: Option<Selector>,
}

impl<'a> Policy<'a> {
    /// The policies in force. A namespace that is being deleted has none, and only keeps what is already held.
    pub fn all(snapshot: &'a Snapshot) -> Vec<Self> {
        if snapshot.terminating {
            return Vec::new();
        }
        let guards = snapshot.guards.iter().filter(|guard| guard.metadata.deletion_timestamp.is_none());
        let issued = snapshot.secrets.iter().any(|secret| secret.is_issued()).then(|| Self::for_issued(snapshot));
        guards.map(|guard| Self::for_guard(guard, snapshot)).chain(issued).collect()
    }

    fn for_guard(guard: &'a CredentialGuard, snapshot: &'a Snapshot) -> Self {
        let mut policy = Self { guard: Some(guard), sources: Vec::new(), failures: Vec::new(), secrets: None };
        match guard.spec.pods.as_ref().map(|pods| Selector::parse(&pods.secret_selector)).transpose() {
            Ok(selector) => policy.secrets = selector,
            Err(why) => policy.failures.push(Failure::new(Reason::InvalidSpec, format!("pods.secretSelector: {why}"))),
        }
        policy.read(&guard.spec.profiles, snapshot)
    }

    fn for_issued(snapshot: &'a Snapshot) -> Self {
        let failures = snapshot.profiles.as_ref().err().cloned().into_iter().collect();
        let names = snapshot.profiles.iter().flat_map(|profiles| profiles.keys());
        Self { guard: None, sources: Vec::new(), failures, secrets: Some(Selector::default()) }.read(names, snapshot)
    }

    fn read(mut self, profiles: impl IntoIterator<Item = &'a String>, snapshot: &'a Snapshot) -> Self {
        for name in profiles.into_iter().collect::<BTreeSet<_>>() {
            match snapshot.consumers(name) {
                Ok(consumers) => {
                    self.failures.extend(consumers.unreadable());
                    self.sources.push(consumers);
                }
                Err(failure) => self.failures.push(failure),
            }
        }
        if self.secrets.is_some() || self.sources.iter().any(|source| source.profile.finds_pods()) {
            self.failures.extend(snapshot.runtime.as_ref().err().cloned());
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
        self.applies_to(secret) && self.secrets.as_ref().is_some_and(|selector| selector.matches(&secret.labels))
    }

    /// Whether the user still asks for holds like this one. A broken selector or profile is no change of mind.
    pub fn covers(&self, secret: &SecretInfo, hold: &Hold) -> bool {
        hold.guard.as_deref() == self.name()
            && match (&hold.basis, self.guard) {
                (_, None) => secret.is_issued(),
                (Basis::Claim(claim), Some(guard)) => guard.spec.profiles.contains(&claim.profile),
                (_, Some(guard)) => self.selects(secret) || (guard.spec.pods.is_some() && self.secrets.is_none()),
            }
    }

    /// Why some consumer may be out of sight. It could name any Secret, so nothing is released meanwhile.
    pub fn blindness(&self) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.hides_consumers())
    }
}
