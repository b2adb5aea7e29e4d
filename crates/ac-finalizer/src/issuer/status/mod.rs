//! Reports on one resource: its conditions, Events and metrics.

mod summary;

use handover_common::conditions::{self, Condition, READY};
use handover_runtime::{calls::is_refusal, clock};
use kube::Resource;

use self::summary::Observations;
pub use self::summary::next_deadline;
use super::{
    apply,
    context::{Clients, Context},
    error::{Error, Result},
    snapshot::Snapshot,
    usage::Usage,
};
use crate::{
    api::{Credential, EXPIRING, INHERITED},
    events,
    metrics::CredentialGauges,
};

/// `error` is how the reconcile failed, if it did, and `before` are the conditions that it began with.
pub async fn report(
    clients: &mut Clients<'_>,
    snapshot: &mut Snapshot,
    error: Option<&Error>,
    before: &[Condition],
) -> Result<()> {
    let Context { manager, metrics, .. } = clients.context;
    if let Some(error) = error {
        metrics.issuer_errors.with_label_values(&[format!("{:?}", error.reason())]).inc();
    }
    // A step that failed may have kept the evidence from being gathered, which does not make a credential unused.
    let users_of = |credential: &Credential| {
        let from_caches = || clients.views.usage(credential, snapshot.locations.get(&credential.id)).describe();
        let gathered = snapshot.evidence.as_ref().and_then(|it| it.usage.get(&credential.id));
        (credential.id.clone(), gathered.map_or_else(from_caches, Usage::describe))
    };
    let users = snapshot.to_revoke().map(users_of).collect();
    let (behind, owner) = (clients.views.behind(&snapshot.status), snapshot.owner.as_ref().ok());
    let observed = Observations { error, users: &users, behind, owner };
    summary::conclude(&snapshot.resource, &mut snapshot.status, &observed, clock::now());
    metrics.observe_credential(clients.key, Some(CredentialGauges::of(&snapshot.status)));
    apply::save(clients, snapshot).await?;

    let after = for_events(snapshot, error.is_none() && snapshot.is_deleting());
    events::publish_changes(manager, snapshot.resource.object_ref(&()), before, &after).await;
    let inherited = conditions::find(&snapshot.status.conditions, INHERITED);
    if let Some(inherited) = inherited.filter(|_| conditions::find(before, INHERITED).is_none()) {
        apply::warn(clients, snapshot, &inherited.reason, &inherited.message).await;
    }
    Ok(())
}

/// The conditions, less the names of other namespaces' objects. More people may read Events than this resource.
fn for_events(snapshot: &Snapshot, ready_names_users: bool) -> Vec<Condition> {
    let mut all = snapshot.status.conditions.clone();
    if snapshot.locations.values().any(|location| location.secret.namespace != snapshot.key.namespace) {
        for condition in all.iter_mut().filter(|it| it.type_ == EXPIRING || (it.type_ == READY && ready_names_users)) {
            "A credential is still in use, also in another namespace: see the status"
                .clone_into(&mut condition.message);
        }
    }
    all
}

/// A failed read of the resource ends no warning. But a namespace that takes our rights away may be gone for good.
pub fn report_unread(Clients { context, key, .. }: &Clients<'_>, error: &kube::Error) {
    let is_lost = is_refusal(error) && context.manager.unseen(&key.namespace).is_some();
    let gauges = context.dispatcher.gauges(key).filter(|_| !is_lost);
    context.metrics.observe_credential(key, gauges.map(CredentialGauges::unready));
}

/// The resource is gone.
pub fn forget(Clients { context, key, .. }: &Clients<'_>) {
    context.metrics.observe_credential(key, None);
    context.dispatcher.forget(key);
}
