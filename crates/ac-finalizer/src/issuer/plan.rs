//! When to issue and when to revoke. No I/O.

use std::collections::BTreeSet;

use handover_common::{duration, hash::sha256_hex};
use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    error::{Cause, Result},
    owner::Owner,
    usage::Usage,
};
use crate::api::{ApplicationCredentialSpec, ApplicationCredentialStatus, Credential, RevokePolicy};

const SHORTEST_LIFETIME: SignedDuration = SignedDuration::from_secs(5);
/// Bounds what a loop, such as a fight over the target, can pile up in Keystone and in status.
const MOST_PREVIOUS: usize = 100;
/// Lower, so that credentials which have long expired do not stand in the way of a renewal on request.
const MOST_KEPT_FOR_PODS: usize = 90;
const LONGEST_REQUEST: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    pub lifetime: SignedDuration,
    renew_before: SignedDuration,
}

impl Schedule {
    pub fn parse(spec: &ApplicationCredentialSpec) -> Result<Self> {
        let parse = |field: &str, text: &str| -> Result<_> {
            let parsed =
                duration::parse(text).map_err(|error| Cause::InvalidSpec.because(format!("{field}: {error}")))?;
            Ok(SignedDuration::try_from(parsed).unwrap_or(SignedDuration::MAX))
        };
        let lifetime = parse("lifetime", &spec.lifetime)?;
        let renew_before = spec.renew_before.as_deref().map_or(Ok(lifetime / 3), |text| parse("renewBefore", text))?;
        if lifetime < SHORTEST_LIFETIME {
            return Err(Cause::InvalidSpec.because("lifetime must be at least 5s"));
        }
        if renew_before.is_zero() || renew_before >= lifetime {
            return Err(Cause::InvalidSpec.because("renewBefore must be more than zero and less than lifetime"));
        }
        Ok(Self { lifetime, renew_before })
    }

    /// How long before its real expiry a credential is replaced. If it was given too short a life for the margin in
    /// the spec, a third of that life, so that renewals never follow each other without pause.
    fn margin(&self, credential: &Credential) -> SignedDuration {
        let life = credential.expires_at.0.duration_since(credential.issued_at.0);
        if self.renew_before < life { self.renew_before } else { life / 3 }
    }

    pub fn renew_at(&self, credential: &Credential) -> Timestamp {
        before_expiry(credential, self.margin(credential))
    }

    /// From when to warn of whatever still depends on it: half way from its renewal to its end.
    pub fn warn_at(&self, credential: &Credential) -> Timestamp {
        before_expiry(credential, self.margin(credential) / 2)
    }
}

fn before_expiry(credential: &Credential, margin: SignedDuration) -> Timestamp {
    let earliest = credential.issued_at.0.saturating_add(SignedDuration::from_secs(1)).unwrap_or(Timestamp::MAX);
    whole_second(credential.expires_at.0.saturating_sub(margin).unwrap_or(earliest)).max(earliest)
}

/// A digest of everything that shapes a credential or its Secret, and of nothing else.
pub fn spec_hash(spec: &ApplicationCredentialSpec, schedule: Schedule, identity: &Value, ca: Option<&[u8]>) -> String {
    let target = &spec.target;
    let shape = json!([
        [json!(spec.auth_secret_ref.name), identity.clone(), json!(ca.map(sha256_hex))],
        [json!(BTreeSet::from_iter(&spec.roles)), json!(BTreeSet::from_iter(&spec.access_rules))],
        [json!(spec.unrestricted), json!(schedule.lifetime.as_secs())],
        [json!(target.name), json!(target.immutable), json!(target.env), json!(target.templates)],
        [&target.cloud, &target.ca_file],
    ]);
    sha256_hex(shape.to_string())[..16].to_owned()
}

/// Why a new credential is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    First,
    Due,
    /// It is another resource's, which may revoke it at any time.
    Inherited,
    SpecChanged,
    Requested,
    /// Its Secret was deleted or edited, and Keystone tells a secret only once.
    SecretChanged,
    /// It no longer logs in.
    Refused,
}

pub struct Facts<'a> {
    pub status: &'a ApplicationCredentialStatus,
    pub schedule: Schedule,
    pub spec_hash: &'a str,
    /// The value of the renewal annotation.
    pub request: Option<&'a String>,
    /// Whether the current credential's Secret is as we wrote it.
    pub intact: bool,
    /// Whether another resource is known to own it.
    pub inherited: bool,
}

pub fn renewal(facts: &Facts, now: Timestamp) -> Option<Renewal> {
    let Some(current) = &facts.status.current else { return Some(Renewal::First) };
    let handled = facts.status.last_handled_renew.as_deref().map(noted);
    let checks = [
        (Renewal::Due, facts.schedule.renew_at(current) <= now),
        (Renewal::Inherited, facts.inherited),
        (Renewal::SpecChanged, current.origin.spec_hash != facts.spec_hash),
        (Renewal::Requested, facts.request.is_some_and(|request| Some(noted(request)) != handled)),
        (Renewal::SecretChanged, !facts.intact),
    ];
    checks.into_iter().find_map(|(renewal, applies)| applies.then_some(renewal))
}

