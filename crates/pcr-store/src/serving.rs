//! Which release serves a namespace. Two that differ in version or settings would undo each other's writes for ever.
//!
//! A Lease in the namespace names the release. It is not renewed at rest: another release that wants the namespace
//! marks the Lease, and takes it if the holder has not removed the mark within the Lease's duration.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_runtime::{
    calls::{is_refusal, status_code, written_by},
    clock, lock,
    output::causes,
    process::{EventType, Manager, Next, Queue},
};
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Resource, ResourceExt, api::ObjectMeta};
use tokio::sync::mpsc::UnboundedSender;
use tracing::info;

use crate::pace::Pace;

/// The name of that Lease.
pub const LEASE: &str = "pcr-store.attestation.handover.dev";
const WANTED_BY: &str = "attestation.handover.dev/wanted-by";

pub struct Serving {
    manager: Manager,
    /// The same for each replica of a release, and after a restart.
    release: String,
    pace: Pace,
    queue: Queue<Arc<str>>,
    /// Gets each namespace for which the answer has changed.
    changed: UnboundedSender<Arc<str>>,
    seen: Mutex<BTreeMap<Arc<str>, Seen>>,
    /// The namespaces that have been warned of a refusal that still lasts.
    refused: Mutex<BTreeSet<Arc<str>>>,
}

#[derive(Clone)]
struct Seen {
    is_ours: bool,
    /// The version of the Lease, and when we first saw it.
    version: Option<String>,
    since: Instant,
}

#[derive(Debug, PartialEq)]
enum Step {
    Keep,
    /// Name this release as the holder, and remove the mark.
    Hold,
    Mark,
    Wait(Duration),
}

