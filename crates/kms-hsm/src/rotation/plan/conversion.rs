//! Which encoding the data should be in, and when it must be rewritten to get there.
//!
//! An apiserver rewrites an object only if its key id is stale, and the existing plugins read only the plain id. So the
//! data goes to the interim id, and then back. Nothing else sets the keyring's encoding, so that is always proven.

use handover_common::conditions::Because;

use super::{keyrings::publish, members::Members};
use crate::{
    api::{Conversion, EncryptionStatus},
    encoding::Encoding,
    keyring::Keyring,
    rotation::reason::{Finding, Reason, list},
};

/// The encoding to enforce: the spec's, the flags', the one enforced so far, or the one that a plugin has found.
/// With none of those the plugins assume Azure's, which is no reason to rewrite anything.
pub(super) fn wanted(
    spec: Option<Encoding>,
    keyring: &Keyring,
    members: &Members,
) -> Result<Option<Encoding>, Finding> {
    let reports = || members.plugins().filter_map(|(name, plugin)| Some((name, plugin.encoding.as_ref()?)));
    let flagged = |encoding| reports().filter(move |(_, report)| report.flag == Some(encoding)).map(|(name, _)| name);
    let flags: Vec<Encoding> = Encoding::ALL.into_iter().filter(|it| flagged(*it).next().is_some()).collect();
    if spec.is_none() && flags.len() > 1 {
        return Err(Reason::EncodingsDisagree.because(format!(
            "--ciphertext-encoding is azure on {} and openshift on {}; make them agree, or set \
             spec.azure.ciphertextEncoding",
            list(flagged(Encoding::Azure)),
            list(flagged(Encoding::Openshift))
        )));
    }
    let found = reports().filter_map(|(_, report)| report.writes).find(|writes| *writes == Encoding::Openshift);
    let wanted = spec.or(flags.first().copied()).or(keyring.encoding).or(found);
    // An earlier release's plugin would ignore the keyring's encoding, and cannot read the interim id.
    let unable: Vec<_> = members.plugins().filter(|(_, it)| it.encoding.is_none()).map(|(name, _)| name).collect();
    match wanted {
        Some(encoding) if !unable.is_empty() => Err(Reason::PluginTooOld.because(format!(
            "the plugin on {} is too old to switch to the {encoding} encoding; upgrade it",
            list(unable)
        ))),
        _ => Ok(wanted),
    }
}

/// Notes whether data under the write key's plain id may have come to be in another encoding than the keyring's.
pub(super) fn record(conversion: &mut Conversion, keyring: &Keyring, members: &Members) {
    for (name, plugin) in members.plugins() {
        let report = plugin.encoding.as_ref();
        let writes_otherwise = report.is_none_or(|report| report.writes.is_some_and(|it| Some(it) != keyring.encoding));
        conversion.due |= writes_otherwise;
        let mismatch = report.and_then(|report| report.strays.iter().find(|mismatch| mismatch.key == keyring.write));
        if let Some(mismatch) = mismatch {
            conversion.due |= conversion.last_strays.insert(name.to_owned(), mismatch.at) != Some(mismatch.at);
        }
    }
    // The first pass has yet to be verified, and takes everything off the plain id.
    conversion.due &= keyring.encoding.is_some() && !keyring.interim;
}

/// The keyring that begins a conversion, if one is needed.
pub(super) fn begin(wanted: Option<Encoding>, conversion: &Conversion, keyring: &Keyring) -> Option<Keyring> {
    let is_needed = wanted != keyring.encoding || conversion.due;
    let epoch = keyring.epoch.saturating_add(1);
    is_needed.then(|| Keyring { epoch, encoding: wanted, interim: true, ..keyring.clone() })
}

/// Publishes the keyring of one of the two halves of a change of encoding.
pub(super) fn switch_to(status: &mut EncryptionStatus, keyring: &Keyring) -> Finding {
    publish(status, keyring);
    status.conversion.due = false;
    let (encoding, id) = (list(keyring.encoding), if keyring.interim { "an interim" } else { "the plain" });
    Reason::WaitingForNodes.because(format!("the nodes are switching to the {encoding} encoding under {id} key id"))
}
