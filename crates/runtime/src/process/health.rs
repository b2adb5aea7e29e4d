//! The named checks behind `/readyz`.
//!
//! A namespace of `--namespaces` that cannot be watched does not make the replica unready while another can: that
//! would take the Lease, and with it the work, from every other namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use tokio::sync::watch;

type Checks = BTreeMap<u64, Part>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum State {
    Waiting,
    Passing,
    Failed(String),
}

#[derive(Debug)]
struct Part {
    name: String,
    /// The one namespace that needs it, or `None` if all do.
    namespace: Option<Arc<str>>,
    /// False if work goes on without it once it has failed.
    essential: bool,
    state: State,
}

impl Part {
    fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed(_))
    }

    fn trouble(&self) -> Option<String> {
        match &self.state {
            State::Passing => None,
            State::Waiting => Some(format!("waiting for {}", self.name)),
            State::Failed(error) => Some(format!("cannot watch {}: {error}", self.name)),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Health {
    checks: watch::Sender<Checks>,
    next_id: Arc<AtomicU64>,
}

impl Health {
    pub(super) fn add(&self, name: String, namespace: Option<Arc<str>>) -> Check {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let part = Part { name, namespace, essential: true, state: State::Waiting };
        self.checks.send_modify(|checks| _ = checks.insert(id, part));
        Check { id, checks: self.checks.clone() }
    }

    /// The checks that keep this replica from being ready.
    pub(super) fn failing(&self) -> Vec<String> {
        failing(&self.checks.borrow())
    }

    /// Every check that has failed, also if the replica is ready without it.
    pub(super) fn failed(&self) -> Vec<String> {
        self.checks.borrow().values().filter(|part| part.has_failed()).map(|part| part.name.clone()).collect()
    }

    pub(super) fn unseen(&self, namespace: &str) -> Option<String> {
        (self.checks.borrow().values())
            .filter(|part| part.essential && part.namespace.as_deref().is_none_or(|own| own == namespace))
            .find_map(Part::trouble)
    }

    pub(super) async fn ready(&self) {
        // The sender lives in `self`, so the channel cannot close.
        let _ = self.checks.subscribe().wait_for(|checks| failing(checks).is_empty()).await;
    }
}

/// With no checks yet, the controller has not even started its watches.
fn failing(checks: &Checks) -> Vec<String> {
    if checks.is_empty() {
        return vec!["start-up".to_owned()];
    }
    let essential = || checks.values().filter(|part| part.essential);
    let mut left_out: BTreeSet<&str> =
        essential().filter(|part| part.has_failed()).filter_map(|part| part.namespace.as_deref()).collect();
    if essential().filter_map(|part| part.namespace.as_deref()).all(|namespace| left_out.contains(namespace)) {
        left_out.clear();
    }
    (checks.values())
        .filter(|part| part.state == State::Waiting || (part.essential && part.has_failed()))
        .filter(|part| part.namespace.as_deref().is_none_or(|namespace| !left_out.contains(namespace)))
        .map(|part| part.name.clone())
        .collect()
}

/// One part of readiness. Dropping it takes the part away.
pub struct Check {
    id: u64,
    checks: watch::Sender<Checks>,
}

impl Check {
    /// Says whether the part is ready.
    pub fn set(&self, ready: bool) {
        self.enter(if ready { State::Passing } else { State::Waiting });
    }

    pub(super) fn enter(&self, state: State) {
        self.checks.send_if_modified(|checks| {
            checks.get_mut(&self.id).filter(|part| part.state != state).map(|part| part.state = state).is_some()
        });
    }

    pub(super) fn make_separable(&self) {
        self.checks.send_modify(|checks| _ = checks.get_mut(&self.id).map(|part| part.essential = false));
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.checks.send_modify(|checks| _ = checks.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forbidden() -> State {
        State::Failed("forbidden".to_owned())
    }

    #[test]
    fn readiness_needs_at_least_one_check_and_all_of_them() {
        let health = Health::default();
        assert_eq!(health.failing(), ["start-up"]);
        let (pods, secrets) = (health.add("pods".into(), None), health.add("secrets".into(), None));
        pods.set(true);
        assert_eq!(health.failing(), ["secrets"]);
        drop(secrets);
        assert!(health.failing().is_empty());
        pods.enter(forbidden());
        assert_eq!(health.failing(), ["pods"]);
    }

    #[test]
    fn a_namespace_that_fails_is_left_out_unless_it_is_the_last() {
        let health = Health::default();
        let add = |kind, namespace: &str| health.add(format!("{kind} in {namespace}"), Some(namespace.into()));
        let (pods_a, pods_b, _secrets_b) = (add("pods", "a"), add("pods", "b"), add("secrets", "b"));
        pods_a.set(true);
        assert_eq!(health.failing(), ["pods in b", "secrets in b"]);
        pods_b.enter(forbidden());
        assert!(health.failing().is_empty());
        assert_eq!(health.unseen("a"), None);
        assert_eq!(health.unseen("b").unwrap(), "cannot watch pods in b: forbidden");
        pods_a.enter(forbidden());
        assert_eq!(health.failing(), ["pods in a", "pods in b", "secrets in b"]);
    }

    #[test]
    fn a_separable_kind_is_awaited_only_until_it_fails() {
        let health = Health::default();
        let jobs = health.add("jobs".into(), None);
        jobs.make_separable();
        assert_eq!(health.failing(), ["jobs"]);
        jobs.enter(forbidden());
        assert_eq!((health.failing(), health.unseen("a"), health.failed()), (vec![], None, vec!["jobs".to_owned()]));
    }
}
