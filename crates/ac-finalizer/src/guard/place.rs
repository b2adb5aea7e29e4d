//! Places holds. A namespace is planned as a whole, and each of its Secrets is then written, and retried, by itself.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use handover_runtime::{cache::Key, clock, lock, process::Next};

use super::{
    controller::{Guard, SETTLE_DELAY, Setback, Write},
    plan::{SecretPlan, plan},
};
use crate::{
    cluster::Failure,
    retry::{Pace, Retry},
};

/// A Secret is exposed meanwhile, so these are shorter than the waits of a release.
const FAILED: Pace = Pace::seconds(1, 30);
const REFUSED: Pace = Pace::seconds(3, 30);

/// A Secret that lacks holds.
pub struct Placement {
    planned: Arc<SecretPlan>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// The version of the Secret that was last written to or, after a lost race, tried. The cache may still have it.
    spent: Option<Box<str>>,
    is_written: bool,
    failure: Option<Failure>,
    retry: Retry,
}

impl Placement {
    /// Whether it has something to write that has not been tried, and no failure to wait out.
    fn is_fresh(&self) -> bool {
        self.progress.failure.is_none() && self.progress.spent.as_deref() != Some(self.planned.secret.version())
    }
}

impl Guard<'_> {
    pub(super) fn place(&self, namespace: &Arc<str>) -> Result<Next, Infallible> {
        let is_wanted = self.index.is_in_use(namespace) && self.index.gap_in_secrets(namespace).is_none();
        // Nothing is released here, so it is safe to expect an heir.
        let plan = if is_wanted { plan(&self.cached(namespace), clock::now(), true) } else { Default::default() };
        let mut placements = lock(&self.placements);
        let mut before = placements.remove(namespace).unwrap_or_default();
        for (name, planned) in plan.secrets.into_iter().filter(|(_, planned)| planned.adds) {
            let earlier = before.remove(&name).filter(|earlier| earlier.planned.secret.uid == planned.secret.uid);
            let progress = earlier.map(|earlier| earlier.progress).unwrap_or_default();
            let placement = Placement { planned: Arc::new(planned), progress };
            if placement.is_fresh() {
                self.lanes.write.add(Key::new(namespace, &name));
            }
            placements.entry(namespace.clone()).or_default().insert(name, placement);
        }
        Ok(Next::OnChange)
    }

    pub(super) async fn write_placement(&self, key: Key, is_retry: bool) -> Result<Next, Failure> {
        let ready = self.with_placement(&key, |placement| {
            let Progress { is_written, retry, .. } = &placement.progress;
            if is_retry && !retry.is_due() {
                return Err(Next::After(retry.left()));
            }
            let is_its_turn = if placement.is_fresh() { !is_retry } else { is_retry && !is_written };
            is_its_turn.then(|| placement.planned.clone()).ok_or(Next::OnChange)
        });
        let planned = match ready.unwrap_or(Err(Next::OnChange)) {
            Ok(planned) => planned,
            Err(next) => return Ok(next),
        };
        let spent = Some(planned.secret.version().into());
        let result = self.write(&key.namespace, &planned, Write::Place).await;
        let (failure, pace) = match &result {
            Ok(()) | Err(Setback::Lost) => (None, FAILED),
            Err(Setback::Failed(failure)) => (Some(failure.clone()), FAILED),
            Err(Setback::Refused(failure)) => (Some(failure.clone()), REFUSED),
        };
        self.with_placement(&key, |placement| {
            let mut retry = Retry::default();
            if result.is_err() {
                retry = placement.progress.retry;
                retry.put_off_after(pace, failure.as_ref());
                self.lanes.rewrite.add_after(key.clone(), retry.left());
                self.lanes.settle.add_after(key.namespace.clone(), SETTLE_DELAY);
            }
            placement.progress = Progress { spent, is_written: result.is_ok(), failure: failure.clone(), retry };
            // It may have been planned anew meanwhile.
            if placement.is_fresh() {
                self.lanes.write.add(key.clone());
            }
        });
        failure.map_or(Ok(Next::OnChange), Err)
    }

    fn with_placement<T>(&self, key: &Key, work: impl FnOnce(&mut Placement) -> T) -> Option<T> {
        lock(&self.placements).get_mut(&key.namespace)?.get_mut(&*key.name).map(work)
    }

    /// By Secret, why its holds cannot be placed.
    pub(super) fn unplaced(&self, namespace: &str) -> BTreeMap<Box<str>, Failure> {
        let placements = lock(&self.placements);
        let of_namespace = placements.get(namespace).into_iter().flatten();
        of_namespace.filter_map(|(name, found)| Some((name.clone(), found.progress.failure.clone()?))).collect()
    }
}
