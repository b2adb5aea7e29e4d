//! The conditions of an `ApplicationCredential`, and when they change by themselves. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::conditions::{Conditions, READY, STALLED};
use handover_runtime::output::causes;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{
    api::{
        ApplicationCredential, ApplicationCredentialStatus, AuthSecretRef, CONSUMERS_CURRENT, Credential, EXPIRING,
        INHERITED, IssuerReason, Schedule, schedule::warn_of_expiry,
    },
    issuer::error::Error,
    keystone::Owner,
    summarize,
};

/// How one reconcile went.
pub struct Observations<'a> {
    pub error: Option<&'a Error>,
    /// By the ID of a credential that is to be revoked, what may still have it.
    pub users: &'a BTreeMap<String, Option<String>>,
    /// What may still have the content that the Secret had before the current credential.
    pub behind: Option<String>,
    /// Unknown if the Namespace could not be read.
    pub owner: Option<&'a Owner>,
}

pub fn conclude(
    resource: &ApplicationCredential,
    status: &mut ApplicationCredentialStatus,
    observed: &Observations,
    now: Timestamp,
) {
    let schedule = Schedule::parse(&resource.spec).ok();
    let users = |credential: &Credential| observed.users.get(&credential.id).and_then(Option::as_deref);
    let deleting = resource.metadata.deletion_timestamp.is_some();
    status.observed_generation = resource.metadata.generation;
    status.renew_at = schedule.zip(status.current.as_ref()).map(|(schedule, current)| Time(schedule.renew_at(current)));
    let logins = Vec::from_iter(status.ledger().map(|origin| origin.auth_secret_ref.clone()));
    let is_needed = |login: &AuthSecretRef| *login == resource.spec.auth_secret_ref || logins.contains(login);
    status.refused_logins = status.refused_logins.iter().filter(|it| is_needed(&it.auth_secret_ref)).cloned().collect();
    let inherited = observed.owner.map(|owner| {
        let all = Vec::from_iter(status.published().filter(|credential| owner.has_inherited(&credential.origin)));
        let more = if all.len() > 1 { format!(" and {} more", all.len() - 1) } else { String::new() };
        all.last().map(|last| format!("Credential {}{more}: {}", last.id, owner.claim_required(&last.origin)))
    });
    let mut conditions = Conditions::new(&mut status.conditions, resource.metadata.generation, now);

    conditions.remove(STALLED);
    match (observed.error, &status.current) {
        (Some(error), _) => {
            let (reason, message) = (format!("{:?}", error.reason()), causes(error));
            if error.reason() == IssuerReason::InvalidSpec {
                conditions.set(STALLED, true, &reason, &message);
            }
            conditions.set(READY, false, &reason, &message);
        }
        (None, current) if deleting => {
            let waits = summarize(current.iter().chain(&status.previous).filter_map(users).collect::<BTreeSet<_>>());
            not_ready(&mut conditions, IssuerReason::InUse, &format!("The deletion is waiting: {waits}"));
        }
        (None, Some(current)) if now < current.expires_at.0 => {
            let reason = if resource.spec.suspend { "Suspended" } else { "Issued" };
            conditions.set(
                READY,
                true,
                reason,
                &format!("Secret {} has credential {}", current.origin.secret_name, current.id),
            );
        }
        (None, Some(_)) => not_ready(&mut conditions, IssuerReason::Expired, "The credential has expired"),
        (None, None) if resource.spec.suspend => {
            not_ready(&mut conditions, IssuerReason::Suspended, "Nothing is issued while spec.suspend is set");
        }
        (None, None) => not_ready(
            &mut conditions,
            IssuerReason::NamespaceTerminating,
            "Nothing is issued in a namespace that is being deleted",
        ),
    }

    match inherited {
        Some(Some(message)) => _ = conditions.set(INHERITED, true, "ClaimRequired", &message),
        Some(None) => _ = conditions.remove(INHERITED),
        None => {}
    }

    match status.previous.iter().rev().find_map(users).or(observed.behind.as_deref()) {
        Some(users) => conditions.set(CONSUMERS_CURRENT, false, "RolloutPending", users),
        None => conditions.set(CONSUMERS_CURRENT, true, "Current", "No known consumer can have an earlier credential"),
    };

    let in_use = status.previous.iter().filter_map(|old| Some((old, users(old)?)));
    let depended_on = in_use.chain(status.current.iter().map(|current| (current, "it has not been renewed")));
    let is_ending = |credential| schedule.is_some_and(|schedule| schedule.warn_at(credential) <= now);
    match depended_on
        .filter(|(credential, _)| is_ending(credential))
        .min_by_key(|(credential, _)| credential.expires_at.0)
    {
        Some((credential, why)) => warn_of_expiry(&mut conditions, credential, why, now),
        None => _ = conditions.remove(EXPIRING),
    }
}

fn not_ready(conditions: &mut Conditions, reason: IssuerReason, message: &str) {
    conditions.set(READY, false, &format!("{reason:?}"), message);
}

/// The first moment after `since` at which time alone changes something.
pub fn next_deadline(status: &ApplicationCredentialStatus, schedule: Schedule, since: Timestamp) -> Option<Timestamp> {
    let ends = status.previous.iter().chain(&status.current).flat_map(|old| [schedule.warn_at(old), old.expires_at.0]);
    ends.chain(status.renew_at.as_ref().map(|time| time.0)).filter(|time| *time > since).min()
}

#[cfg(test)]
mod tests {
    use handover_common::conditions;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stale_pod_is_warned_of_while_half_the_overlap_is_left() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let credential = |id: &str, issued: i64| {
            json!({
                "id": id, "name": id, "reason": "Due", "secretName": "t", "authSecretRef": {"name": "login"},
                "authUrl": "", "userId": "u", "specHash": "h", "issuedAt": at(issued), "expiresAt": at(issued + 300),
            })
        };
        let spec = json!({"authSecretRef": {"name": "login"}, "target": {"name": "t"}, "lifetime": "300s"});
        let resource = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let mut status =
            from_value(json!({"current": credential("new", 200), "previous": [credential("old", 0)]})).unwrap();
        let mut warning = |user: Option<&str>, now| {
            let users = [("old".to_owned(), user.map(str::to_owned))].into();
            conclude(
                &resource,
                &mut status,
                &Observations { error: None, users: &users, behind: None, owner: None },
                at(now),
            );
            conditions::find(&status.conditions, EXPIRING).map(|found| found.reason.clone())
        };
        assert_eq!(warning(Some("Pod/a"), 249), None);
        assert_eq!(warning(Some("Pod/a"), 250).unwrap(), "ExpiresSoon");
        assert_eq!(warning(Some("Pod/a"), 300).unwrap(), "Expired");
        assert_eq!(warning(None, 300), None);

        let schedule = Schedule::parse(&resource.spec).unwrap();
        assert_eq!(next_deadline(&status, schedule, at(201)), Some(at(250)));
    }
}
