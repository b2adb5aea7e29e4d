//! Releases holds, on live reads alone.
//!
//! Those reads are a dozen requests. So a release that did not come off is put off, whatever events arrive, and is
//! then preceded by one request that tells whether its obstacle is still there.

use std::{
    collections::BTreeMap,
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};

use super::{
    controller::{Guard, Setback, WRITES_AT_ONCE, Write, plan_live},
    plan::{Plan, SecretPlan, Verdict},
};
use crate::{
    cluster::{Failure, Reason, SecretInfo, Snapshot, live},
    retry::{Pace, Retry},
};

const RACED: Pace = Pace::seconds(1, 30);
const FAILED: Pace = Pace::seconds(1, 120);
const REFUSED: Pace = Pace::seconds(10, 120);
/// For how long one round begins new writes. The rest wait for the next, so that slow admission neither lets the live
/// reads grow old nor keeps the status back.
const ROUND: Duration = Duration::from_secs(5);

/// The releases of one namespace that the caches call for, and that have been tried.
#[derive(Default)]
pub struct Releases(BTreeMap<Box<str>, Attempt>);

struct Attempt {
    secret: Arc<SecretInfo>,
    outcome: Outcome,
    retry: Retry,
}

#[derive(Clone)]
enum Outcome {
    /// The cache has yet to show it.
    Written,
    Raced,
    /// Live reads showed this reason to wait.
    Denied(String),
    Unread(Failure),
    Failed(Failure),
    Refused(Failure),
}

impl From<Result<(), Setback>> for Outcome {
    fn from(result: Result<(), Setback>) -> Self {
        match result {
            Ok(()) => Self::Written,
            Err(Setback::Lost) => Self::Raced,
            Err(Setback::Failed(failure)) => Self::Failed(failure),
            Err(Setback::Refused(failure)) => Self::Refused(failure),
        }
    }
}

impl Releases {
    /// Forgets the attempts that this plan no longer calls for.
    pub fn follow(&mut self, plan: &Plan) {
        self.0.retain(|name, Attempt { secret, outcome, .. }| {
            plan.secrets.get(name).is_some_and(|planned| {
                let is_shown = matches!(outcome, Outcome::Written) && planned.secret.version() != secret.version();
                planned.releases && planned.secret.uid == secret.uid && !is_shown
            })
        });
    }

    /// Makes the plan tell what is so. Returns the Secrets for which that is not yet known.
    pub fn correct(&self, plan: &mut Plan) -> Vec<Box<str>> {
        let untried = plan.secrets.iter().filter(|(name, planned)| planned.releases && !self.0.contains_key(*name));
        let mut open: Vec<_> = untried.map(|(name, _)| name.clone()).collect();
        for (name, Attempt { outcome, .. }) in &self.0 {
            match outcome {
                Outcome::Written => {}
                Outcome::Raced => open.push(name.clone()),
                Outcome::Denied(why) => plan.withhold(name, why),
                Outcome::Unread(failure) | Outcome::Failed(failure) | Outcome::Refused(failure) => {
                    plan.blame(name, failure);
                    plan.withhold(name, &failure.message);
                }
            }
        }
        open
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.0.values().map(|attempt| attempt.retry.left()).min()
    }

    /// Returns the failure, if it was one.
    fn note(&mut self, secret: &Arc<SecretInfo>, outcome: Outcome) -> Option<Failure> {
        let (pace, failure) = match &outcome {
            Outcome::Written | Outcome::Raced => (RACED, None),
            Outcome::Denied(_) => (FAILED, None),
            Outcome::Unread(failure) if failure.reason == Reason::Forbidden => (REFUSED, Some(failure.clone())),
            Outcome::Unread(failure) | Outcome::Failed(failure) => (FAILED, Some(failure.clone())),
            Outcome::Refused(failure) => (REFUSED, Some(failure.clone())),
        };
        // A write that succeeds ends a run of failures. One that the cache never shows must back off all the same.
        let is_written = |outcome: &Outcome| matches!(outcome, Outcome::Written);
        let earlier = self.0.get(&secret.name).filter(|earlier| !is_written(&outcome) || is_written(&earlier.outcome));
        let mut retry = earlier.map(|attempt| attempt.retry).unwrap_or_default();
        retry.put_off_after(pace, failure.as_ref());
        self.0.insert(secret.name.clone(), Attempt { secret: secret.clone(), outcome, retry });
        failure
    }
}

