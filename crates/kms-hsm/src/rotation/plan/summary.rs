//! The phase, and what `EtcdDataEncryptionUpToDate` says.

use handover_common::conditions::Because;

use crate::{
    api::{EncryptionStatus, Phase, Progress},
    key::Key,
    rotation::reason::{Finding, Reason, list},
};

/// `all_can_read` is whether every apiserver was seen to have the provider, and every plugin to work.
pub(super) fn phase(status: &EncryptionStatus, target: Option<&Key>, all_can_read: bool) -> Phase {
    let ever_written = status.rotation.is_some() || !status.history.is_empty();
    match &status.proof {
        _ if target.is_some() => Phase::ReadOnlyDeploy,
        None if ever_written || all_can_read => Phase::WritePromote,
        None => Phase::ReadOnlyDeploy,
        Some(_) if status.keyring.as_ref().is_some_and(|keyring| keyring.interim) => Phase::Migrating,
        Some(proof) if proof.verified_at.is_some() && status.undeclared_resources.is_empty() => Phase::Completed,
        Some(_) => Phase::Migrating,
    }
}

/// What to say when no step of the rotation is left undone.
pub(super) fn verified(status: &EncryptionStatus, target: Option<&Key>) -> Finding {
    if let Some(target) = target {
        return Reason::WaitingForNodes.because(format!("{target} is next"));
    }
    let key = list(status.keyring.iter().map(|keyring| &keyring.write));
    let resources = list(status.proof.iter().flat_map(|proof| &proof.resources));
    let encoding = status.keyring.as_ref().and_then(|keyring| keyring.encoding);
    let encoding = encoding.map(|encoding| format!(", in the {encoding} encoding")).unwrap_or_default();
    Reason::Verified.because(format!("all {resources} are under {key}{encoding}"))
}

/// Why a pass that has ended with refusals verifies nothing.
pub(super) fn refused(progress: &Progress) -> Finding {
    if let Some(why) = &progress.error {
        return Reason::ListFailed.because(why);
    }
    let named = progress.refusals.iter().map(|refusal| {
        let namespace = refusal.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{} {namespace}{}", refusal.resource, refusal.name)
    });
    let why = progress.refusals.first().map(|refusal| refusal.message.as_str()).unwrap_or_default();
    Reason::ObjectsRefused.because(format!("cannot rewrite {}: {why}", list(named)))
}
