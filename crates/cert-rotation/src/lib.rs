//! Rolls workloads when their certificates change, and shows that the rotation landed.
//!
//! We watch workloads, pods, and the metadata of Secrets and ConfigMaps, which together are called sources. A
//! workload's annotations say which sources it follows (`optin`). A followed source is read once for each change and
//! reduced to digests and a verdict (`source`, `material`). The workload's `record` says which content each source
//! had when, so a pod's creation time tells what it started with. From these `plan` decides whether to roll, `gate`
//! decides who goes first, and `controller` does the reading and writing.

pub mod cli;
mod controller;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gate;
pub mod material;
mod optin;
mod plan;
mod probe;
mod record;
mod source;
mod window;
mod workload;

pub use self::optin::KEYS as WORKLOAD_ANNOTATIONS;

/// The name of the program, its field manager and its Lease.
const NAME: &str = "cert-rotation";

/// The annotations that are ours.
mod annotation {
    pub const PREFIX: &str = "cert-rotation.handover.dev/";
    /// On the pod template: changes when the pods must roll.
    pub const HASH: &str = "cert-rotation.handover.dev/hash";
    /// On the pod template: rolls the pods when the hash is already the right one.
    pub const RESTARTED_AT: &str = "cert-rotation.handover.dev/restarted-at";
    /// On the workload: what we have seen and done.
    pub const RECORD: &str = "cert-rotation.handover.dev/record";
}
