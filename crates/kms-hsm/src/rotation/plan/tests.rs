//! The rules for one key and for standing by. `tests/planner` has the cases of whole clusters.

use KeyState::*;

use super::*;
use crate::rotation::status::held_by;

const DAY: Duration = Duration::from_secs(86_400);
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn clear() -> Evidence {
    Evidence { verified: true, just_used: false, unused_since: Some(NOW - DAY), retention: Some(DAY), blockers: vec![] }
}

#[test]
fn a_key_is_safe_to_disable_only_if_verified_and_unused_for_the_retention() {
    for (evidence, state) in [
        (clear(), Retired),
        (Evidence { retention: Some(DAY * 2), ..clear() }, Unused),
        (Evidence { retention: Some(Duration::MAX), ..clear() }, Unused),
        (Evidence { retention: None, ..clear() }, Unused),
        (Evidence { unused_since: None, ..clear() }, Unused),
        (Evidence { verified: false, ..clear() }, Unverified),
        (Evidence { verified: false, unused_since: None, ..clear() }, ReadOnly),
        (Evidence { just_used: true, ..clear() }, ReadOnly),
        (Evidence { just_used: true, verified: false, ..clear() }, ReadOnly),
    ] {
        assert_eq!(retirement(&evidence, NOW).0, state, "{evidence:?}");
    }
    let in_use = Evidence { just_used: true, unused_since: None, ..clear() };
    assert_eq!(retirement(&in_use, NOW).1, None, "the retention began while the key was in use");
}

#[test]
fn any_blocker_keeps_a_key_and_is_named() {
    let (a, b) = (|| "a".to_owned(), "b".to_owned());
    for (blocker, state, words) in [
        (Blocker::OutsideUse(OutsideUse { node: a(), at: NOW }), ReadOnly, "a client other than kube-apiserver"),
        (Blocker::ConfigurationUnproven("restart it".to_owned()), Unused, "restart it"),
        (Blocker::UsesNotCounted(vec![a()]), Unused, "on a does not count"),
        (Blocker::Fallback(vec![a(), b]), Unused, "on a, b would write"),
        (Blocker::NamedBySpec("spec.x".to_owned()), Unused, "spec.x names it"),
    ] {
        assert!(held_by(&blocker).contains(words), "{blocker:?}");
        assert_eq!(retirement(&Evidence { blockers: vec![blocker], ..clear() }, NOW).0, state, "{words}");
    }
}

#[test]
fn a_release_stands_by_until_the_others_lease_is_gone_or_has_lapsed() {
    let lease = |seconds| OtherLease { duration: Duration::from_secs(15), unchanged_for: Duration::from_secs(seconds) };
    for (other, expected) in [(Some(lease(0)), true), (Some(lease(14)), true), (Some(lease(15)), false), (None, false)]
    {
        assert_eq!(stands_by(other), expected, "{other:?}");
    }
}
