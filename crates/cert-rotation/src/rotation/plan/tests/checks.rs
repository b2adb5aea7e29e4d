//! The checks that rest on the controller's own memory, and what is written.

use std::{sync::Arc, time::Duration};

use handover_runtime::process::Next;

use crate::{
    api::{Reason::*, Workload, record::Record},
    cluster::releases::Liveness,
    limiter::Admission,
    rotation::{
        Plan, Snapshot,
        memory::Step,
        model::{B, Model},
        plan::plan,
        snapshot::OtherRelease,
    },
};

/// A case in words, the change of a snapshot that makes it, and the plan's [`summary`].
type Case = (&'static str, fn(&mut Snapshot<'_>), &'static str);

const MINUTE: Duration = Duration::from_secs(60);

fn summary(plan: Plan) -> String {
    let when = |next| match next {
        Next::OnChange => "on a change",
        Next::After(_) | Next::Waiting(_) => "later",
    };
    match plan {
        Plan::Gather(evidence) => format!("gather {evidence:?}"),
        Plan::RequestSlot(_) => "request a slot".to_owned(),
        Plan::Requeue(next) => format!("requeue {}", when(next)),
        Plan::Suspend { reason, .. } => format!("suspend {reason:?}"),
        Plan::StandBy { reason, .. } => format!("stand by {reason:?}"),
        Plan::Forget { erase_record: true, .. } => "erase".to_owned(),
        Plan::Forget { next, .. } => format!("forget, again {}", when(next)),
        Plan::Update(update) if update.roll.is_some() => format!("roll, {:?}", update.write),
        Plan::Update(update) => format!("{:?}, {:?}", update.report.finding.reason, update.write),
    }
}