/// A value of the renewal annotation as the ledger has it, once for each credential: a long one by its digest.
pub fn noted(request: &str) -> String {
    if request.len() > LONGEST_REQUEST { format!("sha256:{}", sha256_hex(request)) } else { request.to_owned() }
}

/// A pod that never restarts may have every credential that its Secret ever held, so renewals would fill the status
/// until none could be stored. The oldest go, once they have expired and are in no Secret; later ones tell of the pod.
fn is_surplus(status: &ApplicationCredentialStatus, credential: &Credential, now: Timestamp) -> bool {
    status.previous.iter().rev().skip(MOST_KEPT_FOR_PODS).any(|old| old.id == credential.id)
        && credential.overwritten.is_some()
        && credential.expires_at.0 <= now
}

/// Only a renewal that cannot come in a loop, and must not be missed, may add to a backlog.
pub fn check_backlog(status: &ApplicationCredentialStatus, renewal: Renewal) -> Result<()> {
    if status.previous.len() < MOST_PREVIOUS || matches!(renewal, Renewal::Due | Renewal::Inherited) {
        return Ok(());
    }
    let message = format!("{MOST_PREVIOUS} earlier credentials are not yet revoked, so none is added for {renewal:?}");
    Err(Cause::TooManyCredentials.because(message))
}

/// Why a credential may be revoked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revocation {
    Unused,
    Expired,
    Deleted,
    /// It was never published.
    Abandoned,
    /// It had expired, and its user had no room for another.
    GaveWay,
}

/// The credentials that are to be revoked.
pub fn retiring(status: &ApplicationCredentialStatus, deleting: bool) -> impl Iterator<Item = &Credential> {
    status.previous.iter().chain(status.current.iter().filter(move |_| deleting))
}

/// An expired credential keeps its place in Keystone's `user_limit`, and is of no use to whatever still has it.
pub fn can_give_way(credential: &Credential, user_id: &str, now: Timestamp) -> bool {
    !credential.gave_way && credential.origin.user_id == user_id && credential.expires_at.0 <= now
}

/// What a resource's credentials are judged by.
pub struct Terms<'a> {
    pub owner: &'a Owner,
    pub status: &'a ApplicationCredentialStatus,
    pub policy: RevokePolicy,
    pub deleting: bool,
}

impl Terms<'_> {
    /// Whether a credential may go, as far as the cluster tells, or what it waits for. Keystone has the last word.
    pub fn judge(
        &self,
        credential: &Credential,
        usage: &Usage,
        now: Timestamp,
    ) -> std::result::Result<Revocation, String> {
        if self.owner.has_inherited(&credential.origin) {
            Err(self.owner.claim_required(&credential.origin))
        } else if is_surplus(self.status, credential, now) {
            Ok(Revocation::Expired)
        } else {
            revocation(credential, usage, self.policy, self.deleting, now)
        }
    }
}

