//! The record of which images were approved here, so that one that is missing is known to be withdrawn.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Map, Value, json};

/// The ConfigMap. It has no owner and no UID in it, so it outlives the images and means the same after a restore.
pub const IMPORT_RECORD: &str = "pcr-store-import";
const APPROVED: &str = "approved";

/// What is known of an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Past {
    /// It was approved here.
    Approved,
    /// It may have been.
    Unknown,
}

/// By digest. An image that is not in it was never approved here alongside the operator.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ImportHistory(pub BTreeMap<String, Past>);

impl From<&ConfigMap> for ImportHistory {
    fn from(map: &ConfigMap) -> Self {
        let past = |value: &str| if value == APPROVED { Past::Approved } else { Past::Unknown };
        Self(map.data.iter().flatten().map(|(key, value)| (key.replacen('-', ":", 1), past(value))).collect())
    }
}

impl ImportHistory {
    /// A merge patch that makes this of `before`, if they differ. It leaves what another writer has added.
    pub fn patch_of(&self, before: &Self) -> Option<Value> {
        let word = |past: &Past| if *past == Past::Approved { APPROVED } else { "unknown" };
        let changed =
            self.0.keys().chain(before.0.keys()).filter(|digest| self.0.get(*digest) != before.0.get(*digest));
        let data =
            Map::from_iter(changed.map(|digest| (digest.replacen(':', "-", 1), json!(self.0.get(digest).map(word)))));
        (!data.is_empty()).then(|| json!({"data": data}))
    }
}
