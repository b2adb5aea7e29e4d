//! The guard's I/O, one namespace at a time, in two lanes so that a hold never waits behind a release.
//!
//! [`Guard::place`] works from the caches and only adds. [`Guard::settle`] releases, after planning again from live
//! reads, and reports.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream};
use handover_common::{
    calls::store_status,
    finalizer, lock,
    output::causes,
    process::{Next, Queue, Shell},
};
use jiff::Timestamp;
use kube::{Api, Client, Resource};
use tracing::info;

use super::{
    expiry,
    holds::{self, Hold},
    plan::{Plan, SecretPlan, plan},
    status::status,
};
use crate::{
    NAME, announce,
    api::{CredentialGuard, CredentialGuardStatus},
    cluster::{Failure, Index, Reason, SecretInfo, Snapshot, live},
    metrics::Metrics,
};

/// Lets a burst of changes end in one round of live reads and one status.
const SETTLE_DELAY: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_secs(3);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const NAMESPACES_AT_ONCE: usize = 4;
const WRITES_AT_ONCE: usize = 8;

#[derive(Clone, Default)]
pub struct Lanes {
    place: Queue<Arc<str>>,
    settle: Queue<Arc<str>>,
}

impl Lanes {
    pub fn trigger(&self, namespace: &Arc<str>) {
        self.place.add(namespace.clone());
        self.settle.add_after(namespace.clone(), SETTLE_DELAY);
    }
}

pub struct Guard<'a> {
    shell: &'a Shell,
    index: &'a Index,
    metrics: &'a Metrics,
    /// By namespace, why the last attempt to place holds failed.
    refusals: Mutex<BTreeMap<Arc<str>, Failure>>,
}

impl<'a> Guard<'a> {
    pub fn new(shell: &'a Shell, index: &'a Index, metrics: &'a Metrics) -> Self {
        Self { shell, index, metrics, refusals: Mutex::default() }
    }

    pub async fn run(&self, lanes: &Lanes) {
        tokio::join!(
            lanes.place.run(self.shell, "guard-place", NAMESPACES_AT_ONCE, |namespace| self.place(namespace)),
            lanes.settle.run(self.shell, "guard-settle", NAMESPACES_AT_ONCE, |namespace| self.settle(namespace)),
        );
    }

    async fn place(&self, namespace: Arc<str>) -> Result<Next, finalizer::Error> {
        let mut written = Ok(());
        if self.index.is_in_use(&namespace) {
            let mut plan = plan(&self.index.snapshot(&namespace), Timestamp::now());
            plan.secrets.retain(|_, planned| planned.adds());
            written = self.write(&namespace, plan.secrets.values().collect(), SecretPlan::all).await;
        }
        match written.as_ref().err().and_then(refusal) {
            Some(failure) => lock(&self.refusals).insert(namespace, failure),
            None => lock(&self.refusals).remove(&namespace),
        };
        written.map(|()| Next::OnChange)
    }

    async fn settle(&self, namespace: Arc<str>) -> Result<Next, finalizer::Error> {
        if !self.index.is_in_use(&namespace) {
            self.metrics.forget_namespace(&namespace);
            return Ok(Next::OnChange);
        }
        let client = self.shell.client();
        let mut snapshot = self.index.snapshot(&namespace);
        if snapshot.is_loading() {
            return Ok(Next::After(SETTLE_DELAY));
        }
        let mut plan = plan(&snapshot, Timestamp::now());
        let mut refused = lock(&self.refusals).get(&namespace).cloned();
        let needs_proof = plan.must_poll || plan.secrets.values().any(SecretPlan::releases);
        if needs_proof {
            drop((snapshot, plan));
            (snapshot, plan) = plan_live(&client, &namespace, self.index.secrets(&namespace)).await?;
            let releasing = plan.secrets.values().filter(|planned| planned.releases()).collect();
            if let Err(error) = self.write(&namespace, releasing, SecretPlan::kept).await {
                refused = Some(refusal(&error).ok_or(error)?);
            }
        }
        // Status tells what is so, and therefore waits for holds that the other lane is still placing.
        match &refused {
            Some(failure) => plan.abandon_writes(failure),
            None if plan.secrets.values().any(|planned| planned.adds() && !planned.releases()) => {
                return Ok(Next::After(SETTLE_DELAY));
            }
            None => {}
        }
        let expiries = expiry::read(&client, &namespace, &plan).await;
        self.metrics.observe_namespace(&namespace, &plan, &expiries);
        for guard in &snapshot.guards {
            if let Some(status) = status(guard, &plan, &expiries, Timestamp::now()) {
                self.report(&namespace, guard, status).await?;
            }
        }
        Ok(if needs_proof || refused.is_some() {
            Next::After(POLL_INTERVAL)
        } else if expiries.is_empty() {
            Next::OnChange
        } else {
            Next::After(EXPIRY_INTERVAL)
        })
    }

