//! What each chain measures, on generated binaries.

use pcr_store::boot::{
    chain, efi,
    event::Digest,
    machine::{Machine, Phase, Variables},
    prediction::Prediction,
    quirks::Overrides,
};

use crate::{
    assert_fails,
    generated::{
        image::Distribution,
        pe::{LEVEL, Pe},
        signer::{OWNER, Signer, sign},
    },
    predict, shim_grub, uki,
};

/// The ids of a PCR's events after the firmware's separator, without their prefix.
fn ids(prediction: &Prediction, pcr: u8) -> String {
    let all = prediction.pcr(pcr).unwrap().events.iter().map(|event| event.id.replace(&format!("Pcr{pcr}"), ""));
    let all = all.collect::<Vec<_>>().join(" ");
    all.split_once("Separator").map_or(&*all, |(_, rest)| rest).trim().to_owned()
}

fn hash(prediction: &Prediction, id: &str) -> Digest {
    prediction.pcrs.iter().flat_map(|pcr| &pcr.events).find(|event| event.id == id).unwrap().hash
}

fn entry(namespace: efi::Guid, name: &str, owner: efi::Guid, content: &[u8]) -> Digest {
    efi::variable_digest(namespace, name, &[&owner, content].concat())
}

fn secure_boot(on: bool) -> Machine {
    Machine { secure_boot: on, ..Machine::default() }
}

fn shim(version: &str) -> Vec<u8> {
    Pe::shim(version, &[], &[]).build()
}

/// A signed shim with `built_in`, and a GRUB and a kernel with these signers.
fn signed(os: &Distribution, built_in: &[u8], grub: &[&Signer], kernel: &[&Signer]) -> chain::Binaries {
    let shim = sign(&Pe::shim("16.1", built_in, &[]), &[&os.firmware]).unwrap();
    shim_grub(&shim, &sign(&Pe::grub("debian", "2.12"), grub).unwrap(), &sign(&Pe::new("kernel"), kernel).unwrap())
}

/// Debian's rows are what `cargo xtask record-boot` saw, and Red Hat's what compute-pcrs expects.
#[test]
fn each_grub_measures_the_kernel_its_own_number_of_times() {
    for (vendor, release, shim_version, on, count) in [
        ("debian12", "2.06", "16.1", true, 2),
        ("debian12", "2.06", "15.8", false, 0),
        ("debian13", "2.12", "15.8", true, 1),
        ("debian13", "2.12", "16.1", false, 0),
        ("debian14", "2.14", "16.1", true, 1),
        ("debian14", "2.14", "15.8", false, 0),
        ("debian14", "2.14", "16.1", false, 1),
        ("rh", "2.12", "15.8", true, 1),
    ] {
        let binaries = shim_grub(&shim(shim_version), &Pe::grub(vendor, release).build(), &Pe::new("k").build());
        let prediction = predict(&binaries, &secure_boot(on), &[]).unwrap();
        assert_eq!(ids(&prediction, 4), format!("Shim Grub{}", " Vmlinuz".repeat(count)), "{vendor} {release} {on}");
    }
}

#[test]
fn what_is_not_modelled_is_refused_and_an_override_lets_it_through() {
    let kernel = Pe::new("k").build();
    let grub =
        |shim_version, vendor, release| shim_grub(&shim(shim_version), &Pe::grub(vendor, release).build(), &kernel);
    let overrides = Overrides { kernel_events: Some(1), shim_version: Some("16.1".into()), systemd_version: Some(257) };
    for (binaries, on, complaint) in [
        (grub("16.1", "proxmox", "2.06"), true, "grub.proxmox"),
        (grub("16.1", "debian", "2.16"), true, "2.16"),
        (grub("16.1", "rh", "2.12"), false, "Secure Boot off"),
        (grub("17.0", "debian", "2.12"), true, "shim 17.0"),
        (uki(None, None, &Pe::uki(270, "k").build()), true, "systemd-stub 270"),
        (uki(None, Some(&Pe::systemd_boot(250).build()), &Pe::uki(257, "k").build()), true, "systemd-boot 250"),
        (uki(Some(&shim("16.0")), None, &Pe::uki(257, "k").build()), true, "shim 16.0"),
    ] {
        assert_fails(predict(&binaries, &secure_boot(on), &[]), complaint);
        assert!(chain::predict(&binaries, &secure_boot(on), &[], &overrides).is_ok(), "{complaint}");
    }
    for (section, complaint) in [(".profile", ".profile"), (".dtbauto", ".dtbauto"), (".linux", "no x86-64 kernel")] {
        let binaries = uki(None, None, &Pe::uki(257, "k").with(section, "x").build());
        assert_fails(predict(&binaries, &Machine::default(), &[]), complaint);
    }
}

