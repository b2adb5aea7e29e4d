//! `kms-hsm audit`: counts etcd's raw values by key. It needs no apiserver, so it also serves a restored backup.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Context;
use handover_common::output::OutputArgs;
use prost::Message;
use serde::Serialize;

use super::etcd::EtcdArgs;
use crate::{key::Key, keyring::Keyring, plugin::envelope::named_key};

/// The arguments of `audit`.
#[derive(Debug, clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    etcd: EtcdArgs,
    /// The apiserver's --etcd-prefix.
    #[arg(long, default_value = "/registry", value_name = "PATH")]
    prefix: String,
    /// A keyring, to name the keys of values that another plugin wrote.
    #[arg(long, value_name = "FILE")]
    keyring: Option<PathBuf>,
    /// Also list resources, other than secrets, that have no encrypted value.
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: OutputArgs,
}

/// The fields of a KMS v2 value that are stored in the clear.
#[derive(Message)]
struct EncryptedObject {
    #[prost(string, tag = "2")]
    key_id: String,
    #[prost(btree_map = "string, bytes", tag = "4")]
    annotations: BTreeMap<String, Vec<u8>>,
}

/// How some values are stored.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Storage {
    /// `identity`, or the kind, version and name of a provider.
    provider: String,
    key_id: Option<String>,
}

#[derive(Serialize)]
struct Row {
    resource: String,
    #[serde(flatten)]
    storage: Storage,
    key: Option<Key>,
    count: u64,
}

pub(super) async fn run(args: &AuditArgs) -> anyhow::Result<()> {
    let mut names: BTreeMap<String, Key> = BTreeMap::new();
    if let Some(path) = &args.keyring {
        let keyring = Keyring::load(path)?.with_context(|| format!("{} does not exist", path.display()))?;
        names.extend(keyring.keys().flat_map(|key| key.ids().map(|id| (id, key.clone()))));
    }
    let folder = args.prefix.trim_end_matches('/');
    let mut counts: BTreeMap<(String, Storage), u64> = BTreeMap::new();
    let count = |path: &[u8], value: &[u8]| {
        let (storage, key) = classify(value);
        names.extend(storage.key_id.clone().zip(key));
        let path = String::from_utf8_lossy(path.get(folder.len() + 1..).unwrap_or_default());
        *counts.entry((resource_of(&path), storage)).or_default() += 1;
    };
    let revision = args.etcd.scan(folder, count).await?;
    // An empty table would read as "no value needs the old key".
    anyhow::ensure!(!counts.is_empty(), "etcd holds nothing under {folder}/; check --prefix");

    let encrypted = counts.keys().filter(|(_, storage)| storage.provider != "identity");
    let shown: BTreeSet<String> = encrypted.map(|(resource, _)| resource.clone()).chain(["secrets".into()]).collect();
    let rows: Vec<Row> = (counts.into_iter())
        .filter(|((resource, _), _)| args.all || shown.contains(resource))
        .map(|((resource, storage), count)| {
            let key = storage.key_id.as_ref().and_then(|id| names.get(id)).cloned();
            Row { resource, storage, key, count }
        })
        .collect();
    let table = rows.iter().map(|row| {
        let key = row.key.as_ref().map(Key::to_string).or(row.storage.key_id.clone()).unwrap_or_default();
        [row.resource.clone(), row.storage.provider.clone(), key, row.count.to_string()]
    });
    let document = serde_json::json!({"revision": revision, "values": rows});
    Ok(args.output.print(&document, ["RESOURCE", "PROVIDER", "KEY", "COUNT"], table)?)
}

/// Built-in resources lie under their name, and custom ones under their group and then their name.
fn resource_of(path: &str) -> String {
    match path.split('/').collect::<Vec<_>>()[..] {
        [group, name, _, ..] if group.contains('.') => format!("{name}.{group}"),
        [name, ..] => name.to_owned(),
        [] => String::new(),
    }
}

fn classify(value: &[u8]) -> (Storage, Option<Key>) {
    let stored = |provider: &str| Storage { provider: provider.to_owned(), key_id: None };
    let Some(rest) = value.strip_prefix(b"k8s:enc:") else { return (stored("identity"), None) };
    let [kind, version, name, body] = rest.splitn(4, |byte| *byte == b':').collect::<Vec<_>>()[..] else {
        return (stored("damaged"), None);
    };
    let provider = [kind, version, name].map(String::from_utf8_lossy).join(":");
    if !provider.starts_with("kms:v2:") {
        return (stored(&provider), None);
    }
    match EncryptedObject::decode(body) {
        Ok(EncryptedObject { key_id, annotations }) if !key_id.is_empty() => {
            let key = named_key(&key_id, &annotations);
            (Storage { provider, key_id: Some(key_id) }, key)
        }
        _ => (stored(&format!("{provider} (damaged)")), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_counted_as_something() {
        for (value, provider) in [
            (&b"k8s\0plain"[..], "identity"),
            (b"k8s:enc:aescbc:v1:key1:\xff:\xfe", "aescbc:v1:key1"),
            (b"k8s:enc:kms:v1:azure:\0\x01", "kms:v1:azure"),
            (b"k8s:enc:kms:v2:azure:\xff", "kms:v2:azure (damaged)"),
            (b"k8s:enc:kms", "damaged"),
        ] {
            assert_eq!(classify(value).0.provider, provider);
        }
        assert_eq!(classify(b"k8s:enc:kms:v2:azure:\x12\x02id").0.key_id.as_deref(), Some("id"));
    }

    #[test]
    fn resources_are_named_as_in_the_spec() {
        assert_eq!(resource_of("secrets/default/a.b"), "secrets");
        assert_eq!(resource_of("example.com/widgets/default/a"), "widgets.example.com");
    }
}
