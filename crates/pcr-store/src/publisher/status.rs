//! Stores the statuses of a namespace, and sends its Events and metrics.

mod crds;
mod gauges;
pub mod objects;
mod trustee;

use std::collections::BTreeMap;

use handover_common::{
    conditions::{self, Because, READY},
    finalizer,
};
use handover_runtime::{clock, process::EventType};
use kube::{Api, Resource, ResourceExt, api::DynamicObject};
use tracing::warn;

use self::gauges::{Gauges, IMAGE, KEY};
use super::{
    connection::Connection,
    context::{Context, NamespaceState},
    plan::{
        delivered::{Delivered, Delivery, Repair},
        finalizers::{Decision, Evidence},
        nodes::{NodeObject, NodeRemovals},
    },
    snapshot::{Snapshot, crds::Crds, deleting},
};
use crate::{
    api::{ApprovedImage, AttestationKey, FINALIZER, Finding, Reason, Reported, Trustee},
    cluster::{Namespaced, Writer},
    upstream,
};

/// The report of one reconcile.
pub(super) struct Report<'a> {
    context: &'a Context,
    namespace: &'a str,
    snapshot: &'a Snapshot,
    gauges: Gauges,
}

impl<'a> Report<'a> {
    pub fn new(context: &'a Context, namespace: &'a str, snapshot: &'a Snapshot) -> Self {
        Self { context, namespace, snapshot, gauges: Gauges::default() }
    }

    /// Reports on every Trustee resource. `nodes` is what becomes of upstream's objects.
    pub async fn trustees(
        &mut self,
        delivery: Option<&Delivery>,
        nodes: Option<&NodeRemovals<'_>>,
        state: &mut NamespaceState,
        writer: &mut Writer<'_>,
    ) {
        let snapshot = self.snapshot;
        match (&snapshot.target, delivery) {
            (Ok(Some(target)), Some(delivery)) => {
                let (active, delivered) = (&target.trustee, &delivery.delivered);
                let remark = trustee::remark(snapshot, target, delivery, nodes, state.watch_failure.clone());
                let mut status = trustee::active(target, delivery, remark.as_ref(), clock::now());
                if let Some(read) = &snapshot.crds {
                    status.crds = crds::to_record(read, active, &snapshot.approved, delivered);
                }
                let differences =
                    trustee::compare_upstream(active, delivered, &snapshot.approved, &mut status, clock::now());
                state.connection.iter_mut().for_each(|connection| connection.differences.clone_from(&differences));
                self.gauges.trustee(active, delivered, &status);
                self.delivery(active, delivered).await;
                self.store(active, status, writer).await;
                for other in snapshot.trustees.iter().filter(|other| other.uid() != active.uid()) {
                    self.store(other, trustee::duplicate(other, active, clock::now()), writer).await;
                }
            }
            (Ok(_), _) => {
                self.context.metrics.forget(self.namespace);
                let why = snapshot.removal.clone().unwrap_or_else(|| deleting("this resource"));
                for resource in &snapshot.trustees {
                    self.store(resource, trustee::unchecked(resource, &why, clock::now()), writer).await;
                }
            }
            // Takes back what the Trustee that was last seen says, if it can still be read by its name.
            (Err(why), _) => {
                let Some(connection) = &state.connection else { return };
                self.gauges.unknown_trustee();
                let api = Api::<Trustee>::namespaced(self.context.manager.client(), self.namespace);
                if let Ok(resource) = api.get(&connection.trustee.name_any()).await {
                    self.store(&resource, trustee::unchecked(&resource, why, clock::now()), writer).await;
                }
            }
        }
    }

