//! Container images from local files, with no daemon, no base image and no network.

mod containerfile;

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use flate2::{Compression, write::GzEncoder};
use fs_err as fs;
use serde_json::{Value, json};
use tar::{EntryType, Header};

pub use self::containerfile::Containerfile;

const OCI: &str = "application/vnd.oci.image";

/// An image of one layer.
#[derive(Debug, Clone)]
pub struct Image {
    /// Its name and tag.
    pub reference: String,
    /// The `config` of its OCI configuration: user, entry point, labels and the like.
    pub config: Value,
    /// By absolute path in the image, the local file that goes there.
    pub files: BTreeMap<PathBuf, PathBuf>,
    architecture: &'static str,
}

impl Image {
    /// An image that runs `program` from the path `at`, as a user other than root. If the program is linked
    /// dynamically, its libraries come too.
    pub fn of_program(reference: &str, program: &Path, at: &Path) -> Result<Self> {
        let mut head = Vec::new();
        fs::File::open(program)?.take(4096).read_to_end(&mut head)?;
        let architecture = match (head.get(..4), head.get(18..20)) {
            (Some(b"\x7fELF"), Some([0x3e, 0])) => "amd64",
            (Some(b"\x7fELF"), Some([0xb7, 0])) => "arm64",
            _ => bail!("{} is not a Linux program for amd64 or arm64", program.display()),
        };
        let mut files = BTreeMap::from([(at.to_owned(), program.to_owned())]);
        // The path of a dynamic program's loader follows its headers.
        if head.windows(4).any(|bytes| bytes == b"/ld-") {
            files.extend(libraries(program)?.into_iter().map(|library| (library.clone(), library)));
        }
        let config = json!({"Entrypoint": [at], "User": "65532:65532"});
        Ok(Self { reference: reference.to_owned(), config, files, architecture })
    }

    /// Writes an archive that is both an OCI layout and what `docker save` makes, and returns the size of its blobs.
    /// The same files always give the same bytes.
    pub fn write(&self, path: &Path, compress: bool) -> Result<usize> {
        let plain = self.layer()?;
        let rootfs = json!({"type": "layers", "diff_ids": [sha256(&plain)]});
        let (layer, layer_type) = if compress {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(&plain)?;
            (encoder.finish()?, "layer.v1.tar+gzip")
        } else {
            (plain, "layer.v1.tar")
        };
        let config = json!({"architecture": self.architecture, "os": "linux", "config": self.config, "rootfs": rootfs});

        let mut archive = tar::Builder::new(fs::File::create(path)?);
        let mut size = 0;
        let mut blob = |type_: &str, content: &[u8]| {
            let digest = sha256(content);
            let name = format!("blobs/{}", digest.replace(':', "/"));
            append(&mut archive, name.as_ref(), EntryType::Regular, 0o644, content)?;
            size += content.len();
            anyhow::Ok((name, json!({"mediaType": format!("{OCI}.{type_}"), "digest": digest, "size": content.len()})))
        };
        let (layer_name, layer) = blob(layer_type, &layer)?;
        let (config_name, config) = blob("config.v1+json", config.to_string().as_bytes())?;
        let type_ = format!("{OCI}.manifest.v1+json");
        let manifest = json!({"schemaVersion": 2, "mediaType": type_, "config": config, "layers": [layer]});
        let (_, mut manifest) = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        let name = &self.reference;
        manifest["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
        for (file, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            ("manifest.json", json!([{"Config": config_name, "RepoTags": [name], "Layers": [layer_name]}])),
        ] {
            append(&mut archive, file.as_ref(), EntryType::Regular, 0o644, content.to_string().as_bytes())?;
        }
        archive.finish()?;
        Ok(size)
    }

    fn layer(&self) -> Result<Vec<u8>> {
        // A folder sorts before what is in it.
        let mut entries: BTreeMap<&Path, Option<&Path>> = BTreeMap::new();
        for (path, source) in &self.files {
            let path = path.strip_prefix("/")?;
            entries.extend(path.ancestors().filter(|dir| dir.file_name().is_some()).map(|dir| (dir, None)));
            entries.insert(path, Some(source));
        }
        let mut layer = tar::Builder::new(Vec::new());
        for (path, source) in entries {
            match source.map(fs::read).transpose()? {
                None => append(&mut layer, path, EntryType::Directory, 0o755, &[])?,
                Some(content) => {
                    let mode = if content.starts_with(b"\x7fELF") { 0o755 } else { 0o644 };
                    append(&mut layer, path, EntryType::Regular, mode, &content)?;
                }
            }
        }
        Ok(layer.into_inner()?)
    }
}

/// This hash is fast in debug builds too.
fn sha256(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, content)))
}

fn append(to: &mut tar::Builder<impl Write>, path: &Path, type_: EntryType, mode: u32, content: &[u8]) -> Result<()> {
    let mut header = Header::new_ustar();
    header.set_entry_type(type_);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(content.len() as u64);
    Ok(to.append_data(&mut header, path, content)?)
}

fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let output = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("cannot run ldd")?;
    let listed = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status.success() && !listed.contains("not found"),
        "{} is linked dynamically, and this machine lacks its libraries: {listed}",
        program.display()
    );
    Ok(listed.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
        let read = |entry: std::io::Result<tar::Entry<&[u8]>>| {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            (entry.path().unwrap().display().to_string(), content)
        };
        tar::Archive::new(archive).entries().unwrap().map(read).collect()
    }

    #[test]
    fn an_archive_is_reproducible_and_holds_the_program_with_its_libraries() {
        let (dir, program) = (tempfile::tempdir().unwrap(), Path::new("/bin/cat"));
        let image = Image::of_program("localhost/cat:1", program, "/opt/cat".as_ref()).unwrap();
        let [first, second] = ["first", "second"].map(|name| {
            image.write(&dir.path().join(name), true).unwrap();
            fs::read(dir.path().join(name)).unwrap()
        });
        assert!(first == second);

        let outer = entries(&first);
        let json = |name: &str| serde_json::from_slice::<Value>(&outer[name]).unwrap();
        let saved = &json("manifest.json")[0];
        let mut layer = Vec::new();
        flate2::read::GzDecoder::new(&outer[saved["Layers"][0].as_str().unwrap()][..]).read_to_end(&mut layer).unwrap();
        assert_eq!(json(saved["Config"].as_str().unwrap())["rootfs"]["diff_ids"][0], sha256(&layer));
        let files = entries(&layer);
        assert!(files["opt/cat"] == fs::read(program).unwrap());
        assert!(files.keys().any(|name| name.contains("/ld-")), "{:?}", files.keys());
    }

    #[test]
    fn the_architecture_is_the_programs_and_a_script_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let of = |content: &[u8]| {
            fs::write(file.path(), content).unwrap();
            Image::of_program("localhost/x:1", file.path(), "/x".as_ref())
        };
        assert_eq!(of(&[b"\x7fELF", &[0; 14][..], &[0xb7, 0]].concat()).unwrap().architecture, "arm64");
        assert!(of(b"#!/bin/sh\n").unwrap_err().to_string().contains("not a Linux program"));
    }
}
