use handover_runtime::cache::Key;
use jiff::Timestamp;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::{source::SourceKind, workload::Kind};

fn id(name: &str) -> WorkloadId {
    let (namespace, name) = name.split_once('/').unwrap_or(("ns", name));
    WorkloadId { key: Key::new(namespace, name), kind: Kind::Deployment }
}

fn onto(content: &str) -> Vec<(SourceId, Digest)> {
    vec![(SourceId::new(SourceKind::Secret, "shared"), Digest::of([content]))]
}

fn request(expires: i64) -> SlotRequest {
    SlotRequest {
        rank: Rank { expires: Timestamp::from_second(expires).unwrap(), since: Timestamp::MIN },
        onto: onto("new"),
    }
}

fn waiting(expires: i64) -> SlotStatus {
    SlotStatus { slot: Slot::Waiting(request(expires).rank), outcome: None }
}

fn ended(failed: bool, content: &str) -> SlotStatus {
    SlotStatus { slot: Slot::None, outcome: Some(Outcome { failed, onto: onto(content) }) }
}

fn limiter(max_rollouts: usize, expected: &[&str]) -> RolloutLimiter {
    let mut limiter = RolloutLimiter::new(Limits { max_rollouts, max_failures: 2 });
    limiter.expect(expected.iter().map(|name| (id(name), false)));
    limiter
}

#[test]
fn the_certificate_that_expires_first_gets_the_next_slot() {
    let mut limiter = limiter(1, &[]);
    assert_eq!(limiter.admit(&id("first"), &request(9)), Admission::Granted);
    assert!(limiter.report(&id("late"), waiting(5)).is_empty() && limiter.report(&id("urgent"), waiting(1)).is_empty());
    assert_eq!(limiter.report(&id("first"), SlotStatus::default()), [id("urgent")]);
    assert_eq!(limiter.admit(&id("late"), &request(5)), Admission::Queued);
    assert_eq!(limiter.admit(&id("urgent"), &request(1)), Admission::Granted);
    assert_eq!(limiter.admit(&id("urgent"), &request(1)), Admission::Granted, "a further change keeps its slot");
    assert!(limiter.suspend(&id("urgent"), true).is_empty());
    assert_eq!(limiter.suspend(&id("urgent"), false), [id("late")]);
}

#[test]
fn nobody_is_admitted_before_every_workload_has_reported() {
    for cap in [0, 2] {
        let mut limiter = limiter(cap, &["due", "rolling"]);
        assert_eq!(limiter.admit(&id("due"), &request(1)), Admission::Queued);
        assert!(limiter.report(&id("due"), waiting(1)).is_empty());
        assert_eq!(limiter.report(&id("rolling"), SlotStatus { slot: Slot::Taken, outcome: None }), [id("due")]);
        assert_eq!(limiter.admit(&id("due"), &request(1)), Admission::Granted);
        assert_eq!(limiter.admit(&id("third"), &request(1)) == Admission::Granted, cap == 0);
    }
}

#[test]
fn failures_hold_the_rest_back_while_they_outnumber_successes() {
    let mut limiter = limiter(0, &[]);
    limiter.report(&id("a"), ended(true, "new"));
    limiter.report(&id("b"), ended(true, "earlier"));
    assert_eq!(limiter.admit(&id("next"), &request(1)), Admission::Granted);
    limiter.report(&id("b"), ended(true, "new"));
    let held = Admission::HeldBack("secret/shared failed (Deployment a, Deployment b)".to_owned());
    assert_eq!(limiter.admit(&id("last"), &request(1)), held);
    limiter.report(&id("last"), SlotStatus { slot: Slot::HeldBack, outcome: None });
    limiter.report(&id("next"), ended(false, "new"));
    assert_eq!(limiter.report(&id("other"), ended(false, "new")), [id("last")]);
    assert_eq!(limiter.admit(&id("last"), &request(1)), Admission::Granted);
}

