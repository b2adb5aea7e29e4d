//! The decisions about what to publish that no scenario reaches.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use pcr_store::{
    api::{
        ApprovedImage, ApprovedImageSpec, ApprovedImageStatus, AttestationKey, RESTORE_WINDOW, Reason, Ref, Trustee,
    },
    boot::{
        event::{Digest, replay},
        machine::{Machine, Variables},
    },
    cli::import::stored,
    publisher::{
        plan::{Desired, Inherited, contents::Contents, desired, writes},
        snapshot::{Approved, Lost},
    },
    registry::credentials::logins,
    rsa_key::ak_public,
    trustee::{
        client::{Stored, admin_key},
        record::{Owner, Record},
        values::{self, ACCESS, IMAGES, KEYS, NAMES, TUPLES, is_about_keys, needed_bytes, request_size, write_request},
    },
};
use serde_json::{Value, json};

use crate::{assert_fails, generated::pe::Pe, predict, uki};

pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;

pub fn image(name: &str, loader: u16) -> ApprovedImage {
    let machine = Machine { secure_boot: false, variables: Some(Variables::default()), ..Machine::default() };
    let binaries = uki(None, Some(&Pe::systemd_boot(loader).build()), &Pe::uki(257, name).build());
    let status = ApprovedImageStatus { first: predict(&binaries, &machine, &[]).unwrap(), ..Default::default() };
    ApprovedImage { status: Some(status), ..ApprovedImage::new(name, ApprovedImageSpec::default()) }
}

pub fn rsa_key() -> String {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().public_key_pem()
}

pub fn key(name: &str, spec: Value) -> AttestationKey {
    serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
}

