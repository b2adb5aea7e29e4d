//! What the guard and the issuer know of a cluster.
//!
//! Objects are cut down to plain data as they arrive. A [`Snapshot`] of one namespace comes either from the watches
//! ([`Index`]), which may only add holds, or from [`live`] reads, which alone may justify a release or a revocation.

mod consumer;
mod cutoff;
mod discovery;
mod index;
mod labels;
pub mod live;
pub mod name;
mod path;
pub mod presence;
mod profiles;
mod secret;
mod snapshot;
mod workload;

pub use self::{
    consumer::{Consumer, Profile, Reference},
    index::{Index, Trigger},
    labels::Selector,
    path::FieldPath,
    secret::SecretInfo,
    snapshot::{Consumers, Failure, Inquiry, Known, Presence, Reason, Roster, Runtime, Snapshot},
    workload::{Holder, Pod, Workload, WorkloadKind},
};

/// How many objects a list fetches at a time. A page is held whole in memory.
const PAGE_SIZE: u32 = 100;
