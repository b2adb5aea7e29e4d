//! Rolls workloads when their certificates change, and shows that the rotation landed.
//!
//! We watch workloads, pods, and the metadata of Secrets and ConfigMaps, which together are called sources. A
//! workload's annotations say which sources it follows (`api::annotations`). A followed source is read once for each
//! change and reduced to digests and a verdict (`source`, `material`). The workload's record (`api::record`) says which
//! content each source had when, so a pod's creation time shows what it started with.
//!
//! Start with `rotation/plan.rs`, which decides from these whether a workload rolls.

mod api;
pub mod cli;
mod cluster;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod limiter;
pub mod material;
mod metrics;
mod parse;
mod presence;
mod probe;
mod rotation;
mod source;
mod window;
mod workload;

pub use self::{api::annotations::KEYS as WORKLOAD_ANNOTATIONS, metrics::ALL as METRICS};

/// The name of the program, its field manager and its Lease.
const NAME: &str = "cert-rotation";
