//! Whether every field and annotation has a chain.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use fs_err as fs;
use serde_json::Value;

use super::Chain;
use crate::{chart, workspace};

/// The domains of the annotations that our controllers read.
const DOMAINS: [&str; 3] = [".handover.dev", "stakater.com", ".pusher.com"];

/// Fails unless `chains` give a value to every field of the controller's CRDs, to every annotation in `also`, and to
/// every one that its source spells out. `exempt` lists the kinds and keys that no user writes.
pub fn ensure_complete(controller: &str, chains: &[Chain], also: &[String], exempt: &[&str]) -> Result<()> {
    let mut wanted = BTreeSet::from_iter(also.iter().cloned());
    keys_in(&workspace::root().join("crates").join(controller).join("src"), &mut wanted)?;
    let crds = chart::dir(controller).join("crd");
    for file in crds.exists().then(|| fs::read_dir(crds)).transpose()?.into_iter().flatten() {
        let crd: Value = serde_saphyr::from_str(&fs::read_to_string(file?.path())?)?;
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        if !exempt.contains(&kind) {
            declared(schema, format!("{kind}.spec"), &mut wanted);
        }
    }
    let missing = Vec::from_iter(uncovered(wanted, chains).filter(|key| !exempt.contains(&key.as_str())));
    ensure!(missing.is_empty(), "there is no chain for {missing:#?}");
    Ok(())
}

fn uncovered(wanted: BTreeSet<String>, chains: &[Chain]) -> impl Iterator<Item = String> {
    let mut covered = BTreeSet::new();
    for (chain, field) in chains.iter().flat_map(|chain| chain.fields.iter().map(move |field| (chain, field))) {
        let path = match field.path[..] {
            ["metadata", "annotations", key] => key.to_owned(),
            _ => format!("{}.{}", chain.kind(), field.path.join(".")),
        };
        let invalid = field.invalid.iter().map(|(value, _)| value);
        field.values.iter().chain(invalid).for_each(|value| given(value, &path, &mut covered));
    }
    wanted.into_iter().filter(move |path| !covered.contains(path))
}

/// The paths of a schema's innermost fields. A list adds nothing to a path.
fn declared(schema: &Value, path: String, paths: &mut BTreeSet<String>) {
    match (schema["properties"].as_object(), schema.get("items")) {
        (Some(fields), _) => fields.iter().for_each(|(name, inner)| declared(inner, format!("{path}.{name}"), paths)),
        (_, Some(items)) => declared(items, path, paths),
        _ => _ = paths.insert(path),
    }
}

fn given(value: &Value, path: &str, paths: &mut BTreeSet<String>) {
    paths.insert(path.to_owned());
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, inner)| given(inner, &format!("{path}.{name}"), paths)),
        Value::Array(items) => items.iter().for_each(|item| given(item, path, paths)),
        _ => {}
    }
}

/// The string literals below `path` that are whole keys in one of [`DOMAINS`].
fn keys_in(path: &Path, keys: &mut BTreeSet<String>) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| keys_in(&entry?.path(), keys));
    }
    let is_key = |text: &&str| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c))
            && text.ends_with(|c: char| c.is_ascii_alphabetic())
            && text.split_once('/').is_some_and(|(domain, _)| DOMAINS.iter().any(|known| domain.ends_with(known)))
    };
    keys.extend(fs::read_to_string(path)?.split('"').filter(is_key).map(str::to_owned));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chain::Field;

    #[test]
    fn a_field_or_annotation_without_a_chain_is_named() {
        let rule = json!([{"service": "compute", "method": "GET"}]);
        let fields = [Field::switch("suspend"), Field::spec("accessRules", rule.clone(), rule)];
        let chains = [Chain::new(&json!({"kind": "ApplicationCredential"}), fields)];
        let error = ensure_complete("ac-finalizer", &chains, &[], &["CredentialGuard"]).unwrap_err().to_string();
        for missing in ["spec.accessRules.path", "spec.target.templates", "spec.pods.nameLabel", "handover.dev/renew"] {
            assert!(error.contains(missing), "{missing} is not in {error}");
        }
        for covered in ["spec.suspend", "accessRules.method", "CredentialGuard"] {
            assert!(!error.contains(covered), "{covered} is in {error}");
        }
    }
}
