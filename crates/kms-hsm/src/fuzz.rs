//! What the fuzz targets run. Each panics if its input breaks a promise.

use std::io::Cursor;

use crate::{
    envelope::{self, Algorithm, Sealed},
    etcd::backup,
    inventory::Inventory,
    key::Key,
    keyring::Keyring,
};

/// The input is tried as a keyring file, as a key's URL, and as each part of what an apiserver stores.
pub fn stored(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(keyring) = Keyring::parse(&text) {
        let again = keyring.to_json().ok().and_then(|text| Keyring::parse(&text).ok());
        assert_eq!(again, Some(keyring), "we cannot read our own keyring");
    }
    for algorithm in [Algorithm::RsaOaep256, Algorithm::AesKeyWrap] {
        _ = Sealed::parse(algorithm, input);
    }
    let Ok(key) = text.parse::<Key>() else { return };
    assert_eq!(key.to_string().parse::<Key>().ok().map(|again| again.id()), Some(key.id()), "its id is not stable");
    let mut annotations = envelope::annotate(&key, Algorithm::RsaOaep256);
    assert_eq!(envelope::named_key(&key.id(), &annotations).as_ref(), Some(&key));
    annotations.values_mut().for_each(|value| *value = input.to_vec());
    assert!(envelope::algorithm(&annotations).is_err());
}

/// The input is tried as an etcd backup.
pub fn snapshot(input: &[u8]) {
    let (mut inventory, mut shown) = (Inventory::new("/registry", None), 0);
    _ = backup::scan(Cursor::new(input), |value| {
        shown += value.path.len() + value.bytes.len();
        assert!(shown <= input.len(), "a part of the file was counted twice");
        inventory.add(&value)
    });
}
