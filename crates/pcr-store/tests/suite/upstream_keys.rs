//! The decisions about upstream's keys that no scenario reaches.

use handover_common::conditions::Because;
use pcr_store::{
    api::{AttestationKey, RESTORE_WINDOW, Reason, ResourcePattern},
    publisher::{
        plan::{Desired, Inherited, desired, finalizers::Evidence},
        snapshot::Approved,
        status::objects,
    },
    trustee::{
        policy::MAX_RESERVED_BYTES,
        values::{self, ACCESS, Access},
    },
    upstream::{GROUP, UpstreamKey},
};
use serde_json::{Value, json};

use crate::publishing::{NOW, left_by, rsa_key, trustee};

fn original(id: &str, public_key: &str) -> UpstreamKey {
    let (name, machine_id) = (id.to_owned(), Some(id.to_owned()));
    UpstreamKey {
        uid: name.clone(),
        name,
        public_key: public_key.into(),
        trusted: true,
        machine_id,
        ..Default::default()
    }
}

fn copy(id: &str, spec: Value) -> AttestationKey {
    let owner = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "AttestationKey", "name": id, "uid": id});
    serde_json::from_value(json!({"metadata": {"name": id, "ownerReferences": [owner]}, "spec": spec})).unwrap()
}

fn following(keys: Vec<UpstreamKey>) -> Approved {
    Approved { upstream_keys: Ok(keys), sees_upstream: true, ..Approved::default() }
}

fn access(desired: &Desired) -> Access {
    values::parse(&desired.values, ACCESS).unwrap()
}

fn after(earlier: &Inherited, approved: &Approved, spec: Value) -> Desired {
    desired(approved, &trustee(spec), earlier, NOW + RESTORE_WINDOW)
}

#[test]
fn an_imported_key_keeps_its_trust_while_its_original_cannot_be_read() {
    let [first, second] = [(); 2].map(|()| rsa_key());
    let (mut copy, claim) = (copy("a", json!({"publicKey": first})), original("a", &first).ak());
    let holding = |public_key: &str| following(vec![original("a", public_key)]);
    let unlisted = || Approved { upstream_keys: Err(Reason::ListFailed.because("forbidden")), ..Approved::default() };
    for (step, mut approved, trusted) in [
        ("as imported", holding(&first), true),
        ("a failed list", unlisted(), true),
        ("another key", holding(&second), false),
        ("a failed list after that", unlisted(), false),
        ("back to the first, with CRLF", holding(&first.replace('\n', "\r\n")), true),
        ("no key", holding("a slip"), false),
        ("back again", holding(&first), true),
        ("gone, and the copy not yet collected", following(Vec::new()), false),
    ] {
        approved.keys.push(copy.clone());
        let found = access(&after(&Inherited::default(), &approved, json!({})));
        assert_eq!(found.keys.contains_key(&claim), trusted, "{step}");
        copy.status = Some(objects::key(&copy, &approved, &Evidence::NoTrustee, None, NOW));
        copy.status = Some(objects::unready(&copy, &Reason::ListFailed.because("another reason"), NOW));
    }
}

#[test]
fn a_copy_that_cannot_be_listed_still_narrows_its_original() {
    let public_key = rsa_key();
    let mut approved = following(vec![original("a", &public_key)]);
    approved.keys.push(copy("a", json!({"publicKey": public_key, "resources": []})));
    let earlier = after(&Inherited::default(), &approved, json!({}));
    (approved.keys, approved.keys_unknown) = (Vec::new(), Some(Reason::ListFailed.because("forbidden")));
    let named = Vec::from_iter(access(&after(&left_by(&earlier), &approved, json!({}))).keys.into_values());
    assert_eq!(named, [Default::default()]);
}

#[test]
fn a_copy_that_is_restored_before_its_secret_withdraws_nothing_yet() {
    let public_key = rsa_key();
    let earlier = after(&Inherited::default(), &following(vec![original("a", &public_key)]), json!({}));
    let without_secret = UpstreamKey { trusted: false, registered_key: public_key.clone(), ..original("a", "") };
    for (is_removed, now, keys) in [(false, NOW, 1), (true, NOW, 0), (false, NOW + RESTORE_WINDOW, 0)] {
        let mut approved = following(vec![UpstreamKey { is_removed, ..without_secret.clone() }]);
        approved.keys.push(copy("a", json!({"publicKey": public_key})));
        assert_eq!(desired(&approved, &trustee(json!({})), &left_by(&earlier), now).keys, keys, "{is_removed} {now}");
    }
}

#[test]
fn only_a_path_that_a_key_has_named_outlasts_its_machine() {
    let mut approved = following(vec![original("a", &rsa_key())]);
    approved.machine_ids = ["a", "keyless", "*", "a/b", ".", "", "a b"].map(str::to_owned).into();
    let paths = |desired: &Desired| Vec::from_iter(access(desired).reserved.into_iter().map(|path| path.0));
    let earlier = after(&Inherited::default(), &approved, json!({}));
    assert_eq!(paths(&earlier), ["default/a/*", "default/keyless/*"]);
    let unlisted = Approved { upstream_keys: Err(Reason::ListFailed.because("forbidden")), ..Approved::default() };
    assert_eq!(paths(&after(&left_by(&earlier), &unlisted, json!({}))), paths(&earlier));
    assert_eq!(paths(&after(&left_by(&earlier), &following(Vec::new()), json!({}))), ["default/a/*"]);
}

#[test]
fn reservations_that_have_piled_up_keep_out_a_new_node_and_delay_no_removal() {
    let [stays, leaves, new] = ["b-stays", "c-leaves", "a-new-node"].map(|id| original(id, &rsa_key()));
    let mut full = access(&after(&Inherited::default(), &following(vec![stays.clone(), leaves]), json!({})));
    let gone = |number: usize| ResourcePattern(format!("default/{number:07}/*"));
    full.reserved.extend((0..(MAX_RESERVED_BYTES - 41) / 20).map(gone));
    let earlier = Inherited { values: [(ACCESS, values::to_json(&full))].into(), is_recorded: true };
    let approved = following(vec![new.clone(), stays.clone()]);
    let found = after(&earlier, &approved, json!({}));
    assert!(found.lacks_room && found.keep_keys.is_none());
    assert_eq!(Vec::from_iter(access(&found).keys.into_keys()), [stays.ak()]);
    let found = after(&earlier, &approved, json!({"sharedResources": [gone(0), gone(1)]}));
    assert!(!found.lacks_room && access(&found).keys.contains_key(&new.ak()));
}
