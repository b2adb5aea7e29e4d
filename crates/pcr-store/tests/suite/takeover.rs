//! The cases of the first takeover that no scenario reaches.

use handover_common::conditions::Because;
use pcr_store::{
    api::{ACCEPT_DIFFERENCE, Finding, RESTORE_WINDOW, Reason, Trustee},
    publisher::{
        plan::{Inherited, desired, differences::on_takeover::Lists, takeover::blocker},
        snapshot::Approved,
    },
    rsa_key::ak_public,
    trustee::{record::Owner, values::KEYS},
    upstream::operator::{AdmittedNode, Operator, Theirs},
};
use serde_json::{Value, json};

use crate::publishing::{NOW, approving, key, left_by, rsa_key, trustee};

fn external(take_over: bool) -> Trustee {
    trustee(json!({"external": {"url": "http://kbs/", "adminKeySecretRef": {"name": "key"}, "takeOver": take_over}}))
}

fn waits(resource: &Trustee, approved: &Approved, listed: Option<&[&String]>) -> Option<Finding> {
    let lists = Lists::from_iter(listed.map(|claims| (KEYS, claims.iter().copied().cloned().collect())));
    blocker(resource, approved, &desired(approved, resource, &Inherited::default(), NOW), &lists)
}

/// Upstream has the node `a` with this key.
fn with_operator(public_key: &str, ours: &[(&str, Value)]) -> Approved {
    let claim = ak_public(public_key).unwrap();
    let node = AdmittedNode { name: "machine-a".into(), id: "a".into(), keys: vec![claim.clone()] };
    let theirs = Theirs { keys: [(claim, "ak-a".into())].into(), nodes: vec![node], ..Theirs::default() };
    let keys = ours.iter().map(|(name, spec)| key(name, spec.clone())).collect();
    Approved { operator: Operator::Present(Ok(theirs)), ..approving(Vec::new(), keys) }
}

#[test]
fn every_key_that_would_gain_or_lose_is_named() {
    let [a, b] = [(); 2].map(|()| rsa_key());
    let [claim_a, claim_b] = [&a, &b].map(|it| ak_public(it).unwrap());
    let (own, other) = (("a", json!({"publicKey": a})), ("b", json!({"publicKey": b})));
    let barred =
        [("a", json!({"publicKey": a, "resources": []})), ("b", json!({"publicKey": b, "resources": ["*/a/*"]}))];
    let (only_a, both) = ([&claim_a], [&claim_b, &claim_a]);
    for (ours, listed, words) in [
        (vec![own.clone()], Some(&only_a[..]), None),
        (vec![own.clone()], None, None),
        (vec![], None, Some("keys would be denied: ak-a")),
        (vec![own.clone()], Some(&both[..]), Some("keys would be denied: one that only Trustee has")),
        (vec![own.clone(), other.clone()], None, Some("keys would be admitted: b")),
        (vec![own, other], Some(&both[..]), None),
        (barred.to_vec(), Some(&both[..]), Some("another key: machine-a")),
    ] {
        let found = waits(&external(true), &with_operator(&a, &ours), listed);
        assert_eq!(found.is_some(), words.is_some(), "{found:?}");
        assert!(found.as_ref().zip(words).is_none_or(|(why, words)| why.message.contains(words)), "{found:?}");
    }
}

#[test]
fn an_acceptance_is_for_one_resource_and_the_key_behind_a_name() {
    let (approved, mut resource) = (with_operator(&rsa_key(), &[]), external(true));
    let message = waits(&resource, &approved, None).unwrap().message;
    let pasted = format!(" {}\r\n", message.rsplit('=').next().unwrap().to_uppercase());
    resource.metadata.annotations = Some([(ACCEPT_DIFFERENCE.to_owned(), pasted)].into());
    assert_eq!(waits(&resource, &approved, None), None);
    assert!(waits(&resource, &with_operator(&rsa_key(), &[]), None).is_some());
    let unlisted = Operator::Present(Err(Reason::ListFailed.because("forbidden")));
    let blind = Approved { operator: unlisted, ..Approved::default() };
    assert_eq!(waits(&resource, &blind, None).unwrap().reason, Reason::ListFailed);
    resource.metadata.uid = Some("another".to_owned());
    assert!(waits(&resource, &approved, None).is_some());
}

#[test]
fn a_key_that_stays_only_for_a_restore_hides_no_difference() {
    let (public_key, resource) = (rsa_key(), external(true));
    let earlier = with_operator(&public_key, &[("a", json!({"publicKey": public_key}))]);
    let left = left_by(&desired(&earlier, &resource, &Inherited::default(), NOW));
    let approved = with_operator(&public_key, &[]);
    for (now, reason) in [(NOW, Reason::Restoring), (NOW + RESTORE_WINDOW, Reason::AccessWouldChange)] {
        let found = blocker(&resource, &approved, &desired(&approved, &resource, &left, now), &Lists::new());
        assert_eq!(found.map(|why| why.reason), Some(reason));
    }
}

#[test]
fn a_takeover_outlasts_an_outage_and_ends_with_its_cause() {
    let taken = |url| json!({"ownership": {"url": url, "owner": "here/main", "takenOver": true}});
    let installed = json!({"type": "PolicyInstalled", "status": "True", "reason": "Installed", "message": "", "lastTransitionTime": NOW});
    for (status, take_over, seen, stays) in [
        (taken("http://kbs"), true, None, true),
        (taken("http://kbs"), true, Some("here/main"), true),
        (taken("http://kbs"), true, Some("there/main"), false),
        (taken("http://kbs"), false, None, false),
        (taken("http://other"), true, Some("here/main"), false),
        (json!({"conditions": [installed]}), true, None, true),
        (json!({}), true, Some("here/main"), false),
    ] {
        let resource = Trustee { status: serde_json::from_value(status.clone()).unwrap(), ..external(take_over) };
        let ownership = Owner::new(&resource, "here", "http://kbs/").ownership(seen, false);
        assert_eq!(ownership.unwrap().taken_over, stays, "{status} {take_over} {seen:?}");
    }
}
