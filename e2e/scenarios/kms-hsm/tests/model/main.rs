//! Searches of every interleaving of a small cluster, around the real `plan`. They need no cluster, but take a while.

#![cfg(test)]

mod claims;
#[allow(dead_code, reason = "the planner's unit tests use the rest")]
#[path = "../../../../../crates/kms-hsm/tests/planner/fixtures.rs"]
mod fixtures;
mod keyrings;
