mod checks;
mod properties;

use std::time::Duration;

use super::{Method, Plan, plan};
use crate::{
    api::{Reason::*, annotations::TlsProbe},
    limiter::{Admission, Slot},
    material::canary_hash,
    rotation::model::{A, B, C, GARBAGE, Model},
    source::{DigestKey, Scope},
    workload::RolloutBlocker,
};

#[test]
fn a_change_rolls_once_with_the_canary_hash() {
    let mut model = Model::adopted();
    model
        .write(B)
        .expect(Rollout, 1)
        .advance_rollout(1)
        .expect(Rollout, 1)
        .finish_rollout()
        .expect(StartedAfterChange, 1);
    assert_eq!(model.stamp, Some(canary_hash(B.0.as_bytes(), B.1.as_bytes(), None)));
}

#[test]
fn the_old_content_coming_back_rolls_only_pods_that_started_in_between() {
    let mut model = Model::adopted();
    model.write(GARBAGE).expect(Rejected, 0).wait(5).write(A).expect(StartedAfterChange, 0);
    model.wait(5).write(GARBAGE).expect(Rejected, 0).wait(5).add_pod().wait(5).write(A).expect(Rollout, 1);
}

#[test]
fn a_pair_that_loses_its_key_or_all_its_values_is_rejected() {
    Model::adopted().write((B.0, "")).expect(Rejected, 0).wait(5).write(("", "")).expect(Rejected, 0);
}

#[test]
fn pods_of_the_same_second_are_told_apart_and_stay_so_after_a_restart() {
    Model::adopted().add_pod().write(B).expect(Rollout, 1).finish_rollout().restart().expect(StartedAfterChange, 1);
    Model::adopted().write(B).edit_template().finish_rollout().expect(StartedAfterChange, 0);
    // Without having seen the pods arrive, we cannot tell that they came after.
    Model::adopted().write(B).edit_template().finish_rollout().restart().expect(Rollout, 1);
}

/// `kubectl rollout undo` brings an old record back while the controller is down, and replaces every pod.
#[test]
fn an_old_record_cannot_date_a_write_in_the_second_of_its_last_change() {
    for (seconds_apart, reason, rolls) in [(1, StartedAfterChange, 2), (0, Rollout, 3)] {
        let mut model = Model::adopted();
        let old = model.write(B).expect(Rollout, 1).finish_rollout().record.clone();
        model.wait(seconds_apart).write(C).expect(Rollout, 2).wait(1).finish_rollout();
        model.wait(5).edit_template().finish_rollout().record = old;
        model.wait(5).restart().expect(reason, rolls);
    }
}

#[test]
fn another_tools_rollout_is_enough_unless_it_began_before_the_change() {
    let mut model = Model::adopted();
    model.write(B).edit_template().expect(OtherRollout, 0).advance_rollout(1).expect(OtherRollout, 0);
    model.finish_rollout().expect(StartedAfterChange, 0);
    model.wait(5).edit_template().advance_rollout(1).wait(5).write(C).expect(Rollout, 1);
}

#[test]
fn a_spec_that_is_not_yet_observed_is_waited_for() {
    let mut model = Model::adopted();
    model.observed = Some(false);
    model.write(B).expect(AwaitingStatus, 0).observed = Some(true);
    model.edit_template().expect(OtherRollout, 0);
}

#[test]
fn no_pods_means_no_roll_once_that_is_known() {
    let mut model = Model::adopted();
    model.replicas.clear();
    model.write(B).expect(StartedAfterChange, 0);
    let mut model = Model::adopted();
    (model.replicas, model.observed) = (Vec::new(), None);
    model.write(B).expect(Rollout, 1).expect(StartedAfterChange, 1).wait(5).write(A).expect(Rollout, 2);
}

#[test]
fn a_hash_that_is_already_on_the_template_does_not_swallow_a_roll() {
    let mut model = Model::adopted();
    model.write(B).expect(Rollout, 1).finish_rollout().wait(5);
    model.write(C).edit_template().finish_rollout().expect(StartedAfterChange, 1).wait(5);
    assert_eq!(model.write(B).reconcile().roll.unwrap().method, Method::Touch(model.now));
}

#[test]
fn adopted_pods_older_than_the_last_write_are_unknown_until_a_roll_is_requested() {
    let mut model = Model::new();
    model.write(B).wait(5).expect(StartedBeforeLastWrite, 0);
    assert_eq!(model.reconcile().report.sources[0].in_use_expiry, None);
    model.policy.request = Some("1".into());
    model.expect(Rollout, 1).expect(Rollout, 1).wait(1).finish_rollout().expect(StartedAfterChange, 1);
    model.policy.request = Some("2".into());
    model.expect(StartedAfterChange, 1);
}

