//! The failures of live reads.

use handover_runtime::cache::Key;

use crate::source::{DigestKey, SourceId};

/// A source, or the key for its digests, is not to be had.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {0}")]
    Source(SourceId, #[source] kube::Error),
    #[error("cannot read or create the Secret {0}")]
    Key(Key, #[source] kube::Error),
    #[error("the Secret {0} has no value `key` of {length} bytes or more; delete it, and a new one is made", length = DigestKey::LENGTH)]
    BadKey(Key),
    #[error("the system gave no random bytes for a new key")]
    NoRandomness,
}
