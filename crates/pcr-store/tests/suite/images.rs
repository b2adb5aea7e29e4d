//! Finding boot files in layers.

use std::sync::Arc;

use pcr_store::{
    boot::{Refusal, chain::Chain, event::Digest, layout::Layout, machine::Phase},
    registry::{discover::discover, layer::Layer, tree::Tree},
};

use crate::{
    assert_fails,
    generated::{
        image::{GRUB, KERNEL, SHIM, Tar},
        pe::Pe,
    },
};

const OBJECT: &str = "sysroot/ostree/repo/objects/ab/cd.file";
const UKI: &str = "boot/EFI/Linux/6.12.efi";
const MANAGER: &str = "usr/lib/systemd/boot/efi/systemd-bootx64.efi";

fn tar() -> Tar {
    Tar::default()
}

fn file(code: &str) -> Vec<u8> {
    Pe::new(code).build()
}

pub fn loaders() -> Tar {
    tar().file(SHIM, file("shim")).file(GRUB, file("grub"))
}

pub fn layout(layers: &[Tar]) -> Result<Layout, Refusal> {
    let scan = |(index, tar): (usize, &Tar)| {
        let blob = [Tar::gzip, Tar::zstd, Tar::plain][index % 3](tar).unwrap();
        Layer::scan(blob.as_slice()).map(Arc::new)
    };
    discover(&Tree::Layers(layers.iter().enumerate().map(scan).collect::<Result<_, _>>()?), Chain::Auto)
}

/// The kernel that is found in these layers, on top of one with the loaders.
fn kernel(layers: &[Tar]) -> Result<Digest, Refusal> {
    Ok(layout(&[&[loaders()], layers].concat())?.files[2].digest)
}

#[test]
fn links_are_followed_wherever_their_targets_are() {
    let object = || tar().file(OBJECT, file("right"));
    for (case, layers) in [
        ("a hard link into the ostree store", vec![object().hard_link(KERNEL, OBJECT)]),
        ("into a lower layer", vec![object(), tar().hard_link(KERNEL, &format!("./{OBJECT}"))]),
        (
            "a chain of hard links",
            vec![object(), tar().hard_link("a", OBJECT), tar().hard_link("b", "a").hard_link(KERNEL, "b")],
        ),
        (
            "a target that is replaced later",
            vec![object(), tar().hard_link(KERNEL, OBJECT), tar().file(OBJECT, file("wrong"))],
        ),
        ("a target that is deleted later", vec![object().hard_link(KERNEL, OBJECT), tar().file(".wh.sysroot", "")]),
        (
            "a symbolic link to a hard link",
            vec![tar().symlink(KERNEL, "../../../../boot/k"), object().hard_link("boot/k", OBJECT)],
        ),
        ("an absolute link that climbs out", vec![object().symlink(KERNEL, &format!("/../../{OBJECT}"))]),
        (
            "a linked directory",
            vec![tar().file("opt/m/6.12/vmlinuz", file("right")).symlink("usr/lib/modules", "/opt/m")],
        ),
    ] {
        assert_eq!(kernel(&layers), Ok(Pe::new("right").digest()), "{case}");
    }
}

#[test]
fn later_layers_replace_and_white_out() {
    let (old, new) = (tar().file("usr/lib/modules/6.1/vmlinuz", file("old")), || tar().file(KERNEL, file("new")));
    for (case, layers) in [
        ("a replaced file", vec![tar().file(KERNEL, file("old")), new()]),
        ("a deleted file", vec![old.clone(), new().file("usr/lib/modules/6.1/.wh.vmlinuz", "")]),
        ("a deleted directory", vec![old.clone(), new().file("usr/lib/modules/.wh.6.1", "")]),
        ("an opaque directory", vec![old.clone(), new().file("usr/lib/modules/.wh..wh..opq", "")]),
        ("one deleted and made again", vec![old.clone(), tar().file("usr/lib/.wh.modules", ""), new()]),
        ("a file in a directory's place", vec![old.clone(), new().file("usr/lib/modules/6.1", "x")]),
        ("a whiteout in the file's own layer", vec![new().file("usr/lib/modules/6.12/.wh.vmlinuz", "")]),
    ] {
        assert_eq!(kernel(&layers), Ok(Pe::new("new").digest()), "{case}");
    }
    assert_fails(kernel(&[old, new().directory("usr/lib/modules")]), "more than one kernel");
}

