//! Tells the pods from before a change from those after it.
//!
//! The apiserver's times are whole seconds, and a new pod often follows a change within the same one. So a cutoff
//! also lists the pods of that second which existed when the change was noticed.

use std::sync::Arc;

use handover_runtime::{CLOCK_SLACK, whole_second};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::workload::Pod;
use crate::api::Cutoff;

impl Cutoff {
    /// The cutoff for a change that the apiserver dated `written`, given pods that were listed after it.
    ///
    /// Without that date there is only our own clock, which may be behind, so every listed pod counts as earlier.
    pub(crate) fn new<'a>(
        written: Option<Timestamp>,
        now: Timestamp,
        pods: impl IntoIterator<Item = &'a Arc<Pod>>,
    ) -> Self {
        // A restore may bring the dates of a clock that was ahead. They tell nothing.
        let written = written.filter(|at| at.duration_since(now) <= CLOCK_SLACK);
        let time = whole_second(written.unwrap_or(now));
        let tied = pods.into_iter().filter(|pod| pod.created == time || (written.is_none() && pod.created > time));
        Self { time: Time(time), tied_pods: tied.map(|pod| pod.uid.to_string()).collect() }
    }

    /// Whether the pod counts as created before.
    pub(crate) fn follows(&self, pod: &Pod) -> bool {
        pod.created < self.time.0 || self.tied_pods.iter().any(|uid| **uid == *pod.uid)
    }
}

#[cfg(test)]
mod tests {
    use jiff::ToSpan;

    use super::*;

    #[test]
    fn a_date_in_the_future_counts_as_none() {
        let now = Timestamp::UNIX_EPOCH;
        let time = |ahead: i64| Cutoff::new(Some(now + ahead.seconds()), now, []).time.0;
        assert_eq!([time(-60), time(2), time(86_400)], [now - 60.seconds(), now + 2.seconds(), now]);
    }
}
