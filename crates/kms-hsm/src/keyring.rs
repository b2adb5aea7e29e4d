//! The keyring: the one key that a plugin writes with, and all those that it reads with.
//!
//! A keyring only grows. A retired key stays listed, so that enabling it in the vault is all that an old backup
//! needs; what ends a key's use is its owner disabling it there.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{encoding::Encoding, key::Key};

const FORMAT_VERSION: i32 = 1;

/// The keys of every plugin in a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Keyring {
    /// The version of this format: 1.
    pub version: i32,
    /// Rises with every change. 0 is a plugin that runs on its flags.
    pub epoch: i64,
    /// The key that encrypts.
    pub write: Key,
    /// Keys that only decrypt, and may yet become the write key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<Key>,
    /// Former write keys, oldest first. They decrypt, and never encrypt again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub superseded: Vec<Key>,
    /// The encoding that every plugin writes, whatever its flags say. Absent if each goes by its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// Whether they write under the interim key id, which makes all data stale, whatever its encoding.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interim: bool,
}

/// Why one keyring may not replace another.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Regression {
    /// It is not newer.
    #[error("its epoch, {offered}, is not above {current}")]
    Epoch {
        /// The epoch in use.
        current: i64,
        /// The epoch on offer.
        offered: i64,
    },
    /// Data may still need a key that it lacks.
    #[error("it lacks {0}")]
    Drops(Box<Key>),
    /// The apiservers would see an old `key_id` again.
    #[error("it goes back to writing with {0}")]
    Reuses(Box<Key>),
}

impl Keyring {
    /// A keyring of one key.
    pub fn new(epoch: i64, write: Key) -> Self {
        let (read, superseded) = Default::default();
        Self { version: FORMAT_VERSION, epoch, write, read, superseded, encoding: None, interim: false }
    }

    /// The KMS `key_id` of what is written.
    pub fn write_id(&self) -> String {
        self.encoding.filter(|_| self.interim).map_or_else(|| self.write.id(), |to| self.write.interim_id(to))
    }

    /// Whether `key` is the write key or once was. A plugin's flags may name such a key, since they lag behind.
    pub fn has_written_with(&self, key: &Key) -> bool {
        self.write == *key || self.superseded.contains(key)
    }

    /// Every key, roughly oldest first.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.superseded.iter().chain([&self.write]).chain(&self.read)
    }

    /// Whether it can decrypt with `key`.
    pub fn contains(&self, key: &Key) -> bool {
        self.keys().any(|listed| listed == key)
    }

    /// Lets it decrypt with `key`.
    pub fn add(&mut self, key: &Key) {
        if !self.contains(key) {
            self.read.push(key.clone());
        }
    }

    /// Records that `key`, unless it is the write key, never encrypts again.
    pub fn supersede(&mut self, key: &Key) {
        if *key != self.write && !self.superseded.contains(key) {
            let spelled = self.take_read(key);
            self.superseded.push(spelled);
        }
    }

    /// Makes `key` the write key.
    pub fn promote(&mut self, key: &Key) {
        if *key != self.write {
            let spelled = self.take_read(key);
            let former = std::mem::replace(&mut self.write, spelled);
            self.supersede(&former);
        }
    }

    /// Keeps the spelling that is already listed, because data may carry its hash.
    fn take_read(&mut self, key: &Key) -> Key {
        self.read.iter().position(|listed| listed == key).map_or_else(|| key.clone(), |index| self.read.remove(index))
    }

    /// Whether `next` is safe to use in place of this keyring. The agent and the plugin both ask.
    pub fn admits(&self, next: &Self) -> Result<(), Regression> {
        if next.epoch <= self.epoch {
            return Err(Regression::Epoch { current: self.epoch, offered: next.epoch });
        }
        if let Some(key) = self.keys().find(|key| !next.contains(key)) {
            return Err(Regression::Drops(Box::new(key.clone())));
        }
        if self.superseded.contains(&next.write) {
            return Err(Regression::Reuses(Box::new(next.write.clone())));
        }
        Ok(())
    }

    /// Parses the file's text.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let keyring: Self = serde_json::from_str(text)?;
        anyhow::ensure!(keyring.version == FORMAT_VERSION, "format version {} is unknown", keyring.version);
        anyhow::ensure!(keyring.epoch > 0, "the epoch must be at least 1");
        anyhow::ensure!(!keyring.superseded.contains(&keyring.write), "the write key is also listed as superseded");
        anyhow::ensure!(keyring.encoding.is_some() || !keyring.interim, "interim needs an encoding");
        Ok(keyring)
    }

    /// The file's text.
    pub fn to_json(&self) -> serde_json::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::example;

    fn rotated() -> Keyring {
        let mut keyring = Keyring::new(3, example("1"));
        keyring.promote(&example("2"));
        keyring
    }

    #[test]
    fn a_successor_is_newer_keeps_every_key_and_never_goes_back() {
        let current = rotated();
        assert_eq!(current.admits(&Keyring { epoch: 4, ..rotated() }), Ok(()));
        assert_eq!(current.admits(&rotated()), Err(Regression::Epoch { current: 3, offered: 3 }));
        assert_eq!(current.admits(&Keyring::new(4, example("2"))), Err(Regression::Drops(example("1").into())));
        let back = Keyring { read: vec![example("2")], ..Keyring::new(4, example("1")) };
        assert_eq!(current.admits(&back), Err(Regression::Reuses(example("1").into())));
    }

    #[test]
    fn promotion_keeps_the_listed_spelling() {
        let mut keyring = Keyring { read: vec![example("AB")], ..rotated() };
        keyring.promote(&example("ab"));
        assert_eq!(keyring.write.id(), example("AB").id());
        assert_eq!((keyring.read, keyring.superseded), (vec![], vec![example("1"), example("2")]));
    }

    #[test]
    fn a_damaged_or_future_file_is_an_error_and_not_an_absence() {
        let text = rotated().to_json().unwrap();
        for bad in ["", &text[..text.len() / 2], &text.replace("\"version\": 1", "\"version\": 2")] {
            assert!(Keyring::parse(bad).is_err(), "{bad}");
        }
    }
}
