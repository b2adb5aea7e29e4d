//! With the issuer off, tells of the `ApplicationCredential`s that nobody renews, as after a rollback.
//!
//! Another release may serve them. So a status is written only when it shows by itself that none does: an issuer
//! renews in time, or else says why not.

use std::{sync::Mutex, time::Duration};

use futures::StreamExt;
use handover_common::{
    cache::{Cache, Key},
    calls::patched_by,
    clock,
    conditions::{self, Conditions, READY},
    lock,
    process::{Next, Queue, Shell},
};
use jiff::{SignedDuration, Timestamp};
use kube::{Api, Resource, api::Patch, runtime::watcher};
use serde_json::json;

use super::plan::Schedule;
use crate::{
    NAME, announce,
    api::{ApplicationCredential, ApplicationCredentialStatus, EXPIRING},
    metrics::{CredentialGauges, Metrics},
};

const NO_ISSUER: &str = "NoIssuer";
/// How late an issuer may be, as while it restarts. A short-lived credential allows less.
const GRACE: SignedDuration = SignedDuration::from_mins(5);
/// Timers run on the monotonic clock, and these stand for a time of day.
const LONGEST_REST: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 4;

/// Runs until the process is told to stop.
pub async fn watch(shell: &Shell, metrics: &Metrics) {
    let (cache, queue) = (Mutex::new(Cache::default()), Queue::<Key>::default());
    let updates = shell.watch::<ApplicationCredential>(&(), &watcher::Config::default()).optional().updates;
    let lighten = |mut resource: ApplicationCredential| {
        (resource.metadata.managed_fields, resource.metadata.annotations) = (None, None);
        Some(Seen(resource))
    };
    let absorb =
        async |update| lock(&cache).absorb(update, lighten).into_iter().for_each(|change| queue.add(change.key));
    let reconcile = async |key: Key| {
        let resource = lock(&cache).get(&key).map(|seen| seen.0.clone());
        report(shell, metrics, &key, resource).await
    };
    tokio::select! {
        () = updates.for_each(absorb) => {}
        () = queue.run(shell, "unserved", AT_ONCE, reconcile) => {}
    }
}

struct Seen(ApplicationCredential);

impl PartialEq for Seen {
    fn eq(&self, other: &Self) -> bool {
        self.0.metadata == other.0.metadata
    }
}

async fn report(
    shell: &Shell,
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
        let api = Api::<ApplicationCredential>::namespaced(shell.client(), &key.namespace);
        api.patch_status(&key.name, &patched_by(NAME), &patch).await?;
        announce::changes(shell, resource.object_ref(&()), before, &status.conditions).await;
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
    let (id, end, warn_at) = (&current.id, current.expires_at.0, schedule.warn_at(&current));
    let renew_at = status.renew_at.as_ref().map_or_else(|| schedule.renew_at(&current), |time| time.0);
    let (due, why) = match &resource.metadata.deletion_timestamp {
        Some(deleted) => (
            deleted.0,
            "No issuer handles the deletion. Set the chart's issuer.enabled, or leave the credentials in Keystone with \
             `ac-finalizer release -n NAMESPACE --all`, which also frees that namespace's Secrets"
                .to_owned(),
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

    let mut conditions = Conditions::new(&mut status.conditions, resource.metadata.generation, now);
    if is_neglected {
        conditions.set(READY, false, NO_ISSUER, &why);
    }
    if warn_at <= now {
        let (reason, verb) = if end <= now { ("Expired", "expired") } else { ("ExpiresSoon", "expires") };
        conditions.set(
            EXPIRING,
            true,
            reason,
            &format!("Credential {id} {verb} at {end}, and it has not been renewed"),
        );
    }
    Finding { status, is_neglected, changes_at: [overdue_at, warn_at, end].into_iter().filter(|at| *at > now).min() }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    /// Whether it is neglected and whether it is expiring, at a minute of its life of 300.
    fn at(minute: i64, ready: (&str, &str), suspend: bool) -> (bool, bool) {
        let time = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let current = json!({
            "id": "1", "name": "n", "reason": "First", "secretName": "t", "authSecretRef": {"name": "login"},
            "authUrl": "", "userId": "u", "specHash": "h", "issuedAt": time(0), "expiresAt": time(300),
        });
        let ready =
            json!({"type": READY, "status": ready.0, "reason": ready.1, "message": "", "lastTransitionTime": time(0)});
        let spec =
            json!({"authSecretRef": {"name": "login"}, "target": {"name": "t"}, "lifetime": "5h", "suspend": suspend});
        let resource = json!({"metadata": {}, "spec": spec, "status": {"current": current, "conditions": [ready]}});
        let Finding { status, is_neglected, .. } = judge(&from_value(resource).unwrap(), time(minute));
        (is_neglected, conditions::is_true(&status.conditions, EXPIRING))
    }

    #[test]
    fn only_what_no_issuer_would_leave_so_is_neglected() {
        assert_eq!(at(204, ("True", "Issued"), false), (false, false));
        assert_eq!(at(205, ("True", "Issued"), false), (true, false));
        assert_eq!(at(250, ("False", NO_ISSUER), false), (true, true));
        assert_eq!(at(250, ("False", "KeystoneUnreachable"), false), (false, true));
        assert_eq!(at(299, ("True", "Suspended"), true), (false, true));
        assert_eq!(at(305, ("True", "Suspended"), true), (true, true));
    }
}
