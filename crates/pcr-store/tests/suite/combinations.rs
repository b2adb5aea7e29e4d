//! The mixed states of an upgrade.

use std::collections::BTreeSet;

use pcr_store::boot::{
    combine::{Tuple, combine},
    event::Digest,
    machine::{Machine, Phase},
    prediction::Prediction,
};

use crate::{
    generated::{
        image::Distribution,
        pe::Pe,
        signer::{Signer, sign},
    },
    predict, shim_grub, uki,
};

fn tuples(predictions: &[&Prediction]) -> BTreeSet<Tuple> {
    combine(predictions.iter().copied()).into_keys().collect()
}

/// Checks that the combinations of two images are exactly the four boots of either loader with either payload.
fn assert_mixes_are_real_boots(boot: impl Fn(usize, usize) -> Prediction) {
    let real: BTreeSet<Tuple> =
        [(0, 0), (0, 1), (1, 0), (1, 1)].iter().flat_map(|(l, p)| tuples(&[&boot(*l, *p)])).collect();
    assert_eq!(real.len(), 4);
    assert_eq!(tuples(&[&boot(0, 0), &boot(1, 1)]), real);
}

#[test]
fn a_mix_takes_the_count_from_grub_the_signer_from_the_kernel_and_pcr_14_from_shim() {
    let os = Distribution::new().unwrap();
    let signers = [Signer::new("old").unwrap(), Signer::new("new").unwrap()];
    let lists = [[signers[0].list(), signers[1].list()].concat(), [signers[1].list(), signers[0].list()].concat()];
    for (on, releases) in [(true, ["2.06", "2.12"]), (false, ["2.12", "2.14"])] {
        assert_mixes_are_real_boots(|loader, payload| {
            let binaries = shim_grub(
                &sign(&Pe::shim("16.1", &lists[loader], &[]), &[&os.firmware]).unwrap(),
                &sign(&Pe::grub("debian", releases[loader]), &[&signers[loader]]).unwrap(),
                &sign(&Pe::new(&payload.to_string()), &[&signers[payload]]).unwrap(),
            );
            // Only the second image's initrd measures the separator.
            predict(&binaries, &Machine { secure_boot: on, ..os.machine() }, &[Phase::OsSeparator][..payload]).unwrap()
        });
    }
}

#[test]
fn a_mix_logs_the_kernels_signer_as_its_own_shim_does() {
    let os = Distribution::new().unwrap();
    // The same certificate: one shim has it alone and logs MokListRT, the other has it in a list and logs vendor_db.
    let built_in = [os.vendor.authority.clone(), os.vendor.list()];
    let shim = |loader: usize| sign(&Pe::shim("16.1", &built_in[loader], &[]), &[&os.firmware]).unwrap();
    let signed = |pe: Pe| sign(&pe, &[&os.vendor]).unwrap();
    assert_mixes_are_real_boots(|loader, payload| {
        let (grub, kernel) = (signed(Pe::grub("debian", "2.12")), signed(Pe::new(&payload.to_string())));
        predict(&shim_grub(&shim(loader), &grub, &kernel), &os.machine(), &[]).unwrap()
    });
    assert_mixes_are_real_boots(|loader, payload| {
        let file = signed(Pe::uki(257, &payload.to_string()));
        predict(&uki(Some(&shim(loader)), None, &file), &os.machine(), &[]).unwrap()
    });
}

#[test]
fn a_mix_with_an_image_without_a_platform_does_not_guess_pcr_7() {
    let os = Distribution::new().unwrap();
    let boot = |loader: &str, payload: &str, machine: &Machine| {
        let shim = sign(&Pe::shim("16.1", &os.vendor.authority, &[]).with(".text", loader), &[&os.firmware]).unwrap();
        let file = sign(&Pe::uki(257, payload), &[&os.vendor]).unwrap();
        predict(&uki(Some(&shim), None, &file), machine, &[]).unwrap()
    };
    let (stated, assumed) = (boot("a", "a", &os.machine()), boot("b", "b", &Machine::default()));
    let real = boot("a", "b", &os.machine());
    let pcr7_of_real = |approved: &[&Prediction]| -> Vec<Option<Digest>> {
        let same = tuples(approved).into_iter().filter(|tuple| tuple.pcr04 == real.pcr(4).unwrap().value);
        same.map(|tuple| tuple.pcr07).collect()
    };
    assert_eq!(pcr7_of_real(&[&stated, &assumed]), [None]);
    assert_eq!(pcr7_of_real(&[&stated, &assumed, &real]), [Some(real.pcr(7).unwrap().value)], "it is known now");
}

#[test]
fn a_uki_travels_with_its_pcr_11_and_its_inner_kernel() {
    assert_mixes_are_real_boots(|loader, payload| {
        let (manager, file) = (
            Pe::systemd_boot([257, 262][loader]).build(),
            Pe::uki([257, 262][payload], "k").with(".initrd", [payload as u8]).build(),
        );
        let machine = Machine { secure_boot: false, ..Machine::default() };
        predict(&uki(None, Some(&manager), &file), &machine, &[Phase::EnterInitrd]).unwrap()
    });
}

#[test]
fn platforms_and_kinds_of_chain_do_not_mix_but_an_image_without_a_platform_does() {
    let os = Distribution::new().unwrap();
    let boot = |grub: &str, kernel: &str, machine: &Machine| {
        let binaries = shim_grub(
            &sign(&Pe::shim("16.1", &os.vendor.authority, &[]), &[&os.firmware]).unwrap(),
            &sign(&Pe::grub("debian", "2.12").with(".text", grub), &[&os.vendor]).unwrap(),
            &sign(&Pe::new(kernel), &[&os.vendor]).unwrap(),
        );
        predict(&binaries, machine, &[]).unwrap()
    };
    let (stated, assumed) = (boot("a", "a", &os.machine()), Machine::default());
    let elsewhere = Prediction { platform: Some("other".into()), ..boot("b", "b", &os.machine()) };
    let sealed = predict(&uki(None, None, &Pe::uki(257, "k").build()), &assumed, &[]).unwrap();
    assert_eq!(tuples(&[&stated, &elsewhere, &sealed]).len(), 3);
    assert_eq!(tuples(&[&stated, &boot("b", "b", &assumed)]).len(), 4);
    assert_eq!(tuples(&[&stated, &boot("a", "b", &assumed)]).len(), 2, "no own state may lose its PCR 7");
}
