//! The releases that were tried and did not take effect, and when each is tried again.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::backoff::{Backoff, Retry};

use crate::{
    api::GuardReason,
    cluster::{Failure, SecretInfo},
    guard::{
        error::Error,
        plan::{Plan, SecretPlan},
    },
};

const RACED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));

const FAILED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(120));

const REFUSED: Backoff = Backoff::new(Duration::from_secs(20), Duration::from_secs(120));

/// The releases of one namespace that the caches call for, and that have been tried.
#[derive(Default)]
pub struct Releases(BTreeMap<Box<str>, Release>);

struct Release {
    secret: Arc<SecretInfo>,
    outcome: Outcome,
    retry: Retry,
}

#[derive(Clone)]
pub enum Outcome {
    /// The cache has yet to show it.
    Written,
    Raced,
    /// Live reads showed this reason to wait.
    Denied(String),
    /// The live reads failed.
    Unread(Failure),
    Failed(Failure),
    Refused(Failure),
}

impl From<Result<(), Error>> for Outcome {
    fn from(result: Result<(), Error>) -> Self {
        match result {
            Ok(()) => Self::Written,
            Err(Error::Lost) => Self::Raced,
            Err(Error::Failed(failure)) => Self::Failed(failure),
            Err(Error::Refused(failure)) => Self::Refused(failure),
        }
    }
}

impl Outcome {
    fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Written | Self::Raced | Self::Denied(_) => None,
            Self::Unread(failure) | Self::Failed(failure) | Self::Refused(failure) => Some(failure),
        }
    }

    fn backoff(&self) -> Backoff {
        match self {
            Self::Written | Self::Raced => RACED,
            Self::Unread(failure) if failure.reason == GuardReason::Forbidden => REFUSED,
            Self::Denied(_) | Self::Unread(_) | Self::Failed(_) => FAILED,
            Self::Refused(_) => REFUSED,
        }
    }
}

impl Releases {
    /// Forgets the attempts that this plan no longer calls for.
    pub fn follow(&mut self, plan: &Plan) {
        self.0.retain(|name, Release { secret, outcome, .. }| {
            plan.secrets.get(name).is_some_and(|planned| {
                let is_shown = matches!(outcome, Outcome::Written) && planned.secret.version() != secret.version();
                planned.releases && planned.secret.uid == secret.uid && !is_shown
            })
        });
    }

    /// Corrects the plan for the report. Returns the Secrets whose release has no known outcome yet.
    pub fn correct(&self, plan: &mut Plan) -> Vec<Box<str>> {
        let untried = plan.secrets.iter().filter(|(name, planned)| planned.releases && !self.0.contains_key(*name));
        let mut open: Vec<_> = untried.map(|(name, _)| name.clone()).collect();
        for (name, Release { outcome, .. }) in &self.0 {
            match outcome {
                Outcome::Written => {}
                Outcome::Raced => open.push(name.clone()),
                Outcome::Denied(why) => plan.mark_unreleased(name, why),
                Outcome::Unread(failure) | Outcome::Failed(failure) | Outcome::Refused(failure) => {
                    plan.report_failure(name, failure);
                    plan.mark_unreleased(name, &failure.message);
                }
            }
        }
        open
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.0.values().map(|attempt| attempt.retry.left(Instant::now())).min()
    }

    /// How the last try for this Secret ended.
    pub fn outcome(&self, planned: &SecretPlan) -> Option<&Outcome> {
        Some(&self.0.get(&planned.secret.name)?.outcome)
    }

    /// The plan's releases that are due. Not all may be reached, so the untried come first, and then the longest due.
    pub fn due<'p>(&self, plan: &'p Plan) -> Vec<&'p SecretPlan> {
        let retry = |planned: &SecretPlan| self.0.get(&planned.secret.name).map(|it| it.retry).unwrap_or_default();
        let now = Instant::now();
        let mut due = Vec::from_iter(plan.secrets.values().filter(|it| it.releases && retry(it).is_due(now)));
        due.sort_by_key(|planned| retry(planned).due());
        due
    }

    /// Notes how a batch of tries ended, and returns the first failure.
    pub fn note(&mut self, mut outcomes: Vec<(Arc<SecretInfo>, Outcome)>) -> Option<Failure> {
        outcomes.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        let first_failure = outcomes.iter().find_map(|(_, outcome)| outcome.failure()).cloned();
        // Releases that failed alike get the same jitter, so that one set of live reads serves them all again.
        let mut drawn = Vec::new();
        for (secret, outcome) in outcomes {
            // A write that succeeds ends a run of failures. One that the cache never shows must back off all the same.
            let is_written = |outcome: &Outcome| matches!(outcome, Outcome::Written);
            let earlier = self.0.get(&secret.name).filter(|it| !is_written(&outcome) || is_written(&it.outcome));
            let mut retry = earlier.map(|attempt| attempt.retry).unwrap_or_default();
            let (backoff, pause) = (outcome.backoff(), outcome.failure().and_then(|failure| failure.retry_after));
            let alike = (retry.failures(), backoff, pause);
            match drawn.iter().find(|(other, _)| *other == alike) {
                Some((_, shared)) => retry = *shared,
                None => {
                    retry.fail(backoff, Instant::now(), pause);
                    drawn.push((alike, retry));
                }
            }
            self.0.insert(secret.name.clone(), Release { secret, outcome, retry });
        }
        first_failure
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn releases_that_failed_together_are_due_together() {
        let secret = |number: u8| Arc::new(SecretInfo::new(&from_value(json!({"name": number.to_string()})).unwrap()));
        let mut releases = Releases::default();
        for _ in 0..3 {
            releases.note((0..50).map(|number| (secret(number), Outcome::Denied(String::new()))).collect());
            assert_eq!(BTreeSet::from_iter(releases.0.values().map(|release| release.retry.due())).len(), 1);
        }
    }
}
