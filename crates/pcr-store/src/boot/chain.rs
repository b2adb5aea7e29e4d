//! Walks a boot chain and lists what each step measures.

use std::{collections::BTreeSet, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Refusal,
    authority::{self, Authority, ShimKey, Store},
    efi,
    event::{Digest, Event, PCRS, Pcr, UKI_ADDITIONS, kind},
    eventlog::RETURNING,
    machine::{Machine, Phase, Variables},
    pe::Binary,
    quirks::{self, Overrides},
    refuse,
    shim::{self, Shim},
};

const CALLING: &str = "Calling EFI Application from Boot Option";

/// What the firmware starts, and what that starts in turn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Chain {
    #[default]
    Auto,
    ShimGrub,
    ShimUki,
    Uki,
    SystemdBoot,
    ShimSystemdBoot,
}

/// The binaries of one chain.
#[derive(Debug, Clone)]
pub struct Binaries {
    /// Shim, if the firmware starts it.
    pub shim: Option<Arc<Binary>>,
    /// What follows.
    pub rest: Rest,
}

/// The binaries after shim.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Rest {
    Grub { grub: Arc<Binary>, kernel: Arc<Binary> },
    Uki { systemd_boot: Option<Arc<Binary>>, uki: Arc<Binary> },
}

/// What it takes to work out this image's loader with another image's kernel, or the other way round.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Handoff {
    /// The digest of the kernel that GRUB starts, whether or not it is measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Digest>,
    /// The PCR 7 digests that vouch for the kernel or UKI, even those that an earlier binary caused already.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub authorities: Vec<Digest>,
    /// How this image's shim logs each certificate that it trusts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shim_keys: Vec<ShimKey>,
}

/// The outcome of one boot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Boot {
    /// PCRs 4, 11 and 14; 7 if the firmware's variables are known; and 12 for a UKI.
    pub pcrs: Vec<Pcr>,
    /// For the mixed states of an upgrade.
    pub handoff: Handoff,
}

/// Predicts the PCRs of `machine` once it has booted `binaries` and passed `phases`.
pub fn predict(
    binaries: &Binaries,
    machine: &Machine,
    phases: &[Phase],
    overrides: &Overrides,
) -> Result<Boot, Refusal> {
    machine.check()?;
    let mut simulation = Simulation { machine, overrides, shim: None, events: Vec::new(), vouched: Vec::new() };
    simulation.firmware();
    if let Some(shim) = &binaries.shim {
        simulation.shim(shim)?;
    }
    let mut handoff = match &binaries.rest {
        Rest::Grub { grub, kernel } => simulation.grub(grub, kernel)?,
        Rest::Uki { systemd_boot, uki } => simulation.uki(systemd_boot.as_deref(), uki)?,
    };
    if let (Some(shim), Some(_)) = (&simulation.shim, simulation.enforced()) {
        handoff.shim_keys = authority::shim_keys(shim)?;
    }
    let is_uki = matches!(binaries.rest, Rest::Uki { .. });
    simulation.userspace(phases, is_uki);
    let mut known = BTreeSet::from_iter(PCRS.into_iter().filter(|id| *id != 7 || machine.variables.is_some()));
    known.extend(is_uki.then_some(UKI_ADDITIONS));
    Ok(Boot { pcrs: known.into_iter().map(|id| Pcr::from_events(id, &simulation.events)).collect(), handoff })
}

struct Simulation<'a> {
    machine: &'a Machine,
    overrides: &'a Overrides,
    shim: Option<Shim>,
    events: Vec<Event>,
    /// What the current verifier has measured. Neither the firmware nor shim repeats an entry.
    vouched: Vec<Digest>,
}

impl<'a> Simulation<'a> {
    fn measure(&mut self, pcr: u8, what: &str, name: &str, hash: Digest) {
        self.events.push(Event::new(pcr, what, name, hash));
    }

