//! The keys and certificates of a managed Trustee, and the images that it takes.

use handover_runtime::clock;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use pcr_store::{
    api::{AdminSchema, Managed, Reason},
    managed::{keys, tls::KEY},
    managed::{
        keys::{ADMIN_PRIVATE, ADMIN_PUBLIC, Keys, TOKEN_KEY},
        plan::usable,
        rollout::ImageChoice,
        tls::{self, CA, CA_KEY, CERTIFICATE},
    },
    pem,
};
use rcgen::{KeyPair, PKCS_ED25519};

fn changed(before: &Keys, after: &Keys) -> Vec<String> {
    after.keys().filter(|name| before.get(*name) != after.get(*name)).cloned().collect()
}

#[test]
fn no_verdict_key_has_a_coordinate_that_begins_with_zero() {
    // One key in 128 has, so by chance alone this would pass once in 2,500 runs.
    for _ in 0..1000 {
        let keys = keys::complete(Keys::new()).unwrap();
        let key = KeyPair::from_pem(str::from_utf8(&keys[TOKEN_KEY].0).unwrap()).unwrap();
        assert!(key.public_key_raw()[1] != 0 && key.public_key_raw()[33] != 0);
    }
}

#[test]
fn an_admin_key_is_stored_as_version_1_of_pkcs8_and_stays_the_same_key() {
    let length = |keys: &Keys| pem::block(&keys[ADMIN_PRIVATE].0, "PRIVATE KEY").unwrap().len();
    let second = KeyPair::generate_for(&PKCS_ED25519).unwrap();
    let given = Keys::from([(ADMIN_PRIVATE.to_owned(), ByteString(second.serialize_pem().into()))]);
    let converted = keys::complete(given.clone()).unwrap();
    assert_eq!([&given, &converted, &keys::complete(Keys::new()).unwrap()].map(length), [83, 48, 48]);
    assert_eq!(converted[ADMIN_PUBLIC].0, second.public_key_pem().as_bytes());
    assert_eq!(keys::complete(converted.clone()).unwrap(), converted);
}

#[test]
fn only_the_servers_certificate_is_ever_renewed() {
    let (start, names) = (clock::now(), ["kbs.example".to_owned(), "10.0.0.1".to_owned()]);
    let first = tls::complete(Keys::new(), &names, start).unwrap();
    let after = |keys: &Keys, names: &[String], days: i64| {
        tls::complete(keys.clone(), names, start + SignedDuration::from_hours(24 * days)).map(|now| changed(keys, &now))
    };
    assert_eq!(after(&first, &names, 240).unwrap(), [""; 0]);
    for (names, days) in [(&names[..], 250), (&names[..], 36_500), (&names[..1], 0)] {
        assert_eq!(after(&first, names, days).unwrap(), [CERTIFICATE, KEY]);
    }

    let mut damaged = first.clone();
    damaged.remove(CA_KEY);
    assert_eq!(after(&damaged, &names, 0).unwrap_err().reason, Reason::InvalidSecret, "nodes still carry that CA");
    damaged.remove(CA);
    assert_eq!(after(&damaged, &names, 0).unwrap(), [CA, CA_KEY, CERTIFICATE, KEY]);
}

#[test]
fn a_tag_counts_only_where_it_says_that_the_image_is_too_old() {
    let spec = Managed::default();
    for image in ["r.example:5000/kbs:built-in-as-v0.20.0@sha256:00", "r.example:5000/kbs@sha256:00", "kbs"] {
        assert_eq!(usable(image, &spec), Ok(image));
    }
    assert_eq!(usable("kbs:v0.17.0", &spec).unwrap_err().reason, Reason::UnusableImage);
    assert!(usable("kbs:v0.17.0", &Managed { admin_schema: Some(AdminSchema::Roles), ..spec }).is_ok());
}

#[test]
fn the_last_good_image_comes_back_though_kubernetes_applies_no_deadline() {
    let down: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    for (reason, seconds, serving) in [
        ("NewReplicaSetAvailable", 300, "new"),
        ("NewReplicaSetAvailable", 301, "old"),
        ("ReplicaSetUpdated", 301, "new"),
    ] {
        let conditions = serde_json::json!([
            {"type": "Progressing", "status": "True", "reason": reason},
            {"type": "Available", "status": "False", "lastTransitionTime": down},
        ]);
        let template = serde_json::json!({"spec": {"containers": [{"name": "kbs", "image": "new"}]}});
        let main = serde_json::from_value(serde_json::json!({
            "spec": {"selector": {}, "template": template},
            "status": {"replicas": 1, "updatedReplicas": 1, "conditions": conditions},
        }))
        .unwrap();
        let plan =
            ImageChoice::new("new", Some("old"), None, [Some(&main), None], down + SignedDuration::from_secs(seconds));
        assert_eq!(plan.serving, serving, "{reason} after {seconds} s");
    }
}
