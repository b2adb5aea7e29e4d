//! Writes a credential into its Secret, unless that would take something from the user or from another resource.

use std::sync::Arc;

use handover_common::conditions::Because;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use secrecy::SecretString;

use super::{
    ledger,
    planner::{Flow, TaskPlanner},
    step::Step,
};
use crate::{
    adopt::Composed,
    api::{Intent, IssuerReason, Stamp},
    issuer::{
        login::Login,
        snapshot::{Neighbour, Read},
    },
    keystone::Issued,
    render::{CLOUDS_KEY, SECURE_KEY},
};

/// Finds out, before Keystone is asked for anything, whether a credential could be published.
pub fn check_target(p: &TaskPlanner, login: &Arc<Login>) -> Flow {
    let existing = if p.spec.target.immutable { None } else { p.secret(&p.spec.target.name)? };
    // They are as long as a real ID and secret, since the size counts.
    compose(p, existing, login, &"1d".repeat(16), &"5e".repeat(32).into()).map(drop)
}

pub fn publish(p: &TaskPlanner, intent: &Intent, login: &Arc<Login>, issued: &Issued, secret: &SecretString) -> Flow {
    if let Some(written) = &p.progress.written {
        return ledger::record(p, written);
    }
    let existing = p.secret(&intent.secret_name)?;
    let composed = compose(p, existing, login, &issued.id, secret)?;
    p.step(match existing.cloned() {
        Some(existing) if !composed.originals.is_empty() && !p.progress.are_originals_kept => {
            Step::KeepOriginals(existing, composed)
        }
        existing => Step::Publish { existing, intent: intent.clone(), issued: issued.clone(), composed },
    })
}

fn compose(
    p: &TaskPlanner,
    existing: Option<&Secret>,
    login: &Arc<Login>,
    id: &str,
    secret: &SecretString,
) -> Flow<Arc<Composed>> {
    let read = || Read::Composed {
        existing: existing.cloned(),
        login: login.clone(),
        id: id.to_owned(),
        secret: secret.clone(),
    };
    let composed = p.need(p.progress.composed.clone(), read)?;
    // Another resource may log in with a credential that we keep there. It must never lose a login of its own.
    let takes_login = [CLOUDS_KEY, SECURE_KEY].iter().any(|key| composed.originals.contains_key(*key));
    if let Some(existing) = existing.filter(|existing| takes_login || Stamp::of(existing).is_none()) {
        ensure_nobody_needs(p, &existing.name_any())?;
    }
    Ok(composed)
}

/// By a list of the resources, since one that was created a moment ago holds nothing yet.
fn ensure_nobody_needs(p: &TaskPlanner, secret: &String) -> Flow {
    for Neighbour { name, logins, target } in p.need(p.progress.neighbours.as_ref(), || Read::Neighbours)? {
        let why = if logins.contains(secret) {
            "is the login of"
        } else if target.as_ref() == Some(secret) && **name != *p.snapshot.key.name {
            "belongs to"
        } else {
            continue;
        };
        return Err(IssuerReason::TargetConflict
            .because(format!("Secret {secret} {why} ApplicationCredential {name}"))
            .into());
    }
    Ok(())
}
