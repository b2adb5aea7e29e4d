//! Decides the steps of a delivery, in their order here, and believes only what a test or a read-back shows.
//!
//! A value is read only when a test shows that something has changed, and cannot show what Trustee has.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use handover_common::conditions::Because;
use handover_runtime::backoff::{Backoff, Retry};

use super::{
    Desired, Inherited,
    contents::{self, Contents, Reads, Unread},
    delivered::{Delivered, Enforcing, LastDelivery, Repair, Test},
    differences::{Ours, on_takeover::Lists},
    enforcing,
    planner::Planner,
    takeover,
    writes::{self, Failures, PolicyKind, ValueWrites},
};
use crate::{
    api::{Finding, Reason},
    trustee::{
        record::RECORD,
        selftest::Observation,
        values::{self, KEYS, PCR_LISTS, is_about_keys, to_json},
    },
};

/// A retry may have to read values, so a lasting failure is not retried often. Any change is acted on at once.
const LONGEST_RETRY: Duration = Duration::from_secs(600);

/// The operator sends its two policies one after the other, and several times as a rollout goes on.
const REPEATS: u32 = 2;

/// The lists that the operator's policy reads. Its 0.2.2 also had one of PCR 7.
const OPERATORS_LISTS: [&str; 3] = [KEYS, "tpm_pcr4", "tpm_pcr14"];

/// One try at a delivery, with the test that it ended on.
pub(crate) struct Attempt {
    pub delivered: Delivered,
    pub test: Test,
    /// Whether another might get further.
    pub is_unfinished: bool,
}

impl Attempt {
    pub fn failed(planner: &Planner, test: Test, why: Finding) -> Self {
        Self { delivered: Delivered::nothing(planner.presumed.clone(), why), test, is_unfinished: true }
    }
}

/// The last delivery once more, if the first test shows that there is nothing to do.
pub(crate) fn unchanged(planner: &Planner, seen: &Observation, now: Instant) -> Option<LastDelivery> {
    let (last, presumed) = (planner.comparable().filter(|last| last.is_confirmed_by(seen, now))?, &planner.presumed);
    let desired = match planner.desired(&Inherited { values: presumed.values.clone(), is_recorded: true }) {
        same if same.values == presumed.values && last.circumstances == planner.circumstances => same,
        _ if last.delivered.owner.as_ref().is_some_and(|owner| *owner != planner.owner.id) => presumed.clone(),
        _ => return None,
    };
    let delivered = Delivered { desired, writes: 0, repair: None, ..last.delivered.clone() };
    Some(LastDelivery { delivered, test: last.test.clone(), ..*last })
}

/// The policies to put back before all else, if the operator has replaced them. A second test then shows whether the
/// values are still there, which saves a read while nodes attest.
pub(crate) fn policies_to_restore(planner: &Planner, seen: &Observation) -> Option<Vec<PolicyKind>> {
    let Planner { trustee, approved, .. } = planner;
    let was_in_force =
        planner.comparable().is_some_and(|last| !last.may_have_restarted && last.test.seen.proves_values());
    let is_replaced = seen.takes_token && seen.results.is_ok() && !seen.recognises_policy() && !seen.admits_strangers();
    let is_due = approved.operator.is_present() && trustee.has_taken_over() && was_in_force && is_replaced;
    is_due.then(|| writes::policies(trustee, seen, seen.proves_resource_policy(), &Failures::new()).ok())?
}

/// What follows the first test.
pub(crate) enum Step {
    /// Nothing may be written.
    Stop(Box<Attempt>),
    Write(Box<Changes>),
}

/// What to write, and what that rests on.
pub(crate) struct Changes {
    pub desired: Desired,
    pub writes: ValueWrites,
    contents: Contents,
    /// Why the takeover waits, if it does.
    blocker: Option<Finding>,
}

