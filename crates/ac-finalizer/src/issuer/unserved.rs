//! With the issuer off, tells of the `ApplicationCredential`s that nobody renews, as after a rollback.
//!
//! Another release may serve them. So a status is written only when it shows by itself that none does: an issuer
//! renews in time, or else says why not.

use std::{sync::Mutex, time::Duration};

use futures::StreamExt;
use handover_common::conditions::{self, Conditions, READY};
use handover_runtime::{
    cache::{Cache, Key},
    calls::patched_by,
    clock, lock,
    process::{Manager, Next, Queue},
};
use jiff::{SignedDuration, Timestamp};
use kube::{Api, Resource, api::Patch, runtime::watcher};
use serde_json::json;

use super::{plan::Schedule, status::warn_of_expiry};
use crate::{
    NAME, announce,
    api::{ApplicationCredential, ApplicationCredentialStatus, CONSUMERS_CURRENT, ISSUER_FINALIZER},
    metrics::{CredentialGauges, Metrics},
};

const NO_ISSUER: &str = "NoIssuer";
/// How late an issuer may be, as while it restarts. A short-lived credential allows less.
const GRACE: SignedDuration = SignedDuration::from_mins(5);
/// Timers run on the monotonic clock, and these stand for a time of day.
const LONGEST_REST: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 4;

/// Runs until the process is told to stop.
pub async fn watch(manager: &Manager, metrics: &Metrics) {
    let (cache, queue) = (Mutex::new(Cache::default()), Queue::<Key>::default());
    let updates = manager.watch::<ApplicationCredential>(&(), &watcher::Config::default()).optional().updates;
    let lighten = |mut resource: ApplicationCredential| {
        (resource.metadata.managed_fields, resource.metadata.annotations) = (None, None);
        Some(Seen(resource))
    };
    let absorb =
        async |update| lock(&cache).absorb(update, lighten).into_iter().for_each(|change| queue.add(change.key));
    let reconcile = async |key: Key| {
        let resource = lock(&cache).get(&key).map(|seen| seen.0.clone());
        report(manager, metrics, &key, resource).await
    };
    tokio::select! {
        () = updates.for_each(absorb) => {}
        () = queue.run(manager, "unserved", AT_ONCE, reconcile) => {}
    }
}

struct Seen(ApplicationCredential);

impl PartialEq for Seen {
    fn eq(&self, other: &Self) -> bool {
        self.0.metadata == other.0.metadata
    }
}

