//! The keys of our annotations.

pub const PREFIX: &str = "cert-rotation.handover.dev/";
/// On the pod template: changes when the pods must roll.
pub const HASH: &str = "cert-rotation.handover.dev/hash";
/// On the pod template: rolls the pods when the hash is already the right one.
pub const RESTARTED_AT: &str = "cert-rotation.handover.dev/restarted-at";
/// On the workload: what we have seen and done.
pub const RECORD: &str = "cert-rotation.handover.dev/record";

/// The annotations that a workload may have under `cert-rotation.handover.dev/`.
pub const KEYS: [&str; 14] = [
    "auto",
    "secrets",
    "configmaps",
    "exclude",
    "unchecked",
    "paused",
    "delay",
    "window",
    "roll",
    "strategy",
    "tls-port",
    "tls-server-name",
    "reload-timeout",
    "record",
];
