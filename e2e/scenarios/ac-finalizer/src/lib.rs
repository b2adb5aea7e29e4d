//! Scenarios, demo act and benchmark of ac-finalizer.
//!
//! The control plane and Keystone are real. The OpenStack operators are not: a script plays their part, on small
//! definitions of the same shape as theirs.

pub mod act;
pub mod bench;
mod chains;
pub mod churn;
mod cloud;
mod commands;
mod faults;
mod fixture;
mod gateway;
mod guard;
mod guide;
mod issuer;
mod limits;
mod removal;
mod rights;
mod service;
mod throttling;
mod upgrade;

use handover_lab::Scenario;

pub use self::faults::subjects;

const NAME: &str = "ac-finalizer";

/// Every scenario, the longest first.
pub fn all() -> Vec<Scenario> {
    [
        vec![act::scenario(), act::abridged()],
        chains::scenarios(),
        guide::scenarios(),
        upgrade::scenarios(),
        guard::scenarios(),
        issuer::scenarios(),
        removal::scenarios(),
        throttling::scenarios(),
        commands::scenarios(),
        limits::scenarios(),
    ]
    .concat()
}
