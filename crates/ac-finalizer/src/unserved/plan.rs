//! Whether a resource shows that no issuer serves it.
//!
//! Another release may serve it. So its status is written only when that shows by itself that none does: an issuer
//! renews in time, or else says why not.

use handover_common::conditions::{self, Conditions, READY};
use jiff::{SignedDuration, Timestamp};

use super::snapshot::Snapshot;
use crate::api::{
    ApplicationCredentialStatus, CONSUMERS_CURRENT, ISSUER_FINALIZER, IssuerReason, Schedule, schedule::warn_of_expiry,
};

/// How late an issuer may be, as while it restarts. A short-lived credential allows less.
const GRACE: SignedDuration = SignedDuration::from_mins(5);

pub struct Plan {
    /// As it should be by now.
    pub status: ApplicationCredentialStatus,
    /// No issuer can be at work on it.
    pub is_unserved: bool,
    /// When time alone changes the plan.
    pub changes_at: Option<Timestamp>,
}

pub fn plan(Snapshot { resource }: &Snapshot, now: Timestamp) -> Plan {
    let mut status = resource.status.clone().unwrap_or_default();
    let (Some(current), Ok(schedule)) = (status.current.clone(), Schedule::parse(&resource.spec)) else {
        return Plan { status, is_unserved: false, changes_at: None };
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
            format!(
                "No issuer has renewed credential {id}, which is valid until {end}. Set the chart's issuer.enabled"
            ),
        ),
    };
    let overdue_at = due.saturating_add(GRACE.min(end.duration_since(renew_at).abs() / 4)).unwrap_or(due);
    let no_issuer = format!("{:?}", IssuerReason::NoIssuer);
    // Any other reason was given by an issuer.
    let is_unexplained = conditions::find(&status.conditions, READY)
        .is_some_and(|ready| ready.status == "True" || ready.reason == no_issuer);
    let is_unserved = is_unexplained && overdue_at <= now;
    // Nobody looks at the consumers now, so what the issuer last said of them is kept.
    let is_behind = conditions::find(&status.conditions, CONSUMERS_CURRENT).is_some_and(|it| it.status == "False");
    let earlier = status.previous.last().filter(|_| is_behind).map(|old| (old.clone(), "a consumer may still have it"));
    let needed = Vec::from_iter([(current, "it has not been renewed")].into_iter().chain(earlier));

    let mut conditions = Conditions::new(&mut status.conditions, resource.metadata.generation, now);
    if is_unserved {
        conditions.set(READY, false, &no_issuer, &why);
    }
    if let Some((credential, why)) = needed.iter().find(|(credential, _)| schedule.warn_at(credential) <= now) {
        warn_of_expiry(&mut conditions, credential, why, now);
    }
    let ends = needed.iter().flat_map(|(credential, _)| [schedule.warn_at(credential), credential.expires_at.0]);
    Plan { status, is_unserved, changes_at: ends.chain([overdue_at]).filter(|at| *at > now).min() }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::EXPIRING;

    /// Whether it is unserved and whether it is expiring, at a minute of its life of 300. The one before ends at 100.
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
        let Plan { status, is_unserved, .. } = plan(&Snapshot::of(from_value(resource).unwrap()), time(minute));
        (is_unserved, conditions::is_true(&status.conditions, EXPIRING))
    }

    #[test]
    fn only_what_no_issuer_would_leave_so_is_unserved() {
        assert_eq!(at(204, ("True", "Issued"), false, "True"), (false, false));
        assert_eq!(at(205, ("True", "Issued"), false, "True"), (true, false));
        assert_eq!(at(250, ("False", "NoIssuer"), false, "True"), (true, true));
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
