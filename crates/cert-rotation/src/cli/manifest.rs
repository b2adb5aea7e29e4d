//! Finds the Secrets in a manifest as people and kubectl write them: YAML or JSON, several documents, or a List.

use std::{collections::BTreeSet, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_runtime::{bounded, text};
use serde_json::Value;

use crate::material::Values;

/// Well above what kubectl prints for the Secrets of a large namespace.
const LARGEST_FILE_MIB: usize = 64;
/// The parser's own limits would be reached by a thousand Secrets.
const MOST_NODES: usize = 2_000_000;

/// Reads a file or, for `-`, standard input.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(fs_err::File::open(path)?) };
    bounded::read(input, LARGEST_FILE_MIB << 20)?
        .with_context(|| format!("{} is larger than {LARGEST_FILE_MIB} MiB", path.display()))
}

/// A Secret to judge.
pub struct Candidate {
    pub name: String,
    /// Its type is `kubernetes.io/tls`.
    pub is_tls: bool,
    pub values: Values,
}

/// The Secrets in a manifest, of which there must be one.
pub fn secrets(bytes: &[u8]) -> Result<Vec<Candidate>> {
    let text = text::decode(bytes).ok().context("it is not UTF-8 or UTF-16 text")?;
    ensure!(!text.trim_ascii_start().starts_with("-----BEGIN"), "it is a PEM file: pass it as --cert, with --key");
    let budget = serde_saphyr::budget! { max_documents: MOST_NODES, max_nodes: MOST_NODES, max_events: 3 * MOST_NODES };
    let options = serde_saphyr::options! { budget: budget };
    // The parser's own message quotes the lines around the fault, which may be a private key.
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
        if matches!(error.without_snippet(), serde_saphyr::Error::Budget { .. }) {
            return anyhow::anyhow!("it has too many values, or nests them too deeply");
        }
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        anyhow::anyhow!("it is not valid YAML or JSON{}", place.unwrap_or_default())
    })?;
    let objects = documents.iter().flat_map(|document| match document["items"].as_array() {
        Some(items) => items.as_slice(),
        None => std::slice::from_ref(document),
    });
    let secret = |object: &Value| {
        let name = match &object["metadata"]["name"] {
            Value::String(name) => name.clone(),
            Value::Null => "(unnamed)".to_owned(),
            other => other.to_string(),
        };
        let values = values(object).with_context(|| format!("in the Secret {name}"))?;
        Ok(Candidate { name: format!("secret/{name}"), is_tls: object["type"] == "kubernetes.io/tls", values })
    };
    let kinds: BTreeSet<&str> = objects.clone().filter_map(|object| object["kind"].as_str()).collect();
    ensure!(!kinds.is_empty(), "it holds no object with a `kind`");
    ensure!(kinds.contains("Secret"), "it holds no object of the kind Secret, only {kinds:?}");
    objects.filter(|object| object["kind"] == "Secret").map(secret).collect()
}

fn values(secret: &Value) -> Result<Values> {
    let mut values = Values::new();
    for field in ["data", "stringData"] {
        for (key, value) in secret[field].as_object().into_iter().flatten() {
            let text = match value {
                Value::String(text) => text.as_str(),
                Value::Null => "",
                _ => bail!("{field}.{key} is not text; put it in quotes"),
            };
            let bytes = match field {
                "data" => STANDARD.decode(text.replace(['\r', '\n'], "")).ok(),
                _ => Some(text.as_bytes().to_vec()),
            };
            values.insert(
                key.clone(),
                bytes.with_context(|| format!("data.{key} is not base64; plain text belongs in stringData"))?,
            );
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_secrets_are_read_and_endless_nesting_is_named() {
        assert_eq!(secrets("---\nkind: Secret\n".repeat(3000).as_bytes()).unwrap().len(), 3000);
        let error = secrets(format!("{}1{}", "[".repeat(100), "]".repeat(100)).as_bytes()).err().unwrap();
        assert!(error.to_string().contains("too deeply"), "{error}");
    }
}
