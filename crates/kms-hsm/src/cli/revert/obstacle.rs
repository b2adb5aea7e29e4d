//! An obstacle, and the words that several of them share.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;

use crate::inventory::Row;

pub(super) const WAIT: &str = "kubectl wait etcdencryption/cluster --for=condition=Ready --timeout=30m";

/// Something that would leave a value unread, or the peer unable to start.
#[derive(Debug, Serialize)]
pub(super) struct Obstacle {
    pub reason: ObstacleKind,
    pub problem: String,
    /// What removes it.
    pub step: String,
    pub commands: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum ObstacleKind {
    NotSettled,
    OtherConfiguration,
    VaultNotSupported,
    LoginNotSupported,
    KeyNotUsable,
    KeyNotRsa,
    InterimKeyId,
    KeySpelling,
    OtherKey,
    KeyUnknown,
    OtherEncoding,
    ProviderMissing,
    ProviderName,
    ResourceNotCovered,
    Damaged,
}

impl ObstacleKind {
    pub(super) fn because(self, problem: impl Into<String>, step: impl Into<String>) -> Obstacle {
        Obstacle { reason: self, problem: problem.into(), step: step.into(), commands: Vec::new() }
    }
}

impl Obstacle {
    /// The step is a change of the resource's spec, which the controller then carries out.
    pub(super) fn by_patch(mut self, spec: serde_json::Value) -> Self {
        let patch = format!("kubectl patch etcdencryption cluster --type merge --patch '{}'", json!({"spec": spec}));
        self.commands.extend([patch, WAIT.to_owned()]);
        self
    }
}

/// The step after which every value is under one new key.
pub(super) fn rotate(to: &str) -> String {
    format!("rotate to {to}: set spec.azure.activeKey, and wait until the resource is Ready")
}

pub(super) fn values(rows: &[&Row]) -> String {
    let count: u64 = rows.iter().map(|row| row.count).sum();
    format!("{count} values of {}", list(rows.iter().map(|row| &row.resource)))
}

pub(super) fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names.into_iter().map(|name| name.to_string()))).join(", ")
}
