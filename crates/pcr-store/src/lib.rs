//! Predicts the PCR values of bootable images, stores them, and keeps Trustee in step.
//!
//! [`image`] finds an image's boot files and [`boot`] works out what they measure. [`approve`] stores that in each
//! ApprovedImage. [`trustee`] publishes all that a namespace approves, with the mixed states from [`combine`].

pub mod api;
pub mod approve;
pub mod boot;
pub mod cli;
pub mod combine;
pub mod controller;
pub mod image;
pub mod import;
mod metrics;
mod pace;
pub mod pem;
pub mod prediction;
mod serving;
pub mod status;
pub mod trustee;
pub mod upstream;
mod work;
mod writer;

/// The name under which we write to the apiserver.
pub const NAME: &str = "pcr-store";
/// This program's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