#[test]
fn an_unusable_input_is_an_error_that_names_it() {
    for (layer, complaint) in [
        (tar(), "has no kernel"),
        (tar().file(KERNEL, ""), "vmlinuz is empty"),
        (tar().file(OBJECT, "").hard_link(KERNEL, OBJECT), "vmlinuz is empty"),
        (tar().file(KERNEL, "text"), "not an x86-64 EFI application"),
        (tar().file(KERNEL, &file("k")[..0x410]), "past the end"),
        (tar().hard_link(KERNEL, OBJECT), "does not hold"),
        (tar().symlink(KERNEL, "/etc/passwd"), "leads nowhere"),
        (tar().symlink(KERNEL, "vmlinuz"), "too many links"),
        (tar().symlink("lib", "usr/lib").file("lib/modules/1/vmlinuz", file("k")), "written through lib"),
        (tar().file(&SHIM.replace("shimx64", "revocations_sbat"), file("r")), "shim would load"),
    ] {
        assert_fails(kernel(&[layer]), complaint);
    }
}

#[test]
fn the_most_layers_that_a_runtime_takes_are_within_the_bound_on_work() {
    let mut layers = vec![loaders().file(KERNEL, file("k"))];
    layers.extend((0..500).map(|number| tar().file(&format!("usr/share/{number}/file"), "x")));
    assert!(layout(&layers).is_ok());
}

#[test]
fn both_loader_layouts_work_with_any_vendor_and_the_files_are_recorded() {
    for (shim, grub) in [
        ("usr/lib/bootupd/updates/EFI/redhat/shimx64.efi", "usr/lib/bootupd/updates/EFI/redhat/GRUBX64.EFI"),
        ("usr/lib/efi/shim/16.1-5/EFI/centos/shimx64.efi", "usr/lib/efi/grub2/1:2.12-40.fc44/EFI/centos/grubx64.efi"),
    ] {
        let layer = tar().file(shim, file("shim")).file(grub, file("grub")).file(KERNEL, file("k"));
        // The fallback path is never taken, whatever lies on it.
        let fallback = tar().file("usr/lib/bootupd/updates/EFI/BOOT/shimx64.efi", file("other"));
        let files = layout(&[layer.clone(), fallback.file("usr/lib/bootupd/updates/EFI/BOOT/fbx64.efi", file("fb"))])
            .unwrap()
            .files;
        assert_eq!(files.iter().map(|file| &*file.path).collect::<Vec<_>>(), [shim, grub, KERNEL]);
        assert!(layout(&[layer.clone(), loaders()]).is_ok(), "copies of one binary are no choice");
        assert_fails(layout(&[layer, tar().file(SHIM, file("other"))]), "more than one shim");
    }
}

#[test]
fn the_chain_is_chosen_only_where_there_is_no_doubt() {
    let sealed = || tar().file(UKI, file("uki"));
    assert_eq!(layout(&[sealed()]).unwrap().chain, Chain::Uki);
    assert_eq!(layout(&[sealed().file(SHIM, file("shim"))]).unwrap().chain, Chain::ShimUki);
    let managed =
        layout(&[sealed().file(MANAGER, file("plain")).file(&format!("{MANAGER}.signed"), file("signed"))]).unwrap();
    assert_eq!((managed.chain, managed.files[0].digest), (Chain::SystemdBoot, Pe::new("signed").digest()));
    assert_fails(layout(&[sealed(), loaders()]), "more than one way");
    assert_fails(layout(&[sealed().file(&format!("{UKI}.extra.d/a.addon.efi"), file("a"))]), "add-on");
}

#[test]
fn the_images_units_tell_the_stage() {
    let unit = |name: &str| tar().file(&format!("usr/lib/systemd/system/systemd-{name}.service"), "[Unit]");
    let stages = |layers: &[Tar]| layout(layers).unwrap().stages;
    let sealed = tar().file(UKI, file("uki"));
    assert_eq!(stages(std::slice::from_ref(&sealed)), [[]]);
    assert_eq!(stages(&[loaders().file(KERNEL, file("k")), unit("pcrphase-initrd")]), [[]]);
    assert_eq!(
        stages(&[sealed.clone(), unit("pcrphase-initrd")]),
        [vec![Phase::EnterInitrd], vec![]],
        "a unit of the image need not be in its initrd"
    );
    assert_eq!(
        stages(&[sealed, unit("pcrphase-initrd"), unit("pcrosseparator")]),
        [vec![Phase::EnterInitrd], vec![], vec![Phase::OsSeparator, Phase::EnterInitrd], vec![Phase::OsSeparator]]
    );
}
