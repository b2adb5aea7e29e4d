use handover_runtime::cache::Key;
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

fn ticket(expires: i64) -> Ticket {
    Ticket {
        rank: Rank { expires: Timestamp::from_second(expires).unwrap(), since: Timestamp::MIN },
        onto: onto("new"),
    }
}

fn waiting(expires: i64) -> Seat {
    Seat { place: Place::Waiting(ticket(expires).rank), outcome: None }
}

fn ended(failed: bool, content: &str) -> Seat {
    Seat { place: Place::None, outcome: Some(Outcome { failed, onto: onto(content) }) }
}

fn gate(max_rollouts: usize, expected: &[&str]) -> Gate {
    let mut gate = Gate::new(Limits { max_rollouts, max_failures: 2 });
    gate.expect(expected.iter().map(|name| (id(name), false)));
    gate
}

#[test]
fn the_certificate_that_expires_first_gets_the_next_place() {
    let mut gate = gate(1, &[]);
    assert_eq!(gate.admit(&id("first"), &ticket(9)), Admission::Granted);
    assert!(gate.report(&id("late"), waiting(5)).is_empty() && gate.report(&id("urgent"), waiting(1)).is_empty());
    assert_eq!(gate.report(&id("first"), Seat::default()), [id("urgent")]);
    assert_eq!(gate.admit(&id("late"), &ticket(5)), Admission::Queued);
    assert_eq!(gate.admit(&id("urgent"), &ticket(1)), Admission::Granted);
    assert_eq!(gate.admit(&id("urgent"), &ticket(1)), Admission::Granted, "a further change keeps its place");
    assert!(gate.stand_aside(&id("urgent"), true).is_empty());
    assert_eq!(gate.stand_aside(&id("urgent"), false), [id("late")]);
}

#[test]
fn nobody_is_admitted_before_every_workload_has_reported() {
    for cap in [0, 2] {
        let mut gate = gate(cap, &["due", "rolling"]);
        assert_eq!(gate.admit(&id("due"), &ticket(1)), Admission::Queued);
        assert!(gate.report(&id("due"), waiting(1)).is_empty());
        assert_eq!(gate.report(&id("rolling"), Seat { place: Place::Holding, outcome: None }), [id("due")]);
        assert_eq!(gate.admit(&id("due"), &ticket(1)), Admission::Granted);
        assert_eq!(gate.admit(&id("third"), &ticket(1)) == Admission::Granted, cap == 0);
    }
}

#[test]
fn failures_hold_the_rest_back_while_they_outnumber_successes() {
    let mut gate = gate(0, &[]);
    gate.report(&id("a"), ended(true, "new"));
    gate.report(&id("b"), ended(true, "earlier"));
    assert_eq!(gate.admit(&id("next"), &ticket(1)), Admission::Granted);
    gate.report(&id("b"), ended(true, "new"));
    let held = Admission::HeldBack("secret/shared failed (Deployment a, Deployment b)".to_owned());
    assert_eq!(gate.admit(&id("last"), &ticket(1)), held);
    gate.report(&id("last"), Seat { place: Place::HeldBack, outcome: None });
    gate.report(&id("next"), ended(false, "new"));
    assert_eq!(gate.report(&id("other"), ended(false, "new")), [id("last")]);
    assert_eq!(gate.admit(&id("last"), &ticket(1)), Admission::Granted);
}

#[test]
fn a_free_place_goes_to_the_namespace_that_holds_the_fewest() {
    let mut gate = gate(2, &[]);
    for name in ["a/1", "a/2"] {
        assert_eq!(gate.admit(&id(name), &ticket(1)), Admission::Granted);
    }
    for (name, expires) in [("a/3", 1), ("a/4", 1), ("b/late", 9), ("b/early", 8)] {
        assert_eq!(gate.admit(&id(name), &ticket(expires)), Admission::Queued);
    }
    for (ended, next, expires) in [("a/1", "b/early", 8), ("b/early", "b/late", 9), ("a/2", "a/3", 1)] {
        assert_eq!(gate.report(&id(ended), Seat::default()), [id(next)]);
        assert_eq!(gate.admit(&id(next), &ticket(expires)), Admission::Granted);
    }
}

