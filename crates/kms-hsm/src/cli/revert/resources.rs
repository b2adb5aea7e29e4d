//! Our own resources, as etcd holds them. They are never encrypted, and so are read at the same revision as the data.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::de::DeserializeOwned;

use crate::{
    GROUP,
    api::{EtcdEncryption, KeyringReport, NAME, ReportSpec},
    inventory::{Place, Value},
};

#[derive(Default)]
pub(super) struct StoredResources {
    pub resource: Option<EtcdEncryption>,
    pub reports: BTreeMap<String, ReportSpec>,
}

impl StoredResources {
    /// Keeps `value` if it is one of ours in `folder`.
    pub(super) fn add(&mut self, folder: &str, value: &Value) -> anyhow::Result<()> {
        let path = str::from_utf8(value.path).ok().filter(|_| value.place == Place::Live);
        let Some(path) = path.and_then(|path| path.strip_prefix(folder)?.strip_prefix(GROUP)) else { return Ok(()) };
        if let Some(node) = path.strip_prefix("/keyringreports/") {
            self.reports.insert(node.to_owned(), parse::<KeyringReport>(value, "a KeyringReport")?.spec);
        } else if path.strip_prefix("/etcdencryptions/") == Some(NAME) {
            self.resource = Some(parse(value, "the EtcdEncryption")?);
        }
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(value: &Value, what: &str) -> anyhow::Result<T> {
    serde_json::from_slice(value.bytes).with_context(|| format!("cannot read {what}, which must not be encrypted"))
}
