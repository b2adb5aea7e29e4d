//! When a new credential is needed.

use std::collections::BTreeSet;

use handover_common::{
    conditions::{Because, Finding},
    hash::sha256_hex,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    planner::{Flow, TaskPlanner},
    step::Renewal,
};
use crate::{
    api::{ApplicationCredentialSpec, ApplicationCredentialStatus, IssuerReason, RENEW_ANNOTATION, Schedule, Stamp},
    issuer::{error::Result, login::Login, snapshot::Read, target},
};

/// Bounds what a loop, such as a fight over the target, can pile up in Keystone and in status.
const MOST_PREVIOUS: usize = 100;

const LONGEST_REQUEST: usize = 256;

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

/// Why the current credential must be replaced, if it must.
pub fn due(p: &TaskPlanner, login: &Login, schedule: Schedule, spec_hash: &str) -> Flow<Option<Renewal>> {
    let Some(current) = &p.status.current else { return Ok(Some(Renewal::First)) };
    let intact = p.secret(&current.origin.secret_name)?.filter(|secret| {
        // A Secret with a stable name goes on serving while it is held. An immutable one has to be replaced.
        let is_leaving = secret.metadata.deletion_timestamp.is_some() && secret.immutable == Some(true);
        !is_leaving && Stamp::of(secret).is_some_and(|stamp| stamp.id == current.id && stamp.is_intact(secret))
    });
    let handled = p.status.last_handled_renew.as_deref().map(abridged);
    let checks = [
        (Renewal::Due, schedule.renew_at(current) <= p.now),
        (Renewal::Inherited, p.owner.has_other_owner(&current.origin)),
        (Renewal::SpecChanged, current.origin.spec_hash != spec_hash),
        (Renewal::Requested, request(p).is_some_and(|request| Some(request) != handled)),
        (Renewal::SecretChanged, intact.is_none()),
    ];
    let renewal = checks.into_iter().find_map(|(renewal, applies)| applies.then_some(renewal));
    match intact.and_then(target::credential_secret) {
        Some(secret) if renewal.is_none() && p.snapshot.is_test_due => {
            let test = || Read::Test(login.endpoint.clone(), current.id.clone(), secret);
            Ok((!*p.need(p.progress.tests.get(&current.id), test)?).then_some(Renewal::Refused))
        }
        _ => Ok(renewal),
    }
}

/// The value of the renewal annotation, as the ledger has it.
pub fn request(p: &TaskPlanner) -> Option<String> {
    p.snapshot.resource.annotations().get(RENEW_ANNOTATION).map(|request| abridged(request))
}

/// The ledger has a request once for each credential, so a long one is kept as its digest.
fn abridged(request: &str) -> String {
    if request.len() > LONGEST_REQUEST { format!("sha256:{}", sha256_hex(request)) } else { request.to_owned() }
}

/// Only a renewal that cannot come in a loop, and must not be missed, may add to a backlog.
pub fn check_backlog(status: &ApplicationCredentialStatus, renewal: Renewal) -> Result<(), Finding<IssuerReason>> {
    if status.previous.len() < MOST_PREVIOUS || matches!(renewal, Renewal::Due | Renewal::Inherited) {
        return Ok(());
    }
    let message =
        format!("{MOST_PREVIOUS} earlier credentials are not yet revoked, so this renewal ({renewal:?}) has to wait");
    Err(IssuerReason::TooManyCredentials.because(message))
}
