//! What a plan says of a workload, for its Events, its metrics and `cert-rotation status`.

use jiff::Timestamp;
use serde::Serialize;

use super::Finding;
use crate::{
    material::{Cause, Digest},
    source::SourceId,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub finding: Finding,
    /// Differs whenever the report deserves a new Event. `None` for a wait too short to be worth one.
    pub event_key: Option<Digest>,
    pub pods: usize,
    /// The pods that are not proven to have the present content.
    pub old_pods: usize,
    pub sources: Vec<SourceReport>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceReport {
    pub source: SourceId,
    /// When the certificate in the source expires.
    pub stored_expiry: Option<Timestamp>,
    /// When the first of those that the pods started with expires. `None` if that is not known of any pod.
    pub in_use_expiry: Option<Timestamp>,
    pub rejected: Option<Cause>,
}