    async fn delivery(&self, trustee: &Trustee, delivered: &Delivered) {
        let (Context { metrics, manager, .. }, namespace) = (self.context, [self.namespace]);
        metrics.writes.with_label_values(&namespace).inc_by(delivered.writes as u64);
        let (type_, reason, note) = match delivered.repair {
            Some(Repair::Content) => {
                (EventType::Normal, Reason::Repaired, "Trustee had lost its values, and pcr-store wrote them again")
            }
            Some(Repair::Policy) => {
                (EventType::Warning, Reason::PolicyRestored, "a policy had been replaced, and pcr-store restored it")
            }
            None => return,
        };
        metrics.repairs.with_label_values(&namespace).inc();
        manager.event(trustee.object_ref(&()), type_, &reason.word(), note).await;
    }

    pub async fn image(
        &mut self,
        image: &ApprovedImage,
        applied: Result<Decision, Finding>,
        evidence: &Evidence<'_>,
        writer: &mut Writer<'_>,
    ) {
        let status = match applied {
            Ok(Decision::Keep) => objects::image(image, &self.snapshot.approved, evidence, clock::now()),
            Ok(Decision::Wait(why)) => Some(objects::unready(image, &why, clock::now())),
            Err(why) => objects::failed_write(image, &why, clock::now()),
            Ok(Decision::Remove) => {
                let why = not_withdrawn(evidence, None).filter(|_| image.was_published());
                return self.removed(image, &format!("image {} ({})", image.name_any(), image.spec.image), why).await;
            }
        };
        self.object(image, IMAGE, status, writer).await;
    }

    pub async fn key(
        &mut self,
        key: &AttestationKey,
        applied: Result<Decision, Finding>,
        evidence: &Evidence<'_>,
        writer: &mut Writer<'_>,
    ) {
        let Snapshot { approved, crds, .. } = self.snapshot;
        let status = match applied {
            Ok(Decision::Keep) => Some(objects::key(key, approved, evidence, None, clock::now())),
            Ok(Decision::Wait(why)) => Some(objects::key(key, approved, evidence, Some(why), clock::now())),
            Err(why) => objects::failed_write(key, &why, clock::now()),
            Ok(Decision::Remove) => {
                let lost_crd = crds.as_ref().and_then(Crds::missing_upstream).unwrap_or(upstream::KEYS_CRD);
                let orphaned = approved
                    .has_lost_original(key)
                    .then(|| Reason::CrdMissing.because(format!("its original went with the CRD {lost_crd}")));
                let why = not_withdrawn(evidence, orphaned).filter(|_| key.was_published());
                return self.removed(key, &format!("key {}", key.name_any()), why).await;
            }
        };
        self.object(key, KEY, status, writer).await;
    }

    pub async fn keys_without_finalizer(&mut self, writer: &mut Writer<'_>) {
        for (key, why) in &self.snapshot.keys_without_finalizer {
            self.object(key, KEY, objects::failed_write(key, why, clock::now()), writer).await;
        }
    }

