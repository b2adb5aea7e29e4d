//! Whatever happens in whatever order: no roll is needless or onto garbage, and none is missed.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{
    api::State,
    limiter::Admission,
    rotation::model::{A, B, C, GARBAGE, Model},
};

#[derive(Debug, Clone)]
enum Change {
    Write(usize),
    Wait(i64),
    AddPod,
    AdvanceRollout,
    EditTemplate,
    Restart,
}

fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        (0..4usize).prop_map(Change::Write),
        (0..3i64).prop_map(Change::Wait),
        Just(Change::AddPod),
        Just(Change::AdvanceRollout),
        Just(Change::EditTemplate),
        Just(Change::Restart),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn pods_end_on_the_present_content_and_roll_only_for_that(changes in prop::collection::vec(change(), 0..30)) {
        let mut model = Model::adopted();
        for change in changes.into_iter().chain([Change::Write(1)]) {
            match change {
                Change::Write(which) => model.write([A, B, C, GARBAGE][which]),
                Change::Wait(seconds) => model.wait(seconds),
                Change::AddPod => model.add_pod(),
                Change::AdvanceRollout => model.advance_rollout(1),
                Change::EditTemplate => model.edit_template(),
                Change::Restart => model.restart(),
            };
            let is_needed = model.replicas.iter().any(|replica| replica.started_with != model.pair);
            let plan = model.reconcile();
            prop_assert!(plan.roll.is_none() || (is_needed && model.pair != GARBAGE), "a needless or harmful roll");
            prop_assert!(plan.report.finding.reason.state() != State::Current || !is_needed, "an old pod passed for current");
            let is_left = model.replicas.iter().any(|replica| replica.started_with != model.pair && replica.template == model.template);
            prop_assert!(!is_left || model.pair == GARBAGE, "no rollout would replace an old pod");
        }
        for _ in 0..2 {
            model.finish_rollout().reconcile();
        }
        prop_assert!(model.replicas.iter().all(|replica| replica.started_with == B), "a missed roll");
        let settled = model.record.clone();
        prop_assert_eq!(model.wait(9999).reconcile().report.finding.reason.state(), State::Current);
        prop_assert_eq!(model.record, settled);
    }

    /// The limiter never admits it, and the controller reconciles only when its last plan asked for that.
    #[test]
    fn no_trouble_of_others_lets_a_renewed_certificate_expire(left in 60..200_000i64, is_held_back: bool, settle in 0..30u64) {
        let mut model = Model::adopted();
        model.admission = if is_held_back { Admission::HeldBack(String::new()) } else { Admission::Queued };
        model.intervals.settle = std::time::Duration::from_secs(settle);
        let expires = model.now + jiff::SignedDuration::from_secs(left);
        model.record.as_mut().unwrap().sources[0].revisions[0].leaf.as_mut().unwrap().expires = expires;
        let mut plan = model.write(B).reconcile();
        while plan.roll.is_none() {
            // Within its last hour a workload is not held back, so the limiter's answer is that it is full.
            model.now = plan.wake.unwrap();
            if model.now.duration_until(expires).as_secs() <= 3600 {
                model.admission = Admission::Queued;
            }
            prop_assert!(model.now < expires, "it is still {:?} at the expiry", plan.report.finding.reason);
            plan = model.reconcile();
        }
    }
}