#[test]
fn adopted_pods_older_than_the_certificate_are_stale() {
    let mut model = Model::new();
    model.replicas[0].pod = crate::workload::Pod::assumed("2020-01-01T00:00:00Z".parse().unwrap());
    model.expect(PredatesCertificate, 0);
}

#[test]
fn pods_that_waited_for_their_secret_have_it() {
    for (has_started, reason, rolls) in [(false, StartedAfterChange, 0), (true, Rollout, 1)] {
        let mut model = Model::new();
        model.replicas.iter_mut().for_each(|replica| replica.pod.started = replica.pod.started.filter(|_| has_started));
        model.delete().expect(SourceMissing, 0).write(B).expect(reason, rolls);
    }
}

#[test]
fn settling_starts_anew_with_each_change_up_to_its_bound() {
    let mut model = Model::adopted();
    (model.intervals.settle, model.intervals.settle_max) = (Duration::from_secs(4), Duration::from_secs(10));
    for pair in [B, C, B, C] {
        model.write(pair).expect(Settling, 0).restart().wait(3);
    }
    model.write(B).expect(Rollout, 1);
}

#[test]
fn a_delay_counts_from_the_first_change() {
    let mut model = Model::adopted();
    model.policy.delay = Some(Duration::from_secs(60));
    model.write(B).expect(Delay, 0).wait(59).write(C).restart().expect(Delay, 0).wait(1).expect(Rollout, 1);
}

#[test]
fn a_delay_that_is_removed_blocks_no_longer() {
    let mut model = Model::adopted();
    model.policy.delay = Some(Duration::from_secs(86_400));
    model.write(B).expect(Delay, 0).wait(60).policy.delay = None;
    model.expect(Rollout, 1);
}

#[test]
fn a_window_blocks_a_roll_unless_the_certificate_in_use_would_expire_first() {
    for window in ["03:00-04:00 UTC".parse().unwrap(), crate::window::Windows::default()] {
        let mut model = Model::adopted();
        model.policy.windows = Some(window);
        let wake = model.write(B).expect(Window, 0).reconcile().wake.unwrap();
        model.now = wake;
        model.expect(Rollout, 1);
    }
    let mut model = Model::adopted();
    model.policy.windows = "03:00-04:00 UTC".parse().ok();
    model.record.as_mut().unwrap().sources[0].revisions[0].leaf.as_mut().unwrap().expires =
        "2030-01-01T03:30:00Z".parse().unwrap();
    model.write(B).expect(Rollout, 1);
}

#[test]
fn the_cap_yields_a_quarter_of_an_hour_before_the_expiry_and_the_roll_takes_no_slot() {
    let mut model = Model::adopted();
    model.admission = Admission::Queued;
    model.record.as_mut().unwrap().sources[0].revisions[0].leaf.as_mut().unwrap().expires =
        "2030-01-01T03:30:00Z".parse().unwrap();
    model.now = model.write(B).expect(Queued, 0).wait(60).reconcile().wake.unwrap();
    assert_eq!(model.now.to_string(), "2030-01-01T03:15:00Z");
    model.wait(-1).expect(Queued, 0).wait(1);
    assert!(!matches!(plan(&model.snapshot(), model.now), Plan::RequestSlot(_)));
    let update = model.reconcile();
    assert_eq!((update.roll.is_some(), update.slot.slot), (true, Slot::None));
    assert_eq!(model.expect(Rollout, 1).reconcile().slot.slot, Slot::None);
}

#[test]
fn a_stalled_rollout_gives_up_its_slot_and_counts_as_failed() {
    let mut model = Model::adopted();
    model.write(B).expect(Rollout, 1).wait(500).advance_rollout(1).wait(599);
    assert_eq!(model.reconcile().slot.slot, Slot::Taken);
    let status = model.wait(1).expect(Stalled, 1).reconcile().slot;
    assert_eq!((status.slot, status.outcome.unwrap().failed), (Slot::None, true));
}

#[test]
fn a_rollout_that_never_ends_does_not_keep_its_slot_for_ever() {
    let mut model = Model::adopted();
    model.write(B).expect(Rollout, 1);
    let slots: Vec<Slot> = (0..8).map(|_| model.wait(500).add_pod().expect(Rollout, 1).reconcile().slot.slot).collect();
    assert_eq!(slots[6..], [Slot::Taken, Slot::None]);
}

#[test]
fn new_pods_that_never_come_up_are_a_failure_even_when_the_old_ones_are_gone() {
    let mut model = Model::adopted();
    model.write(B).expect(Rollout, 1).finish_rollout().replicas[1].pod.never_ready = true;
    model.expect(Rollout, 1).wait(600).expect(Stalled, 1);
}

