//! What the Secrets of a credential are called and contain. No I/O.

use handover_common::{
    conditions::{Because, Finding},
    hash::sha256_hex,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use secrecy::{ExposeSecret, SecretString};

use super::error::Result;
use crate::{
    adopt::{self, Composed, Earlier, Pair},
    api::{Intent, IssuerReason, STAGING_PREFIX, Stamp, Target, stamp},
    field_path::FieldPath,
    render::{self, Content, Data, ID_KEY, Options, SECRET_KEY},
};

/// keystone-operator collects the Secrets that have these.
const KEYSTONE_OPERATOR_LABELS: [&str; 2] = ["application-credentials", "application-credential-service"];

/// The Secret in which the secret of a pending credential waits.
pub fn staging_name(intent: &Intent) -> String {
    format!("{STAGING_PREFIX}{}", &sha256_hex(&intent.name)[..16])
}

/// The secret of the credential in a staging Secret or a target.
pub fn credential_secret(secret: &Secret) -> Option<SecretString> {
    Some(str::from_utf8(stamp::value(secret, SECRET_KEY)?).ok()?.into())
}

/// The apiserver's time for the last write of its credential.
pub fn written_at(secret: &Secret) -> Option<Timestamp> {
    let managers = secret.metadata.managed_fields.as_deref().unwrap_or_default();
    let of = |path| FieldPath::parse(path).ok()?.written_at(managers);
    if stamp::value(secret, ID_KEY).is_some() { of("data.AC_ID") } else { of("data") }
}

/// What the Secret will have with this credential. With `adopt`, the user's edits of our own keys are kept too.
pub fn compose(
    existing: Option<&Secret>,
    owner: &str,
    target: Target,
    content: &Content,
) -> Result<Composed, Finding<IssuerReason>> {
    let Target { adopt, env, templates, cloud, ca_file, .. } = target;
    let invalid = |why| IssuerReason::InvalidSpec.because(why);
    let rendered = render::render(&Options { env, templates, cloud, ca_file }, content).map_err(invalid)?;
    existing.iter().try_for_each(|secret| check_writable(secret, owner, adopt))?;
    let new = Pair(content.id, content.secret.expose_secret());
    let data = existing.iter().flat_map(|secret| secret.data.iter().flatten());
    let data: Data = data.map(|(key, bytes)| (key.clone(), bytes.0.clone())).collect();
    let stamp = existing.and_then(Stamp::of);
    let earlier = existing.map(|secret| match &stamp {
        Some(stamp) => Earlier {
            credential: Some(stamp.credential(secret)),
            keys: &stamp.keys,
            shared: stamp.shared.clone(),
            keeps_edits: adopt && stamp.digest != stamp::digest(secret, &stamp.keys),
        },
        // It may have been ours once, and been orphaned.
        None => Earlier {
            credential: Some(Pair(stamp::trimmed(secret, ID_KEY), stamp::trimmed(secret, SECRET_KEY))),
            ..Earlier::default()
        },
    });
    let composed = adopt::compose(&data, &earlier.unwrap_or_default(), rendered, new).map_err(|why| {
        IssuerReason::TargetConflict
            .because(format!("Secret {} {why}", existing.map(ResourceExt::name_any).unwrap_or_default()))
    })?;
    render::check_size(&composed.data).map(|()| composed).map_err(invalid)
}

/// Refuses an existing Secret that is not this resource's to write.
fn check_writable(secret: &Secret, owner: &str, adopt: bool) -> Result<(), Finding<IssuerReason>> {
    let why = match Stamp::of(secret) {
        Some(stamp) if stamp.owner != owner => format!("belongs to ApplicationCredential {}", stamp.owner),
        _ if secret.immutable == Some(true) => "exists and is immutable".to_owned(),
        _ if KEYSTONE_OPERATOR_LABELS.iter().any(|label| secret.labels().contains_key(*label)) => {
            "has keystone-operator's labels, so that operator could delete it".to_owned()
        }
        None if !adopt => "exists already; set target.adopt to take it over".to_owned(),
        _ => return Ok(()),
    };
    Err(IssuerReason::TargetConflict.because(format!("Secret {} {why}", secret.name_any())))
}
