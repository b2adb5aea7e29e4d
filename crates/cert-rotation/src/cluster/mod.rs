//! Kubernetes as the reconcilers see it: what the watches have shown, and the live reads.

pub mod contents;
mod coverage;
mod error;
mod index;
mod keys;
pub mod releases;

use std::sync::Mutex;

use handover_runtime::process::Manager;

pub use self::{
    coverage::{Coverage, Watched},
    error::ReadError,
    index::Index,
    keys::KeyStore,
};

/// What the reconcilers share.
pub struct Cluster {
    pub manager: Manager,
    pub index: Mutex<Index>,
    pub coverage: Coverage,
    pub contents: contents::Contents,
    pub keys: KeyStore,
    pub releases: releases::Releases,
}
