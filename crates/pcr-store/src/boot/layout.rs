//! The boot files that were found in an image.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    chain::{Binaries, Chain},
    event::Digest,
    machine::Phase,
};

/// A file that a prediction rests on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// Its part in the chain: shim, grub, kernel, systemd-boot or uki.
    pub role: String,
    /// Its path in the image.
    pub path: String,
    /// Its Authenticode digest.
    pub digest: Digest,
}

/// The boot chain of an image.
#[derive(Debug, Clone)]
pub struct Layout {
    /// Which chain it is.
    pub chain: Chain,
    /// Its binaries.
    pub binaries: Binaries,
    /// Where they are, in boot order.
    pub files: Vec<File>,
    /// What systemd may have measured when a node attests from its initrd. It has several entries if we cannot tell.
    pub stages: Vec<Vec<Phase>>,
}
