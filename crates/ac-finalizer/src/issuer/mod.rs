//! The issuer: keeps a working Keystone credential in a Secret, and revokes the ones that it replaces.
//!
//! The status of an `ApplicationCredential` is the ledger. A credential's name and secret are stored before Keystone
//! hears of them, so an attempt that is cut short at any point is finished by the next, and never repeated.

pub mod adopt;
mod caches;
pub mod clouds;
pub mod controller;
mod copies;
pub mod error;
mod inbox;
mod issue;
mod keystone;
mod lockout;
mod login;
#[cfg(test)]
mod model;
mod owner;
mod pace;
mod pass;
mod pending;
mod plan;
mod publish;
pub mod render;
mod restart;
mod retire;
mod revoke;
mod revoked;
mod status;
mod survey;
mod target;
mod turns;
pub mod unserved;
mod usage;

/// A condition that is there while the ledger has a credential of another owner's.
const INHERITED: &str = "Inherited";
