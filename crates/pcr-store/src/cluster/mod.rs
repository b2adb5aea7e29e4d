//! The Kubernetes API, as the reconcilers share it.

mod error;
pub mod watch;
mod writer;

pub use self::{
    error::Error,
    writer::{Namespaced, Refusals, Writer},
};
