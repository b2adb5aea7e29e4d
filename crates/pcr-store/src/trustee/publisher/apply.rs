//! Carries out what [`report`] decides: statuses, finalizers, Events and metrics.

use std::collections::BTreeMap;

use handover_common::{
    conditions::{self, READY},
    finalizer,
};
use handover_runtime::{clock, process::EventType};
use kube::{Api, Resource, ResourceExt};
use prometheus::IntGaugeVec;

use super::{Publisher, snapshot::Snapshot};
use crate::{
    api::{FINALIZER, Trustee, TrusteeStatus},
    metrics::Metrics,
    status::{Reason, Reported, Verdict},
    trustee::{
        delivery::Repair,
        removal::Crds,
        report::{self, Evidence, Step},
    },
    upstream,
    writer::{Kind, Writer},
};

const IMAGE: &str = "ApprovedImage";
const KEY: &str = "AttestationKey";

/// The gauges of a namespace, which change together at the end of a pass.
#[derive(Default)]
pub struct Tally {
    objects: BTreeMap<(&'static str, &'static str), usize>,
    trustee: Vec<(Gauge, usize)>,
    /// Those that count only what could be read. A failed read lowers none, and so ends no alert.
    at_least: Vec<(Gauge, usize)>,
    is_trustee_unknown: bool,
}

type Gauge = fn(&Metrics) -> &IntGaugeVec;

