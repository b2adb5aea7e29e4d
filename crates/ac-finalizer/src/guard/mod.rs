//! The guard: a finalizer goes on a Secret as soon as a consumer names it, and leaves once the consumer has moved on.

pub mod controller;
pub mod evidence;
pub mod expiry;
pub mod holds;
mod inherit;
mod place;
pub mod plan;
mod planner;
mod policy;
pub mod record;
mod release;
mod settle;
mod status;
mod summary;
#[cfg(test)]
mod tests;
mod verdict;
