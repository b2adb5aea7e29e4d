//! Decides which keys and which image a managed Trustee runs with.
//!
//! Nodes depend on its keys, so those that are usable are kept, and none is made while a restore may still bring them.
//! [`super::rollout`] has the rule for a new image.

use handover_common::conditions::Because;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{
    keys::{self, Keys},
    rollout::{FAILED, ImageChoice, LAST_GOOD},
    snapshot::Snapshot,
    tls,
};
use crate::{
    api::{Finding, Managed, Reason, Transport},
    boot::event::Digest,
};

/// What its objects are to be.
pub struct Plan<'a> {
    pub(super) images: ImageChoice<'a>,
    /// Why the image that is asked for is not deployed, if so.
    pub(super) unusable: Option<Finding>,
    /// The data of its Secret.
    pub(super) keys: Keys,
    /// A digest of the public parts of all that its pod reads from Secrets.
    pub(super) credentials: Digest,
    /// Whether it has served before, and gets a CA that no node knows.
    pub(super) has_new_authority: bool,
    pub(super) creates_claim: bool,
}

pub(super) fn plan<'a>(snapshot: &'a Snapshot, image: &'a str, now: Timestamp) -> Result<Plan<'a>, Finding> {
    let Snapshot { trustee, spec, secret, main, trial, claim, .. } = snapshot;
    let name = trustee.managed_name();
    let has_served = secret.is_some() || (claim.is_some() && spec.claim_ref.is_none());
    if has_served && secret.is_none() && trustee.is_new(now) {
        return Err(Reason::Restoring.because(format!(
            "its volume exists and Secret {name} does not. A restore may still bring that, so new keys are made only \
             once this resource is a minute old"
        )));
    }

    let noted = |key: &str| Some(secret.as_ref()?.annotations().get(key)?.as_str());
    let last_good = noted(LAST_GOOD).or_else(|| trustee.status.as_ref()?.image.as_deref());
    // Without a usable new image, the last good one still gets its certificate and its configuration.
    let desired = usable(image, spec);
    let image = desired.clone().or_else(|why| last_good.ok_or(why))?;
    let images = ImageChoice::new(image, last_good, noted(FAILED), [main.as_ref(), trial.as_ref()], now);

    let stored = secret.as_ref().and_then(|secret| secret.data.clone()).unwrap_or_default();
    let had_authority = stored.contains_key(tls::CA);
    let (keys, credentials) = credentials(snapshot, stored, now)?;
    Ok(Plan {
        images,
        unusable: desired.err(),
        has_new_authority: has_served && !had_authority && keys.contains_key(tls::CA),
        creates_claim: claim.is_none() && spec.claim_ref.is_none(),
        keys,
        credentials,
    })
}

/// The image to deploy, unless its tag says that it is too old and `adminSchema` is not set.
pub fn usable<'a>(image: &'a str, spec: &Managed) -> Result<&'a str, Finding> {
    let minor = version(image).rsplit_once("v0.").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < 20) && spec.admin_schema.is_none() {
        return Err(Reason::UnusableImage.because(format!("{image} is older than Trustee v0.20.0")));
    }
    Ok(image)
}

/// The tag of an image, or else its digest.
pub fn version(image: &str) -> &str {
    let (named, digest) = image.split_once('@').unwrap_or((image, "latest"));
    named.rsplit('/').next().and_then(|last| last.split_once(':')).map_or(digest, |(_, tag)| tag)
}

fn credentials(snapshot: &Snapshot, stored: Keys, now: Timestamp) -> Result<(Keys, Digest), Finding> {
    let Snapshot { trustee, spec, tls_secret, .. } = snapshot;
    let mut keys = keys::complete(stored)?;
    let certificate = match Transport::of(spec) {
        Transport::Own => {
            keys = tls::complete(keys, &tls::server_names(trustee, spec), now)?;
            keys.get(tls::CERTIFICATE).cloned()
        }
        Transport::Given(name) => {
            let missing = || Reason::InvalidSecret.because(format!("Secret {name} of tlsSecretRef was not found"));
            let mut given = tls_secret.clone()?.ok_or_else(missing)?.data.unwrap_or_default();
            if tls::is_mismatched(&given) {
                let message =
                    format!("tls.key in Secret {name} is not the key of its tls.crt, so the pod is left as it is");
                return Err(Reason::InvalidSecret.because(message));
            }
            given.remove(tls::CERTIFICATE)
        }
        Transport::Plain => None,
    };
    let public = json!([keys.get(keys::ADMIN_PUBLIC), keys.get(keys::TOKEN_CHAIN), certificate]);
    Ok((keys, Digest::of(public.to_string())))
}
