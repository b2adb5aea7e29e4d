//! The watches, live reads and writes of Kubernetes that the reconcilers share.
//!
//! Objects are cut down to plain data as they arrive. A [`NamespaceView`] comes either from the watches ([`Index`]),
//! which may only add holds, or from [`live`] reads, which alone may justify a release or a revocation.

mod consumer;
mod cutoff;
mod discovery;
mod failure;
pub mod holds;
mod index;
pub mod live;
pub mod lookup;
mod profiles;
pub mod rollout;
mod secret;
mod view;
mod watch;
mod workload;

#[cfg(test)]
pub use self::consumer::Profile;
pub use self::{
    consumer::{Consumer, Reference},
    failure::{Failure, Known},
    index::Index,
    lookup::{Listing, Lookup, Presence},
    rollout::{Group, Groups, SecretUse},
    secret::SecretInfo,
    view::{Consumers, NamespaceView, Workloads},
    watch::Trigger,
    workload::{Pod, Workload, WorkloadKind},
};
