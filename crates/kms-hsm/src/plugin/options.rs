//! How the plugin is to run, whatever its key store.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use crate::{encoding::Encoding, key::Key};

/// What the plugin's flags come to.
pub(crate) struct Options {
    pub socket: PathBuf,
    pub keyring: Option<PathBuf>,
    /// The key in the flags, as it is spelled there.
    pub flagged: Option<Key>,
    /// Whether that key encrypts while the keyring file does not exist.
    pub falls_back: bool,
    pub encoding: Option<Encoding>,
    /// The key to take a KMS v1 value for, when several could have written it.
    pub v1_key: Option<Key>,
    pub intervals: Intervals,
    pub health_address: SocketAddr,
    pub liveness_path: String,
    pub metrics_address: SocketAddr,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Intervals {
    /// How long a key's successful check is trusted.
    pub check_cache: Duration,
    /// How long a check may take.
    pub check_deadline: Duration,
    /// How long a key's expiry date and newest version are trusted.
    pub attribute_cache: Duration,
}
