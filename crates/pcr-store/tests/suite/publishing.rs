//! The policies in a real Rego engine, and the decisions that no scenario reaches.

use std::collections::BTreeMap;

use kube::ResourceExt;
use pcr_store::{
    api::{AdminSchema, ApprovedImage, ApprovedImageSpec, ApprovedImageStatus, AttestationKey, IMPORTED},
    boot::{
        event::Digest,
        machine::{Machine, Variables},
    },
    import::stored,
    status::Reason,
    trustee::{
        ATTESTATION_POLICY, RESOURCE_POLICY,
        client::{request_size, write_request},
        delivery::{self, Held, Writer},
        managed,
        report::{self, Step},
        wanted::{Approved, Wanted, ak_public, wanted},
    },
    upstream::UpstreamKey,
};
use pcr_store_scenarios::fixtures::pe::Pe;
use serde_json::{Value, json};
use trustee_double::policy;

use crate::{assert_fails, predict, uki};

fn image(name: &str, loader: u16) -> ApprovedImage {
    let machine = Machine { secure_boot: false, variables: Some(Variables::default()), ..Machine::default() };
    let binaries = uki(None, Some(&Pe::systemd_boot(loader).build()), &Pe::uki(257, name).build());
    let status = ApprovedImageStatus { first: predict(&binaries, &machine, &[]).unwrap(), ..Default::default() };
    ApprovedImage { status: Some(status), ..ApprovedImage::new(name, ApprovedImageSpec::default()) }
}

fn wanted_for(images: Vec<ApprovedImage>, limit: usize) -> Wanted {
    wanted(&Approved { images, keys: Vec::new(), upstream_keys: Ok(Vec::new()) }, limit)
}

fn quote(image: &ApprovedImage) -> Value {
    let pcrs = image.predictions().flat_map(|prediction| &prediction.pcrs);
    pcrs.map(|pcr| (format!("pcr{:02}", pcr.id), json!(pcr.value)))
        .chain([("ak_public".into(), json!("good"))])
        .collect()
}

#[test]
fn the_policy_accepts_only_real_combinations_from_trusted_keys() {
    let (old, new) = (image("old", 257), image("new", 262));
    let wanted = wanted_for(vec![old.clone(), new.clone()], 1 << 20);
    let mut values: BTreeMap<String, Value> =
        wanted.values.iter().map(|(name, value)| (name.to_string(), serde_json::from_str(value).unwrap())).collect();
    values.insert("trusted_aks".into(), json!(["good"]));
    let verdicts = |values: &BTreeMap<String, Value>, tpm: &Value| {
        [json!({"tpm": tpm}), json!({"az-snp-vtpm": {"tpm": tpm}})]
            .map(|claims| policy::executables(ATTESTATION_POLICY, values, &claims).unwrap())
    };
    let with = |claim: &str, value: Value| {
        let mut tpm = quote(&old);
        tpm[claim] = value;
        verdicts(&values, &tpm)
    };
    for real in [&old, &new, &image("new", 257)] {
        assert_eq!(verdicts(&values, &quote(real)), [3, 3]);
    }
    for claim in ["pcr04", "pcr07", "pcr11", "pcr14"] {
        assert_eq!(with(claim, json!(Digest::of("wrong"))), [33, 33], "{claim}");
        assert_eq!(with(claim, Value::Null), [33, 33], "{claim}");
    }
    assert_eq!(with("pcr11", quote(&new)["pcr11"].clone()), [33, 33], "each is approved, but not together");
    assert_eq!(with("ak_public", json!("stranger")), [33, 3]);
    assert_eq!(policy::executables(ATTESTATION_POLICY, &values, &json!({"sample": {}})).unwrap(), 33);
    assert_eq!(verdicts(&BTreeMap::new(), &quote(&old)), [33, 33]);
    values.insert("tpm_pcr_tuples".into(), json!([{}]));
    assert_eq!(verdicts(&values, &quote(&old)), [33, 33]);
}

#[test]
fn resources_go_only_to_an_affirming_verdict() {
    let allows =
        |status| policy::allows(RESOURCE_POLICY, &json!({"submods": {"cpu0": {"ear.status": status}}})).unwrap();
    assert_eq!([json!("affirming"), json!("warning"), Value::Null].map(allows), [true, false, false]);
}

#[test]
fn values_stay_as_they_are_rather_than_lose_an_image_that_is_in_use() {
    let mut images: Vec<_> = (0..4).map(|index| image(&index.to_string(), 257 + index)).collect();
    images.iter_mut().flat_map(|image| &mut image.status).for_each(|status| status.published = true);
    let overfull = wanted_for(images.clone(), 4096);
    images[0].status.as_mut().unwrap().first.pcrs[0].value = Digest::default();
    let damaged = wanted_for(images.clone(), 1 << 20);
    assert!(damaged.keep_pcrs.as_ref().unwrap().message.contains(&format!("image {}", images[0].name_any())));

    let writer = Writer {
        owner: "us",
        take_over: true,
        keep_resource_policy: false,
        require_trusted_key: false,
        policy_is_fresh: true,
    };
    for (wanted, reason) in [(overfull, Reason::TooLarge), (damaged, Reason::ListFailed)] {
        assert_eq!(wanted.keep_pcrs.as_ref().unwrap().reason, reason);
        let held = Held {
            digests: wanted.values.keys().map(|name| (*name, Digest::of("earlier"))).collect(),
            ..Held::default()
        };
        assert_eq!(delivery::plan(&wanted, &held, &writer).writes, ["trusted_aks"]);
        assert_eq!(
            delivery::plan(&wanted, &Held::default(), &writer).writes.len(),
            7,
            "an empty Trustee gets what there is"
        );
    }
}