    /// The firmware's variables, if binaries are checked against them.
    fn enforced(&self) -> Option<&'a Variables> {
        self.machine.variables.as_ref().filter(|_| self.machine.secure_boot)
    }

    fn firmware(&mut self) {
        let separator = Digest::of([0; 4]);
        self.measure(4, "EfiCall", kind::ACTION, Digest::of(CALLING));
        self.measure(4, "Separator", kind::SEPARATOR, separator);
        for _ in 0..self.machine.failed_boot_options {
            self.measure(4, "EfiReturn", kind::ACTION, Digest::of(RETURNING));
            self.measure(4, "EfiCall", kind::ACTION, Digest::of(CALLING));
        }
        let Some(Variables { pk, kek, db, dbx }) = &self.machine.variables else { return };
        for (what, namespace, name, data) in [
            ("SecureBoot", efi::GLOBAL, "SecureBoot", &vec![u8::from(self.machine.secure_boot)]),
            ("Pk", efi::GLOBAL, "PK", pk),
            ("Kek", efi::GLOBAL, "KEK", kek),
            ("Db", efi::DATABASE, "db", db),
            ("Dbx", efi::DATABASE, "dbx", dbx),
        ] {
            self.measure(7, what, kind::CONFIG, efi::variable_digest(namespace, name, data));
        }
        self.measure(7, "Separator", kind::SEPARATOR, separator);
    }

    /// Checks a binary as shim does, or as the firmware does until shim runs. Returns what vouches for it.
    fn verify(
        &mut self,
        what: &str,
        binary: &Binary,
        id: impl Fn(Store) -> &'static str,
    ) -> Result<Vec<Digest>, Refusal> {
        let authorities = match (self.enforced(), &self.shim) {
            (None, _) => Vec::new(),
            (Some(variables), Some(shim)) => authority::by_shim(what, binary, shim, variables)?,
            (Some(variables), None) => vec![authority::by_firmware(what, binary, variables)?],
        };
        for Authority { store, digest } in &authorities {
            if !self.vouched.contains(digest) {
                self.vouched.push(*digest);
                self.measure(7, id(*store), kind::AUTHORITY, *digest);
            }
        }
        Ok(authorities.iter().map(|authority| authority.digest).collect())
    }

    fn shim(&mut self, binary: &Binary) -> Result<(), Refusal> {
        let shim = Shim::new(binary, quirks::shim_version(binary, self.overrides)?, self.machine)?;
        self.measure(4, "Shim", kind::APPLICATION, binary.digest);
        if self.machine.variables.is_some() {
            quirks::check_shim_for_pcr7(shim.version, self.machine.secure_boot)?;
            self.verify("shim", binary, |_| "ShimCert")?;
            let level = shim::sbat_level(binary, self.machine)?;
            self.measure(
                7,
                "SbatLevel",
                kind::AUTHORITY,
                efi::variable_digest(efi::SHIM, "SbatLevel", level.as_bytes()),
            );
        }
        self.measure(14, "MokList", kind::IPL, Digest::of(&shim.mok_list));
        self.measure(14, "MokListX", kind::IPL, Digest::of(&shim.mok_list_x));
        self.measure(14, "MokListTrusted", kind::IPL, Digest::of([1]));
        // Shim does not know what the firmware has measured.
        self.vouched.clear();
        self.shim = Some(shim);
        Ok(())
    }

    fn grub(&mut self, grub: &Binary, kernel: &Binary) -> Result<Handoff, Refusal> {
        let Some(shim) = &self.shim else { refuse!("GRUB without shim is not modelled") };
        let kernel_events = quirks::grub_kernel_events(grub, shim.version, self.machine.secure_boot, self.overrides)?;
        self.measure(4, "Grub", kind::APPLICATION, grub.digest);
        self.verify("GRUB", grub, |store| match store {
            Store::Db => "GrubDbCert",
            Store::VendorDb => "GrubVendorDbCert",
            Store::MokList => "GrubMokListCert",
        })?;
        let authorities = self.verify("the kernel", kernel, |_| "VmlinuzCert")?;
        for _ in 0..kernel_events {
            self.measure(4, "Vmlinuz", kind::APPLICATION, kernel.digest);
        }
        Ok(Handoff { kernel: Some(kernel.digest), authorities, ..Handoff::default() })
    }

    fn uki(&mut self, systemd_boot: Option<&Binary>, uki: &Binary) -> Result<Handoff, Refusal> {
        let version = quirks::systemd_version(uki, "systemd-stub", self.overrides)?;
        if let Some(shim) = &self.shim {
            quirks::check_shim_for_uki(shim.version)?;
        }
        if let Some(manager) = systemd_boot {
            quirks::systemd_version(manager, "systemd-boot", self.overrides)?;
            self.measure(4, "SystemdBoot", kind::APPLICATION, manager.digest);
            self.verify("systemd-boot", manager, |_| "SystemdBootCert")?;
        }
        self.measure(4, "Uki", kind::APPLICATION, uki.digest);
        let authorities = self.verify("the UKI", uki, |_| "UkiCert")?;
        let Some(kernel) = uki.inner_kernel else {
            refuse!("the UKI's .linux section is missing, or holds no x86-64 kernel with an EFI stub");
        };
        for _ in 0..quirks::stub_kernel_events(version, self.machine.secure_boot, self.overrides) {
            self.measure(4, "UkiLinux", kind::APPLICATION, kernel);
        }
        for name in quirks::measured_sections(uki, version)? {
            let mut found = uki.sections.iter().filter(|(section, _)| section == name);
            let Some((_, content)) = found.next() else { continue };
            if found.next().is_some() {
                refuse!("the UKI has more than one {name} section, which is not modelled");
            }
            let what = capitalized(&name[1..]);
            self.measure(11, &what, name, Digest::of(format!("{name}\0")));
            self.measure(11, &format!("{what}Content"), &format!("{name}_CONTENT"), *content);
        }
        for addition in &self.machine.uki_additions {
            self.measure(UKI_ADDITIONS, "Addition", kind::IPL, addition.measurement()?);
        }
        Ok(Handoff { authorities, ..Handoff::default() })
    }

    fn userspace(&mut self, phases: &[Phase], is_uki: bool) {
        for phase in phases {
            let pcrs: &[u8] = match phase {
                Phase::OsSeparator => &[4, 7, UKI_ADDITIONS, 14],
                // The phase units run only after a measured UKI.
                _ if is_uki => &[11],
                _ => &[],
            };
            let what: String = phase.word().split('-').map(capitalized).collect();
            for pcr in pcrs {
                self.measure(*pcr, &what, kind::USERSPACE, Digest::of(phase.word()));
            }
        }
    }
}

fn capitalized(word: &str) -> String {
    word[..1].to_ascii_uppercase() + &word[1..]
}
