//! Keeps what is known of the keys' uses in a file. A restart of the plugin then cannot hide a use from a controller
//! that is down, and a lost status cannot free a key that another client needs.

use std::{collections::BTreeMap, path::Path};

use handover_runtime::{bounded, output::causes};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    api::{KeyStatus, OutsideUse},
    file,
    report::KeyUse,
};

const LARGEST_FILE: usize = 4 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Uses {
    /// The last use of each key on this node.
    pub last: Vec<KeyUse>,
    /// What the controller has found, by the key's URL.
    pub outside: BTreeMap<String, OutsideUse>,
}

impl Uses {
    /// A file that is missing or damaged has nothing to add to what the plugin and the status know.
    pub(super) fn load(path: &Path) -> Self {
        let bytes = fs_err::File::open(path).and_then(|file| bounded::read(file, LARGEST_FILE)).ok().flatten();
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// Takes in what the plugin has `counted` and what the status says of its `keys`, and stores any change.
    pub(super) fn update(&mut self, path: &Path, counted: &[KeyUse], keys: &[KeyStatus]) {
        let before = self.clone();
        self.last.retain(|former| counted.iter().all(|latest| latest.key != former.key));
        self.last.extend_from_slice(counted);
        self.last.sort_by_cached_key(|latest| latest.key.to_string());
        for (url, found) in keys.iter().filter_map(|key| Some((key.url.to_string(), key.outside_use.as_ref()?))) {
            if self.outside.get(&url).is_none_or(|known| known.at < found.at) {
                self.outside.insert(url, found.clone());
            }
        }
        if *self == before {
            return;
        }
        let stored = serde_json::to_vec(self).map_err(Into::into).and_then(|bytes| file::replace(path, &bytes));
        if let Err(error) = stored {
            warn!(error = causes(error.as_ref()), "the keys' uses are reported, but will not outlast a restart");
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::key::example;

    #[test]
    fn a_use_outlasts_the_plugin_and_the_agent() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keyring.json.uses");
        let used = |key, count| KeyUse { key: example(key), count, last_used_at: Timestamp::MAX, failed: false };
        for counted in [&[used("1", 5), used("2", 5)][..], &[], &[used("1", 1)]] {
            Uses::load(&path).update(&path, counted, &[]);
        }
        assert_eq!(Uses::load(&path).last, [used("1", 1), used("2", 5)]);
    }
}