    /// Says once why the deletion of each of upstream's objects waits. `told` has what was said last time.
    pub async fn nodes(&self, waiting: Vec<(NodeObject<'_>, Finding)>, told: &mut BTreeMap<Option<String>, Reason>) {
        let earlier = std::mem::take(told);
        for (object, why) in waiting {
            let meta = object.meta();
            // A key loses the finalizer with its Machine, before its own deletion. A refusal of that must be seen too.
            let is_awaited = meta.deletion_timestamp.is_some() || why.reason == Reason::FinalizerRefused;
            if !is_awaited || why.reason == Reason::Publishing {
                continue;
            }
            told.insert(meta.uid.clone(), why.reason);
            if earlier.get(&meta.uid) != Some(&why.reason) {
                let note = format!(
                    "the deletion waits until Trustee is proven to deny this node: {}. To stop waiting, remove \
                     the finalizer {FINALIZER}",
                    why.message
                );
                let about = DynamicObject { types: None, metadata: meta.clone(), data: serde_json::Value::Null };
                let about = about.object_ref(&upstream::resource(object.kind()));
                self.context.manager.event(about, EventType::Warning, &Reason::DeletionWaits.word(), &note).await;
            }
        }
    }

    /// `counts` has the last known number of each kind.
    pub fn metrics(self, counts: &mut BTreeMap<&'static str, usize>) {
        self.gauges.publish(&self.context.metrics, self.namespace, self.snapshot, counts);
    }

    async fn removed<K: Namespaced>(&self, object: &K, what: &str, not_withdrawn: Option<Finding>) {
        if let Some(why) = not_withdrawn.filter(|_| finalizer::has(object.meta(), FINALIZER)) {
            let note = format!("{what} stays in the Trustee that was last given it: {}", why.message);
            say_left(self.context, self.snapshot, object, &note).await;
        }
    }

    /// Counts an image or a key, and stores its new status if it has one.
    async fn object<K: Namespaced + Reported>(
        &mut self,
        object: &K,
        kind: &'static str,
        status: Option<K::Status>,
        writer: &mut Writer<'_>,
    ) {
        self.gauges.count(kind, object.meta().deletion_timestamp.is_some(), status.as_ref().map(K::conditions));
        if let Some(status) = status {
            self.store(object, status, writer).await;
        }
    }

    /// Sends an Event too, if the reason of `Ready` has changed.
    async fn store<K: Namespaced + Reported>(&self, object: &K, status: K::Status, writer: &mut Writer<'_>) {
        let ready = |status: &K::Status| conditions::find(K::conditions(status), READY).cloned();
        let (before, Some(now)) = (object.status().and_then(ready), ready(&status)) else { return };
        let is_news = before.is_none_or(|before| before.reason != now.reason);
        if writer.store(object, status, &now).await && is_news && !self.snapshot.is_terminating {
            let is_usual =
                now.status == "True" || matches!(Reason::of(&now), Some(Reason::RollingOut | Reason::Publishing));
            let type_ = if is_usual { EventType::Normal } else { EventType::Warning };
            self.context.manager.event(object.object_ref(&()), type_, &now.reason, &now.message).await;
        }
    }
}

/// Why the removal of a finalizer is no withdrawal, if so.
fn not_withdrawn(evidence: &Evidence, orphaned: Option<Finding>) -> Option<Finding> {
    match evidence {
        Evidence::Exempt(why) => Some(why.clone()),
        Evidence::NoTrustee => orphaned.or_else(|| Some(objects::no_trustee())),
        _ => orphaned,
    }
}

/// Says what stays in the Trustee of the last reconcile, if no resource stands for it any more.
pub(super) async fn trustee_left(context: &Context, snapshot: &Snapshot, connection: Option<&Connection>) {
    let (Some(connection), Ok(target)) = (connection, &snapshot.target) else { return };
    let (last, url) = (&connection.trustee, connection.trustee.url());
    if target.as_ref().is_some_and(|it| it.trustee.uid() == last.uid() || it.trustee.url() == url) {
        return;
    }
    let cause = snapshot.removal.clone().unwrap_or_else(|| deleting("the Trustee resource")).message;
    let mut note = match last.spec.managed {
        Some(_) => {
            format!("{cause}. The managed Trustee stops, and its volume keeps {}", connection.trusted)
        }
        None => format!("{cause}. The Trustee at {url} goes on trusting {}", connection.trusted),
    };
    if let Some(differences) = &connection.differences {
        note += &format!(", until the operator sends its own policy. Then {}", differences.message);
    }
    if snapshot.is_terminating && !context.manager.namespaces().is_empty() {
        note += ". If the namespace stays Terminating, remove from its images, keys and Machines the finalizer ";
        note += FINALIZER;
    }
    say_left(context, snapshot, last, &note).await;
}

async fn say_left<K: Namespaced>(context: &Context, snapshot: &Snapshot, object: &K, note: &str) {
    if snapshot.is_terminating {
        // A namespace that is being deleted takes no Event.
        warn!(reason = &Reason::LeftInTrustee.word(), "{note}");
    } else {
        context.manager.event(object.object_ref(&()), EventType::Warning, &Reason::LeftInTrustee.word(), note).await;
    }
}
