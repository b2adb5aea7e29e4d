#![allow(clippy::unwrap_used, reason = "the fuzz targets share the world of these tests")]
#![cfg_attr(not(test), allow(unused, reason = "the fuzz targets need only the world"))]

#[cfg(test)]
mod properties;
pub mod world;

use std::time::Duration;

use self::world::{A, B, C, GARBAGE, World};
use super::{Method, Reason::*};
use crate::{
    gate::{Admission, Place},
    material::canary_hash,
    optin::Wire,
    source::{DigestKey, Scope},
    workload::Obstacle,
};

#[test]
fn a_change_rolls_once_with_the_canary_hash() {
    let mut world = World::adopted();
    world
        .write(B)
        .expect(Rollout, 1)
        .advance_rollout(1)
        .expect(Rollout, 1)
        .finish_rollout()
        .expect(StartedAfterChange, 1);
    assert_eq!(world.stamp, Some(canary_hash(B.0.as_bytes(), B.1.as_bytes(), None)));
}

#[test]
fn the_old_content_coming_back_rolls_only_pods_that_started_in_between() {
    let mut world = World::adopted();
    world.write(GARBAGE).expect(Rejected, 0).wait(5).write(A).expect(StartedAfterChange, 0);
    world.wait(5).write(GARBAGE).expect(Rejected, 0).wait(5).add_pod().wait(5).write(A).expect(Rollout, 1);
}

#[test]
fn a_pair_that_loses_its_key_or_all_its_values_is_rejected() {
    World::adopted().write((B.0, "")).expect(Rejected, 0).wait(5).write(("", "")).expect(Rejected, 0);
}

#[test]
fn pods_of_the_same_second_are_told_apart_and_stay_so_after_a_restart() {
    World::adopted().add_pod().write(B).expect(Rollout, 1).finish_rollout().restart().expect(StartedAfterChange, 1);
    World::adopted().write(B).edit_template().finish_rollout().expect(StartedAfterChange, 0);
    // Without having seen the pods arrive, we cannot tell that they came after.
    World::adopted().write(B).edit_template().finish_rollout().restart().expect(Rollout, 1);
}

#[test]
fn another_tools_rollout_is_enough_unless_it_began_before_the_change() {
    let mut world = World::adopted();
    world.write(B).edit_template().expect(OtherRollout, 0).advance_rollout(1).expect(OtherRollout, 0);
    world.finish_rollout().expect(StartedAfterChange, 0);
    world.wait(5).edit_template().advance_rollout(1).wait(5).write(C).expect(Rollout, 1);
}

#[test]
fn a_spec_that_is_not_yet_observed_is_waited_for() {
    let mut world = World::adopted();
    world.observed = Some(false);
    world.write(B).expect(AwaitingStatus, 0).observed = Some(true);
    world.edit_template().expect(OtherRollout, 0);
}

#[test]
fn no_pods_means_no_roll_once_that_is_known() {
    let mut world = World::adopted();
    world.replicas.clear();
    world.write(B).expect(StartedAfterChange, 0);
    let mut world = World::adopted();
    (world.replicas, world.observed) = (Vec::new(), None);
    world.write(B).expect(Rollout, 1).expect(StartedAfterChange, 1).wait(5).write(A).expect(Rollout, 2);
}

#[test]
fn a_hash_that_is_already_on_the_template_does_not_swallow_a_roll() {
    let mut world = World::adopted();
    world.write(B).expect(Rollout, 1).finish_rollout().wait(5);
    world.write(C).edit_template().finish_rollout().expect(StartedAfterChange, 1).wait(5);
    assert_eq!(world.write(B).reconcile().roll.unwrap().method, Method::Touch(world.now));
}

#[test]
fn adopted_pods_older_than_the_last_write_are_unknown_until_a_roll_is_requested() {
    let mut world = World::new();
    world.write(B).wait(5).expect(StartedBeforeLastWrite, 0);
    assert_eq!(world.reconcile().report.sources[0].in_use_expiry, None);
    world.policy.request = Some("1".into());
    world.expect(Rollout, 1).expect(Rollout, 1).wait(1).finish_rollout().expect(StartedAfterChange, 1);
    world.policy.request = Some("2".into());
    world.expect(StartedAfterChange, 1);
}

#[test]
fn adopted_pods_older_than_the_certificate_are_stale() {
    let mut world = World::new();
    world.replicas[0].pod = crate::workload::Pod::supposed("2020-01-01T00:00:00Z".parse().unwrap());
    world.expect(PredatesCertificate, 0);
}