#[test]
fn a_free_slot_goes_to_the_namespace_that_has_the_fewest() {
    let mut limiter = limiter(2, &[]);
    for name in ["a/1", "a/2"] {
        assert_eq!(limiter.admit(&id(name), &request(1)), Admission::Granted);
    }
    for (name, expires) in [("a/3", 1), ("a/4", 1), ("b/late", 9), ("b/early", 8)] {
        assert_eq!(limiter.admit(&id(name), &request(expires)), Admission::Queued);
    }
    for (ended, next, expires) in [("a/1", "b/early", 8), ("b/early", "b/late", 9), ("a/2", "a/3", 1)] {
        assert_eq!(limiter.report(&id(ended), SlotStatus::default()), [id(next)]);
        assert_eq!(limiter.admit(&id(next), &request(expires)), Admission::Granted);
    }
}

#[test]
fn after_a_start_a_namespace_waits_for_no_other_and_the_cap_holds() {
    let mut limiter = limiter(2, &["slow/due", "slow/unseen"]);
    limiter.expect([(id("slow/rolling"), true)].into_iter());
    assert_eq!(limiter.admit(&id("slow/due"), &request(1)), Admission::Queued);
    assert_eq!(limiter.admit(&id("a/1"), &request(2)), Admission::Granted);
    assert_eq!(limiter.admit(&id("a/2"), &request(2)), Admission::Queued);
    assert_eq!(limiter.report(&id("slow/rolling"), SlotStatus::default()), [id("a/2")]);
}

#[test]
fn namespaces_that_come_again_and_again_do_not_starve_one_that_waits() {
    let mut limiter = limiter(1, &[]);
    assert_eq!(limiter.admit(&id("a/1"), &request(1)), Admission::Granted);
    for name in ["a/2", "b/1", "c/1"] {
        limiter.report(&id(name), waiting(1));
    }
    let mut current = id("a/1");
    let mut order = Vec::new();
    for _ in 0..4 {
        let next = limiter.report(&current, SlotStatus::default()).remove(0);
        assert_eq!(limiter.admit(&next, &request(1)), Admission::Granted);
        if &*current.key.namespace != "a" {
            limiter.report(&current, waiting(1));
        }
        current = next;
        order.push(current.clone());
    }
    assert_eq!(order, ["b/1", "c/1", "a/2", "b/1"].map(id));
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Only those that the limiter wakes ask again, in any order, and rollouts end in any order.
    #[test]
    fn no_namespace_waits_for_ever_behind_another_and_no_slot_stays_empty(
        cap in 1..4usize,
        arrivals in prop::collection::vec((0..3usize, 0..50i64), 1..40),
        choices in prop::collection::vec(any::<prop::sample::Index>(), 64),
    ) {
        let mut limiter = limiter(cap, &[]);
        let mut choices = choices.iter().cycle();
        let (mut waiting, mut rolling, mut woken) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (number, (namespace, expires)) in arrivals.into_iter().enumerate() {
            let id = id(&format!("n{namespace}/{number}"));
            woken.extend(limiter.report(&id, SlotStatus { slot: Slot::Waiting(request(expires).rank), outcome: None }));
            waiting.insert(id, expires);
        }
        // How many slots have gone to others since a namespace that waits and has none had one.
        let mut passed_over: BTreeMap<_, usize> = BTreeMap::new();
        while !waiting.is_empty() {
            while !woken.is_empty() {
                let id = woken.swap_remove(choices.next().unwrap().index(woken.len()));
                if waiting.get(&id).is_some_and(|expires| limiter.admit(&id, &request(*expires)) == Admission::Granted) {
                    waiting.remove(&id);
                    rolling.push(id.clone());
                    woken.extend(limiter.due());
                    let mut left_out: BTreeSet<_> = waiting.keys().map(|id| id.key.namespace.clone()).collect();
                    left_out.retain(|namespace| rolling.iter().all(|id| id.key.namespace != *namespace));
                    left_out.into_iter().for_each(|namespace| *passed_over.entry(namespace).or_default() += 1);
                    passed_over.remove(&id.key.namespace);
                    prop_assert!(passed_over.values().all(|times| *times <= 2), "{passed_over:?}");
                }
            }
            prop_assert!(rolling.len() == cap || (rolling.len() < cap && waiting.is_empty()), "{rolling:?}");
            let ended = rolling.swap_remove(choices.next().unwrap().index(rolling.len()));
            woken.extend(limiter.report(&ended, SlotStatus::default()));
        }
    }
}