async fn report(
    manager: &Manager,
    metrics: &Metrics,
    key: &Key,
    resource: Option<ApplicationCredential>,
) -> kube::Result<Next> {
    let Some(resource) = resource else {
        metrics.observe_credential(key, None);
        return Ok(Next::OnChange);
    };
    let now = clock::now();
    let Finding { status, is_neglected, changes_at } = judge(&resource, now);
    metrics.observe_credential(key, Some(CredentialGauges::of(&status)));
    let before = resource.status.as_ref().map(|status| &*status.conditions).unwrap_or_default();
    if is_neglected && status.conditions != before {
        // Only the conditions, and only on the version that was judged: the ledger is the issuer's.
        let version = json!({"resourceVersion": resource.metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": version, "status": {"conditions": status.conditions}}));
        let api = Api::<ApplicationCredential>::namespaced(manager.client(), &key.namespace);
        api.patch_status(&key.name, &patched_by(NAME), &patch).await?;
        announce::changes(manager, resource.object_ref(&()), before, &status.conditions).await;
    }
    let rest = changes_at.and_then(|at| Duration::try_from(at.duration_since(now)).ok());
    Ok(rest.map_or(Next::OnChange, |rest| Next::After(rest.min(LONGEST_REST))))
}

struct Finding {
    /// As it should be by now.
    status: ApplicationCredentialStatus,
    /// No issuer can be at work on it.
    is_neglected: bool,
    changes_at: Option<Timestamp>,
}

fn judge(resource: &ApplicationCredential, now: Timestamp) -> Finding {
    let mut status = resource.status.clone().unwrap_or_default();
    let (Some(current), Ok(schedule)) = (status.current.clone(), Schedule::parse(&resource.spec)) else {
        return Finding { status, is_neglected: false, changes_at: None };
    };
    let (id, end) = (&current.id, current.expires_at.0);
    let renew_at = status.renew_at.as_ref().map_or_else(|| schedule.renew_at(&current), |time| time.0);
    let (due, why) = match &resource.metadata.deletion_timestamp {
        Some(deleted) => (
            deleted.0,
            format!(
                "No issuer handles the deletion. Set the chart's issuer.enabled, or remove the finalizer \
                 {ISSUER_FINALIZER}, which leaves the credentials in Keystone until they expire"
            ),
        ),
        None => (
            if resource.spec.suspend { end } else { renew_at },
            format!("No issuer has renewed credential {id}, whose end is at {end}. Set the chart's issuer.enabled"),
        ),
    };
    let overdue_at = due.saturating_add(GRACE.min(end.duration_since(renew_at).abs() / 4)).unwrap_or(due);
    // Any other reason is an issuer's own word.
    let is_unexplained = conditions::find(&status.conditions, READY)
        .is_some_and(|ready| ready.status == "True" || ready.reason == NO_ISSUER);
    let is_neglected = is_unexplained && overdue_at <= now;
    // Nobody looks at the consumers now, so the issuer's last word on them stands.
    let is_behind = conditions::find(&status.conditions, CONSUMERS_CURRENT).is_some_and(|it| it.status == "False");
    let earlier = status.previous.last().filter(|_| is_behind).map(|old| (old.clone(), "a consumer may still have it"));
    let needed = Vec::from_iter([(current, "it has not been renewed")].into_iter().chain(earlier));

    let mut conditions = Conditions::new(&mut status.conditions, resource.metadata.generation, now);
    if is_neglected {
        conditions.set(READY, false, NO_ISSUER, &why);
    }
    if let Some((credential, why)) = needed.iter().find(|(credential, _)| schedule.warn_at(credential) <= now) {
        warn_of_expiry(&mut conditions, credential, why, now);
    }
    let ends = needed.iter().flat_map(|(credential, _)| [schedule.warn_at(credential), credential.expires_at.0]);
    Finding { status, is_neglected, changes_at: ends.chain([overdue_at]).filter(|at| *at > now).min() }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::api::EXPIRING;

    /// Whether it is neglected and whether it is expiring, at a minute of its life of 300. The one before ends at 100.
    fn at(minute: i64, ready: (&str, &str), suspend: bool, consumers_current: &str) -> (bool, bool) {
        let time = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let credential = |issued: i64| {
            json!({
                "id": "1", "name": "n", "reason": "First", "secretName": "t", "authSecretRef": {"name": "login"},
                "authUrl": "", "userId": "u", "specHash": "h", "issuedAt": time(issued), "expiresAt": time(issued + 300),
            })
        };
        let conditions = [(READY, ready), (CONSUMERS_CURRENT, (consumers_current, "Any"))].map(|(type_, (is, why))| {
            json!({"type": type_, "status": is, "reason": why, "message": "", "lastTransitionTime": time(0)})
        });
        let spec =
            json!({"authSecretRef": {"name": "login"}, "target": {"name": "t"}, "lifetime": "5h", "suspend": suspend});
        let status = json!({"current": credential(0), "previous": [credential(-200)], "conditions": conditions});
        let resource = json!({"metadata": {}, "spec": spec, "status": status});
        let Finding { status, is_neglected, .. } = judge(&from_value(resource).unwrap(), time(minute));
        (is_neglected, conditions::is_true(&status.conditions, EXPIRING))
    }

    #[test]
    fn only_what_no_issuer_would_leave_so_is_neglected() {
        assert_eq!(at(204, ("True", "Issued"), false, "True"), (false, false));
        assert_eq!(at(205, ("True", "Issued"), false, "True"), (true, false));
        assert_eq!(at(250, ("False", NO_ISSUER), false, "True"), (true, true));
        assert_eq!(at(250, ("False", "KeystoneUnreachable"), false, "True"), (false, true));
        assert_eq!(at(299, ("True", "Suspended"), true, "True"), (false, true));
        assert_eq!(at(305, ("True", "Suspended"), true, "True"), (true, true));
    }

    #[test]
    fn the_end_of_an_earlier_credential_is_warned_of_if_a_consumer_had_not_left_it() {
        assert_eq!(at(49, ("True", "Issued"), false, "False"), (false, false));
        assert_eq!(at(50, ("True", "Issued"), false, "False"), (false, true));
        assert_eq!(at(50, ("True", "Issued"), false, "True"), (false, false));
    }
}
