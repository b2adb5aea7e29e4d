//! Changes of encoding, and flags that disagree with the keyring.

use kms_hsm::{
    api::{EncryptionStatus, KeyState, Phase},
    encoding::Encoding::{self, Azure, Openshift},
    keyring::Keyring,
    report::{EncodingMismatch, EncodingReport},
    rotation::{Membership, Reason},
};

use crate::{fixtures::*, sim::Sim};

/// Gives the plugins these flags, and has each write as a real one would.
fn flag(seen: &mut Membership, flags: [Option<Encoding>; 2]) {
    for (node, flag) in NODES.into_iter().zip(flags) {
        let plugin = plugin(seen, node);
        let writes = plugin.keyring.as_ref().map(|keyring| keyring.encoding.or(flag).unwrap_or(Azure));
        plugin.encoding = Some(EncodingReport { writes, flag, strays: Vec::new() });
    }
}

fn flagged(flags: [Option<Encoding>; 2]) -> Sim {
    let mut sim = Sim::new();
    sim.change = Box::new(move |seen| flag(seen, flags));
    sim
}

/// Reconciles until it is Ready with the object in `wanted`, which it must not claim sooner. An apiserver stores the object
/// again only if its key id is stale.
#[track_caller]
fn converts(sim: &mut Sim, mut object: (String, Encoding), wanted: Encoding, mut disturb: impl FnMut(&mut Sim, u32)) {
    for reconcile in 0..60 {
        disturb(sim, reconcile);
        let had_work = |sim: &Sim| sim.status().proof.as_ref().map_or(0, |proof| proof.passes);
        let before = had_work(sim);
        sim.reconcile();
        if had_work(sim) > before && object.0 != sim.served[0].write_id() {
            object = (sim.served[0].write_id(), sim.served[0].encoding.unwrap_or(Azure));
        }
        if sim.reason == Reason::Verified {
            assert_eq!(object, (sim.served[0].write.id(), wanted), "reconcile {reconcile}");
        }
    }
    assert_eq!((sim.reason, sim.status().phase), (Reason::Verified, Phase::Completed));
}

#[test]
fn an_assumed_encoding_is_not_recorded_and_rewrites_nothing() {
    let mut sim = flagged([None; 2]);
    let before = (sim.status().keyring.clone(), sim.status().proof.clone());
    sim.settles_on(Reason::Verified, "v0");
    assert_eq!((sim.status().keyring.clone(), sim.status().proof.clone()), before);
}

#[test]
fn a_conversion_ends_right_whenever_a_key_arrives_or_the_resource_is_made_again() {
    let disturbances: [fn(&mut Sim); 2] =
        [|sim| _ = sim.want(1), |sim| sim.snapshot.status = EncryptionStatus::default()];
    for (disturb, at) in disturbances.into_iter().flat_map(|disturb| (0..25).map(move |at| (disturb, at))) {
        let mut sim = flagged([None; 2]);
        sim.snapshot.spec.azure.ciphertext_encoding = Some(Openshift);
        converts(&mut sim, (key(0).id(), Azure), Openshift, |sim, reconcile| {
            if reconcile == at {
                disturb(sim);
            }
        });
    }
}

#[test]
fn what_one_plugin_finds_is_recorded_for_all() {
    let mut sim = Sim::new();
    sim.change = Box::new(|seen| {
        flag(seen, [None; 2]);
        plugin(seen, "b").encoding.as_mut().unwrap().writes = Some(Openshift);
    });
    converts(&mut sim, (key(0).id(), Azure), Openshift, |_, _| {});
    assert!(sim.served.iter().all(|keyring| keyring.encoding == Some(Openshift)));
}

#[test]
fn flags_that_differ_block_it_until_the_spec_decides() {
    let mut sim = flagged([Some(Azure), Some(Openshift)]);
    sim.settles_on(Reason::EncodingsDisagree, "azure on a and openshift on b");
    sim.snapshot.spec.azure.ciphertext_encoding = Some(Azure);
    converts(&mut sim, (key(0).id(), Openshift), Azure, |_, _| {});
    assert!(sim.status().nodes[1].problem.as_ref().unwrap().contains("--ciphertext-encoding is openshift"));
}

#[test]
fn data_that_turns_up_in_the_other_encoding_is_rewritten_once() {
    let mut sim = flagged([Some(Openshift); 2]);
    sim.settles_on(Reason::Verified, "in the openshift encoding");
    let epoch = sim.served[0].epoch;
    sim.change = Box::new(|seen| {
        flag(seen, [None; 2]);
        plugin(seen, "a").encoding.as_mut().unwrap().strays = vec![EncodingMismatch { key: key(0), at: START }];
    });
    converts(&mut sim, (key(0).id(), Azure), Openshift, |_, _| {});
    assert_eq!(sim.served[0].epoch, epoch + 2);
}

#[test]
fn a_restored_status_has_its_data_converted_again() {
    let mut sim = flagged([None; 2]);
    let backup = sim.status().clone();
    sim.snapshot.spec.azure.ciphertext_encoding = Some(Openshift);
    sim.settles_on(Reason::Verified, "openshift");
    (sim.snapshot.status, sim.snapshot.spec.azure.ciphertext_encoding) = (backup, None);
    converts(&mut sim, (key(0).id(), Azure), Openshift, |_, _| {});
}

#[test]
fn a_plugin_of_the_last_release_blocks_a_conversion_and_is_made_up_for() {
    let mut sim = Sim::new();
    sim.snapshot.spec.azure.ciphertext_encoding = Some(Openshift);
    sim.settles_on(Reason::PluginTooOld, "a, b");
    assert_eq!(sim.served[0].encoding, None);

    sim.change = Box::new(|seen| flag(seen, [None; 2]));
    sim.settles_on(Reason::Verified, "openshift");
    let epoch = sim.served[0].epoch;
    sim.change = Box::new(|seen| {
        flag(seen, [None; 2]);
        let old = plugin(seen, "b");
        (old.encoding, old.keyring) = (None, old.keyring.take().map(|served| Keyring { encoding: None, ..served }));
    });
    sim.settles_on(Reason::PluginTooOld, "on b");
    assert_eq!(sim.served[0].epoch, epoch);
    sim.change = Box::new(|seen| flag(seen, [None; 2]));
    converts(&mut sim, (key(0).id(), Azure), Openshift, |_, _| {});
}

#[test]
fn a_key_in_the_flags_that_never_wrote_blocks_ready_and_one_that_lags_does_not() {
    let mut sim = Sim::rotated();
    sim.change = Box::new(|seen| plugin(seen, "b").flagged = Some(key(0)));
    sim.settles_on(Reason::Verified, "v1");
    assert_eq!((sim.state(0), &sim.status().nodes[1].problem), (KeyState::Retired, &None));

    sim.change = Box::new(|seen| plugin(seen, "b").flagged = Some(key(2)));
    sim.settles_on(Reason::FlagsDisagree, "node b");
    assert!(sim.state(2) == KeyState::ReadOnly && sim.served[0].contains(&key(2)));
    sim.want(2).settles_on(Reason::Verified, "v2");
}
