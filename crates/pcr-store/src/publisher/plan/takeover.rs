//! Decides whether the first takeover of a Trustee may go ahead. No I/O happens here.
//!
//! It replaces the rules by which nodes get their disk keys, so it waits while anyone would gain or lose access.

use std::collections::BTreeSet;

use handover_common::conditions::Because;
use kube::ResourceExt;

use super::{
    desired::Desired,
    differences::{
        self, Ours,
        on_takeover::{self, Lists},
    },
};
use crate::{
    api::{ACCEPT_DIFFERENCE, Finding, Reason, Trustee},
    boot::event::Digest,
    publisher::{plan, snapshot::Approved},
};

/// How many of one kind a message names.
const NAMED: usize = 25;
/// How many characters of a difference's digest the annotation has.
const DIGEST_LENGTH: usize = 16;

/// Why `trustee` must not yet replace the rules of a Trustee that holds `lists`, if so.
pub fn blocker(trustee: &Trustee, approved: &Approved, desired: &Desired, lists: &Lists) -> Option<Finding> {
    let doubt = approved.operator.theirs().err().or(desired.keep_pcrs.as_ref()).or(desired.keep_keys.as_ref());
    if let Some(why) = doubt {
        return Some(why.reason.because(format!("takeOver waits: {}", why.message)));
    }
    let unready = unready_images(approved);
    if !unready.is_empty() {
        return Some(Reason::ImagesNotReady.because(format!(
            "takeOver waits, as the nodes of these images would be denied: {}. Each must be Committed and have a \
             BootPlatform, or be deleted",
            named(&unready)
        )));
    }
    let differences = on_takeover::differences(&Ours::new(approved, desired), lists);
    // With the UID in it, no manifest can carry the digest before the resource exists.
    let digest = Digest::of(serde_json::json!([trustee.uid(), trustee.url(), differences]).to_string());
    let digest = format!("{:.DIGEST_LENGTH$}", digest.to_string());
    if differences.is_empty() || accepted(trustee).is_some_and(|it| it.eq_ignore_ascii_case(&digest)) {
        // What goes when the wait for a restore ends would hide a difference until then.
        let why = "takeOver waits until what an earlier resource approved is back, or this one is a minute old";
        return desired.awaits_restore.then(|| Reason::Restoring.because(why));
    }
    let told = differences.iter().map(|it| format!("{}: {} ({}).", it.effect, named(&it.who), it.remedy));
    let (name, namespace) = (trustee.name_any(), trustee.namespace().unwrap_or_default());
    let misplaced = if approved.operator.is_present() {
        String::new()
    } else {
        format!(
            " Someone else filled this Trustee, and namespace {namespace} has no TrustedExecutionCluster: if an \
             operator did, this resource belongs in its namespace."
        )
    };
    let outdated = if accepted(trustee).is_some() { " The annotation is for another difference." } else { "" };
    Some(Reason::AccessWouldChange.because(format!(
        "takeOver waits, as it would change who gets a secret.{misplaced} {}{outdated} To accept exactly this: kubectl \
         --namespace {namespace} annotate --overwrite trustees.attestation.handover.dev {name} \
         {ACCEPT_DIFFERENCE}={digest}",
        Vec::from_iter(told).join(" ")
    )))
}

/// Whether this is one of the reasons of [`blocker`] that are its own.
pub fn is_wait(why: &Finding) -> bool {
    matches!(why.reason, Reason::AccessWouldChange | Reason::ImagesNotReady)
}

/// The same in few words, as every image and key repeats it.
pub fn in_brief(why: &Finding) -> Finding {
    if is_wait(why) {
        why.reason.because("takeOver waits, and the Trustee's Ready condition says why")
    } else {
        why.clone()
    }
}

/// Changes with all in the cluster that [`blocker`] depends on. `desired` is what the namespace alone approves.
pub fn fingerprint(trustee: &Trustee, approved: &Approved, desired: &Desired) -> Digest {
    let keeps = (&desired.keep_pcrs, &desired.keep_keys);
    Digest::of(format!(
        "{:?}",
        (accepted(trustee), &approved.operator, unready_images(approved), &desired.values, keeps)
    ))
}

fn accepted(trustee: &Trustee) -> Option<&str> {
    trustee.annotations().get(ACCEPT_DIFFERENCE).map(|it| it.trim())
}

fn unready_images(approved: &Approved) -> BTreeSet<String> {
    let live = approved.images.iter().filter(|image| image.metadata.deletion_timestamp.is_none());
    live.filter_map(|image| {
        let lack = match plan::publishable(approved, image).next() {
            _ if !plan::has_platform(approved, image) => "no BootPlatform",
            Some(_) if image.is_committed() => return None,
            _ => "not computed",
        };
        Some(format!("{} ({lack})", image.name_any()))
    })
    .collect()
}

fn named(who: &BTreeSet<String>) -> String {
    differences::named(who.iter(), NAMED)
}
