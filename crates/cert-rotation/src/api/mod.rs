//! What users and later releases rely on: annotations, the stored record, and the reasons that we report.

pub mod annotations;
mod reason;
pub mod record;
mod report;
mod workload;

pub use self::{
    reason::{EventReason, Finding, Reason, State},
    report::{Report, SourceReport},
    workload::Workload,
};