#[test]
fn the_inner_kernel_is_an_event_of_its_own_where_the_stub_has_it_loaded() {
    let (shim, manager) = (shim("16.1"), Pe::systemd_boot(257).build());
    for (version, on, inner) in
        [(252, false, " UkiLinux"), (257, false, " UkiLinux"), (257, true, ""), (262, false, "")]
    {
        let file = Pe::uki(version, "kernel").build();
        for (binaries, before) in [
            (uki(None, None, &file), ""),
            (uki(Some(&shim), None, &file), "Shim "),
            (uki(None, Some(&manager), &file), "SystemdBoot "),
            (uki(Some(&shim), Some(&manager), &file), "Shim SystemdBoot "),
        ] {
            let prediction = predict(&binaries, &secure_boot(on), &[]).unwrap();
            assert_eq!(ids(&prediction, 4), format!("{before}Uki{inner}"));
            assert!(inner.is_empty() || hash(&prediction, "Pcr4UkiLinux") == Pe::new("kernel").digest());
            assert_eq!(prediction.pcr(14).unwrap().value == Digest::default(), !before.contains("Shim"));
        }
    }
}

#[test]
fn pcr_11_has_the_sections_of_the_finished_uki_that_its_stub_knows() {
    let sections = |pe: Pe| {
        let prediction = predict(&uki(None, None, &pe.build()), &Machine::default(), &[]).unwrap();
        assert_eq!(hash(&prediction, "Pcr11Cmdline"), Digest::of(".cmdline\0"));
        assert_eq!(hash(&prediction, "Pcr11CmdlineContent"), Digest::of("quiet"), "the padding does not count");
        ids(&prediction, 11).split(' ').step_by(2).collect::<Vec<_>>().join(" ")
    };
    let full = |version| {
        Pe::uki(version, "k").with(".pcrpkey", "k").with(".pcrsig", "s").with(".splash", "p").with(".ucode", "u")
    };
    assert_eq!(sections(Pe::uki(254, "k").with(".dtb", "")), "Linux Osrel Cmdline Initrd Uname Sbat");
    assert_eq!(sections(full(252)), "Linux Osrel Cmdline Initrd Splash Pcrpkey");
    assert_eq!(sections(full(257)), "Linux Osrel Cmdline Initrd Ucode Splash Uname Sbat Pcrpkey");
}

#[test]
fn phases_and_the_os_separator_come_last() {
    let binaries = uki(None, None, &Pe::uki(261, "k").build());
    let machine = Machine { secure_boot: false, variables: Some(Variables::default()), ..Machine::default() };
    let early = predict(&binaries, &machine, &[]).unwrap();
    let late = predict(&binaries, &machine, &[Phase::OsSeparator, Phase::EnterInitrd]).unwrap();
    for (pcr, word) in [(4, "os-separator"), (7, "os-separator"), (11, "enter-initrd"), (14, "os-separator")] {
        assert_eq!(late.pcr(pcr).unwrap().value, early.pcr(pcr).unwrap().value.extend(Digest::of(word)));
    }
    assert_fails(Machine { phases: Some(vec![Phase::Ready, Phase::Sysinit]), ..machine }.check(), "in the order");
}

#[test]
fn pcr_7_is_predicted_only_for_a_stated_platform() {
    let os = Distribution::new().unwrap();
    let binaries = signed(&os, &os.vendor.authority, &[&os.vendor], &[&os.vendor]);
    assert!(predict(&binaries, &Machine::default(), &[]).unwrap().pcr(7).is_none());
    let prediction = predict(&binaries, &os.machine(), &[]).unwrap();
    assert_eq!(ids(&prediction, 7), "ShimCert SbatLevel GrubMokListCert");
    assert_eq!(hash(&prediction, "Pcr7ShimCert"), entry(efi::DATABASE, "db", OWNER, &os.firmware.authority));
    assert_eq!(
        hash(&prediction, "Pcr7GrubMokListCert"),
        entry(efi::SHIM, "MokListRT", efi::SHIM, &os.vendor.authority)
    );
}

#[test]
fn secure_boot_off_without_keys_gives_the_value_that_compute_pcrs_publishes() {
    let machine = Machine { secure_boot: false, variables: Some(Variables::default()), ..Machine::default() };
    let binaries = shim_grub(&shim("15.8"), &Pe::grub("debian", "2.12").build(), &Pe::new("k").build());
    assert!(predict(&binaries, &machine, &[]).unwrap().pcr(7).unwrap().value.to_string().starts_with("b926225a"));
}

