//! The named checks behind `/readyz`.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::sync::watch;

type Checks = BTreeMap<u64, (String, bool)>;

#[derive(Default)]
pub(super) struct Health {
    checks: watch::Sender<Checks>,
    next_id: AtomicU64,
}

impl Health {
    pub(super) fn add(&self, name: String) -> Check {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.checks.send_modify(|checks| _ = checks.insert(id, (name, false)));
        Check { id, checks: self.checks.clone() }
    }

    pub(super) fn failing(&self) -> Vec<String> {
        failing(&self.checks.borrow())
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
    checks.values().filter(|(_, passes)| !passes).map(|(name, _)| name.clone()).collect()
}

/// One part of readiness. Dropping it takes the part away.
pub struct Check {
    id: u64,
    checks: watch::Sender<Checks>,
}

impl Check {
    /// Says whether the part is ready.
    pub fn set(&self, ready: bool) {
        self.checks.send_if_modified(|checks| {
            checks.get_mut(&self.id).is_some_and(|(_, passes)| std::mem::replace(passes, ready) != ready)
        });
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

    #[test]
    fn readiness_needs_at_least_one_check_and_all_of_them() {
        let health = Health::default();
        assert_eq!(health.failing(), ["start-up"]);
        let (pods, secrets) = (health.add("pods".into()), health.add("secrets".into()));
        pods.set(true);
        assert_eq!(health.failing(), ["secrets"]);
        drop(secrets);
        assert!(health.failing().is_empty());
        pods.set(false);
        assert_eq!(health.failing(), ["pods"]);
    }
}
