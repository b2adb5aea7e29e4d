//! The policies in a real Rego engine.

use pcr_store::{
    api::{ApprovedImage, ResourcePattern},
    boot::event::Digest,
    publisher::plan::{Desired, Inherited, desired},
    rsa_key::ak_public,
    trustee::{
        policy::{self, CLOSED, MAX_RESERVED_BYTES, ResourcePolicy},
        values::{TUPLES, Values},
    },
};
use serde_json::{Value, json};
use trustee_double::policy::{allows, verdict};

use crate::publishing::{approving, image, key, rsa_key, trustee};

fn quote(image: &ApprovedImage, public_key: &str) -> Value {
    let pcrs = image.predictions().flat_map(|prediction| &prediction.pcrs);
    let key = ("ak_public".to_owned(), json!(ak_public(public_key).unwrap()));
    pcrs.map(|pcr| (format!("pcr{:02}", pcr.id), json!(pcr.value))).chain([key]).collect()
}

fn judged(values: &Values, claims: &Value) -> Value {
    let values = values.clone();
    let value = move |name: &str| Ok(values.get(name).map(|text| serde_json::from_str(text)).transpose()?);
    verdict(&policy::attestation(), value, claims).unwrap()
}

fn published(images: Vec<ApprovedImage>, keys: &[(&str, Value)], spec: Value) -> Desired {
    let keys = keys.iter().map(|(name, spec)| key(name, spec.clone())).collect();
    desired(&approving(images, keys), &trustee(spec), &Inherited::default(), jiff::Timestamp::UNIX_EPOCH)
}

#[test]
fn only_real_combinations_from_trusted_keys_are_affirmed() {
    let (old, new, good) = (image("old", 257), image("new", 262), rsa_key());
    let values = |spec| published(vec![old.clone(), new.clone()], &[("node", json!({"publicKey": good}))], spec).values;
    let (strict, mut lax) = (values(json!({})), values(json!({"requireTrustedKey": false})));
    let passes = |values: &Values, claims: Value| {
        let verdict = judged(values, &claims);
        assert_eq!(verdict["ear.status"] == "affirming", verdict["ear.trustworthiness-vector"]["executables"] == 3);
        verdict["ear.status"] == "affirming"
    };
    let verdicts = |values: &Values, tpm: &Value| {
        [json!({"tpm": tpm}), json!({"az-snp-vtpm": {"tpm": tpm}})].map(|claims| passes(values, claims))
    };
    let with = |claim: &str, value: Value| {
        let mut tpm = quote(&old, &good);
        tpm[claim] = value;
        verdicts(&lax, &tpm)
    };
    for real in [&old, &new, &image("new", 257)] {
        assert_eq!(verdicts(&strict, &quote(real, &good)), [true, false]);
        assert_eq!(verdicts(&lax, &quote(real, &good)), [true, true]);
    }
    for claim in ["pcr04", "pcr07", "pcr11", "pcr12", "pcr14"] {
        assert_eq!(with(claim, json!(Digest::of("wrong"))), [false; 2], "{claim}");
        assert_eq!(with(claim, Value::Null), [false; 2], "{claim}");
    }
    assert_eq!(with("pcr11", quote(&new, &good)["pcr11"].clone()), [false; 2], "each is approved, but not together");
    assert_eq!(with("ak_public", json!("stranger")), [false, true]);
    assert!(!passes(&lax, json!({"sample": {}})));
    assert_eq!(verdicts(&Values::new(), &quote(&old, &good)), [false; 2]);
    lax.insert(TUPLES, "[{}]".to_owned());
    assert_eq!(verdicts(&lax, &quote(&old, &good)), [false; 2]);
}

