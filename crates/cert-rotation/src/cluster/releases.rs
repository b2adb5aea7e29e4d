//! Asks whether another release of cert-rotation still serves a namespace. The reconciler `presence` answers.
//!
//! Two releases may share no rights but those in the workload's namespace, so they ask on a Lease there. A question is
//! an annotation that is named after a release and has the time of asking. That release answers by removing it. A
//! release that is alone asks nothing, and so writes nothing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_runtime::{
    calls::{patched_by, throttled_for},
    clock, lock,
    output::causes,
};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt, api::Patch};
use serde_json::json;

use crate::{api::annotations::PREFIX, material::Digest};

pub const LEASE: &str = "cert-rotation.handover.dev";

/// The key of the annotation that asks this release.
pub fn question_to(release: &str) -> String {
    format!("{PREFIX}{}", hex::encode(Digest::of([release])))
}

/// Whether a release still serves a namespace.
#[derive(Debug, Clone)]
pub enum Liveness {
    /// It has just written or answered, or still has time to answer.
    Alive,
    /// It has left a question unanswered for `--takeover-after`.
    Silent,
    /// We could not ask.
    Unknown { cause: Arc<str>, is_throttled: bool },
}

/// A [`Liveness`], and when to ask again.
type Expiring = (Liveness, Instant);
/// Locked while we ask, so that a namespace's workloads share one question.
type SharedLiveness = Arc<tokio::sync::Mutex<Option<Expiring>>>;

pub struct Releases {
    /// This release, as records name it.
    pub ours: String,
    pub takeover_after: Duration,
    client: Client,
    others: Mutex<BTreeMap<(Arc<str>, Digest), SharedLiveness>>,
}

impl Releases {
    pub fn new(client: Client, ours: String, takeover_after: Duration) -> Self {
        Self { ours, takeover_after, client, others: Mutex::default() }
    }

    /// Asks `release`, unless the last result is still good.
    pub async fn liveness(&self, namespace: &Arc<str>, release: &str) -> Expiring {
        let shared = self.shared(namespace, release);
        let mut cached = shared.lock().await;
        let known = match cached.take().filter(|(_, until)| Instant::now() < *until) {
            Some(known) => known,
            None => self.ask(namespace, release).await.unwrap_or_else(|error| {
                let pause = throttled_for(&error);
                let unknown = Liveness::Unknown { cause: causes(&error).into(), is_throttled: pause.is_some() };
                (unknown, Instant::now() + pause.unwrap_or_default().max(self.takeover_after))
            }),
        };
        cached.insert(known).clone()
    }

    /// A release that has just written is alive, whatever it has left unanswered.
    pub async fn note_write(&self, namespace: &Arc<str>, release: &str) {
        *self.shared(namespace, release).lock().await = Some((Liveness::Alive, Instant::now() + self.takeover_after));
    }

    fn shared(&self, namespace: &Arc<str>, release: &str) -> SharedLiveness {
        let (mut others, key, now) = (lock(&self.others), (namespace.clone(), Digest::of([release])), Instant::now());
        if !others.contains_key(&key) {
            let is_good = |known: &Option<Expiring>| known.as_ref().is_some_and(|(_, until)| now < *until);
            others.retain(|_, shared| Arc::strong_count(shared) > 1 || shared.try_lock().is_ok_and(|it| is_good(&it)));
        }
        others.entry(key).or_default().clone()
    }

    async fn ask(&self, namespace: &str, release: &str) -> kube::Result<Expiring> {
        let (api, question) = (Api::<Lease>::namespaced(self.client.clone(), namespace), question_to(release));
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
        Ok(match self.takeover_after.checked_sub(open_for.unwrap_or_default()) {
            Some(left) => (Liveness::Alive, Instant::now() + left),
            None => (Liveness::Silent, Instant::now() + self.takeover_after),
        })
    }
}
