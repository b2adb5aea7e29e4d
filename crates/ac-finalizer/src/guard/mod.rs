//! The guard: a finalizer goes on a Secret as soon as a consumer names it, and leaves once the consumer has moved on.

pub mod controller;
pub mod evidence;
pub mod expiry;
pub mod holds;
pub mod plan;
mod policy;
mod status;
#[cfg(test)]
mod tests;
mod verdict;