#[test]
fn pods_that_waited_for_their_secret_have_it() {
    for (has_started, reason, rolls) in [(false, StartedAfterChange, 0), (true, Rollout, 1)] {
        let mut world = World::new();
        world.replicas.iter_mut().for_each(|replica| replica.pod.started = replica.pod.started.filter(|_| has_started));
        world.delete().expect(SourceMissing, 0).write(B).expect(reason, rolls);
    }
}

#[test]
fn settling_starts_anew_with_each_change_up_to_its_bound() {
    let mut world = World::adopted();
    (world.pace.settle, world.pace.settle_max) = (Duration::from_secs(4), Duration::from_secs(10));
    for pair in [B, C, B, C] {
        world.write(pair).expect(Settling, 0).restart().wait(3);
    }
    world.write(B).expect(Rollout, 1);
}

#[test]
fn a_delay_counts_from_the_first_change() {
    let mut world = World::adopted();
    world.policy.delay = Some(Duration::from_secs(60));
    world.write(B).expect(Delay, 0).wait(59).write(C).restart().expect(Delay, 0).wait(1).expect(Rollout, 1);
}

#[test]
fn a_delay_that_is_removed_holds_no_longer() {
    let mut world = World::adopted();
    world.policy.delay = Some(Duration::from_secs(86_400));
    world.write(B).expect(Delay, 0).wait(60).policy.delay = None;
    world.expect(Rollout, 1);
}

#[test]
fn a_window_holds_a_roll_unless_the_certificate_in_use_would_expire_first() {
    for window in ["03:00-04:00 UTC".parse().unwrap(), crate::window::Windows::default()] {
        let mut world = World::adopted();
        world.policy.windows = Some(window);
        let wake = world.write(B).expect(Window, 0).reconcile().wake.unwrap();
        world.now = wake;
        world.expect(Rollout, 1);
    }
    let mut world = World::adopted();
    world.policy.windows = "03:00-04:00 UTC".parse().ok();
    world.record.as_mut().unwrap().sources[0].eras[0].leaf.as_mut().unwrap().expires =
        "2030-01-01T03:30:00Z".parse().unwrap();
    world.write(B).expect(Rollout, 1);
}

#[test]
fn the_cap_yields_a_quarter_of_an_hour_before_the_expiry_and_the_roll_takes_no_place() {
    let mut world = World::adopted();
    world.admission = Admission::Queued;
    world.record.as_mut().unwrap().sources[0].eras[0].leaf.as_mut().unwrap().expires =
        "2030-01-01T03:30:00Z".parse().unwrap();
    world.now = world.write(B).expect(Queued, 0).wait(60).reconcile().wake.unwrap();
    assert_eq!(world.now.to_string(), "2030-01-01T03:15:00Z");
    let plan = world.wait(-1).expect(Queued, 0).wait(1).reconcile();
    assert_eq!((plan.roll.unwrap().ticket.is_some(), plan.seat.place), (false, Place::None));
    assert_eq!(world.expect(Rollout, 1).reconcile().seat.place, Place::None);
}

#[test]
fn a_stalled_rollout_gives_up_its_place_and_counts_as_failed() {
    let mut world = World::adopted();
    world.write(B).expect(Rollout, 1).wait(500).advance_rollout(1).wait(599);
    assert_eq!(world.reconcile().seat.place, Place::Holding);
    let seat = world.wait(1).expect(Stalled, 1).reconcile().seat;
    assert_eq!((seat.place, seat.outcome.unwrap().failed), (Place::None, true));
}

#[test]
fn a_rollout_that_never_ends_does_not_hold_its_place_for_ever() {
    let mut world = World::adopted();
    world.write(B).expect(Rollout, 1);
    let places: Vec<Place> =
        (0..8).map(|_| world.wait(500).add_pod().expect(Rollout, 1).reconcile().seat.place).collect();
    assert_eq!(places[6..], [Place::Holding, Place::None]);
}

#[test]
fn new_pods_that_never_come_up_are_a_failure_even_when_the_old_ones_are_gone() {
    let mut world = World::adopted();
    world.write(B).expect(Rollout, 1).finish_rollout().replicas[1].pod.never_ready = true;
    world.expect(Rollout, 1).wait(600).expect(Stalled, 1);
}

#[test]
fn behind_an_obstacle_every_change_is_stamped_once() {
    let mut world = World::adopted();
    world.obstacle = Some(Obstacle::OnDelete);
    world.write(B).expect(Rollout, 1).expect(OnDelete, 1).wait(5).write(C).expect(Rollout, 2).expect(OnDelete, 2);
    world.wait(5).write(GARBAGE).expect(Rejected, 2).wait(5).write(C).expect(OnDelete, 2);
}