/// `unchanged_for` is on this process's clock, and absent at the first look.
fn plan(lease: &Lease, release: &str, unchanged_for: Option<Duration>) -> Step {
    let is_marked = lease.annotations().contains_key(WANTED_BY);
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds?.try_into().ok());
    // No release asks for longer, and one edit of the Lease must not stop withdrawals for years.
    let patience = Duration::from_secs(seconds.unwrap_or(1)).min(Pace::SLOWEST.outage());
    let left = patience.saturating_sub(unchanged_for.unwrap_or_default());
    match holder(lease) {
        "" => Step::Hold,
        own if own == release && is_marked => Step::Hold,
        own if own == release => Step::Keep,
        _ if !is_marked && (unchanged_for.is_none() || left.is_zero()) => Step::Mark,
        _ if left.is_zero() => Step::Hold,
        _ => Step::Wait(left),
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Serving {
    /// `queue` is to run [`Self::reconcile`].
    pub fn new(
        manager: Manager,
        name: &str,
        pace: Pace,
        queue: Queue<Arc<str>>,
        changed: UnboundedSender<Arc<str>>,
    ) -> Self {
        let release = format!("{}/{name}", manager.client().default_namespace());
        Self { manager, release, pace, queue, changed, seen: Mutex::default(), refused: Mutex::default() }
    }

    /// Whether this release serves `namespace`. If that is not known yet, it is found out.
    pub fn serves(&self, namespace: &Arc<str>) -> bool {
        let is_ours = lock(&self.seen).get(namespace).map(|seen| seen.is_ours);
        if is_ours.is_none() {
            self.queue.add(namespace.clone());
        }
        is_ours.unwrap_or(false)
    }

    pub async fn reconcile(&self, namespace: Arc<str>) -> kube::Result<Next> {
        let before = lock(&self.seen).get(&namespace).cloned();
        let error = match self.settle(&namespace, before.as_ref()).await {
            Ok(next) => {
                lock(&self.refused).remove(&namespace);
                return Ok(next);
            }
            Err(error) => error,
        };
        match status_code(&error) {
            Some(409) => return Err(error),
            // The namespace has gone.
            Some(404) if before.is_some() => {
                lock(&self.seen).remove(&namespace);
                lock(&self.refused).remove(&namespace);
                return Ok(Next::OnChange);
            }
            // Without the right to read the Lease, the namespace must not go unserved. Other failures are tried again.
            _ if is_refusal(&error) && !lock(&self.seen).contains_key(&namespace) => self.note(&namespace, true, None),
            _ => {}
        }
        if is_refusal(&error) && lock(&self.refused).insert(namespace.clone()) {
            let (name, namespace) = (Some(LEASE.to_owned()), Some(namespace.to_string()));
            let lease = Lease { metadata: ObjectMeta { name, namespace, ..ObjectMeta::default() }, spec: None };
            let note = format!("cannot settle which release serves this namespace: {}", causes(&error));
            self.manager.event(lease.object_ref(&()), EventType::Warning, "LeaseRefused", &note).await;
        }
        if is_refusal(&error) || status_code(&error) == Some(404) {
            return Ok(Next::After(self.pace.resync()));
        }
        Err(error)
    }

    async fn settle(&self, namespace: &Arc<str>, before: Option<&Seen>) -> kube::Result<Next> {
        let (api, params) = (Api::<Lease>::namespaced(self.manager.client(), namespace), written_by(crate::NAME));
        let mut lease = api.get_opt(LEASE).await?.unwrap_or_default();
        let same = |seen: &Seen| seen.version == lease.resource_version();
        let unchanged_for = before.map(|seen| if same(seen) { seen.since.elapsed() } else { Duration::ZERO });
        let (step, rival) = (plan(&lease, &self.release, unchanged_for), holder(&lease).to_owned());
        let was_ours = before.map(|seen| seen.is_ours);
        if matches!(step, Step::Mark | Step::Wait(_)) {
            self.note(namespace, false, lease.resource_version());
            if was_ours != Some(false) {
                let note = format!(
                    "the release {rival:.300} serves this namespace, so {} leaves it alone until that one has gone",
                    self.release
                );
                self.manager.event(lease.object_ref(&()), EventType::Warning, "ServedByAnother", &note).await;
            }
        }
        match step {
            Step::Wait(left) => return Ok(Next::After(left)),
            Step::Mark => {
                lease.annotations_mut().insert(WANTED_BY.to_owned(), self.release.clone());
                self.note(namespace, false, api.replace(LEASE, &params, &lease).await?.resource_version());
                return Ok(Next::After(self.pace.outage()));
            }
            Step::Hold => {
                lease.metadata.name = Some(LEASE.to_owned());
                lease.annotations_mut().remove(WANTED_BY);
                let spec = lease.spec.get_or_insert_default();
                (spec.holder_identity, spec.renew_time) = (Some(self.release.clone()), Some(MicroTime(clock::now())));
                spec.lease_duration_seconds = self.pace.outage().as_secs().max(3).try_into().ok();
                let written = match lease.resource_version() {
                    Some(_) => api.replace(LEASE, &params, &lease).await,
                    None => api.create(&params, &lease).await,
                };
                // The read showed no other holder. A namespace that is being deleted takes no Lease, and its finalizers
                // must go even if the holder has.
                let is_free = rival.is_empty() || rival == self.release;
                let lasts =
                    |error: &kube::Error| is_refusal(error) || (before.is_none() && status_code(error) != Some(409));
                if is_free && written.as_ref().is_err_and(lasts) {
                    self.note(namespace, true, None);
                }
                lease = written?;
            }
            Step::Keep => {}
        }
        if was_ours == Some(false) {
            info!(from = rival, "took the namespace over");
        }
        self.note(namespace, true, lease.resource_version());
        Ok(Next::After(self.pace.resync()))
    }

    fn note(&self, namespace: &Arc<str>, is_ours: bool, version: Option<String>) {
        let mut all = lock(&self.seen);
        let before = all.get(namespace);
        let since = before.filter(|seen| seen.version == version).map_or_else(Instant::now, |seen| seen.since);
        if before.is_none_or(|seen| seen.is_ours != is_ours) {
            // The only failure is that the process is ending.
            let _ = self.changed.send(namespace.clone());
        }
        all.insert(namespace.clone(), Seen { is_ours, version, since });
    }
}
