//! Keeps what is known of the keys' uses in a file. A restart of the plugin then cannot hide a use from a controller
//! that is down, and a lost status cannot free a key that another client needs.

use std::{collections::BTreeMap, path::Path};

use handover_runtime::bounded;
use serde::{Deserialize, Serialize};

use crate::{
    api::{KeyStatus, OutsideUse},
    files,
    report::KeyUse,
};

const LARGEST_FILE: usize = 4 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct UseLog {
    /// The last use of each key on this node.
    pub last: Vec<KeyUse>,
    /// What the controller has found, by the key's URL.
    pub outside: BTreeMap<String, OutsideUse>,
}

impl UseLog {
    /// A file that is missing or damaged has nothing to add to what the plugin and the status know.
    pub(super) fn load(path: &Path) -> Self {
        let bytes = fs_err::File::open(path).and_then(|file| bounded::read(file, LARGEST_FILE)).ok().flatten();
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub(super) fn store(&self, path: &Path) -> anyhow::Result<()> {
        files::replace(path, &serde_json::to_vec(self)?)
    }

    /// The same, with what the plugin has `counted` and what the status says of its `keys`.
    pub(super) fn updated(&self, counted: &[KeyUse], keys: &[KeyStatus]) -> Self {
        let Self { mut last, mut outside } = self.clone();
        last.retain(|former| counted.iter().all(|latest| latest.key != former.key));
        last.extend_from_slice(counted);
        last.sort_by_cached_key(|latest| latest.key.to_string());
        for (url, found) in keys.iter().filter_map(|key| Some((key.url.to_string(), key.outside_use.as_ref()?))) {
            if outside.get(&url).is_none_or(|known| known.at < found.at) {
                outside.insert(url, found.clone());
            }
        }
        Self { last, outside }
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
            UseLog::load(&path).updated(counted, &[]).store(&path).unwrap();
        }
        assert_eq!(UseLog::load(&path).last, [used("1", 1), used("2", 5)]);
    }
}
