//! Finds out whether another release still serves a namespace.
//!
//! Two releases may share no rights but those in the workload's namespace, so they ask on a Lease there. A question is
//! an annotation that is named after a release and holds the time of asking. That release answers by removing it. A
//! release that is alone asks nothing, and so writes nothing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_runtime::{
    cache::{Cache, Key, Update},
    calls::{is_refusal, patched_by, throttled_for},
    clock, lock,
    output::causes,
    process::{EventType, Next, Queue},
    workload::MetadataOnly,
};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt, api::Patch};
use serde_json::json;

use super::Controller;
use crate::{NAME, annotation::PREFIX, material::Digest};

pub const LEASE: &str = "cert-rotation.handover.dev";

/// What is known of a release in a namespace, and until when that is good.
#[derive(Clone)]
struct Known {
    is_silent: bool,
    /// Why we could not ask. That is no proof of its absence.
    failure: Option<Arc<kube::Error>>,
    until: Instant,
}

/// We leave a workload to another release.
pub struct Standby {
    /// How long until the next look.
    pub wait: Duration,
    /// Why that release could not be asked, if so.
    pub failure: Option<Arc<kube::Error>>,
}

/// Locked while we ask, so that a namespace's workloads share one question.
type Slot = Arc<tokio::sync::Mutex<Option<Known>>>;

pub struct Presence {
    /// This release, as records name it.
    pub release: String,
    /// The Leases on which we are to answer.
    pub queue: Queue<Key>,
    client: Client,
    patience: Duration,
    /// When we were asked, by Lease.
    questions: Mutex<Cache<String>>,
    others: Mutex<BTreeMap<(Arc<str>, Digest), Slot>>,
}

fn question_to(release: &str) -> String {
    format!("{PREFIX}{}", hex::encode(Digest::of([release])))
}

impl Presence {
    pub fn new(client: Client, release: String, patience: Duration) -> Self {
        let (queue, questions, others) = Default::default();
        Self { release, queue, client, patience, questions, others }
    }

    pub fn absorb(&self, update: Update<MetadataOnly>) {
        let ours = |lease: MetadataOnly| lease.annotations().get(&question_to(&self.release)).cloned();
        lock(&self.questions).absorb(update, ours).into_iter().for_each(|change| self.queue.add(change.key));
    }

    /// `None` if `release` has stopped answering.
    pub async fn wait_for(&self, namespace: &Arc<str>, release: &str) -> Option<Standby> {
        let slot = self.slot(namespace, release);
        let mut slot = slot.lock().await;
        let known = match slot.take().filter(|known| Instant::now() < known.until) {
            Some(known) => known,
            None => self.ask(namespace, release).await.unwrap_or_else(|error| {
                let until = Instant::now() + throttled_for(&error).unwrap_or_default().max(self.patience);
                Known { is_silent: false, failure: Some(error.into()), until }
            }),
        };
        let Known { is_silent, failure, until } = slot.insert(known).clone();
        (!is_silent).then(|| Standby { wait: until.saturating_duration_since(Instant::now()), failure })
    }

    /// A release that has just written is there, whatever it has left unanswered.
    pub async fn note_write(&self, namespace: &Arc<str>, release: &str) {
        let slot = self.slot(namespace, release);
        *slot.lock().await = Some(Known { is_silent: false, failure: None, until: Instant::now() + self.patience });
    }

    fn slot(&self, namespace: &Arc<str>, release: &str) -> Slot {
        let (mut others, key, now) = (lock(&self.others), (namespace.clone(), Digest::of([release])), Instant::now());
        if !others.contains_key(&key) {
            let is_good =
                |slot: &Slot| slot.try_lock().is_ok_and(|known| known.as_ref().is_some_and(|known| now < known.until));
            others.retain(|_, slot| Arc::strong_count(slot) > 1 || is_good(slot));
        }
        others.entry(key).or_default().clone()
    }

    async fn ask(&self, namespace: &str, release: &str) -> kube::Result<Known> {
        let (api, question) = (self.leases(namespace), question_to(release));
        let lease = api.get_opt(LEASE).await?;
        let asked = lease.as_ref().and_then(|lease| lease.annotations().get(&question)?.parse::<Timestamp>().ok());
        let open_for = asked.and_then(|asked| Duration::try_from(clock::latest().duration_since(asked)).ok());
        if open_for.is_none() {
            let metadata = json!({"name": LEASE, "annotations": {&question: clock::latest()}});
            let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
            // An apply can create under a right to one name. It drops what its manager applied before, so each
            // question is its own.
            api.patch(LEASE, &patched_by(&question).force(), &Patch::Apply(lease)).await?;
        }
        let left = self.patience.checked_sub(open_for.unwrap_or_default());
        Ok(Known { is_silent: left.is_none(), failure: None, until: Instant::now() + left.unwrap_or(self.patience) })
    }

    fn leases(&self, namespace: &str) -> Api<Lease> {
        Api::namespaced(self.client.clone(), namespace)
    }
}

impl Controller {
    /// Says that we are here, unless we cannot or do not serve that namespace.
    pub(super) async fn answer(&self, lease: Key) -> kube::Result<Next> {
        let presence = &self.presence;
        if lock(&presence.questions).get(&lease).is_none() {
            return Ok(Next::OnChange);
        }
        // We look again until the watch shows that the question is gone.
        let again = Next::Waiting(presence.patience / 2);
        let served = lock(&self.index).any_in(&lease.namespace);
        let Some((_, workload)) = served.filter(|(id, _)| self.coverage.gap(id, false).is_none()) else {
            return Ok(again);
        };
        let answer = json!({"metadata": {"annotations": {question_to(&presence.release): null}}});
        let answered = presence.leases(&lease.namespace).patch(LEASE, &patched_by(NAME), &Patch::Merge(answer)).await;
        if let Some(error) = answered.as_ref().err().filter(|error| is_refusal(*error)) {
            let note = format!("another release will take over, as we cannot tell it that we run: {}", causes(error));
            self.manager.event(workload, EventType::Warning, "AnswerRefused", &note).await;
        }
        answered.map(|_| again)
    }
}