/// Whether a superseded credential may go or, if not, what it waits for. Time alone is never enough.
fn revocation(
    credential: &Credential,
    usage: &Usage,
    policy: RevokePolicy,
    deleting: bool,
    now: Timestamp,
) -> std::result::Result<Revocation, String> {
    let expired = credential.expires_at.0 <= now;
    match usage.describe() {
        Some(_) if expired && usage.ends_at_expiry() => Ok(Revocation::Expired),
        Some(users) => Err(users),
        None if deleting => Ok(Revocation::Deleted),
        None if policy == RevokePolicy::WhenUnused => Ok(Revocation::Unused),
        None if expired => Ok(Revocation::Expired),
        None => Err("nothing here uses it, and revoke is AtExpiry".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    fn spec(more: &Value) -> ApplicationCredentialSpec {
        let mut spec = json!({"authSecretRef": {"name": "login"}, "target": {"name": "t"}, "lifetime": "300s"});
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        from_value(spec).unwrap()
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn credential(expires: i64) -> Credential {
        from_value(json!({
            "id": "1", "name": "n", "reason": "First", "secretName": "t", "authSecretRef": {"name": "login"},
            "authUrl": "", "userId": "u", "specHash": "h", "issuedAt": at(0), "expiresAt": at(expires),
        }))
        .unwrap()
    }

    #[test]
    fn renewal_is_scheduled_from_the_expiry_that_keystone_gave() {
        let schedule = Schedule::parse(&spec(&json!({"renewBefore": "120s"}))).unwrap();
        assert_eq!(schedule.renew_at(&credential(300)), at(180));
        assert_eq!(schedule.renew_at(&credential(200)), at(80));
        assert_eq!(schedule.renew_at(&credential(60)), at(40));
        assert_eq!(schedule.warn_at(&credential(300)), at(240));
    }

    #[test]
    fn a_schedule_that_cannot_work_is_refused() {
        for bad in [
            json!({"renewBefore": "5m"}),
            json!({"renewBefore": "0s"}),
            json!({"lifetime": "1s"}),
            json!({"lifetime": "999999d"}),
        ] {
            assert_eq!(Schedule::parse(&spec(&bad)).unwrap_err().cause(), Cause::InvalidSpec, "{bad}");
        }
    }

    #[test]
    fn only_what_shapes_the_credential_changes_its_hash() {
        let hash = |more: Value| {
            let spec = spec(&more);
            spec_hash(&spec, Schedule::parse(&spec).unwrap(), &Value::Null, None)
        };
        let plain = hash(json!({}));
        assert_eq!(
            plain,
            hash(json!({"lifetime": "5m", "renewBefore": "1m", "revoke": "WhenUnused", "suspend": true}))
        );
        assert_eq!(hash(json!({"roles": ["a", "b"]})), hash(json!({"roles": ["b", "a"]})));
        for change in
            [json!({"roles": ["a"]}), json!({"unrestricted": true}), json!({"target": {"name": "t", "env": true}})]
        {
            assert_ne!(plain, hash(change));
        }
    }

    #[test]
    fn each_cause_of_renewal_is_told_apart() {
        let (old, new) = ("old".to_owned(), "new".to_owned());
        let status = ApplicationCredentialStatus {
            current: Some(credential(300)),
            last_handled_renew: Some(old.clone()),
            ..Default::default()
        };
        let schedule = Schedule::parse(&spec(&json!({}))).unwrap();
        let calm =
            || Facts { status: &status, schedule, spec_hash: "h", request: Some(&old), intact: true, inherited: false };
        assert_eq!(renewal(&calm(), at(199)), None);
        assert_eq!(renewal(&Facts { request: None, ..calm() }, at(0)), None);
        assert_eq!(renewal(&calm(), at(200)), Some(Renewal::Due));
        assert_eq!(renewal(&Facts { spec_hash: "x", ..calm() }, at(0)), Some(Renewal::SpecChanged));
        assert_eq!(renewal(&Facts { request: Some(&new), ..calm() }, at(0)), Some(Renewal::Requested));
        assert_eq!(renewal(&Facts { inherited: true, ..calm() }, at(0)), Some(Renewal::Inherited));
        assert_eq!(renewal(&Facts { intact: false, ..calm() }, at(0)), Some(Renewal::SecretChanged));

        let backlog =
            ApplicationCredentialStatus { previous: vec![credential(1); MOST_PREVIOUS], ..Default::default() };
        assert!(check_backlog(&backlog, Renewal::SecretChanged).is_err());
        assert!(check_backlog(&backlog, Renewal::Due).is_ok());
    }

    #[test]
    fn only_what_has_expired_and_is_in_no_secret_leaves_an_overfull_ledger() {
        let overwritten = Some(from_value(json!({"time": at(1)})).unwrap());
        let oldest = Credential { id: "0".to_owned(), overwritten, ..credential(300) };
        let behind = |count| ApplicationCredentialStatus {
            previous: [vec![oldest.clone()], vec![credential(300); count]].concat(),
            ..Default::default()
        };
        assert!(is_surplus(&behind(MOST_KEPT_FOR_PODS), &oldest, at(300)));
        assert!(!is_surplus(&behind(MOST_KEPT_FOR_PODS), &oldest, at(299)));
        assert!(!is_surplus(&behind(MOST_KEPT_FOR_PODS - 1), &oldest, at(300)));
        assert!(!is_surplus(&behind(MOST_KEPT_FOR_PODS), &Credential { overwritten: None, ..oldest.clone() }, at(300)));
    }

    #[test]
    fn a_user_outweighs_every_policy_and_a_doubt_lasts_until_expiry() {
        use RevokePolicy::{AtExpiry, WhenUnused};
        let judge = |usage: &Usage, policy, now| revocation(&credential(300), usage, policy, false, at(now)).ok();
        let used = Usage { users: ["Pod/a".to_owned()].into(), ..Usage::default() };
        let doubted = Usage { doubts: ["cannot read pods".to_owned()].into(), ..Usage::default() };
        assert_eq!(judge(&Usage::default(), WhenUnused, 0), Some(Revocation::Unused));
        assert_eq!(judge(&Usage::default(), AtExpiry, 299), None);
        assert_eq!(judge(&Usage::default(), AtExpiry, 300), Some(Revocation::Expired));
        assert_eq!(judge(&used, WhenUnused, 999), None);
        let copied = Usage { users_of_copies: used.users.clone(), ..Usage::default() };
        for usage in [doubted, copied] {
            assert_eq!(judge(&usage, WhenUnused, 299), None);
            assert_eq!(judge(&usage, WhenUnused, 300), Some(Revocation::Expired));
        }
    }
}