    async fn report(
        &self,
        namespace: &str,
        guard: &CredentialGuard,
        status: CredentialGuardStatus,
    ) -> kube::Result<()> {
        let before = guard.status.as_ref().map(|status| &*status.conditions).unwrap_or_default();
        let after = status.conditions.clone();
        let api = Api::<CredentialGuard>::namespaced(self.shell.client(), namespace);
        if store_status(&api, guard, status, NAME).await?.is_some() {
            announce::changes(self.shell, guard.object_ref(&()), before, &after).await;
        }
        Ok(())
    }

    /// Tries every Secret, whatever happens to the others, and returns the first error.
    async fn write(
        &self,
        namespace: &str,
        secrets: Vec<&SecretPlan>,
        holds: fn(&SecretPlan) -> Vec<&Hold>,
    ) -> Result<(), finalizer::Error> {
        let writes = stream::iter(secrets).map(|planned| self.write_one(namespace, planned, holds(planned)));
        writes.buffer_unordered(WRITES_AT_ONCE).fold(Ok(()), async |first, result| first.and(result)).await
    }

    async fn write_one(
        &self,
        namespace: &str,
        planned: &SecretPlan,
        after: Vec<&Hold>,
    ) -> Result<(), finalizer::Error> {
        let secret = &planned.secret;
        holds::write(&self.shell.client(), namespace, secret, &after).await?;
        let before: Vec<&Hold> = secret.holds().iter().collect();
        let lacks = |holds: &[&Hold], hold: &Hold| !holds.iter().any(|other| other.identity() == hold.identity());
        for hold in after.iter().filter(|hold| lacks(&before, hold)) {
            info!(secret = &*secret.name, holder = %hold.holder, "placed a hold");
            self.metrics.placed.inc();
        }
        for hold in before.iter().filter(|hold| lacks(&after, hold)) {
            info!(secret = &*secret.name, holder = %hold.holder, "released a hold");
            self.metrics.released.inc();
        }
        Ok(())
    }
}

/// A failed write that users should hear of. A lost race is none.
fn refusal(error: &finalizer::Error) -> Option<Failure> {
    let lost = match error {
        finalizer::Error::Kube(kube::Error::Api(status)) => status.is_conflict() || status.is_not_found(),
        _ => false,
    };
    (!lost).then(|| Failure::new(Reason::WriteFailed, format!("cannot write holds: {}", causes(error))))
}

/// Plans from live reads alone, looking up whatever the first attempt asks about.
pub async fn plan_live(
    client: &Client,
    namespace: &str,
    secrets: Vec<Arc<SecretInfo>>,
) -> kube::Result<(Snapshot, Plan)> {
    let mut snapshot = live::snapshot(client, namespace, secrets).await?;
    let first = plan(&snapshot, Timestamp::now());
    if first.inquiries.is_empty() {
        return Ok((snapshot, first));
    }
    for inquiry in first.inquiries {
        let answer = live::presence(client, namespace, &inquiry).await;
        snapshot.presence.insert(inquiry, answer);
    }
    let second = plan(&snapshot, Timestamp::now());
    Ok((snapshot, second))
}