/// Decides what to write.
pub(crate) fn plan(planner: &Planner, before: &Test, reads: &Reads) -> Result<Step, Unread> {
    let Planner { trustee, owner, approved, presumed, .. } = planner;
    let (seen, take_over) = (&before.seen, trustee.is_ours_alone());
    let stop = |delivered| Ok(Step::Stop(Attempt { delivered, test: before.clone(), is_unfinished: false }.into()));
    let recorded = planner.last.and_then(|last| last.delivered.record.as_ref());
    // Without takeOver, only the record tells whether a name that was left out of the test is ours.
    let is_whole = take_over || planner.is_alone() || recorded.is_some();
    let (mut contents, desired) = if seen.proves_values() && seen.takes_token && is_whole {
        let contents = Contents::proven(&presumed.values, owner).remembering(recorded);
        let desired = planner.desired(&contents.inherited());
        (contents, desired)
    } else {
        let record = reads.one(RECORD)?;
        if let Some(rival) = owner.rival(record) {
            let why = owner.claim_required(&rival);
            let enforcing = enforcing::admits_strangers(seen, &why).unwrap_or_else(|| Enforcing::Unknown(why.clone()));
            return stop(Delivered { owner: Some(rival), enforcing, ..Delivered::nothing(presumed.clone(), why) });
        }
        contents::inspect(planner, record, reads)?
    };

    // Where the operator runs, our values go in while the takeover waits, as its policy reads none of them.
    let blocker = match takeover_blocker(planner, seen, &mut contents, &desired, reads)? {
        Some(why) if !approved.operator.is_present() => {
            let (enforcing, nothing) =
                (enforcing::waiting(seen, &why), Delivered::nothing(desired, takeover::in_brief(&why)));
            return stop(Delivered { enforcing, policy: Err(why), ..nothing });
        }
        blocker => blocker,
    };
    // While a takeover waits no test can prove the values, so the read-back of the last delivery counts.
    let was_proven =
        |it: &LastDelivery| !it.may_have_restarted && it.delivered.pcrs.is_ok() && it.delivered.keys.is_ok();
    contents.is_proven |= blocker.is_some() && planner.comparable().is_some_and(was_proven);
    let writes = writes::values(&desired.values, &contents, owner, take_over);
    Ok(Step::Write(Changes { desired, writes, contents, blocker }.into()))
}

/// Why the policies in force must stay for now, if so. Only lists that were read just now let a takeover begin.
fn takeover_blocker(
    planner: &Planner,
    seen: &Observation,
    contents: &mut Contents,
    desired: &Desired,
    reads: &Reads,
) -> Result<Option<Finding>, Unread> {
    let (Planner { trustee, approved, .. }, is_alone) = (planner, planner.is_alone());
    if !trustee.awaits_takeover() || seen.recognises_policy() {
        return Ok(None);
    }
    // If a takeover has waited before, an empty Trustee has only restarted, and its other writer will fill it again.
    // With our record there, the takeover was only cut short.
    let was_foreign = !contents.is_recorded && trustee.status.as_ref().is_some_and(|it| it.takeover_waits);
    let (mut lists, mut is_foreign) = (Lists::new(), was_foreign || !is_alone);
    let matters = |name: &&str| is_alone || (approved.operator.doubt().is_none() && OPERATORS_LISTS.contains(name));
    for (name, stored) in reads.get([KEYS].into_iter().chain(PCR_LISTS).filter(matters))? {
        let list = stored.text().map(values::items);
        is_foreign |= list.as_ref().is_some_and(|it| !it.is_empty()) && !contents.has_written(name, stored);
        lists.extend(list.map(|list| (name, list)));
        if is_alone {
            // The record then has it, so a takeover that is cut short does not wait again.
            contents.values.insert(name, stored.clone());
        }
    }
    Ok(is_foreign.then(|| takeover::blocker(trustee, approved, desired, &lists)).flatten())
}

/// What came of the writes.
pub(crate) struct Written {
    pub failures: Failures,
    /// Whether a policy was sent.
    pub installed: Result<bool, Finding>,
}

impl Changes {
    /// The policies to send once the values are written.
    pub fn policies(
        &self,
        planner: &Planner,
        before: &Observation,
        failures: &Failures,
    ) -> Result<Vec<PolicyKind>, Finding> {
        if self.blocker.is_some() {
            return Ok(Vec::new());
        }
        let has_resource_policy = before.proves_resource_policy() && planner.presumed.reserved == self.desired.reserved;
        writes::policies(planner.trustee, before, has_resource_policy, failures)
    }

