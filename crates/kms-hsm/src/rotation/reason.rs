//! Why the data is not yet proven to be under the wanted key.

use std::fmt;

use handover_common::conditions::{self, Because, Condition, Status};
use serde::Deserialize;

/// The reason of a condition and of an Event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Reason {
    /// All live data is encrypted with the wanted key.
    Verified,
    /// The plugins are loading a new keyring, or testing a new key.
    WaitingForNodes,
    /// An apiserver has not yet switched to the write key.
    WaitingForApiServers,
    /// The controller is rewriting or checking the objects.
    Rewriting,
    /// The controller is waiting for writes with the old key to finish.
    Draining,
    /// The number of reporting agents or of live apiservers differs from `spec.apiServers`.
    MembersDisagree,
    /// A plugin does not answer its agent.
    PluginUnreachable,
    /// An apiserver could not be reached, or its metrics could not be read.
    ApiServerUnreachable,
    /// An apiserver's version could not be determined.
    VersionUnknown,
    /// The controller cannot read something that the verification needs. The message names it.
    EvidenceUnavailable,
    /// The apiserver answers 429.
    Throttled,
    /// The newest version of the key could not be looked up.
    NewestVersionUnknown,
    /// An apiserver is too old for KMS v2.
    ApiServerTooOld,
    /// A node runs a plugin that does not support keyrings, or their encoding.
    PluginTooOld,
    /// The plugins' flags ask for different encodings.
    EncodingsDisagree,
    /// A plugin's flags name a key that has never been the write key.
    FlagsDisagree,
    /// An apiserver has had no answer from the provider in `spec.providerName`.
    ProviderNotConfigured,
    /// An apiserver does not write one of `spec.resources` with that provider.
    ResourceNotEncrypted,
    /// A plugin cannot encrypt and decrypt with the write key, or with the new key.
    KeyUnusable,
    /// A plugin cannot use an older key that data may need.
    KeyUnreadable,
    /// An apiserver has just failed to decrypt a stored value.
    DecryptionFailed,
    /// The controller's test write failed.
    CanaryFailed,
    /// A resource cannot be listed.
    ListFailed,
    /// Some objects cannot be rewritten.
    ObjectsRefused,
    /// A resource is encrypted with KMS but is not in `spec.resources`.
    UndeclaredResource,
    /// `spec.suspend` is set.
    Suspended,
    /// A field of the spec is invalid.
    InvalidSpec,
    /// The spec names another cloud or type of vault than the keys in use.
    KeyVaultTypeChanged,
    /// The spec names an earlier write key, which is never used again.
    KeyReused,
}

impl Reason {
    /// The status of a condition with this reason.
    pub fn status(self) -> Status {
        match self {
            Self::Verified => Status::True,
            Self::MembersDisagree
            | Self::PluginUnreachable
            | Self::ApiServerUnreachable
            | Self::VersionUnknown
            | Self::EvidenceUnavailable
            | Self::Throttled
            | Self::NewestVersionUnknown
            | Self::Suspended => Status::Unknown,
            _ => Status::False,
        }
    }

    /// Whether this is an ordinary stage, which passes with time.
    pub fn is_progress(self) -> bool {
        matches!(self, Self::WaitingForNodes | Self::WaitingForApiServers | Self::Rewriting | Self::Draining)
    }

    /// Whether only an edit of the spec can help.
    pub fn stalls(self) -> bool {
        matches!(self, Self::InvalidSpec | Self::KeyVaultTypeChanged | Self::KeyReused)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Because for Reason {}

/// A reason, and a message that names the node, object or resource behind it.
pub type Finding = conditions::Finding<Reason>;

/// What a stored condition says.
pub(super) fn finding_of(condition: &Condition) -> Option<Finding> {
    Some(Reason::deserialize(serde_json::Value::from(condition.reason.as_str())).ok()?.because(&condition.message))
}

/// Names in a sentence.
pub(super) fn list(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
