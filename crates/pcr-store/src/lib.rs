//! Predicts the PCR values of bootable images, stores them, and keeps Trustee in step.
//!
//! [`registry`] finds an image's boot files, and [`boot`] works out what they measure. There are four reconcilers:
//! `approve` stores that in each ApprovedImage, [`publisher`] gives [`trustee`] all that a namespace approves,
//! [`managed`] deploys a Trustee, and `serving` settles which release serves a namespace.

pub mod api;
mod approve;
pub mod boot;
pub mod cli;
mod cluster;
mod concurrency;
mod intervals;
pub mod managed;
mod metrics;
pub mod pem;
pub mod publisher;
pub mod registry;
pub mod rsa_key;
mod serving;
pub mod trustee;
pub mod upstream;

pub use self::metrics::ALL as METRICS;

use std::env;

/// The name under which we write to the apiserver.
pub const NAME: &str = "pcr-store";

/// This program's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