    /// Whether the test before the writes may no longer show how Trustee is.
    pub fn need_test(&self, planner: &Planner, written: &Written) -> bool {
        !self.writes.copies.is_empty()
            || written.installed != Ok(false)
            || self.desired.values != planner.presumed.values
    }
}

/// The values that are not proven to be in Trustee.
pub(crate) struct Unproven {
    /// Those that we failed to write.
    failures: Failures,
    /// See [`outdated`].
    outdated: Failures,
}

/// Decides which values are proven. Where the test cannot prove them, those that were just written are read back.
pub(crate) fn verify(
    planner: &Planner,
    changes: &Changes,
    written: &Written,
    after: &Observation,
    reads: &Reads,
) -> Result<Unproven, Unread> {
    let mut failures = Failures::new();
    if !after.proves_values() {
        let Changes { desired, writes, .. } = changes;
        failures.clone_from(&written.failures);
        let names = writes.values.iter().copied().chain((!writes.values.is_empty()).then_some(RECORD));
        let record = to_json(&writes.record);
        for (name, stored) in reads.get(names.filter(|name| !written.failures.contains_key(name)))? {
            if stored.text() != Some(desired.values.get(name).unwrap_or(&record)) {
                failures.insert(name, dropped(name));
            }
        }
    }
    Ok(Unproven { failures, outdated: outdated(planner, after, changes, reads)? })
}

/// The lists that we wrote earlier and may no longer change, and through which a policy of someone else's still
/// admits what was withdrawn. The policy of the last release does.
fn outdated(planner: &Planner, seen: &Observation, changes: &Changes, reads: &Reads) -> Result<Failures, Unread> {
    let Changes { desired, contents, .. } = changes;
    let mut outdated = Failures::new();
    if planner.is_alone() || seen.proves_attestation_policy() {
        return Ok(outdated);
    }
    let trusted = Ours::new(planner.approved, desired);
    for (name, ours) in [(KEYS, trusted.keys()), (PCR_LISTS[0], trusted.values(4))] {
        if contents.recorded(name).iter().all(|digest| *digest == values::digest(&ours)) {
            continue;
        }
        let stored = reads.one(name)?;
        let listed: BTreeSet<String> = stored.text().map(values::items).unwrap_or_default();
        if contents.has_written(name, stored) && !listed.is_subset(&ours) {
            let why = planner.approved.operator.doubt().cloned().unwrap_or_else(|| {
                Reason::PolicyDiffers.because(format!(
                    "{name} is left to the operator and still has what was withdrawn, and the policy in force may \
                     read it: set external.takeOver, or install what `pcr-store policy attestation` prints"
                ))
            });
            outdated.insert(name, why);
        }
    }
    Ok(outdated)
}

/// What the attempt has shown. `tests` are the first one, the one before the writes, and the one after them.
pub(crate) fn conclude(
    planner: &Planner,
    changes: Changes,
    written: Written,
    unproven: Unproven,
    tests: [&Test; 3],
) -> Attempt {
    let (Changes { desired, writes, contents, blocker }, Unproven { mut failures, outdated }) = (changes, unproven);
    let ([first, before, after], installed, trustee) = (tests, written.installed, planner.trustee);
    let repair = repair(planner, &first.seen, &contents);
    let enforcing = blocker
        .as_ref()
        .map_or_else(|| enforcing::enforcing(&after.seen, trustee), |why| enforcing::waiting(&after.seen, why));
    let may_be_fixed = match enforcing.doubt().map(|why| why.reason) {
        _ if blocker.is_some() => false,
        Some(Reason::ValuesDiffer) => writes.foreign.is_empty(),
        Some(Reason::PolicyDiffers | Reason::AdmitsStrangers) => {
            trustee.takes_our_resource_policy() || (trustee.is_ours_alone() && !after.seen.proves_attestation_policy())
        }
        // A Trustee that can never be tested must not be read and written for ever.
        Some(Reason::TestInconclusive) => after.seen != before.seen,
        _ => false,
    };
    let is_unfinished = may_be_fixed || !failures.is_empty() || installed.is_err();

    failures.extend(writes.foreign.iter().map(|name| (*name, not_ours(name))).chain(outdated));
    let proof = |keys: bool| {
        let failure = failures.iter().find(|(name, _)| **name == RECORD || is_about_keys(name) == keys);
        failure.map_or(Ok(()), |(_, why)| Err(why.clone()))
    };
    let policy = match blocker.map_or(installed, Err) {
        _ if !trustee.is_ours_alone() => {
            Err(Reason::NotOurs.because("the policies are left alone, as takeOver is not set"))
        }
        Ok(_) => Ok(Reason::Installed.because("Trustee accepted the policies; Enforcing says whether it uses them")),
        Err(why) => Err(why),
    };
    let delivered = Delivered {
        pcrs: proof(false),
        keys: proof(true),
        // Where no test can be run, that it was accepted is all that will ever be known.
        is_in_force: after.seen.recognises_policy() || (policy.is_ok() && after.seen.results.is_err()),
        policy,
        owner: Some(planner.owner.id.clone()),
        known_images: (proof(false).is_ok() && desired.keep_pcrs.is_none()).then(|| desired.images.clone()),
        writes: writes.values.len(),
        record: Some(writes.record),
        repair: repair.filter(|_| !is_unfinished && failures.is_empty() && after.seen.results.is_ok()),
        unrecorded: None,
        enforcing,
        desired,
    };
    Attempt { delivered, test: after.clone(), is_unfinished }
}