#[test]
fn a_reverted_stamp_is_tried_again_only_against_a_machine() {
    fn revert(world: &mut World) -> &mut World {
        (world.stamp, world.template) = (None, 0);
        world
    }
    let mut world = World::adopted();
    world.write(B);
    (1..=3).for_each(|rolls| _ = revert(world.expect(Rollout, rolls)));
    world.expect(StampReverted, 3);

    revert(World::adopted().write(B).expect(Rollout, 1).wait(60)).expect(StampReverted, 1);
    let mut world = World::adopted();
    revert(world.write(B).expect(Rollout, 1)).undone = true;
    world.expect(StampReverted, 1).undone = false;
    world.expect(StampReverted, 1);
}

#[test]
fn a_new_key_or_scope_rolls_nothing_and_loses_no_pending_roll() {
    let mut world = World::adopted();
    world.scope = Scope::Everything;
    world.expect(StartedAfterChange, 0).policy.paused = true;
    world.extra.insert("password", "changed");
    world.write(A).expect(Paused, 0).key = DigestKey::new(b"another");
    world.read().expect(Paused, 0).policy.paused = false;
    world.expect(Rollout, 1);
}

fn serve(world: &mut World) -> &mut World {
    let leaf = world.source().leaf().unwrap().id;
    world.served = world.replicas.iter().map(|replica| (replica.pod.tag, Ok(leaf))).collect();
    world
}

fn on_the_wire(reload_timeout: Option<Duration>) -> World {
    let mut world = World::adopted();
    world.policy.wire = Some(Box::new(Wire { port: 443, server_name: None, reload_timeout }));
    serve(world.expect(Unreachable, 0)).expect(Served, 0);
    world
}

#[test]
fn the_wire_spares_a_roll_only_when_asked_to_and_only_for_what_it_shows() {
    let minute = Some(Duration::from_secs(60));
    serve(on_the_wire(minute).write(B).expect(SelfReload, 0)).expect(Served, 0).restart().wait(99).expect(Served, 0);
    on_the_wire(minute).write(B).expect(SelfReload, 0).wait(60).expect(Rollout, 1);
    serve(on_the_wire(None).write(B)).expect(Rollout, 1);
    let mut world = on_the_wire(minute);
    world.extra.insert("ca.crt", C.0);
    world.write(A).expect(Rollout, 1);
}

#[test]
fn the_wire_does_not_vouch_for_a_ca_that_may_have_changed_unseen() {
    for (has_authority, reason) in [(false, Served), (true, StartedBeforeLastWrite)] {
        let mut world = World::new();
        world.extra.extend(has_authority.then_some(("ca.crt", C.0)));
        world.write(B).policy.wire = Some(Box::new(Wire { port: 443, server_name: None, reload_timeout: None }));
        serve(world.expect(StartedBeforeLastWrite, 0)).expect(reason, 0);
    }
}

#[test]
fn going_back_to_the_old_content_during_a_stuck_rollout_replaces_the_stuck_pod() {
    World::adopted().write(B).expect(Rollout, 1).wait(1).add_pod().wait(5).write(A).expect(Rollout, 2);
}

#[test]
fn a_removed_value_is_not_dated_by_an_earlier_write() {
    let mut world = World::adopted();
    world.extra.insert("ca.crt", C.0);
    world.write(A).expect(Rollout, 1).finish_rollout().wait(5).extra.clear();
    // The date is that of some write before the pods were replaced once more; the removal came after, and left none.
    world.write(A).wait(5).edit_template().finish_rollout().wait(5).restart().expect(Rollout, 2);
}

#[test]
fn pods_of_an_earlier_template_without_the_source_are_not_current() {
    let mut world = World::adopted();
    world.replicas.iter_mut().for_each(|replica| replica.pod.uses = Some([].into()));
    world.expect(StartedAfterChange, 0).obstacle = Some(Obstacle::OnDelete);
    let report = world.edit_template().expect(OnDelete, 0).reconcile().report;
    assert_eq!((report.old_pods, report.sources[0].in_use_expiry), (2, None));
}

#[test]
fn a_new_scope_does_not_forget_old_pods() {
    let mut world = World::adopted();
    world.write(GARBAGE).expect(Rejected, 0).scope = Scope::Unchecked;
    world.expect(Rollout, 1);
    let mut world = World::adopted();
    world.policy.paused = true;
    world.write(B).expect(Paused, 0).wait(5).write(B).restart().scope = Scope::Everything;
    world.expect(Paused, 0);
}

