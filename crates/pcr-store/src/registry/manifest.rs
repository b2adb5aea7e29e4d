//! Manifests and indexes, in OCI's format or Docker's.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::boot::{Refusal, event::Digest, refuse};

/// The largest manifest, which is also what registries commonly accept.
pub const MAX_BYTES: u64 = 4 << 20;
/// The most layers. Overlay file systems stop at about 500.
const MAX_LAYERS: usize = 1024;

/// A manifest or an index.
#[derive(Debug, Deserialize)]
pub struct Document {
    manifests: Option<Vec<Descriptor>>,
    layers: Option<Vec<Descriptor>>,
}

/// A pointer to content.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    pub size: u64,
    platform: Option<Platform>,
    #[serde(default)]
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

/// What a document leads to.
pub enum Content {
    /// Another document.
    Manifest(Digest),
    /// Layers, lowest first, with their sizes.
    Layers(Vec<(Digest, u64)>),
}

/// The digest in `sha256:HEX`.
pub fn parse_digest(text: &str) -> Result<Digest, Refusal> {
    let digest = text.strip_prefix("sha256:").and_then(|hex| hex.parse().ok());
    digest.ok_or_else(|| Refusal(format!("{text:.80} is not a SHA-256 digest")))
}

/// Reads a document. Of an index it takes the entry for x86-64 Linux, among those named `tag` if there is one.
pub fn read(bytes: &[u8], tag: Option<&str>) -> Result<Content, Refusal> {
    let document: Document = match serde_json::from_slice(bytes) {
        Ok(document) => document,
        Err(error) => refuse!("the manifest cannot be read: {:.200}", error.to_string()),
    };
    match document {
        Document { manifests: Some(entries), layers: None } => choose(&entries, tag).map(Content::Manifest),
        Document { manifests: None, layers: Some(layers) } if layers.len() <= MAX_LAYERS => {
            layers.iter().map(layer).collect::<Result<_, _>>().map(Content::Layers)
        }
        _ => refuse!("the manifest is neither an index nor an image of up to {MAX_LAYERS} layers"),
    }
}

fn choose(entries: &[Descriptor], tag: Option<&str>) -> Result<Digest, Refusal> {
    let fits = |entry: &&Descriptor| {
        let name = entry.annotations.as_ref().and_then(|all| all.get("org.opencontainers.image.ref.name"));
        entry.platform.as_ref().is_none_or(|platform| platform.os == "linux" && platform.architecture == "amd64")
            && tag.is_none_or(|tag| name.is_some_and(|name| name == tag))
    };
    let mut candidates: Vec<&Descriptor> = entries.iter().filter(fits).collect();
    // Entries without a platform are often signatures and attestations.
    if candidates.iter().any(|entry| entry.platform.is_some()) {
        candidates.retain(|entry| entry.platform.is_some());
    }
    // podman lists the same image again with zstd layers.
    let recompressed = |entry: &&Descriptor| {
        entry.annotations.as_ref().is_some_and(|all| all.contains_key("io.github.containers.compression.zstd"))
    };
    if !candidates.iter().all(recompressed) {
        candidates.retain(|entry| !recompressed(entry));
    }
    match candidates.split_first() {
        Some((first, others)) if others.iter().all(|other| other.digest == first.digest) => parse_digest(&first.digest),
        Some(_) => refuse!("the index has several images for linux/amd64: name one of them"),
        None => refuse!("the index has no such image for linux/amd64, the only platform that is modelled"),
    }
}

fn layer(descriptor: &Descriptor) -> Result<(Digest, u64), Refusal> {
    if !descriptor.media_type.contains(".tar") || descriptor.media_type.contains("encrypted") {
        refuse!("a layer has the type {:.100}, which is not a readable file system", descriptor.media_type);
    }
    Ok((parse_digest(&descriptor.digest)?, descriptor.size))
}
