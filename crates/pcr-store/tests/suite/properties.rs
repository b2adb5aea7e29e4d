//! What holds for any namespace and any image.

use std::{collections::BTreeSet, sync::LazyLock};

use handover_common::conditions::Because;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use pcr_store::{
    api::{ApprovedImage, RESTORE_WINDOW, Reason, ResourcePattern},
    boot::combine::Tuple,
    publisher::{
        plan::{Desired, Inherited, desired},
        snapshot::Approved,
    },
    trustee::values::{self, ACCESS, Access, KEYS, TUPLES},
    upstream::UpstreamKey,
};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use crate::{
    generated::{image::link_chains, pe::Pe},
    images::{layout, loaders},
    publishing::{NOW, approving, image, key, left_by, rsa_key, trustee},
};

static PUBLIC_KEYS: LazyLock<[String; 3]> = LazyLock::new(|| [(); 3].map(|()| rsa_key()));
static IMAGES: LazyLock<[ApprovedImage; 3]> = LazyLock::new(|| {
    [0, 1, 2].map(|number| {
        let mut image = image(&format!("os-{number}"), 257 + number);
        image.spec.image = format!("registry.example/os@sha256:{number}");
        image
    })
});

/// Each of three images and keys may be approved, and each key also upstream.
fn namespace() -> impl Strategy<Value = [[bool; 3]; 3]> {
    any::<[[bool; 3]; 3]>()
}

fn approved([images, keys, upstream]: [[bool; 3]; 3]) -> Approved {
    let chosen = |flags: [bool; 3]| (0..3).filter(move |number| flags[*number]);
    let theirs = |number: usize| UpstreamKey {
        name: number.to_string(),
        uid: number.to_string(),
        public_key: PUBLIC_KEYS[number].clone(),
        trusted: true,
        ..UpstreamKey::default()
    };
    let ours = |number: usize| key(&format!("node-{number}"), json!({"publicKey": PUBLIC_KEYS[number]}));
    let all =
        approving(chosen(images).map(|number| IMAGES[number].clone()).collect(), chosen(keys).map(ours).collect());
    Approved { upstream_keys: Ok(chosen(upstream).map(theirs).collect()), ..all }
}

fn tuples(desired: &Desired) -> BTreeSet<Tuple> {
    values::parse(&desired.values, TUPLES).unwrap()
}

/// Each trusted key, each path that a key gets, and each reservation.
fn grants(desired: &Desired) -> BTreeSet<(Option<String>, Option<ResourcePattern>)> {
    let Access { keys, reserved, .. } = values::parse(&desired.values, ACCESS).unwrap();
    let trusted: Vec<String> = values::parse(&desired.values, KEYS).unwrap();
    let named =
        keys.into_iter().flat_map(|(key, paths)| paths.into_iter().map(move |it| (Some(key.clone()), Some(it))));
    let reserved = reserved.into_iter().map(|path| (None, Some(path)));
    trusted.into_iter().map(|key| (Some(key), None)).chain(named).chain(reserved).collect()
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_kind_that_is_not_listed_loses_nothing_and_the_other_goes_on(before in namespace(), now in namespace(), of_keys in any::<bool>()) {
        let (resource, later) = (trustee(json!({"sharedResources": ["default/node-0/*"]})), NOW + RESTORE_WINDOW);
        let earlier = desired(&approved(before), &resource, &Inherited::default(), later);
        let (why, mut partial) = (Some(Reason::ListFailed.because("forbidden")), approved(now));
        let whole = desired(&partial, &resource, &left_by(&earlier), later);
        if of_keys {
            (partial.keys, partial.keys_unknown) = (Vec::new(), why);
        } else {
            (partial.images, partial.images_unknown) = (Vec::new(), why);
        }
        let found = desired(&partial, &resource, &left_by(&earlier), later);
        if of_keys {
            prop_assert!(found.keep_keys.is_some() && grants(&found).is_superset(&grants(&earlier)));
            prop_assert_eq!(tuples(&found), tuples(&whole));
        } else {
            prop_assert!(found.keep_pcrs.is_some() && tuples(&found) == tuples(&earlier));
            prop_assert_eq!((grants(&found), found.combinations), (grants(&whole), earlier.combinations));
        }
    }

    #[test]
    fn a_rename_withdraws_nothing_and_a_deletion_does(before in namespace(), renamed in any::<[bool; 3]>()) {
        let (resource, later, mut all) = (trustee(json!({})), NOW + RESTORE_WINDOW, approved(before));
        let earlier = desired(&all, &resource, &Inherited::default(), later);
        let mut successors = Vec::new();
        for (image, _) in all.images.iter_mut().zip(renamed).filter(|(_, renamed)| *renamed) {
            let mut successor = ApprovedImage::new(&format!("new-{}", successors.len()), image.spec.clone());
            successor.spec.image = successor.spec.image.replace("registry.", "mirror.");
            successors.push(successor);
            image.metadata.deletion_timestamp = Some(Time(later));
        }
        let deleted = desired(&all, &resource, &left_by(&earlier), later);
        prop_assert_eq!(tuples(&deleted) == tuples(&earlier), successors.is_empty());
        let count = successors.len();
        all.images.extend(successors);
        let found = desired(&all, &resource, &left_by(&earlier), later);
        prop_assert_eq!((tuples(&found), found.successors.len()), (tuples(&earlier), count));
    }

    #[test]
    fn a_path_is_recorded_as_text(name in vec(prop_oneof![1..=46_u8, 48..=127_u8], 1..20)) {
        let path = format!("usr/lib/modules/6{}/vmlinuz", String::from_utf8(name).unwrap());
        let files = layout(&[loaders().file(&path, Pe::new("k").build())]).unwrap().files;
        prop_assert!(!files[2].path.contains(char::is_control));
    }
}

proptest! {
    #![proptest_config(Config { cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The work is counted and not timed: beyond the bound it is a refusal, and well within it an answer.
    #[test]
    fn links_get_an_answer_or_are_refused_by_their_work(links in prop_oneof![1..3_usize, 200..4000_usize], length in 4..16_usize) {
        let kernel = format!("link-{length}/vmlinuz");
        match layout(&[loaders(), link_chains(links, length).file(&kernel, Pe::new("k").build())]) {
            Ok(found) => prop_assert!(links < 200 && found.files[2].digest == Pe::new("k").digest()),
            Err(why) => prop_assert!(links >= 200 && why.0.contains("steps"), "{}", why),
        }
    }
}