#[test]
fn pods_that_we_cannot_find_are_rolled_and_never_called_current() {
    let mut world = World::adopted();
    (world.hidden, world.active_at) = (true, Some(world.now));
    world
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
        let mut world = World::adopted();
        world.write(B).expect(Rollout, 1).finish_rollout().expect(StartedAfterChange, 1);
        world.record.as_mut().unwrap().roll.as_mut().unwrap().landed &= is_remembered;
        world.add_pod().replicas[2].pod.never_ready = true;
        world.replicas[1].pod.never_ready = is_remembered;
        world.expect(StartedAfterChange, 1);
    }
}

#[test]
fn the_time_behind_an_obstacle_is_no_stall() {
    let stuck_behind = |obstacle, reason| {
        let mut world = World::adopted();
        world.obstacle = Some(obstacle);
        world.write(B).expect(Rollout, 1).wait(9999).expect(reason, 1);
        world
    };
    let mut world = stuck_behind(Obstacle::Paused, RolloutPaused);
    world.obstacle = None;
    world.expect(Rollout, 1).wait(599).expect(Rollout, 1).wait(1).expect(Stalled, 1);
    let mut world = stuck_behind(Obstacle::OnDelete, OnDelete);
    let now = world.now;
    world.replicas.iter_mut().for_each(|replica| replica.pod.deleted = Some(now));
    world.expect(Rollout, 1);
}

#[test]
fn a_pod_that_waited_for_a_secret_to_be_created_again_has_it() {
    let mut world = World::adopted();
    world.delete().expect(SourceMissing, 0).replicas.clear();
    world.add_pod().replicas[0].pod.started = None;
    world.wait(5).delete().write(B).expect(StartedAfterChange, 0);
}

#[test]
fn another_tools_rollout_behind_a_partition_gets_no_stamp_on_top() {
    let mut world = World::adopted();
    world.obstacle = Some(Obstacle::Partition);
    world.write(B).edit_template().advance_rollout(1).expect(Partition, 0);
}

/// Adopted with a password beside its pair, and then given a key that cannot be compared with the former.
fn with_a_lost_key(meanwhile: impl FnOnce(&mut World) -> &mut World) -> World {
    let mut world = World::new();
    world.scope = Scope::Everything;
    world.extra.insert("password", "one");
    world.write(A).wait(5).edit_template().finish_rollout().expect(StartedAfterChange, 0).wait(5);
    meanwhile(&mut world).wait(5).key = DigestKey::new(b"another");
    world.restart();
    world
}

#[test]
fn a_lost_key_hides_no_change_and_makes_none_up() {
    with_a_lost_key(|world| world).expect(StartedAfterChange, 0);
    with_a_lost_key(|world| world.write(A)).expect(StartedBeforeLastWrite, 0);
    with_a_lost_key(|world| world.write(B)).expect(Rollout, 1);
    let mut world = with_a_lost_key(|world| {
        world.extra.clear();
        world.write(A)
    });
    world.expect(Rollout, 1).wait(1).finish_rollout().expect(StartedAfterChange, 1);
}

#[test]
fn a_write_under_a_lost_key_is_not_taken_for_the_content_of_a_rollout_under_way() {
    let mut world = with_a_lost_key(|world| {
        world.write(B).expect(Rollout, 1).advance_rollout(1).wait(5).extra.insert("password", "two");
        world.write(B)
    });
    world.expect(Rollout, 2);
}

#[test]
fn a_record_from_a_clock_that_was_ahead_delays_and_repeats_no_roll() {
    let mut world = World::adopted();
    world.policy.delay = Some(Duration::from_secs(10));
    world.wait(3600).write(B).expect(Delay, 0).wait(-3590).write(B).restart().expect(Delay, 0);
    world.wait(10).expect(Rollout, 1).finish_rollout().expect(StartedAfterChange, 1);
}

#[test]
fn a_removal_is_dated_by_the_reading_and_not_by_a_clock_that_lags() {
    let mut world = World::adopted();
    world.extra.insert("ca.crt", C.0);
    world.write(A).expect(Rollout, 1).wait(5).finish_rollout().extra.clear();
    world.write(A).restart().wait(-1).expect(Rollout, 2);
}

/// The plan does no I/O, so nothing is sent.
#[test]
fn a_pod_with_a_link_local_address_is_never_proven_on_the_wire() {
    let mut world = on_the_wire(None);
    world.replicas[0].pod.address = "169.254.0.1".parse().ok();
    world.expect(AddressRefused, 0);
}