#[test]
fn built_in_lists_are_logged_as_vendor_db_and_each_new_signer_once() {
    let (os, other) = (Distribution::new().unwrap(), Signer::new("other").unwrap());
    let lists = [os.vendor.list(), other.list()].concat();
    let prediction = predict(&signed(&os, &lists, &[&os.vendor], &[&other]), &os.machine(), &[]).unwrap();
    assert_eq!(ids(&prediction, 7), "ShimCert SbatLevel GrubVendorDbCert VmlinuzCert");
    assert_eq!(
        hash(&prediction, "Pcr7GrubVendorDbCert"),
        entry(efi::DATABASE, "vendor_db", OWNER, &os.vendor.authority)
    );
    assert_eq!(hash(&prediction, "Pcr14MokList"), Digest::of(&lists));
    assert!(
        hash(&prediction, "Pcr14MokListX").to_string().starts_with("8d8a3aae"),
        "an empty list holds one zero hash"
    );

    // Shim does not know that the firmware has measured this entry already.
    let prediction = predict(&signed(&os, &lists, &[&os.firmware], &[&os.firmware]), &os.machine(), &[]).unwrap();
    assert_eq!(ids(&prediction, 7), "ShimCert SbatLevel GrubDbCert");
}

#[test]
fn enrolled_keys_follow_the_built_in_ones_and_may_vouch() {
    let (os, owner) = (Distribution::new().unwrap(), Signer::new("owner").unwrap());
    let binaries = signed(&os, &os.vendor.authority, &[&os.vendor], &[&owner]);
    assert_fails(predict(&binaries, &os.machine(), &[]), "vouches for the kernel");
    let prediction = predict(&binaries, &Machine { mok_list: owner.list(), ..os.machine() }, &[]).unwrap();
    assert_eq!(hash(&prediction, "Pcr7VmlinuzCert"), entry(efi::SHIM, "MokListRT", OWNER, &owner.authority));
    let built_in = efi::list_of_one(efi::X509, efi::SHIM, &os.vendor.authority);
    assert_eq!(hash(&prediction, "Pcr14MokList"), Digest::of([built_in, owner.list()].concat()));
}

#[test]
fn signers_are_matched_by_signature_and_revocations_count() {
    let (os, namesake) = (Distribution::new().unwrap(), Signer::new("firmware").unwrap());
    let pe = Pe::uki(257, "k");
    let boot = |file: &[u8], machine: &Machine| predict(&uki(None, None, file), machine, &[]);
    assert_fails(boot(&sign(&pe, &[&namesake]).unwrap(), &os.machine()), "nothing in db vouches");
    let mut twice = sign(&pe, &[&namesake, &os.firmware]).unwrap();
    assert_eq!(ids(&boot(&twice, &os.machine()).unwrap(), 7), "UkiCert");

    let by_digest = efi::list_of_one(efi::SHA256, OWNER, &pe.digest().0);
    let with = |change: &dyn Fn(&mut Variables)| {
        let mut machine = os.machine();
        machine.variables.iter_mut().for_each(change);
        machine
    };
    for revoked in [&by_digest, &os.firmware.list()] {
        assert_fails(boot(&twice, &with(&|variables| variables.dbx = revoked.clone())), "revoked by dbx");
    }
    let unsigned = boot(&pe.build(), &with(&|variables| variables.db = by_digest.clone())).unwrap();
    assert_eq!(hash(&unsigned, "Pcr7UkiCert"), entry(efi::DATABASE, "db", OWNER, &pe.digest().0));
    twice[0x400] ^= 1;
    assert_fails(boot(&twice, &os.machine()), "nothing in db vouches");
}

#[test]
fn the_sbat_level_is_shims_own_unless_a_newer_is_stored_or_secure_boot_is_off() {
    let os = Distribution::new().unwrap();
    let binaries = signed(&os, &os.vendor.authority, &[&os.vendor], &[&os.vendor]);
    let (older, newer) = ("sbat,1,2022010100\n", "sbat,1,2030010100\nshim,4\n");
    for (stored, on, measured) in [
        (None, true, LEVEL),
        (Some(older), true, LEVEL),
        (Some(newer), true, newer),
        (Some(newer), false, "sbat,1,2021030218\n"),
    ] {
        let machine = Machine { secure_boot: on, sbat_level: stored.map(str::to_owned), ..os.machine() };
        let expected = efi::variable_digest(efi::SHIM, "SbatLevel", measured.as_bytes());
        assert_eq!(hash(&predict(&binaries, &machine, &[]).unwrap(), "Pcr7SbatLevel"), expected, "{stored:?} {on}");
    }
}

#[test]
fn a_shim_that_logs_its_certificate_the_old_way_gets_no_pcr_7() {
    let binaries = shim_grub(&shim("15.6"), &Pe::grub("debian", "2.12").build(), &Pe::new("k").build());
    assert_fails(predict(&binaries, &Distribution::new().unwrap().machine(), &[]), "from shim 15.7");
    assert!(predict(&binaries, &Machine::default(), &[]).is_ok());
}

#[test]
fn each_failed_boot_option_adds_two_events() {
    let machine = Machine { failed_boot_options: 2, ..Machine::default() };
    let prediction = predict(&uki(None, None, &Pe::uki(257, "k").build()), &machine, &[]).unwrap();
    assert_eq!(ids(&prediction, 4), "EfiReturn EfiCall EfiReturn EfiCall Uki");
}
