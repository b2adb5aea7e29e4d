//! When the credentials of keystone-operator end. No hold can stop that, so a guard warns of it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::{Backoff, Retry},
    calls::or_none,
};
use jiff::{SignedDuration, Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::Value;
use tracing::warn;

use crate::{
    api::CredentialGuard,
    cluster::{Failure, SecretInfo, live},
    guard::plan::Plan,
};

const LONGEST_NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);
const DEFAULT_DAYS: i64 = 365;
const REFRESH: Duration = Duration::from_secs(600);
const FAILED: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(120));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expiry {
    pub at: Timestamp,
    pub warn_from: Timestamp,
}

/// The expiry of each held Secret that a `KeystoneApplicationCredential` made.
#[derive(Default)]
pub struct Expiries {
    /// By the Secret's name.
    pub known: BTreeMap<String, Expiry>,
    /// The UIDs of the Secrets that the last list was for.
    asked: Vec<Box<str>>,
    /// When a list last succeeded.
    listed: Option<Instant>,
    retry: Retry,
    /// Why the last list failed, if it did.
    pub failure: Option<Failure>,
    /// Some held Secret has never been looked up, so `known` may lack the first to expire.
    pub is_partial: bool,
}

impl Expiries {
    /// Lists the owners for a Secret that is new, and otherwise seldom. Returns when it is next due.
    pub async fn refresh(&mut self, client: &Client, namespace: &str, plan: &Plan) -> Option<Duration> {
        let held = plan.secrets.values().filter(|planned| planned.entries().any(|entry| !entry.decision.is_released()));
        let owned: BTreeMap<&str, (&SecretInfo, &str)> = (held.map(|planned| &*planned.secret))
            .filter_map(|secret| Some((&*secret.name, (secret, secret.keystone_owner.as_deref()?))))
            .collect();
        self.known.retain(|name, _| owned.contains_key(name.as_str()));
        if owned.is_empty() {
            (self.failure, self.is_partial, self.retry) = (None, false, Retry::default());
            return None;
        }
        self.is_partial = owned.values().any(|(secret, _)| self.asked.binary_search(&secret.uid).is_err());
        if !self.next_list().is_zero() && (self.failure.is_some() || !self.is_partial) {
            return Some(self.next_list());
        }
        let kind = GroupVersionKind::gvk("keystone.openstack.org", "v1beta1", "KeystoneApplicationCredential");
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk(&kind));
        let listed = or_none(live::list(&api, |owner| Some((owner.name_any(), owner.data))).await);
        match listed.map(BTreeMap::from_iter) {
            Ok(owners) => {
                let expiry = |(secret, owner): &(&SecretInfo, &str)| of(secret, owners.get(*owner)?);
                self.known = owned.iter().filter_map(|(name, found)| Some(((*name).into(), expiry(found)?))).collect();
                self.asked = owned.values().map(|(secret, _)| secret.uid.clone()).collect();
                self.asked.sort();
                (self.is_partial, self.failure) = (false, None);
                (self.listed, self.retry) = (Some(Instant::now()), Retry::default());
            }
            // What was known is kept: a failed list must not end a warning.
            Err(error) => {
                let failure = Failure::reading("keystoneapplicationcredentials", &error);
                warn!(error = %failure, "cannot warn of expiry");
                self.retry.fail(FAILED, Instant::now(), failure.retry_after);
                self.failure = Some(failure);
            }
        }
        Some(self.next_list())
    }

    /// How long until the owners are listed again, unless a Secret is new.
    fn next_list(&self) -> Duration {
        match (&self.failure, self.listed) {
            (None, Some(listed)) => REFRESH.saturating_sub(listed.elapsed()),
            _ => self.retry.left(Instant::now()),
        }
    }

    /// When the first held credential expires. What the guards' statuses say is used for what has not been read.
    pub fn first(&self, guards: &[Arc<CredentialGuard>]) -> Option<Timestamp> {
        let stored = guards.iter().filter_map(|guard| Some(guard.status.as_ref()?.first_expiry.as_ref()?.0));
        self.known.values().map(|expiry| expiry.at).chain(stored.filter(|_| self.is_partial)).min()
    }
}

/// The owner tells the expiry of its current credential only. That of an earlier one follows from its lifetime.
fn of(secret: &SecretInfo, owner: &Value) -> Option<Expiry> {
    let days = owner["spec"]["expirationDays"].as_i64().unwrap_or(DEFAULT_DAYS);
    let lifetime = SignedDuration::from_secs(days.checked_mul(86_400)?);
    let stated = owner["status"]["expiresAt"].as_str().filter(|_| owner["status"]["secretName"] == *secret.name);
    // A time before the Secret existed is no expiry, but the way to force a rotation.
    let stated = stated.and_then(|text| text.parse().ok()).filter(|at| *at > secret.created);
    let at = stated.or_else(|| secret.created.checked_add(lifetime).ok())?;
    Some(Expiry { at, warn_from: at.checked_sub(LONGEST_NOTICE.min(lifetime / 4)).ok()? })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_earlier_credential_ends_one_lifetime_after_its_secret_was_made() {
        let meta = json!({"name": "a", "creationTimestamp": "2030-01-01T00:00:00Z"});
        let expiry = |current: &str, stated: &str| {
            let owner = json!({"spec": {"expirationDays": 8}, "status": {"secretName": current, "expiresAt": stated}});
            let Expiry { at, warn_from } = of(&SecretInfo::new(&from_value(meta.clone()).unwrap()), &owner).unwrap();
            [warn_from, at].map(|time| time.strftime("%m-%d").to_string())
        };
        assert_eq!(expiry("b", "2030-02-01T00:00:00Z"), ["01-07", "01-09"]);
        assert_eq!(expiry("a", "2030-02-01T00:00:00Z"), ["01-30", "02-01"]);
        assert_eq!(expiry("a", "2001-01-01T00:00:00Z"), ["01-07", "01-09"]);
    }
}