#[test]
fn a_uki_whose_status_has_no_pcr_12_allows_no_addition() {
    let mut stored = image("os", 257);
    let expected = published(vec![stored.clone()], &[], json!({})).values;
    stored.status.as_mut().unwrap().first.pcrs.retain(|pcr| pcr.id != 12);
    assert_eq!(published(vec![stored], &[], json!({})).values[TUPLES], expected[TUPLES]);
    assert!(expected[TUPLES].contains(&format!(r#""pcr12":"{}""#, Digest::default())));
}

#[test]
fn a_path_that_a_key_names_is_served_only_to_the_keys_that_name_it() {
    let (os, [a, b]) = (image("os", 257), [(); 2].map(|()| rsa_key()));
    let keys = [
        ("a", json!({"publicKey": a})),
        ("b", json!({"publicKey": b, "resources": ["*/b/root", "default/a/common"]})),
        ("slip", json!({"publicKey": "not a key"})),
    ];
    for ours in [true, false] {
        let spec = json!({"managed": {}, "keepResourcePolicy": !ours, "requireTrustedKey": false});
        let desired = published(vec![os.clone()], &keys, spec);
        let rego = if ours { ResourcePolicy::reserving(&desired.reserved) } else { ResourcePolicy::printed() }.text;
        let azure = json!({"az-snp-vtpm": {"tpm": quote(&os, &a)}});
        let unapproved = json!({"tpm": quote(&image("other", 257), &a)});
        let machines = [json!({"tpm": quote(&os, &a)}), json!({"tpm": quote(&os, &b)}), azure, unapproved];
        let verdicts = machines.map(|claims| judged(&desired.values, &claims));
        for (path, served) in [
            ("resource/default/a/root", [true, false, false, false]),
            ("resource/default/a/common", [true, true, false, false]),
            ("resource/any/b/root", [false, true, false, false]),
            ("resource/default/slip/root", [false; 4]),
            ("resource/default/aa/root", [true, true, true, false]),
            ("resource/default/b/other", [true, true, true, false]),
            ("resource/default/a/root/more", [false; 4]),
            ("resource/default/a", [false; 4]),
            ("another-plugin/credential", [true, true, true, false]),
        ] {
            assert_eq!(verdicts.each_ref().map(|it| allows(&rego, it, path).unwrap()), served, "{path}, {ours}");
            assert!(!allows(CLOSED, &verdicts[0], path).unwrap());
        }
        // While takeOver is being turned on or off, a verdict and a policy of different kinds meet.
        for other in [ResourcePolicy::printed(), ResourcePolicy::reserving(&desired.reserved)] {
            assert!(!allows(&other.text, &verdicts[1], "resource/default/a/root").unwrap());
        }
        assert!(!allows(&rego, &json!({"ear.status": "affirming"}), "resource/default/aa/root").unwrap());
        assert_eq!(
            verdicts[0]["handover.resources"]["reserved"] == false,
            ours,
            "a verdict is no larger than it must be"
        );
        assert_eq!(verdicts[3]["handover.resources"]["reserved"], false, "a stranger learns no path");
    }
}

#[test]
fn the_longest_list_of_reserved_paths_is_within_the_engines_limits() {
    let pattern = |index: usize| ResourcePattern(format!("default/{index:0>310}/*"));
    let count = MAX_RESERVED_BYTES / (pattern(0).0.len() + 3);
    let rego = ResourcePolicy::reserving(&(0..count).map(pattern).collect()).text;
    assert!(rego.len() < 1 << 20 && rego.lines().all(|line| line.len() < 1024));
    let verdict = json!({"ear.status": "affirming", "handover.resources": {"named": [], "reserved": false}});
    let serves =
        |index| allows(&rego, &verdict, &format!("resource/{}", pattern(index).0.replace('*', "root"))).unwrap();
    assert_eq!([0, 1, count - 1, count].map(serves), [false, false, false, true]);
}

#[test]
fn a_policy_with_a_stale_list_does_not_pass_for_the_present_one() {
    let [none, one] = [vec![], vec![ResourcePattern("a/b/c".to_owned())]]
        .map(|it| ResourcePolicy::reserving(&it.into_iter().collect()));
    let printed = ResourcePolicy::printed();
    let answers = |policy: &ResourcePolicy| {
        let asked = |desired: &ResourcePolicy| format!("resource/handover-policy/{}", desired.revision);
        [&printed, &none, &one].map(|desired| allows(&policy.text, &json!({}), &asked(desired)).unwrap())
    };
    assert_eq!([&printed, &none, &one].map(answers), [[true, false, false], [true, true, false], [true, false, true]]);
}