#[test]
fn a_write_that_was_cut_short_is_still_ours_and_another_owners_record_stops_all() {
    let writer = |owner| Writer {
        owner,
        take_over: false,
        keep_resource_policy: false,
        require_trusted_key: false,
        policy_is_fresh: true,
    };
    let (first, second) = (wanted_for(vec![image("a", 257)], 1 << 20), wanted_for(Vec::new(), 1 << 20));
    let record = delivery::plan(&first, &Held::default(), &writer("us")).intent;
    let held =
        Held { digests: [("tpm_pcr4", Digest::of(&first.values["tpm_pcr4"]))].into(), record, ..Held::default() };
    assert_eq!(delivery::plan(&second, &held, &writer("us")).writes.len(), 7);
    let stranger = delivery::plan(&second, &held, &writer("them"));
    assert_eq!((stranger.writes.len(), stranger.intent), (0, None));
}

#[test]
fn the_policies_are_due_again_whenever_a_value_is() {
    let writer = Writer {
        owner: "us",
        take_over: true,
        keep_resource_policy: false,
        require_trusted_key: false,
        policy_is_fresh: true,
    };
    let wanted = wanted_for(vec![image("a", 257)], 1 << 20);
    let record = json!({"version": 1, "owner": "us", "values": {}, "policy": Digest::of("installed")});
    let mut held = Held {
        digests: wanted.values.iter().map(|(name, value)| (*name, Digest::of(value))).collect(),
        record: Some(serde_json::from_value(record.clone()).unwrap()),
        ..Held::default()
    };
    let noted = |held: &Held| json!(delivery::plan(&wanted, held, &writer).intent.unwrap())["policy"].clone();
    assert_eq!(noted(&held), record["policy"]);
    // Trustee restarted just before the record was written, so it has that and nothing else.
    held.digests.clear();
    assert_eq!(noted(&held), Value::Null);
}

#[test]
fn an_imported_key_keeps_its_standing_while_its_original_cannot_be_read() {
    let [first, second] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap().public_key_pem());
    let owner = json!({"apiVersion": "v1", "kind": "AttestationKey", "name": "node", "uid": "original"});
    let metadata = json!({"name": "node", "annotations": {IMPORTED: Digest::of(&first)}, "ownerReferences": [owner]});
    let mut copy: AttestationKey =
        serde_json::from_value(json!({"metadata": metadata, "spec": {"publicKey": first}})).unwrap();
    let holding = |public_key: &str| {
        Ok(vec![UpstreamKey {
            name: "node".into(),
            uid: "original".into(),
            public_key: public_key.into(),
            trusted: true,
        }])
    };
    let unlisted = || Err(Reason::ListFailed.because("forbidden"));
    for (step, upstream_keys, trusted) in [
        ("as imported", holding(&first), true),
        ("a slip", holding("a slip"), true),
        ("a failed list", unlisted(), true),
        ("another key", holding(&second), false),
        ("a failed list after that", unlisted(), false),
        ("a slip after that", holding("a slip"), false),
        ("gone, and the copy not yet collected", Ok(Vec::new()), false),
        ("back to the first", holding(&first), true),
    ] {
        let approved = Approved { images: Vec::new(), keys: vec![copy.clone()], upstream_keys };
        let published = &wanted(&approved, 1 << 20).values["trusted_aks"];
        assert_eq!(published.contains(&ak_public(&first).unwrap()), trusted, "{step}");
        let Step::Report(status) = report::key(&copy, &approved, None, jiff::Timestamp::UNIX_EPOCH) else {
            panic!("{step}: no status");
        };
        copy.status = Some(status);
    }
}

#[test]
fn the_size_of_a_request_is_known_beforehand() {
    for value in ["", "1", "12", "123"] {
        assert_eq!(request_size("name", value.len()), write_request("name", value).len());
    }
}

#[test]
fn the_admin_schema_follows_the_images_tag() {
    for (image, schema) in [
        ("r.example:5000/kbs:built-in-as-v0.20.0@sha256:00", AdminSchema::Personas),
        ("r.example/trusted-execution-clusters/kbs:v0.20.0", AdminSchema::Roles),
        ("r.example:5000/kbs@sha256:00", AdminSchema::Roles),
        ("kbs:v0.21.0", AdminSchema::Roles),
    ] {
        assert_eq!(managed::admin_schema(image), Ok(schema), "{image}");
    }
    assert_eq!(managed::admin_schema("kbs:v0.17.0").unwrap_err().reason, Reason::UnusableImage);
}

#[test]
fn stored_parts_are_taken_only_if_they_are_in_order_and_replay() {
    let names = ["EV_EFI_ACTION", "EV_SEPARATOR"].into_iter().chain(["EV_EFI_BOOT_SERVICES_APPLICATION"; 3]);
    let parts: Vec<Value> = names.map(|name| json!({"name": name, "hash": Digest::of("x")})).collect();
    let value = (0..5).fold(Digest::default(), |value, _| value.extend(Digest::of("x")));
    let entry = |value: Digest, parts: &[Value]| json!({"reference": "os", "pcrs": [{"id": 4, "value": value, "parts": parts}]});
    assert_eq!(stored::prediction(&entry(value, &parts), "os").unwrap().pcrs[0].events[4].id, "Pcr4Vmlinuz");
    assert_fails(stored::prediction(&entry(value, &parts), "other"), "another image");
    assert_fails(stored::prediction(&entry(Digest::default(), &parts), "os"), "do not replay");
    assert_fails(stored::prediction(&entry(value, &parts[1..]), "os"), "not in the order");
    assert_fails(stored::prediction(&json!([]), "os"), "cannot be read");
}
