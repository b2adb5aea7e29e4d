//! Where bootable container images keep their boot files, and which chain those make.

use std::sync::Arc;

use handover_common::one_line;

use super::{
    layer::{Node, Plain},
    tree::{Tree, Walk},
};
use crate::boot::{
    Refusal,
    chain::{Binaries, Chain, Rest},
    layout::{File, Layout},
    machine::Phase,
    pe::Binary,
    refuse,
};

/// The folders that bootupd copies to the ESP, in its old layout and its new one.
const LOADER_FOLDERS: [&str; 2] = ["usr/lib/bootupd/updates/EFI/*", "usr/lib/efi/*/*/EFI/*"];
const KERNELS: [&str; 1] = ["usr/lib/modules/*/vmlinuz"];
const UKIS: [&str; 2] = ["boot/EFI/Linux/*.efi", "usr/lib/modules/*/*.efi"];
const SYSTEMD_BOOT: &str = "usr/lib/systemd/boot/efi/systemd-bootx64.efi";
const ADD_ONS: [&str; 3] = [
    "boot/EFI/Linux/*.extra.d/*.addon.efi",
    "usr/lib/modules/*/*.extra.d/*.addon.efi",
    "boot/loader/addons/*.addon.efi",
];
/// Shim loads and measures these, if they lie beside it.
const SHIM_EXTRAS: [&str; 2] = ["shim_certificate*.efi", "revocations*.efi"];
const UNITS: &str = "usr/lib/systemd/system";

/// Finds the binaries of `chain`, or of the only chain that the image can make.
pub fn discover(tree: &Tree, chain: Chain) -> Result<Layout, Refusal> {
    let mut search = Search { walk: Walk::new(tree), files: Vec::new() };
    let (shims, grubs) = (search.loaders("shimx64.efi")?, search.loaders("grubx64.efi")?);
    let (kernels, ukis) = (search.all(&KERNELS)?, search.all(&UKIS)?);
    // bootctl installs the signed one where there are both.
    let mut managers = search.walk.find(&format!("{SYSTEMD_BOOT}.signed"))?;
    if managers.is_empty() {
        managers = search.walk.find(SYSTEMD_BOOT)?;
    }

    let chain = match (chain, [&ukis, &shims, &grubs, &managers].map(|paths| !paths.is_empty())) {
        (Chain::Auto, [false, ..]) => Chain::ShimGrub,
        (Chain::Auto, [true, false, false, false]) => Chain::Uki,
        (Chain::Auto, [true, true, false, false]) => Chain::ShimUki,
        (Chain::Auto, [true, false, false, true]) => Chain::SystemdBoot,
        (Chain::Auto, _) => {
            let found = [ukis, shims, grubs, managers].concat().join(", ");
            refuse!("the image can boot in more than one way ({found:.600}): set chain (--chain)");
        }
        (stated, _) => stated,
    };

    let mut shim = None;
    if matches!(chain, Chain::ShimGrub | Chain::ShimUki | Chain::ShimSystemdBoot) {
        shim = Some(search.one("shim", &shims, &format!("shimx64.efi in {}", LOADER_FOLDERS.join(" or ")))?);
        for name in SHIM_EXTRAS {
            if let Some(path) = search.loaders(name)?.first() {
                refuse!("shim would load {path}, which is not modelled");
            }
        }
    }
    let rest = if chain == Chain::ShimGrub {
        let grub = search.one("grub", &grubs, &format!("grubx64.efi in {}", LOADER_FOLDERS.join(" or ")))?;
        Rest::Grub { grub, kernel: search.one("kernel", &kernels, KERNELS[0])? }
    } else {
        if let Some(path) = search.all(&ADD_ONS)?.first() {
            refuse!("{path} is a UKI add-on, and add-ons are not modelled");
        }
        let managed = matches!(chain, Chain::SystemdBoot | Chain::ShimSystemdBoot);
        let systemd_boot = managed.then(|| search.one("systemd-boot", &managers, SYSTEMD_BOOT)).transpose()?;
        Rest::Uki { systemd_boot, uki: search.one("uki", &ukis, &UKIS.join(" or "))? }
    };
    let stages = stages(&mut search.walk, chain)?;
    Ok(Layout { chain, binaries: Binaries { shim, rest }, stages, files: search.files })
}

fn stages(walk: &mut Walk, chain: Chain) -> Result<Vec<Vec<Phase>>, Refusal> {
    let mut has_unit = |name| Ok::<_, Refusal>(walk.resolve(&format!("{UNITS}/{name}.service"))?.is_some());
    // Whether either unit is in the initrd, and runs before the quote, depends on what built the initrd.
    let mut stages = vec![Vec::new()];
    if chain != Chain::ShimGrub && has_unit("systemd-pcrphase-initrd")? {
        stages.insert(0, vec![Phase::EnterInitrd]);
    }
    if has_unit("systemd-pcrosseparator")? {
        let separated: Vec<_> = stages.iter().map(|stage| [&[Phase::OsSeparator], stage.as_slice()].concat()).collect();
        stages.extend(separated);
    }
    Ok(stages)
}

struct Search<'a> {
    walk: Walk<'a>,
    files: Vec<File>,
}

impl Search<'_> {
    fn all(&mut self, patterns: &[impl AsRef<str>]) -> Result<Vec<String>, Refusal> {
        Ok(patterns.iter().map(|pattern| self.walk.find(pattern.as_ref())).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The loaders of this name in any vendor's folder. `EFI/BOOT` is the fallback path, which is never approved.
    fn loaders(&mut self, name: &str) -> Result<Vec<String>, Refusal> {
        let mut paths = self.all(&LOADER_FOLDERS.map(|folder| format!("{folder}/{name}")))?;
        paths.retain(|path| !path.to_ascii_uppercase().contains("/EFI/BOOT/"));
        Ok(paths)
    }

    /// The one binary at `paths`. Copies of it are fine; a choice is not ours to make.
    fn one(&mut self, role: &str, paths: &[String], expected: &str) -> Result<Arc<Binary>, Refusal> {
        let Some((first, others)) = paths.split_first() else {
            refuse!("the image has no {role}: looked for {expected}");
        };
        let binary = self.binary(first)?;
        for other in others {
            if self.binary(other)? != binary {
                refuse!("the image has more than one {role}, and does not say which boots: {first} and {other}");
            }
        }
        self.files.push(File { role: role.to_owned(), path: one_line(first), digest: binary.digest });
        Ok(binary)
    }

    fn binary(&mut self, path: &str) -> Result<Arc<Binary>, Refusal> {
        match self.walk.resolve(path)?.map(|(_, node)| node) {
            Some(Node::Binary(binary)) => Ok(binary),
            Some(Node::Damaged(why)) => refuse!("{path} cannot be read as an EFI application: {why}"),
            Some(Node::Plain(Plain::Empty)) => refuse!("{path} is empty"),
            Some(_) => refuse!("{path} is not an x86-64 EFI application"),
            None => refuse!("{path} is a link that leads nowhere"),
        }
    }
}