#[test]
fn behind_a_blocker_every_change_is_stamped_once() {
    let mut model = Model::adopted();
    model.blocker = Some(RolloutBlocker::OnDelete);
    model.write(B).expect(Rollout, 1).expect(OnDelete, 1).wait(5).write(C).expect(Rollout, 2).expect(OnDelete, 2);
    model.wait(5).write(GARBAGE).expect(Rejected, 2).wait(5).write(C).expect(OnDelete, 2);
}

#[test]
fn a_reverted_stamp_is_tried_again_only_against_a_controller() {
    fn revert(model: &mut Model) -> &mut Model {
        (model.stamp, model.template) = (None, 0);
        model
    }
    let mut model = Model::adopted();
    model.write(B);
    (1..=3).for_each(|rolls| _ = revert(model.expect(Rollout, rolls)));
    model.expect(StampReverted, 3);

    revert(Model::adopted().write(B).expect(Rollout, 1).wait(60)).expect(StampReverted, 1);
    let mut model = Model::adopted();
    revert(model.write(B).expect(Rollout, 1)).undone = true;
    model.expect(StampReverted, 1).undone = false;
    model.expect(StampReverted, 1);
}

#[test]
fn a_new_key_or_scope_rolls_nothing_and_loses_no_pending_roll() {
    let mut model = Model::adopted();
    model.scope = Scope::Everything;
    model.expect(StartedAfterChange, 0).policy.paused = true;
    model.extra.insert("password", "changed");
    model.write(A).expect(Paused, 0).key = DigestKey::new(b"another");
    model.read().expect(Paused, 0).policy.paused = false;
    model.expect(Rollout, 1);
}

fn serve(model: &mut Model) -> &mut Model {
    let leaf = model.source().leaf().unwrap().id;
    model.served = model.replicas.iter().map(|replica| (replica.pod.uid_prefix, Ok(leaf))).collect();
    model
}

fn probed(reload_timeout: Option<Duration>) -> Model {
    let mut model = Model::adopted();
    model.policy.probe = Some(Box::new(TlsProbe { port: 443, server_name: None, reload_timeout }));
    serve(model.expect(Unreachable, 0)).expect(Served, 0);
    model
}

#[test]
fn a_probe_spares_a_roll_only_when_asked_to_and_only_for_what_it_shows() {
    let minute = Some(Duration::from_secs(60));
    serve(probed(minute).write(B).expect(SelfReload, 0)).expect(Served, 0).restart().wait(99).expect(Served, 0);
    probed(minute).write(B).expect(SelfReload, 0).wait(60).expect(Rollout, 1);
    serve(probed(None).write(B)).expect(Rollout, 1);
    let mut model = probed(minute);
    model.extra.insert("ca.crt", C.0);
    model.write(A).expect(Rollout, 1);
}

#[test]
fn a_probe_does_not_vouch_for_a_ca_that_may_have_changed_unseen() {
    for (has_authority, reason) in [(false, Served), (true, StartedBeforeLastWrite)] {
        let mut model = Model::new();
        model.extra.extend(has_authority.then_some(("ca.crt", C.0)));
        model.write(B).policy.probe = Some(Box::new(TlsProbe { port: 443, server_name: None, reload_timeout: None }));
        serve(model.expect(StartedBeforeLastWrite, 0)).expect(reason, 0);
    }
}

#[test]
fn going_back_to_the_old_content_during_a_stuck_rollout_replaces_the_stuck_pod() {
    Model::adopted().write(B).expect(Rollout, 1).wait(1).add_pod().wait(5).write(A).expect(Rollout, 2);
}

#[test]
fn a_removed_value_is_not_dated_by_an_earlier_write() {
    let mut model = Model::adopted();
    model.extra.insert("ca.crt", C.0);
    model.write(A).expect(Rollout, 1).finish_rollout().wait(5).extra.clear();
    // The date is that of some write before the pods were replaced once more; the removal came after, and left none.
    model.write(A).wait(5).edit_template().finish_rollout().wait(5).restart().expect(Rollout, 2);
}

#[test]
fn pods_of_an_earlier_template_without_the_source_are_not_current() {
    let mut model = Model::adopted();
    model.replicas.iter_mut().for_each(|replica| replica.pod.uses = Some([].into()));
    model.expect(StartedAfterChange, 0).blocker = Some(RolloutBlocker::OnDelete);
    let report = model.edit_template().expect(OnDelete, 0).reconcile().report;
    assert_eq!((report.old_pods, report.sources[0].in_use_expiry), (2, None));
}

#[test]
fn a_new_scope_does_not_forget_old_pods() {
    let mut model = Model::adopted();
    model.write(GARBAGE).expect(Rejected, 0).scope = Scope::Unchecked;
    model.expect(Rollout, 1);
    let mut model = Model::adopted();
    model.policy.paused = true;
    model.write(B).expect(Paused, 0).wait(5).write(B).restart().scope = Scope::Everything;
    model.expect(Paused, 0);
}