impl Tally {
    pub fn trustee(&mut self, Evidence { trustee, delivered }: &Evidence, status: &TrusteeStatus) {
        self.trustee = vec![
            (|all| &all.request_limit, trustee.request_limit()),
            (|all| &all.in_step, conditions::is_true(&status.conditions, READY).into()),
        ];
        let sizes = if delivered.wanted.unseen().is_some() { &mut self.at_least } else { &mut self.trustee };
        sizes.push((|all| &all.combinations, delivered.wanted.combinations));
        sizes.push((|all| &all.request_bytes, delivered.wanted.needed_bytes));
        self.is_trustee_unknown = status.conditions.iter().any(|condition| condition.status == "Unknown");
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
            || snapshot.trustees.is_err()
            || snapshot.approved.images_unknown.is_some()
            || snapshot.approved.keys_unknown.is_some()
            || (snapshot.namespace.is_some() && snapshot.awaits_crd());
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

impl Publisher {
    pub(super) async fn report_delivery(&self, Evidence { trustee, delivered }: &Evidence<'_>) {
        let namespace = [trustee.namespace().unwrap_or_default()];
        self.metrics.writes.with_label_values(&namespace).inc_by(delivered.writes as u64);
        let (type_, reason, note) = match delivered.repair {
            Some(Repair::Content) => {
                (EventType::Normal, "Repaired", "Trustee had lost or could not use what we wrote, and holds it again")
            }
            Some(Repair::Policy) => {
                (EventType::Warning, "PolicyRestored", "someone had replaced a policy of ours, and it is back in force")
            }
            None => return,
        };
        self.metrics.repairs.with_label_values(&namespace).inc();
        self.manager.event(trustee.object_ref(&()), type_, reason, note).await;
    }

    pub(super) async fn report_trustees(
        &self,
        active: &Trustee,
        status: TrusteeStatus,
        all: &[Trustee],
        writer: &mut Writer<'_>,
    ) {
        self.store(active, status, true, writer).await;
        for other in all.iter().filter(|other| other.uid() != active.uid()) {
            self.store(other, report::bystander(other, active, clock::now()), true, writer).await;
        }
    }

    /// Takes back what the Trustee that was last seen says, if it can still be read by its name.
    pub(super) async fn report_unlisted(&self, last_seen: &Trustee, why: &Verdict, writer: &mut Writer<'_>) {
        let api = Api::<Trustee>::namespaced(self.manager.client(), &last_seen.namespace().unwrap_or_default());
        if let Ok(trustee) = api.get(&last_seen.name_any()).await {
            self.store(&trustee, report::unlisted(&trustee, why, clock::now()), true, writer).await;
        }
    }

    /// Acts on every image and key. `evidence` is an error if it is not known whether there is a Trustee.
    pub(super) async fn report_objects(
        &self,
        snapshot: &Snapshot,
        evidence: Result<Option<&Evidence<'_>>, &Verdict>,
        tally: &mut Tally,
        writer: &mut Writer<'_>,
    ) {
        let (approved, [images_exempt, keys_exempt]) = (&snapshot.approved, snapshot.exemptions());
        let mut count =
            |kind, state: Option<_>| state.map(|state| *tally.objects.entry((kind, state)).or_default() += 1);
        // What to say if a release is no withdrawal.
        let no_trustee = matches!(evidence, Ok(None)).then(report::no_trustee);
        let left = |exempt: &Option<Verdict>, what: String| {
            let why = exempt.as_ref().or(no_trustee.as_ref())?;
            Some(format!("{what} stays in the Trustee that was last given it: {}", why.message))
        };
        for image in &approved.images {
            let step = match (&images_exempt, approved.images_unknown.as_ref().map_or(evidence, Err)) {
                (Some(_), _) if image.metadata.deletion_timestamp.is_some() => Step::Release,
                (Some(why), _) | (_, Err(why)) => report::unknown_image(image, why, clock::now()),
                (_, Ok(evidence)) => report::image(image, approved, evidence, clock::now()),
            };
            let was_held = image.status.as_ref().is_some_and(|status| status.published);
            let left = left(&images_exempt, format!("image {} ({})", image.name_any(), image.spec.image));
            count(IMAGE, self.apply(image, step, left.filter(|_| was_held), snapshot, writer).await);
        }
        let lost_crd = snapshot.crds.as_ref().and_then(Crds::missing_upstream).unwrap_or(upstream::KEYS_CRD);
        for key in &approved.keys {
            let step = match (&keys_exempt, evidence) {
                (Some(_), _) if key.metadata.deletion_timestamp.is_some() => Step::Release,
                (Some(why), _) | (_, Err(why)) => Step::Report(report::unready(key, why, clock::now())),
                (_, Ok(evidence)) => report::key(key, approved, evidence, clock::now()),
            };
            let was_held = key.status.as_ref().is_some_and(|status| status.ak_public.is_some());
            let orphaned = approved
                .has_lost_original(key)
                .then(|| Reason::CrdMissing.because(format!("its original went with the CRD {lost_crd}")));
            let left = left(&keys_exempt.clone().or(orphaned), format!("key {}", key.name_any()));
            count(KEY, self.apply(key, step, left.filter(|_| was_held), snapshot, writer).await);
        }
        for (key, why) in &snapshot.unheld_keys {
            count(KEY, self.apply(key, report::failed_write(key, why, clock::now()), None, snapshot, writer).await);
        }
    }

    /// Carries out a step, and returns the object's state for the metrics unless it was released. `left` is what to
    /// say then.
    async fn apply<K: Kind + Reported>(
        &self,
        object: &K,
        mut step: Step<K::Status>,
        left: Option<String>,
        snapshot: &Snapshot,
        writer: &mut Writer<'_>,
    ) -> Option<&'static str> {
        if matches!(step, Step::Release) {
            let Err(why) = writer.release(object).await else {
                let note = left.filter(|_| finalizer::has(object.meta(), FINALIZER))?;
                self.say_left(object, &note, snapshot).await;
                return None;
            };
            step = report::failed_write(object, &why, clock::now());
        }
        let is_deleted = object.meta().deletion_timestamp.is_some();
        let Step::Report(status) = step else { return Some(if is_deleted { "withdrawing" } else { "uncommitted" }) };
        let ready = conditions::find(K::conditions(&status), READY).map(|ready| ready.status.clone());
        self.store(object, status, snapshot.namespace.is_some(), writer).await;
        Some(match ready.as_deref() {
            Some("True") => "ready",
            _ if is_deleted => "withdrawing",
            Some("Unknown") => "unknown",
            _ => "unpublished",
        })
    }

    pub(super) async fn store<K: Kind + Reported>(
        &self,
        object: &K,
        status: K::Status,
        takes_events: bool,
        writer: &mut Writer<'_>,
    ) {
        let ready = |status: &K::Status| conditions::find(K::conditions(status), READY).cloned();
        let (before, Some(now)) = (object.status().and_then(ready), ready(&status)) else { return };
        let is_news = before.is_none_or(|before| before.reason != now.reason);
        if writer.store(object, status, &now).await && is_news && takes_events {
            let is_usual = now.status == "True"
                || [Reason::RollingOut, Reason::Publishing].map(Reason::word).contains(&now.reason);
            let type_ = if is_usual { EventType::Normal } else { EventType::Warning };
            self.manager.event(object.object_ref(&()), type_, &now.reason, &now.message).await;
        }
    }
}