/// What had gone from a Trustee that was in step at the last test.
fn repair(planner: &Planner, now: &Observation, contents: &Contents) -> Option<Repair> {
    let last = planner.comparable().map(|last| &last.test.seen);
    if !contents.is_recorded && planner.trustee.status.as_ref().is_some_and(|status| status.published) {
        return Some(Repair::Content);
    }
    let lost = |proves: fn(&Observation) -> bool| last.is_some_and(proves) && !proves(now);
    if lost(Observation::proves_values) && (now.recognises_policy() || now.results.is_err()) {
        return Some(Repair::Content);
    }
    let is_replaced = (planner.trustee.is_ours_alone() && lost(Observation::proves_attestation_policy))
        || (planner.trustee.takes_our_resource_policy() && lost(Observation::proves_resource_policy));
    is_replaced.then_some(Repair::Policy)
}

/// Whether the attempt is made once more, as the operator may have written between our writes and their test.
pub(crate) fn should_repeat(planner: &Planner, attempt: &Attempt, repeats: u32) -> bool {
    let Attempt { delivered, is_unfinished, .. } = attempt;
    let differs = delivered.enforcing.doubt().is_some_and(|why| why.reason == Reason::PolicyDiffers);
    repeats < REPEATS && planner.approved.operator.is_present() && delivered.policy.is_ok() && *is_unfinished && differs
}

/// What to remember of the last attempt. `first` is what the delivery's first test saw.
pub(crate) fn remember(planner: &Planner, attempt: Attempt, first: &Observation, now: Instant) -> LastDelivery {
    let (Attempt { mut delivered, test, is_unfinished }, circumstances) = (attempt, planner.circumstances);
    // The operator changes its objects before its lists, so those are read once more.
    let is_news = planner
        .last
        .is_some_and(|it| it.circumstances != circumstances || it.may_have_restarted || it.test.seen != *first);
    let waits = delivered.policy.as_ref().is_err_and(|why| why.reason == Reason::AccessWouldChange);
    let mut retry = Retry::default();
    if is_unfinished || (waits && is_news && planner.approved.operator.is_present()) {
        retry = planner.last.map_or(retry, |last| last.retry);
        retry.fail(Backoff::quick(LONGEST_RETRY), now, None);
    }
    delivered.known_images = delivered.known_images.or_else(|| planner.known_images());
    LastDelivery { delivered, test, circumstances, retry, may_have_restarted: false }
}

fn dropped(name: &str) -> Finding {
    Reason::WriteDropped.because(format!(
        "Trustee accepted a new {name} but does not hold it: v0.20.0 does that with LocalJson storage, and so do \
         replicas that share no storage"
    ))
}

fn not_ours(name: &str) -> Finding {
    Reason::NotOurs.because(format!("someone else wrote {name}: stop that writer, then set the Trustee's takeOver"))
}
