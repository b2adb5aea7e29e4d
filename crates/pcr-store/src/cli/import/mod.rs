//! `pcr-store import` and `pcr-store check-revert`: the way from the trusted-execution-clusters operator, and back.
//!
//! An import reads a snapshot, makes all its checks, and only then writes. It only adds, and its record
//! keeps it from adding anything twice, so it can be stopped and repeated at any point.

pub mod advice;
mod apply;
mod checks;
mod command;
mod context;
pub mod plan;
pub mod report;
mod revert;
mod snapshot;
pub mod stored;

pub(super) use self::command::{Args, ImportArgs, check_revert, import};