impl Guard<'_> {
    /// Tries the releases that are due. Returns what live reads showed, if any were made, and the first failure.
    pub(super) async fn release(
        &self,
        namespace: &str,
        cached: &Plan,
        releases: &mut Releases,
        awaits_heir: impl FnOnce(&Snapshot) -> bool,
    ) -> (Option<Snapshot>, Option<Failure>) {
        let is_due = |planned: &&SecretPlan| {
            planned.releases && releases.0.get(&planned.secret.name).is_none_or(|attempt| attempt.retry.is_due())
        };
        let mut due = Vec::from_iter(cached.secrets.values().filter(is_due));
        // A round may not reach them all, so the untried come first, and then those that have been due the longest.
        due.sort_by_key(|planned| releases.0.get(&planned.secret.name).map(|attempt| attempt.retry.due()));
        let (open, mut outcomes) = self.probe(namespace, due, releases).await;
        let mut seen = None;
        if !open.is_empty() {
            let mut note =
                |secret: &Arc<SecretInfo>, outcome| outcomes.insert(secret.name.clone(), (secret.clone(), outcome));
            match plan_live(&self.manager.client(), namespace, self.index.secrets(namespace), awaits_heir).await {
                Ok((snapshot, live)) => {
                    let mut proven = Vec::new();
                    for wanted in open {
                        match live.secrets.get(&wanted.secret.name) {
                            Some(planned) if planned.releases => proven.push(planned),
                            planned => _ = note(&wanted.secret, denial(wanted, planned, &snapshot)),
                        }
                    }
                    for (planned, result) in self.write_each(namespace, proven, Write::Release).await {
                        note(&planned.secret, result.into());
                    }
                    seen = Some(snapshot);
                }
                Err(error) => {
                    let failure = Failure::reading("the namespace or its guards", &error);
                    open.iter().for_each(|wanted| _ = note(&wanted.secret, Outcome::Unread(failure.clone())));
                }
            }
        }
        let failures = outcomes.into_values().map(|(secret, outcome)| releases.note(&secret, outcome));
        (seen, failures.fold(None, Option::or))
    }

    /// Returns the releases that are worth live reads, and those that would fail as they did last time.
    async fn probe<'p>(
        &self,
        namespace: &str,
        due: Vec<&'p SecretPlan>,
        releases: &Releases,
    ) -> (Vec<&'p SecretPlan>, BTreeMap<Box<str>, (Arc<SecretInfo>, Outcome)>) {
        let (mut open, mut failed, mut unwritten, mut listable) = (Vec::new(), Vec::new(), Vec::new(), BTreeMap::new());
        for planned in due {
            match releases.0.get(&planned.secret.name).map(|attempt| &attempt.outcome) {
                Some(Outcome::Failed(_) | Outcome::Refused(_)) => unwritten.push(planned),
                Some(outcome @ Outcome::Unread(Failure { unlisted: Some(kind), .. })) => {
                    let key = (&kind.group, &kind.plural);
                    let can_list = match listable.get(&key) {
                        Some(known) => *known,
                        None => live::can_list(&self.manager.client(), namespace, kind).await,
                    };
                    listable.insert(key, can_list);
                    if can_list { open.push(planned) } else { failed.push((planned, outcome.clone())) }
                }
                _ => open.push(planned),
            }
        }
        for (planned, result) in self.write_each(namespace, unwritten, Write::Rehearse).await {
            match result {
                Ok(()) | Err(Setback::Lost) => open.push(planned),
                Err(_) => failed.push((planned, result.into())),
            }
        }
        let noted =
            |(planned, outcome): (&SecretPlan, _)| (planned.secret.name.clone(), (planned.secret.clone(), outcome));
        (open, failed.into_iter().map(noted).collect())
    }

    /// Tries each Secret that one round reaches, whatever happens to the others.
    async fn write_each<'p>(
        &self,
        namespace: &str,
        secrets: Vec<&'p SecretPlan>,
        write: Write,
    ) -> Vec<(&'p SecretPlan, Result<(), Setback>)> {
        let began = Instant::now();
        let reached = stream::iter(secrets).take_while(|_| ready(began.elapsed() < ROUND));
        let writes = reached.map(async |planned| (planned, self.write(namespace, planned, write).await));
        writes.buffer_unordered(WRITES_AT_ONCE).collect().await
    }
}

/// Why live reads do not bear out a release that the caches call for.
fn denial(wanted: &SecretPlan, live: Option<&SecretPlan>, snapshot: &Snapshot) -> Outcome {
    let Some(live) = live else { return Outcome::Raced };
    let mut lifted = wanted.entries.iter().filter(|(_, entry)| entry.verdict.lifts());
    let why = |verdict: &Verdict| if let Verdict::Blocked(why) = verdict { Some(why.clone()) } else { None };
    let own = lifted.find_map(|(key, _)| why(&live.entries.get(key)?.verdict));
    // The cache has dropped the members of a summary that it takes for released.
    let Some(why) = own.or_else(|| live.entries().find_map(|entry| why(&entry.verdict))) else { return Outcome::Raced };
    let gap =
        snapshot.gaps().find(|gap| matches!(gap.reason, Reason::Forbidden | Reason::Throttled | Reason::ListFailed));
    gap.cloned().map_or(Outcome::Denied(why), Outcome::Unread)
}
