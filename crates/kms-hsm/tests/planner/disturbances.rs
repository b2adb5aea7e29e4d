//! Reads that fail, and clocks that differ.

use handover_common::conditions;
use jiff::SignedDuration;
use kms_hsm::{
    api::{KEY_EXPIRING, KeyState, Phase, UP_TO_DATE},
    apiserver::{ApiServerMetrics, metric_hash},
    cause::Cause,
    heartbeat::Member,
    report::Failure,
    rotation::{Membership, Reason},
};

use crate::{fixtures::*, sim::Sim};

const TEN_MINUTES: SignedDuration = SignedDuration::from_mins(10);

fn throttle(seen: &mut Membership) {
    *seen = Membership {
        gap: Some("429".to_owned()),
        throttled: true,
        leases: seen.leases.clone(),
        ..Membership::default()
    };
}

fn reason<'a>(sim: &'a Sim, type_: &str) -> &'a str {
    &conditions::find(&sim.status().conditions, type_).unwrap().reason
}

#[test]
fn a_warning_outlasts_whatever_hides_its_cause() {
    let gaps: [fn(&mut Membership); 3] = [
        throttle,
        |seen| seen.reports.clear(),
        |seen| seen.reports.values_mut().for_each(|report| report.reported_at = START),
    ];
    for gap in gaps {
        let mut sim = Sim::new();
        sim.change = Box::new(|seen| {
            let check = &mut plugin(seen, "b").trials[0];
            check.expires_at = Some(START + DAY * 2);
            check.failure = Some(Failure { cause: Cause::KeyDisabled, message: String::new() });
        });
        sim.settles_on(Reason::KeyUnusable, "node b");
        sim.change = Box::new(gap);
        sim.settles_on(Reason::KeyUnusable, "node b");
        assert_eq!(reason(&sim, KEY_EXPIRING), "ExpiresSoon");
        sim.change = Box::new(|_| {});
        sim.settles_on(Reason::Verified, "v0");
        assert_eq!(reason(&sim, KEY_EXPIRING), "NoExpiry");
    }
}

#[test]
fn throttling_ends_neither_a_stall_nor_a_phase() {
    let mut sim = Sim::rotated();
    sim.want(0).settles_on(Reason::KeyReused, "v0");
    sim.change = Box::new(throttle);
    sim.settles_on(Reason::KeyReused, "v0");
    assert_eq!((reason(&sim, UP_TO_DATE), sim.state(0)), ("Throttled", KeyState::Unverified));

    let mut sim = Sim::new();
    sim.want(1).reconcile();
    sim.change = Box::new(throttle);
    sim.settles_on(Reason::Throttled, "429");
    assert_eq!(
        (sim.status().phase, sim.state(1), sim.status().nodes.len()),
        (Phase::ReadOnlyDeploy, KeyState::Staged, 2)
    );
}

#[test]
fn a_member_with_a_wrong_clock_counts_while_its_heartbeats_arrive() {
    for off in [TEN_MINUTES, -TEN_MINUTES] {
        let mut sim = Sim::new();
        let skew = move |seen: &mut Membership| {
            seen.leases[1].renewed += off;
            seen.reports.get_mut("b").unwrap().reported_at += off;
        };
        sim.change = Box::new(move |seen| {
            skew(seen);
            seen.heard = [Member::Agent("b".to_owned()), Member::ApiServer("apiserver-b".to_owned())].into();
        });
        sim.want(1).settles_on(Reason::Verified, "v1");
        sim.change = Box::new(skew);
        sim.settles_on(Reason::MembersDisagree, "stale reports: b");
    }
}

#[test]
fn a_use_is_judged_by_the_clusters_clock() {
    for off in [TEN_MINUTES, -TEN_MINUTES] {
        for (seconds_later, state) in [(1, KeyState::Retired), (15, KeyState::ReadOnly)] {
            let mut sim = Sim::rotated();
            let at = sim.now + SignedDuration::from_secs(seconds_later) + off;
            sim.servers[0].ahead = off;
            sim.servers[0].counters.last_reads.insert(metric_hash(&key(0).id()), (sim.now + off).as_second());
            sim.snapshot.status = Default::default();
            sim.change = Box::new(move |seen| plugin(seen, "a").uses = one_use(0, at, false));
            sim.settles_on(Reason::Verified, "v1");
            assert_eq!(sim.state(0), state, "{off} {seconds_later}");
        }
    }
}

#[test]
fn an_apiservers_start_is_compared_with_its_own_nodes_clock() {
    let hours = SignedDuration::from_hours;
    for (off, started, state) in [(hours(5), hours(4), KeyState::Retired), (hours(-1), -TEN_MINUTES, KeyState::Unused)]
    {
        let mut sim = Sim::rotated();
        sim.servers[1] =
            ApiServerMetrics { started: (sim.now + started).as_second().to_string(), config_hash: None, ..server("b") };
        sim.change = Box::new(move |seen| {
            let report = seen.reports.get_mut("b").unwrap();
            report.node_time = Some(report.reported_at + off);
        });
        sim.settles_on(Reason::Verified, "v1");
        assert_eq!(sim.state(0), state, "{}", sim.held_by(0));
    }
}
