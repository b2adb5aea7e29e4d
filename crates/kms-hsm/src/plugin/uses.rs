//! Counts the decryptions that clients ask for, whoever they are. The plugin's own checks are not among them.

use std::sync::Mutex;

use handover_runtime::{clock, lock};

use crate::{key::Key, report::KeyUse};

/// One entry for each key that was asked for. Only keys of the keyring get here.
#[derive(Default)]
pub(super) struct Uses(Mutex<Vec<KeyUse>>);

impl Uses {
    pub(super) fn count(&self, key: &Key, failed: bool) {
        let mut uses = lock(&self.0);
        let before = uses.extract_if(.., |known| known.key == *key).last().map_or(0, |known| known.count);
        uses.push(KeyUse { key: key.clone(), count: before.saturating_add(1), last_used_at: clock::local(), failed });
    }

    /// Uses of the write key block no retirement, and would only make the report change.
    pub(super) fn except(&self, write: Option<&Key>) -> Vec<KeyUse> {
        lock(&self.0).iter().filter(|known| Some(&known.key) != write).cloned().collect()
    }
}
