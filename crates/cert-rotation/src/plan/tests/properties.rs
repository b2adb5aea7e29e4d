//! Whatever happens in whatever order: no roll is needless or onto garbage, and none is missed.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::world::{A, B, C, GARBAGE, World};
use crate::{gate::Admission, plan::State};

#[derive(Debug, Clone)]
enum Step {
    Write(usize),
    Wait(i64),
    AddPod,
    AdvanceRollout,
    EditTemplate,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (0..4usize).prop_map(Step::Write),
        (0..3i64).prop_map(Step::Wait),
        Just(Step::AddPod),
        Just(Step::AdvanceRollout),
        Just(Step::EditTemplate),
        Just(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn pods_end_on_the_present_content_and_roll_only_for_that(steps in prop::collection::vec(step(), 0..30)) {
        let mut world = World::adopted();
        for step in steps.into_iter().chain([Step::Write(1)]) {
            match step {
                Step::Write(which) => world.write([A, B, C, GARBAGE][which]),
                Step::Wait(seconds) => world.wait(seconds),
                Step::AddPod => world.add_pod(),
                Step::AdvanceRollout => world.advance_rollout(1),
                Step::EditTemplate => world.edit_template(),
                Step::Restart => world.restart(),
            };
            let is_needed = world.replicas.iter().any(|replica| replica.holds != world.pair);
            let plan = world.reconcile();
            prop_assert!(plan.roll.is_none() || (is_needed && world.pair != GARBAGE), "a needless or harmful roll");
            prop_assert!(plan.report.reason.state() != State::Current || !is_needed, "an old pod passed for current");
            let is_left = world.replicas.iter().any(|replica| replica.holds != world.pair && replica.template == world.template);
            prop_assert!(!is_left || world.pair == GARBAGE, "no rollout would replace an old pod");
        }
        for _ in 0..2 {
            world.finish_rollout().reconcile();
        }
        prop_assert!(world.replicas.iter().all(|replica| replica.holds == B), "a missed roll");
        let settled = world.record.clone();
        prop_assert_eq!(world.wait(9999).reconcile().report.reason.state(), State::Current);
        prop_assert_eq!(world.record, settled);
    }

    /// The gate never admits it, and the controller looks only when its last plan asked for that.
    #[test]
    fn no_trouble_of_others_lets_a_renewed_certificate_expire(left in 60..200_000i64, is_held_back: bool, settle in 0..30u64) {
        let mut world = World::adopted();
        world.admission = if is_held_back { Admission::HeldBack(String::new()) } else { Admission::Queued };
        world.pace.settle = std::time::Duration::from_secs(settle);
        let expires = world.now + jiff::SignedDuration::from_secs(left);
        world.record.as_mut().unwrap().sources[0].eras[0].leaf.as_mut().unwrap().expires = expires;
        let mut plan = world.write(B).reconcile();
        while plan.roll.is_none() {
            // Within its last hour a workload is not held back, so the gate's answer is that it is full.
            world.now = plan.wake.unwrap();
            if world.now.duration_until(expires).as_secs() <= 3600 {
                world.admission = Admission::Queued;
            }
            prop_assert!(world.now < expires, "it is still {:?} at the expiry", plan.report.reason);
            plan = world.reconcile();
        }
    }
}
