//! The issuer: keeps a working Keystone credential in a Secret, and revokes the ones that it replaces.
//!
//! The status of an `ApplicationCredential` is the ledger. A credential's name and secret are stored before Keystone
//! hears of them, so an attempt that is cut short at any point is finished by the next, and never repeated.

pub mod clouds;
pub mod controller;
pub mod error;
mod issue;
mod keystone;
mod login;
mod pending;
mod plan;
pub mod render;
mod retire;
mod revoked;
mod status;
mod target;
mod usage;