#[track_caller]
fn check(model: &Model, common: fn(&mut Snapshot<'_>), rows: &[Case]) {
    for (case, change, wanted) in rows {
        let mut snapshot = Snapshot { admission: Some(Admission::Granted), other_release: None, ..model.snapshot() };
        common(&mut snapshot);
        change(&mut snapshot);
        assert_eq!(summary(plan(&snapshot, model.now)), *wanted, "{case}");
    }
}

/// A workload whose source changed a minute ago.
fn due() -> Model {
    let mut model = Model::adopted();
    model.write(B).wait(60);
    model
}

fn workload<'a>(snapshot: &'a mut Snapshot<'_>) -> &'a mut Workload {
    Arc::make_mut(snapshot.workload.as_mut().unwrap())
}

fn record<'a>(snapshot: &'a mut Snapshot<'_>) -> &'a mut Record {
    Arc::make_mut(snapshot.record.as_mut().unwrap())
}

fn fail(snapshot: &mut Snapshot<'_>, step: Step) {
    let reason = if step == Step::Read { SourceUnreadable } else { WriteRefused };
    snapshot.memory.note_failure(step, reason, true, None, snapshot.instant);
}

fn asked(snapshot: &mut Snapshot<'_>, liveness: Liveness) {
    snapshot.other_release = Some(OtherRelease::Named(liveness, snapshot.instant + MINUTE));
}

fn unknown(is_throttled: bool) -> Liveness {
    Liveness::Unknown { cause: "".into(), is_throttled }
}

fn erase(snapshot: &mut Snapshot<'_>, restores: usize) {
    snapshot.memory.record = workload(snapshot).record.take();
    (0..restores).for_each(|_| snapshot.memory.count_restore(snapshot.instant));
}

/// Each row adds its blocker to all those above it.
#[test]
fn the_checks_come_in_their_documented_order() {
    let rows: &[Case] = &[
        ("nothing is in the way", |_| {}, "roll, Send"),
        ("the limiter is full", |s| s.admission = Some(Admission::Queued), "Queued, Send"),
        ("the limiter was not asked", |s| s.admission = None, "request a slot"),
        ("the change is dated ahead", |s| s.earliest_now = jiff::Timestamp::UNIX_EPOCH, "requeue later"),
        ("the reading is old", |s| s.is_reread = false, "gather RecentSources"),
        ("the last roll failed", |s| fail(s, Step::Roll), "suspend WriteRefused"),
        ("it is paused", |s| workload(s).opt_in.as_mut().unwrap().policy.paused = true, "Paused, Send"),
        ("the source is gone", |s| s.sources.as_mut().unwrap()[0].content = None, "SourceMissing, Skip"),
        ("the sources were not read", |s| s.sources = None, "gather Sources"),
        ("the record is another's", |s| s.release = "other/key", "gather OtherRelease"),
        ("the last read failed", |s| fail(s, Step::Read), "suspend SourceUnreadable"),
        ("the cache is behind", |s| s.memory.superseded = Some("1".into()), "requeue on a change"),
        ("a watch is down", |s| s.watch_gap = Some(NotWatched), "suspend NotWatched"),
        ("it opted out", |s| workload(s).opt_in = None, "forget, again on a change"),
    ];
    let model = due();
    let mut snapshot = Snapshot { admission: Some(Admission::Granted), other_release: None, ..model.snapshot() };
    for (case, change, wanted) in rows {
        change(&mut snapshot);
        assert_eq!(summary(plan(&snapshot, model.now)), *wanted, "{case}");
    }
}

#[test]
fn another_release_keeps_a_workload_until_it_is_proven_silent() {
    let rows: &[Case] = &[
        ("it answers", |s| asked(s, Liveness::Alive), "stand by OtherRelease"),
        ("we may not ask", |s| asked(s, unknown(false)), "stand by OtherRelease"),
        ("asking is throttled", |s| asked(s, unknown(true)), "stand by Throttled"),
        ("it is silent", |s| asked(s, Liveness::Silent), "roll, Send"),
        ("the record is unsigned", |s| record(s).served_by = None, "gather OtherRelease"),
        ("nobody wrote over ours", |s| s.other_release = Some(OtherRelease::Absent), "roll, Send"),
        ("an older one did", |s| s.other_release = Some(OtherRelease::Older(s.instant)), "stand by OtherRelease"),
        (
            "long ago",
            |s| (s.other_release, s.instant) = (Some(OtherRelease::Older(s.instant)), s.instant + MINUTE),
            "roll, Send",
        ),
    ];
    check(&due(), |s| s.release = "other/key", rows);
}

#[test]
fn opting_out_erases_only_our_own_record() {
    let rows: &[Case] = &[
        ("it is ours", |_| {}, "erase"),
        ("it is another's", |s| s.release = "other/key", "forget, again on a change"),
        ("the workload is gone", |s| s.workload = None, "forget, again on a change"),
        ("a watch is down", |s| s.watch_gap = Some(NotWatched), "forget, again later"),
        ("the last try failed", |s| fail(s, Step::Record), "forget, again later"),
    ];
    check(&Model::adopted(), |s| workload(s).opt_in = None, rows);
}

#[test]
fn a_record_is_written_only_when_that_is_needed_and_can_work() {
    let follow_nothing = |s: &mut Snapshot<'_>| (s.sources, workload(s).annotated) = (Some(Vec::new()), false);
    let erased_long_ago = |s: &mut Snapshot<'_>| {
        erase(s, 3);
        s.instant += MINUTE * 11;
    };
    let unwritable = |s: &mut Snapshot<'_>| {
        erase(s, 0);
        fail(s, Step::Record);
    };
    let rows: &[Case] = &[
        ("nothing changed", |_| {}, "StartedAfterChange, Skip"),
        ("there is nothing to record", follow_nothing, "NothingFollowed, Skip"),
        ("it was erased", |s| erase(s, 2), "StartedAfterChange, Send"),
        ("it is erased again and again", |s| erase(s, 3), "StartedAfterChange, Skip"),
        ("that was long ago", erased_long_ago, "StartedAfterChange, Send"),
        ("its last write failed", unwritable, "StartedAfterChange, Postpone"),
    ];
    check(&Model::adopted(), |_| {}, rows);
}

#[test]
fn no_trouble_with_the_record_blocks_a_roll() {
    let rows: &[Case] = &[
        ("it is erased again and again", |s| erase(s, 3), "roll, Send"),
        ("its last write failed", |s| fail(s, Step::Record), "roll, Send"),
        ("it was refused with the roll", |s| s.refusal = Some(String::new()), "roll, LeaveOut"),
    ];
    check(&due(), |_| {}, rows);
}

#[test]
fn a_refused_roll_that_queues_again_still_reports_the_refusal() {
    let rows: &[Case] = &[
        ("it is admitted", |_| {}, "roll, Send"),
        ("it queues", |s| s.admission = Some(Admission::Queued), "WriteRefused, Send"),
    ];
    let failed_long_ago = |s: &mut Snapshot<'_>| {
        fail(s, Step::Roll);
        s.instant += MINUTE;
    };
    check(&due(), failed_long_ago, rows);
}
