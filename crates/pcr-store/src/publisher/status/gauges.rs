//! The gauges of a namespace.

use std::collections::BTreeMap;

use handover_common::conditions::{self, Condition, READY};
use prometheus::IntGaugeVec;

use crate::{
    api::{Trustee, TrusteeStatus},
    metrics::Metrics,
    publisher::{plan::delivered::Delivered, snapshot::Snapshot},
};

pub const IMAGE: &str = "ApprovedImage";

pub const KEY: &str = "AttestationKey";

/// The gauges of a namespace, which change together at the end of a reconcile.
#[derive(Default)]
pub struct Gauges {
    objects: BTreeMap<(&'static str, &'static str), usize>,
    trustee: Vec<(Gauge, usize)>,
    /// Those that count only what could be read. A failed read lowers none, and so ends no alert.
    at_least: Vec<(Gauge, usize)>,
    is_trustee_unknown: bool,
}

type Gauge = fn(&Metrics) -> &IntGaugeVec;

impl Gauges {
    pub fn trustee(&mut self, trustee: &Trustee, delivered: &Delivered, status: &TrusteeStatus) {
        self.trustee = vec![
            (|all| &all.request_limit, trustee.request_limit()),
            (|all| &all.in_step, conditions::is_true(&status.conditions, READY).into()),
        ];
        let sizes = if delivered.desired.unseen().is_some() { &mut self.at_least } else { &mut self.trustee };
        sizes.push((|all| &all.combinations, delivered.desired.combinations));
        sizes.push((|all| &all.request_bytes, delivered.desired.needed_bytes));
        self.is_trustee_unknown = status.conditions.iter().any(|condition| condition.status == "Unknown");
    }

    /// Counts an image or a key by its new `conditions`. It has none while its prediction is awaited.
    pub fn count(&mut self, kind: &'static str, is_deleted: bool, conditions: Option<&[Condition]>) {
        let state = match conditions.map(|all| conditions::find(all, READY).map(|ready| ready.status.as_str())) {
            Some(Some("True")) => "ready",
            _ if is_deleted => "withdrawing",
            Some(Some("Unknown")) => "unknown",
            Some(_) => "unpublished",
            None => "uncommitted",
        };
        *self.objects.entry((kind, state)).or_default() += 1;
    }

    pub fn unknown_trustee(&mut self) {
        self.trustee = vec![(|all| &all.in_step, 0)];
        self.at_least =
            vec![(|all| &all.combinations, 0), (|all| &all.request_bytes, 0), (|all| &all.request_limit, 0)];
    }

    /// `counts` has the last known number of each kind, which stands for a kind that was not listed.
    pub fn publish(
        mut self,
        metrics: &Metrics,
        namespace: &str,
        snapshot: &Snapshot,
        counts: &mut BTreeMap<&'static str, usize>,
    ) {
        for (kind, is_listed) in [(IMAGE, snapshot.has_images), (KEY, snapshot.has_keys)] {
            if is_listed {
                counts.insert(kind, self.objects.iter().filter(|((of, _), _)| *of == kind).map(|(_, n)| n).sum());
            } else {
                self.objects.extend(counts.get(kind).filter(|count| **count > 0).map(|n| ((kind, "unknown"), *n)));
            }
        }
        let is_unknown = self.is_trustee_unknown
            || self.objects.keys().any(|(_, state)| *state == "unknown")
            || !snapshot.has_trustees
            || snapshot.approved.images_unknown.is_some()
            || snapshot.approved.keys_unknown.is_some()
            || (!snapshot.is_terminating && snapshot.awaits_crd());
        for (gauge, least) in self.at_least {
            let last = gauge(metrics).with_label_values(&[namespace]).get().try_into().unwrap_or(0);
            self.trustee.push((gauge, least.max(last)));
        }
        if is_unknown || !self.trustee.is_empty() {
            self.trustee.push((|all| &all.unknown, is_unknown.into()));
        }
        let objects =
            self.objects.iter().map(|(&(kind, state), n)| (&metrics.objects, vec![namespace, kind, state], *n));
        let trustee = self.trustee.iter().map(|(gauge, value)| (gauge(metrics), vec![namespace], *value));
        metrics.replace(namespace, &Vec::from_iter(objects.chain(trustee)));
    }
}