#[test]
fn pods_that_we_cannot_find_are_rolled_and_never_called_current() {
    let mut model = Model::adopted();
    (model.hidden, model.active_at) = (true, Some(model.now));
    model
        .expect(PodsNotFound, 0)
        .write(B)
        .expect(AwaitingStatus, 0)
        .wait(30)
        .expect(Rollout, 1)
        .expect(PodsNotFound, 1);
}

#[test]
fn a_later_pod_that_does_not_come_up_does_not_reopen_a_rollout() {
    for is_remembered in [true, false] {
        let mut model = Model::adopted();
        model.write(B).expect(Rollout, 1).finish_rollout().expect(StartedAfterChange, 1);
        model.record.as_mut().unwrap().roll.as_mut().unwrap().completed &= is_remembered;
        model.add_pod().replicas[2].pod.never_ready = true;
        model.replicas[1].pod.never_ready = is_remembered;
        model.expect(StartedAfterChange, 1);
    }
}

#[test]
fn the_time_behind_a_blocker_is_no_stall() {
    let stuck_behind = |blocker, reason| {
        let mut model = Model::adopted();
        model.blocker = Some(blocker);
        model.write(B).expect(Rollout, 1).wait(9999).expect(reason, 1);
        model
    };
    let mut model = stuck_behind(RolloutBlocker::Paused, RolloutPaused);
    model.blocker = None;
    model.expect(Rollout, 1).wait(599).expect(Rollout, 1).wait(1).expect(Stalled, 1);
    let mut model = stuck_behind(RolloutBlocker::OnDelete, OnDelete);
    let now = model.now;
    model.replicas.iter_mut().for_each(|replica| replica.pod.deleted = Some(now));
    model.expect(Rollout, 1);
}

#[test]
fn a_pod_that_waited_for_a_secret_to_be_created_again_has_it() {
    let mut model = Model::adopted();
    model.delete().expect(SourceMissing, 0).replicas.clear();
    model.add_pod().replicas[0].pod.started = None;
    model.wait(5).delete().write(B).expect(StartedAfterChange, 0);
}

#[test]
fn another_tools_rollout_behind_a_partition_gets_no_stamp_on_top() {
    let mut model = Model::adopted();
    model.blocker = Some(RolloutBlocker::Partition);
    model.write(B).edit_template().advance_rollout(1).expect(Partition, 0);
}

/// Adopted with a password beside its pair, and then given a key that cannot be compared with the former.
fn with_a_lost_key(meanwhile: impl FnOnce(&mut Model) -> &mut Model) -> Model {
    let mut model = Model::new();
    model.scope = Scope::Everything;
    model.extra.insert("password", "one");
    model.write(A).wait(5).edit_template().finish_rollout().expect(StartedAfterChange, 0).wait(5);
    meanwhile(&mut model).wait(5).key = DigestKey::new(b"another");
    model.restart();
    model
}

#[test]
fn a_lost_key_hides_no_change_and_makes_none_up() {
    with_a_lost_key(|model| model).expect(StartedAfterChange, 0);
    with_a_lost_key(|model| model.write(A)).expect(StartedBeforeLastWrite, 0);
    with_a_lost_key(|model| model.write(B)).expect(Rollout, 1);
    let mut model = with_a_lost_key(|model| {
        model.extra.clear();
        model.write(A)
    });
    model.expect(Rollout, 1).wait(1).finish_rollout().expect(StartedAfterChange, 1);
}

#[test]
fn a_write_under_a_lost_key_is_not_taken_for_the_content_of_a_rollout_under_way() {
    let mut model = with_a_lost_key(|model| {
        model.write(B).expect(Rollout, 1).advance_rollout(1).wait(5).extra.insert("password", "two");
        model.write(B)
    });
    model.expect(Rollout, 2);
}

#[test]
fn a_record_from_a_clock_that_was_ahead_delays_and_repeats_no_roll() {
    let mut model = Model::adopted();
    model.policy.delay = Some(Duration::from_secs(10));
    model.wait(3600).write(B).expect(Delay, 0).wait(-3590).write(B).restart().expect(Delay, 0);
    model.wait(10).expect(Rollout, 1).finish_rollout().expect(StartedAfterChange, 1);
}

#[test]
fn a_removal_is_dated_by_the_reading_and_not_by_a_clock_that_lags() {
    let mut model = Model::adopted();
    model.extra.insert("ca.crt", C.0);
    model.write(A).expect(Rollout, 1).wait(5).finish_rollout().extra.clear();
    model.write(A).restart().wait(-1).expect(Rollout, 2);
}

/// The plan does no I/O, so nothing is sent.
#[test]
fn a_pod_with_a_link_local_address_is_never_proven_by_a_probe() {
    let mut model = probed(None);
    model.replicas[0].pod.address = "169.254.0.1".parse().ok();
    model.expect(AddressRefused, 0);
}
