//! Layers and images.

use std::{io::Write, path::Path};

use anyhow::Result;
use fs_err as fs;
use handover_common::hash::sha256_hex;
use pcr_store::boot::machine::{Machine, Variables};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::{
    pe::Pe,
    signer::{Signer, sign},
};

/// Where [`Distribution`] puts shim.
pub const SHIM: &str = "usr/lib/bootupd/updates/EFI/example/shimx64.efi";
/// Where it puts GRUB.
pub const GRUB: &str = "usr/lib/bootupd/updates/EFI/example/grubx64.efi";
/// Where it puts the kernel.
pub const KERNEL: &str = "usr/lib/modules/6.12/vmlinuz";
/// The type of a manifest.
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// The entries of a layer.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Tar(Vec<(EntryType, String, Vec<u8>)>);

impl Tar {
    /// Adds a file.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref())
    }

    /// Adds a directory.
    pub fn directory(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, &[])
    }

    /// Adds a symbolic link.
    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, target.as_bytes())
    }

    /// Adds a hard link.
    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, target.as_bytes())
    }

    fn entry(mut self, kind: EntryType, path: &str, content: &[u8]) -> Self {
        self.0.push((kind, path.to_owned(), content.to_vec()));
        self
    }

    /// The archive.
    pub fn plain(&self) -> Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, path, content) in &self.0 {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            if kind.is_symlink() || kind.is_hard_link() {
                header.set_size(0);
                archive.append_link(&mut header, path, str::from_utf8(content)?)?;
            } else {
                header.set_size(content.len() as u64);
                archive.append_data(&mut header, path, content.as_slice())?;
            }
        }
        Ok(archive.into_inner()?)
    }

    /// The archive, compressed with gzip.
    pub fn gzip(&self) -> Result<Vec<u8>> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(3));
        encoder.write_all(&self.plain()?)?;
        Ok(encoder.finish()?)
    }

    /// The archive, compressed with zstd.
    pub fn zstd(&self) -> Result<Vec<u8>> {
        Ok(zstd::encode_all(self.plain()?.as_slice(), 1)?)
    }
}

/// So many links among the kernel's folders, which all lead into one chain of `length` links with long detours.
pub fn link_chains(links: usize, length: usize) -> Tar {
    let detour = "a/../".repeat(800);
    let link = |tar: Tar, n: usize| tar.symlink(&format!("link-{n}"), &format!("{detour}link-{}", n + 1));
    let chain = (0..length).fold(Tar::default().directory("a").directory(&format!("link-{length}")), link);
    (0..links).fold(chain, |tar, n| tar.symlink(&format!("usr/lib/modules/{n}"), "/link-0"))
}

/// 1,500 files at a depth of 2,000, each in directories of its own.
pub fn deep_files() -> Tar {
    (0..1500).fold(Tar::default(), |tar, n| tar.file(&format!("{n}/{}file", "a/".repeat(2000)), ""))
}

/// A pointer to `content`.
pub fn descriptor(type_: &str, content: &[u8]) -> Value {
    json!({"mediaType": type_, "digest": format!("sha256:{}", sha256_hex(content)), "size": content.len()})
}

/// A pointer to a layer.
pub fn layer_descriptor(layer: &[u8]) -> Value {
    let suffix = match layer {
        [0x1f, ..] => "+gzip",
        [0x28, ..] => "+zstd",
        _ => "",
    };
    descriptor(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), layer)
}

/// The configuration of every generated image.
pub const CONFIG: &[u8] = br#"{"architecture":"amd64","os":"linux","rootfs":{"type":"layers","diff_ids":[]}}"#;

/// The manifest of an image, given pointers to its layers.
pub fn manifest(layers: impl IntoIterator<Item = Value>) -> Value {
    let config = descriptor("application/vnd.oci.image.config.v1+json", CONFIG);
    json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": Vec::from_iter(layers)})
}

/// The blobs of an image, lowest layer first.
#[derive(Debug, Clone)]
pub struct Image(pub Vec<Vec<u8>>);

impl Image {
    /// Its manifest.
    pub fn manifest(&self) -> Value {
        manifest(self.0.iter().map(|layer| layer_descriptor(layer)))
    }

    /// The end of its reference: `os@sha256:...`.
    pub fn name(&self) -> String {
        format!("os@sha256:{}", sha256_hex(self.manifest().to_string()))
    }

    /// Writes it as an OCI layout.
    pub fn write(&self, directory: &Path) -> Result<()> {
        let manifest = self.manifest().to_string().into_bytes();
        fs::create_dir_all(directory.join("blobs/sha256"))?;
        for blob in self.0.iter().chain([&manifest]) {
            fs::write(directory.join("blobs/sha256").join(sha256_hex(blob)), blob)?;
        }
        let index = json!({"schemaVersion": 2, "manifests": [descriptor(MANIFEST, &manifest)]});
        Ok(fs::write(directory.join("index.json"), index.to_string())?)
    }
}

/// Makes signed images that boot through shim and GRUB.
pub struct Distribution {
    /// Signs shim, and is in the firmware's `db`.
    pub firmware: Signer,
    /// Signs the rest, and is built into shim.
    pub vendor: Signer,
    base: Vec<u8>,
}

impl Distribution {
    /// One with new keys.
    pub fn new() -> Result<Self> {
        let (firmware, vendor) = (Signer::new("firmware")?, Signer::new("vendor")?);
        let shim = sign(&Pe::shim("16.1", &vendor.authority, &[]), &[&firmware])?;
        let base = Tar::default().file("etc/os-release", "ID=example").file(SHIM, shim).gzip()?;
        Ok(Self { firmware, vendor, base })
    }

    /// An image with this build of GRUB and this kernel. All share their first layer.
    pub fn image(&self, grub: u32, kernel: u32) -> Result<Image> {
        let grub = sign(&Pe::grub("debian", "2.12").with(".text", format!("grub {grub}")), &[&self.vendor])?;
        let kernel = sign(&Pe::new(&format!("kernel {kernel}")), &[&self.vendor])?;
        let layers = [Tar::default().file(GRUB, grub).zstd()?, Tar::default().file(KERNEL, kernel).gzip()?];
        Ok(Image([self.base.clone()].into_iter().chain(layers).collect()))
    }

    /// A machine that boots them with Secure Boot on.
    pub fn machine(&self) -> Machine {
        let keys = self.firmware.list();
        let variables = Variables { pk: keys.clone(), kek: keys.clone(), db: keys, dbx: Vec::new() };
        Machine { variables: Some(variables), ..Machine::default() }
    }
}
