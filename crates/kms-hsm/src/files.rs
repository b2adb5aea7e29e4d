//! A node's files: the keyring, the EncryptionConfiguration, and those that we keep beside them.

use std::{
    borrow::Cow,
    io::{ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, ensure};
use handover_runtime::{bounded, text};
use jiff::Timestamp;

use crate::{
    encryption_config::{EncryptionConfig, readers::Readers},
    keyring::Keyring,
};

/// More than a status can hold, which is where keyrings come from.
const LARGEST_KEYRING: usize = 4 << 20;
const LARGEST_CONFIG: usize = 256 << 10;

/// Reads a keyring file. `None` means that it does not exist.
pub fn load_keyring(path: &Path) -> anyhow::Result<Option<Keyring>> {
    let parse = |bytes: Option<Vec<u8>>| {
        Keyring::parse(&text::decode(&bytes.with_context(|| format!("it has over {} MiB", LARGEST_KEYRING >> 20))?)?)
    };
    match fs_err::File::open(path).and_then(|file| bounded::read(file, LARGEST_KEYRING)) {
        Ok(bytes) => parse(bytes).map(Some).with_context(|| format!("{} is not a keyring", path.display())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Replaces a keyring file in one step that survives a power cut.
pub fn store_keyring(keyring: &Keyring, path: &Path) -> anyhow::Result<()> {
    replace(path, keyring.to_json()?.as_bytes())
}

/// Reads an EncryptionConfiguration, and keeps what may leave its node.
pub(crate) fn load_encryption_config(path: &Path) -> anyhow::Result<EncryptionConfig> {
    let bytes = read_encryption_config(path)?;
    // The time is taken last, so that it is never older than the content.
    EncryptionConfig::parse(&bytes, last_change(path)?)
        .with_context(|| format!("{} is not an EncryptionConfiguration", path.display()))
}

/// Reads an EncryptionConfiguration in full, to find out what it can decrypt.
pub(crate) fn load_readers(path: &Path) -> anyhow::Result<Readers> {
    Readers::parse(&read_encryption_config(path)?).with_context(|| format!("cannot use {}", path.display()))
}

/// An EncryptionConfiguration's bytes.
pub(crate) fn read_encryption_config(path: &Path) -> anyhow::Result<Vec<u8>> {
    ensure!(fs_err::metadata(path)?.is_file(), "{} is not a file", path.display());
    let bytes = bounded::read(fs_err::File::open(path)?, LARGEST_CONFIG)?;
    bytes.with_context(|| format!("{} has over {} KiB", path.display(), LARGEST_CONFIG >> 10))
}

/// The inode's time, since `mv` and `cp -p` bring an old modification time along. A link may be what was changed.
fn last_change(path: &Path) -> anyhow::Result<Timestamp> {
    let links = path.ancestors().filter_map(|part| part.symlink_metadata().ok()).filter(|part| part.is_symlink());
    let times = links.chain([fs_err::metadata(path)?]).map(|part| (part.ctime(), part.ctime_nsec()));
    let (second, nanosecond) = times.max().unwrap_or_default();
    Ok(Timestamp::new(second, i32::try_from(nanosecond)?)?)
}

/// A file of certificates or keys as PEM parsers take it. One that is not text, such as PKCS#12, stays as it is.
pub(crate) fn decode_pem(bytes: &[u8]) -> Cow<'_, [u8]> {
    text::decode(bytes).map_or(bytes.into(), |text| text.into_owned().into_bytes().into())
}

/// Replaces a file in one step that survives a power cut.
pub(crate) fn replace(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        // None holds a secret, and the plugin may run as another user.
        file.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs_err::File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use handover_common::hash::sha256_hex;
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    use super::*;
    use crate::key::example;

    const FILE: &str =
        "{kind: EncryptionConfiguration, resources: [{resources: [secrets], providers: [identity: {}]}]}";

    /// As editors and PowerShell save `text`.
    fn saved(text: &str) -> [Vec<u8>; 2] {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into()]
    }

    #[test]
    fn a_keyring_round_trips_and_survives_an_editor() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut keyring) = (folder.path().join("keyring.json"), Keyring::new(3, example("1")));
        keyring.promote(&example("2"));
        assert_eq!(load_keyring(&path).unwrap(), None);
        store_keyring(&keyring, &path).unwrap();
        assert_eq!(load_keyring(&path).unwrap().as_ref(), Some(&keyring));
        for bytes in saved(&keyring.to_json().unwrap()) {
            fs_err::write(&path, bytes).unwrap();
            assert_eq!(load_keyring(&path).unwrap().as_ref(), Some(&keyring));
        }
    }

    #[test]
    fn a_configuration_is_decoded_and_its_hash_is_of_the_raw_bytes() {
        for bytes in saved(FILE) {
            let config = EncryptionConfig::parse(&bytes, Timestamp::UNIX_EPOCH).unwrap();
            assert_eq!((config.entries.len(), config.hash), (1, format!("sha256:{}", sha256_hex(&bytes))));
        }
    }

    #[test]
    fn pem_survives_an_editor_and_binary_is_left_alone() {
        for bytes in saved("-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n") {
            assert_eq!(*CertificateDer::from_pem_slice(&decode_pem(&bytes)).unwrap(), [1, 2, 3]);
        }
        assert_eq!(*decode_pem(b"\x30\x82\xff"), *b"\x30\x82\xff");
    }

    #[test]
    fn an_old_modification_time_or_an_old_target_hides_no_change() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link, marker] = ["file", "link", "marker"].map(|name| folder.path().join(name));
        fs_err::write(&file, FILE).unwrap();
        std::fs::File::open(&file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let written = load_encryption_config(&file).unwrap().changed_at;
        assert!(written > Timestamp::UNIX_EPOCH);
        // The file system's clock moves in ticks.
        while fs_err::write(&marker, "").is_ok() && last_change(&marker).unwrap() == written {}
        std::os::unix::fs::symlink(&file, &link).unwrap();
        assert!(load_encryption_config(&link).unwrap().changed_at > written);
    }
}