#[test]
fn after_a_start_a_namespace_waits_for_no_other_and_the_cap_holds() {
    let mut gate = gate(2, &["slow/due", "slow/unseen"]);
    gate.expect([(id("slow/rolling"), true)].into_iter());
    assert_eq!(gate.admit(&id("slow/due"), &ticket(1)), Admission::Queued);
    assert_eq!(gate.admit(&id("a/1"), &ticket(2)), Admission::Granted);
    assert_eq!(gate.admit(&id("a/2"), &ticket(2)), Admission::Queued);
    assert_eq!(gate.report(&id("slow/rolling"), Seat::default()), [id("a/2")]);
}

#[test]
fn namespaces_that_come_again_and_again_do_not_starve_one_that_waits() {
    let mut gate = gate(1, &[]);
    assert_eq!(gate.admit(&id("a/1"), &ticket(1)), Admission::Granted);
    for name in ["a/2", "b/1", "c/1"] {
        gate.report(&id(name), waiting(1));
    }
    let mut holder = id("a/1");
    let mut turns = Vec::new();
    for _ in 0..4 {
        let next = gate.report(&holder, Seat::default()).remove(0);
        assert_eq!(gate.admit(&next, &ticket(1)), Admission::Granted);
        if &*holder.key.namespace != "a" {
            gate.report(&holder, waiting(1));
        }
        holder = next;
        turns.push(holder.clone());
    }
    assert_eq!(turns, ["b/1", "c/1", "a/2", "b/1"].map(id));
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Only those that the gate calls up ask again, in any order, and rollouts end in any order.
    #[test]
    fn no_namespace_waits_for_ever_behind_another_and_no_place_stays_empty(
        cap in 1..4usize,
        arrivals in prop::collection::vec((0..3usize, 0..50i64), 1..40),
        choices in prop::collection::vec(any::<prop::sample::Index>(), 64),
    ) {
        let mut gate = gate(cap, &[]);
        let mut choices = choices.iter().cycle();
        let (mut waiting, mut holding, mut called) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (number, (namespace, expires)) in arrivals.into_iter().enumerate() {
            let id = id(&format!("n{namespace}/{number}"));
            called.extend(gate.report(&id, Seat { place: Place::Waiting(ticket(expires).rank), outcome: None }));
            waiting.insert(id, expires);
        }
        // How many places have gone to others since a namespace that waits and holds none had one.
        let mut passed_over: BTreeMap<_, usize> = BTreeMap::new();
        while !waiting.is_empty() {
            while !called.is_empty() {
                let id = called.swap_remove(choices.next().unwrap().index(called.len()));
                if waiting.get(&id).is_some_and(|expires| gate.admit(&id, &ticket(*expires)) == Admission::Granted) {
                    waiting.remove(&id);
                    holding.push(id.clone());
                    called.extend(gate.due());
                    let mut left_out: BTreeSet<_> = waiting.keys().map(|id| id.key.namespace.clone()).collect();
                    left_out.retain(|namespace| holding.iter().all(|id| id.key.namespace != *namespace));
                    left_out.into_iter().for_each(|namespace| *passed_over.entry(namespace).or_default() += 1);
                    passed_over.remove(&id.key.namespace);
                    prop_assert!(passed_over.values().all(|times| *times <= 2), "{passed_over:?}");
                }
            }
            prop_assert!(holding.len() == cap || (holding.len() < cap && waiting.is_empty()), "{holding:?}");
            let ended = holding.swap_remove(choices.next().unwrap().index(holding.len()));
            called.extend(gate.report(&ended, Seat::default()));
        }
    }
}