/// One that was created just now.
pub fn trustee(spec: Value) -> Trustee {
    let metadata = json!({"name": "main", "uid": "resource", "creationTimestamp": NOW});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

pub fn approving(images: Vec<ApprovedImage>, keys: Vec<AttestationKey>) -> Approved {
    Approved { images, keys, platforms: ["default".to_owned()].into(), ..Approved::default() }
}

fn desired_for(approved: &Approved, limit: usize, inherited: &Inherited) -> Desired {
    desired(approved, &trustee(json!({"requestLimitBytes": limit})), inherited, NOW)
}

pub fn left_by(desired: &Desired) -> Inherited {
    Inherited { values: desired.values.clone(), is_recorded: true }
}

#[test]
fn values_without_an_account_of_their_images_stay_after_a_crd_was_deleted() {
    let mut earlier =
        left_by(&desired_for(&approving(vec![image("gone", 257)], vec![]), 1 << 20, &Inherited::default()));
    earlier.values.insert(IMAGES, "null".to_owned());
    let lost = Lost { images: true, ..Lost::default() };
    let approved = Approved { lost, ..approving(vec![image("new", 258)], vec![]) };
    let desired = desired(&approved, &trustee(json!({})), &earlier, NOW + RESTORE_WINDOW);
    assert_eq!(desired.keep_pcrs.unwrap().reason, Reason::CrdReinstalled);
    assert_eq!(desired.values[TUPLES], earlier.values[TUPLES]);
}

#[test]
fn values_stay_as_they_are_rather_than_lose_an_image_that_is_in_use() {
    let mut images: Vec<_> = (0..4).map(|index| image(&index.to_string(), 257 + index)).collect();
    images.iter_mut().flat_map(|image| &mut image.status).for_each(|status| status.published = true);
    let overfull = approving(images.clone(), Vec::new());
    images[0].status.as_mut().unwrap().first.pcrs[0].value = Digest::default();
    let damaged = approving(images.clone(), Vec::new());
    let earlier = Inherited { values: NAMES.map(|name| (name, "[0]".to_owned())).into(), is_recorded: false };

    for (approved, limit, reason) in [(overfull, 4096, Reason::TooLarge), (damaged, 1 << 20, Reason::DamagedStatus)] {
        let desired = desired_for(&approved, limit, &earlier);
        let why = desired.keep_pcrs.unwrap();
        assert_eq!(why.reason, reason);
        assert!(reason == Reason::TooLarge || why.message.contains(&format!("image {}", images[0].name_any())));
        assert!(desired.values.iter().all(|(name, value)| (value == "[0]") != is_about_keys(name)));
        let refilled = desired_for(&approved, limit, &Inherited::default());
        assert_ne!(refilled.values[TUPLES], "[]", "an empty Trustee gets what there is");
    }
}

#[test]
fn lists_that_have_no_account_of_their_origin_stay_through_a_restore() {
    let all = approving(vec![image("a", 257)], vec![key("node", json!({"publicKey": rsa_key()}))]);
    let mut earlier = left_by(&desired_for(&all, 1 << 20, &Inherited::default()));
    earlier.values.retain(|name, _| ![IMAGES, ACCESS].contains(name));
    let (resource, nothing, later) = (trustee(json!({})), Approved::default(), NOW + RESTORE_WINDOW);
    let waiting = desired(&nothing, &resource, &earlier, NOW);
    assert!([TUPLES, KEYS].iter().all(|name| waiting.values[name] == earlier.values[name]));

    let restored = approving(vec![ApprovedImage { status: None, ..image("a", 257) }], Vec::new());
    let kept = desired(&restored, &resource, &left_by(&waiting), later);
    assert_eq!(
        (&kept.values[TUPLES], kept.keep_pcrs.as_ref().unwrap().reason),
        (&earlier.values[TUPLES], Reason::Restoring)
    );
    assert_eq!(desired(&nothing, &resource, &left_by(&kept), later).values[TUPLES], "[]");
}

#[test]
fn imported_values_wait_for_a_platform_that_exists() {
    let mut imported = image("a", 257);
    let stored = &mut imported.status.as_mut().unwrap().first;
    (stored.platform, stored.imported) = (None, true);
    for (named, existing, combinations) in
        [(None, "other", 0), (Some("rack"), "default", 0), (Some("rack"), "rack", 1), (None, "default", 1)]
    {
        imported.spec.platform_refs = Vec::from_iter(named.map(|name| Ref { name: name.to_owned() }));
        let approved =
            Approved { images: vec![imported.clone()], platforms: [existing.to_owned()].into(), ..Approved::default() };
        assert_eq!(
            desired_for(&approved, 1 << 20, &Inherited::default()).combinations,
            combinations,
            "{named:?} {existing}"
        );
    }
}

#[test]
fn what_a_restore_does_not_bring_goes_once_its_time_is_up() {
    let all = approving(vec![image("a", 257)], vec![key("node", json!({"publicKey": rsa_key()}))]);
    let (mut resource, nothing) = (trustee(json!({})), Approved::default());
    resource.status =
        serde_json::from_value(json!({"published": true, "publishedBy": "the one in the backup"})).unwrap();
    let earlier = left_by(&desired(&all, &resource, &Inherited::default(), NOW));
    let waiting = desired(&nothing, &resource, &earlier, NOW + RESTORE_WINDOW - SignedDuration::from_secs(1));
    assert!(waiting.awaits_restore && waiting.values == earlier.values);
    let over = desired(&nothing, &resource, &earlier, NOW + RESTORE_WINDOW);
    assert_eq!((over.awaits_restore, &*over.values[TUPLES], &*over.values[KEYS]), (false, "[]", "[]"));
    assert_eq!(json!(over.reserved), json!(["default/node/*"]));
}

#[test]
fn a_key_that_does_not_fit_is_left_out_and_the_rest_fit_their_request() {
    let keys = Vec::from_iter((0..8).map(|index| key(&format!("node-{index}"), json!({"publicKey": rsa_key()}))));
    let desired = desired_for(&approving(Vec::new(), keys), 4096, &Inherited::default());
    assert_eq!((desired.keys, json!(desired.left_out_keys)), (6, json!(["node-6", "node-7"])));
    let (name, copy) = (values::copy_name(ACCESS), values::copy(&desired.values[ACCESS]));
    assert_eq!(write_request(&name, &copy).len(), needed_bytes(ACCESS, desired.values[ACCESS].len()));
    assert!(write_request(&name, &copy).len() <= 4096 && desired.needed_bytes > 4096);
}

#[test]
fn far_more_images_than_fit_are_not_all_combined() {
    let base = image("a", 257);
    let variant = |number: usize| {
        let mut image = base.clone();
        image.metadata.name = Some(format!("{number:05}"));
        let pcr = &mut image.status.as_mut().unwrap().first.pcrs[0];
        pcr.events.iter_mut().for_each(|event| event.hash = Digest::of(number.to_string()));
        pcr.value = replay(&pcr.events);
        image
    };
    // Nine million combinations, which would take gigabytes.
    let desired = desired_for(&approving((0..3000).map(variant).collect(), Vec::new()), 8192, &Inherited::default());
    assert_eq!(desired.combinations, desired.images.len().pow(2));
    assert_eq!(desired.images.len() + desired.left_out_images.len(), 3000);
    assert!(desired.images.len() > 1 && (8192..64 << 20).contains(&desired.needed_bytes));
}

#[test]
fn a_write_that_was_cut_short_is_still_ours() {
    let owner = Owner::new(&trustee(json!({})), "namespace", "url");
    let values = |images| desired_for(&approving(images, Vec::new()), 1 << 20, &Inherited::default()).values;
    let [first, second, third] = [vec![image("a", 257)], vec![image("b", 257)], Vec::new()].map(values);
    let mut contents = Contents { is_proven: false, ..Contents::proven(&first, &owner) };
    contents.record = Some(writes::values(&second, &contents, &owner, false).record);
    contents.values.insert(TUPLES, Stored::Value(second[TUPLES].clone()));
    contents.values.insert("tpm_pcr11", Stored::Value("[\"theirs\"]".to_owned()));
    let plan = writes::values(&third, &contents, &owner, false);
    assert!(plan.values.contains(&TUPLES) && plan.values.contains(&"tpm_pcr4"));
    assert_eq!(plan.foreign, ["tpm_pcr11"]);
}

#[test]
fn the_values_are_those_of_the_namespace_and_name_in_the_record() {
    let first_version =
        |uid| Stored::Value(json!({"version": 1, "owner": uid, "values": {}, "policy": null}).to_string());
    let of = |namespace| {
        let owner = Owner::new(&trustee(json!({})), namespace, "url");
        Stored::Value(values::to_json(&Record::new(&owner, Default::default())))
    };
    for (record, remembered, claim, rival) in [
        (Stored::Absent, None, "", None),
        (of("here"), Some("there/main"), "", None),
        (of("there"), Some("here/main"), "", Some("there/main")),
        (of("there"), None, "there", Some("there/main")),
        (of("there"), None, " HERE\n", None),
        (first_version("resource"), None, "", None),
        (first_version("predecessor"), None, "", Some("predecessor")),
        (Stored::Absent, Some("there/main"), "", Some("there/main")),
        (Stored::Unreadable, Some("here/main"), "", None),
        (Stored::Unreadable, None, "", Some("unknown")),
        (Stored::Value("[]".to_owned()), None, "here", None),
    ] {
        let mut resource = trustee(json!({}));
        resource.annotations_mut().insert("handover.dev/claim".to_owned(), claim.to_owned());
        let status = remembered.map(|owner| json!({"ownership": {"url": "url", "owner": owner}}));
        resource.status = serde_json::from_value(json!(status)).unwrap();
        assert_eq!(Owner::new(&resource, "here", "url/").rival(&record).as_deref(), rival, "{record:?} {remembered:?}");
    }
}

#[test]
fn a_key_is_taken_in_either_pem_form_and_a_wrong_one_is_named() {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let pem =
        |label: &str, der: &[u8]| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----", STANDARD.encode(der));
    assert_eq!(
        ak_public(&pem("RSA PUBLIC KEY", key.public_key_raw())).unwrap(),
        ak_public(&key.public_key_pem()).unwrap()
    );
    let short = [&[0x30, 0x48, 0x02, 0x41, 0x00][..], &[0xc5; 64], &[0x02, 0x03, 0x01, 0x00, 0x01]].concat();
    assert_fails(ak_public(&pem("RSA PUBLIC KEY", &short)), "2048 bits");
    assert_fails(ak_public(&key.serialize_pem()), "private key");
    assert_fails(ak_public(&key.public_key_pem().repeat(2)), "not one PEM block");
}

#[test]
fn the_size_of_a_request_is_known_beforehand() {
    for value in ["", "1", "12", "123"] {
        assert_eq!(request_size("name", value.len()), write_request("name", value).len());
    }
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

#[test]
fn keys_and_logins_are_read_as_powershell_writes_them() {
    let utf16 = |text: &str| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().serialize_pem();
    assert!(admin_key(&utf16(&key.replace('\n', "\r\n"))).is_some());
    assert!(admin_key(&[b"# caf\xe9\n", key.as_bytes()].concat()).is_some(), "a comment may be in any encoding");
    let config = json!({"auths": {"r.example": {"username": "robot", "password": "p"}}}).to_string();
    assert_eq!(logins(&utf16(&config), "r.example", "os").unwrap()[0].user, "robot");
}
