//! Digests, events and the PCR values that they replay to. The names are those of compute-pcrs.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// The PCRs that are predicted for every chain. A UKI also has [`UKI_ADDITIONS`].
pub const PCRS: [u8; 4] = [4, 7, 11, 14];
/// The PCR that holds what a machine adds to a UKI, such as more of a command line.
pub const UKI_ADDITIONS: u8 = 12;

/// The event types, as the TCG names them.
#[allow(missing_docs)]
pub mod kind {
    pub const ACTION: &str = "EV_EFI_ACTION";
    pub const APPLICATION: &str = "EV_EFI_BOOT_SERVICES_APPLICATION";
    pub const AUTHORITY: &str = "EV_EFI_VARIABLE_AUTHORITY";
    pub const CONFIG: &str = "EV_EFI_VARIABLE_DRIVER_CONFIG";
    pub const IPL: &str = "EV_IPL";
    pub const SEPARATOR: &str = "EV_SEPARATOR";
    /// Ours: systemd extends these from userspace, so no firmware log holds them.
    pub const USERSPACE: &str = "userspace";
}

/// A SHA-256 digest, written in lower-case hex. The default is a PCR's value at power-on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The value of a PCR that held `self`, after one more event.
    #[must_use]
    pub fn extend(self, event: Digest) -> Self {
        Sha256::new().chain_update(self.0).chain_update(event.0).into()
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| "a SHA-256 digest has 64 hex digits")?;
        Ok(Self(bytes))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        hex::encode(digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl JsonSchema for Digest {
    fn schema_name() -> Cow<'static, str> {
        "Digest".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[0-9a-f]{64}$"})
    }
}

/// One measurement.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// What is measured, such as Pcr4Shim.
    pub id: String,
    /// The type of the event.
    pub name: String,
    /// The PCR that it extends.
    pub pcr: u8,
    /// The digest that extends it.
    pub hash: Digest,
}

impl Event {
    /// An event whose id is `what` behind its PCR's prefix: `Shim` in PCR 4 is `Pcr4Shim`.
    pub fn new(pcr: u8, what: &str, name: &str, hash: Digest) -> Self {
        Self { id: format!("Pcr{pcr}{what}"), name: name.to_owned(), pcr, hash }
    }
}

/// A PCR's value and the events that lead to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Pcr {
    /// The PCR's number.
    pub id: u8,
    /// Its value in the SHA-256 bank.
    pub value: Digest,
    /// The events, in order.
    #[serde(default)]
    pub events: Vec<Event>,
}

impl Pcr {
    /// The PCR `id` after those of `events` that extend it.
    pub fn from_events(id: u8, events: &[Event]) -> Self {
        let events: Vec<Event> = events.iter().filter(|event| event.pcr == id).cloned().collect();
        Self { id, value: replay(&events), events }
    }

    /// Whether the events lead to the value.
    pub fn replays(&self) -> bool {
        self.events.iter().all(|event| event.pcr == self.id) && replay(&self.events) == self.value
    }
}

/// The value that `events` lead to from power-on.
pub fn replay<'a>(events: impl IntoIterator<Item = &'a Event>) -> Digest {
    events.into_iter().fold(Digest::default(), |value, event| value.extend(event.hash))
}
