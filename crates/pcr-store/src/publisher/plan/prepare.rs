//! Decides what comes before a delivery: how far the lists can be taken for the user's will, and which finalizers and
//! annotations must be in place.

use handover_common::conditions::{self, Because};
use kube::ResourceExt;

use super::{
    copies,
    delivered::Delivered,
    finalizers::{exemptions, ignores_nodes, start_blocker},
    nodes::{self, NodeObject},
};
use crate::{
    api::{ApprovedImage, AttestationKey, ENFORCING, Finding, MACHINE, Reason, ResourcePattern, Trustee},
    publisher::snapshot::{
        Approved, Lost, Snapshot, Target,
        crds::{Crd, recorded},
    },
    trustee::record::Owner,
    upstream::{
        self, UpstreamKey,
        operator::{ADMIN_SECRET, Operator},
    },
};

/// Notes a key that did not get its finalizer. A new one is left out, so that it cannot stop the rest from being
/// published.
pub fn without_finalizer(snapshot: &mut Snapshot, key: AttestationKey, why: Finding) {
    let message = format!("no key is removed while key {} waits: {}", key.name_any(), why.message);
    snapshot.approved.keys_incomplete.get_or_insert(why.reason.because(message));
    if key.was_published() {
        snapshot.approved.keys.push(key);
    } else {
        snapshot.keys_without_finalizer.push((key, why));
    }
}

/// Notes in `approved` which lists may lack objects that went with a CRD. The claim annotation withdraws those.
pub fn qualify(Snapshot { approved, target, crds, .. }: &mut Snapshot) {
    let (Ok(Some(Target { trustee, owner })), Some(crds)) = (target, crds) else { return };
    let is_claiming = owner.as_ref().is_ok_and(Owner::is_claiming);
    let recorded = recorded(trustee);
    let is_lost = |name: &str, crd: &Crd| match crd {
        Crd::Installed(uid) => !is_claiming && recorded.get(name).is_some_and(|before| before != uid),
        Crd::Missing | Crd::Unknown(_) => true,
    };
    let [images, keys, platforms] = crds.named().map(|(name, crd)| is_lost(name, crd));
    let upstream = crds.upstream.iter().any(|(name, crd)| is_lost(name, crd));
    approved.lost = Lost { images, keys, platforms, upstream };
    if crds.missing_upstream().is_some() {
        // Those that are still listed are being deleted, and would count as withdrawn.
        (approved.upstream_keys, approved.sees_upstream) = (Ok(Vec::new()), false);
    }
    let unknown = start_blocker(crds, trustee).or(crds.images.absence::<ApprovedImage>());
    approved.images_unknown =
        unknown.or(approved.images_unknown.take()).or(crds.images.doubt()).or(crds.platforms.doubt());
    approved.keys_unknown = crds.keys.absence::<AttestationKey>().or(approved.keys_unknown.take());
    let doubt = crds.keys.doubt().or_else(|| crds.upstream.iter().find_map(|(_, crd)| crd.doubt()));
    approved.keys_incomplete = approved.keys_incomplete.take().or(doubt);
}

/// An annotation that ties an imported copy to its original.
pub enum CopyEdit {
    /// Marks the original of a deleted copy, so that it stays withdrawn.
    MarkWithdrawn(Box<UpstreamKey>),
    /// Gives the copy at this position among the keys the id of its Machine.
    SetMachine(usize, String),
}

pub fn copy_edits(snapshot: &Snapshot) -> Vec<CopyEdit> {
    let (Ok(originals), Ok(_)) = (&snapshot.approved.upstream_keys, &snapshot.nodes) else { return Vec::new() };
    let is_users_will = exemptions(snapshot)[1].is_none()
        && snapshot.active().is_some_and(|target| target.owner.is_ok())
        && snapshot.crds.as_ref().is_some_and(|crds| matches!(crds.keys, Crd::Installed(_)));
    let edit = |(position, copy): (usize, &AttestationKey)| {
        let (original, is_attached) = (copies::original(copy, originals)?, upstream::original_of(copy).is_some());
        if copy.metadata.deletion_timestamp.is_some() {
            // Also while upstream does not send the key, as it makes a Secret again that is missing.
            let may_return = !original.is_removed && copy.ak() == Some(original.ak());
            return (is_users_will && is_attached && may_return)
                .then(|| CopyEdit::MarkWithdrawn(original.clone().into()));
        }
        let id = original.machine_id.clone().filter(|id| ResourcePattern::of_machine(id).is_some())?;
        (is_attached || !copy.annotations().contains_key(MACHINE)).then_some(CopyEdit::SetMachine(position, id))
    };
    snapshot.approved.keys.iter().enumerate().filter_map(edit).collect()
}

/// The trusted nodes that need our finalizer, if Trustee enforces our policy or did. This is asked before a delivery,
/// so that a new key has the finalizer before it is trusted, and again with what that has `delivered`.
pub fn nodes_to_protect<'a>(
    snapshot: &'a Snapshot,
    trustee: &Trustee,
    delivered: Option<&Delivered>,
) -> Vec<NodeObject<'a>> {
    let Some(nodes) = snapshot.nodes.as_ref().ok().filter(|_| !ignores_nodes(snapshot, trustee)) else {
        return Vec::new();
    };
    let has_enforced = trustee.status.as_ref().is_some_and(|it| conditions::is_true(&it.conditions, ENFORCING))
        || (trustee.is_ours_alone() && nodes::protected(nodes).next().is_some());
    let is_due = delivered.map_or(has_enforced, |it| !has_enforced && it.enforcing.doubt().is_none());
    if is_due { nodes::unprotected(nodes, &snapshot.approved) } else { Vec::new() }
}

/// Whether to connect to Trustee.
#[derive(Debug, PartialEq)]
pub enum Contact {
    Connect,
    /// Connect, and report this if that fails.
    Try(Finding),
    Blocked(Finding),
}

/// `deployment` is what keeps a managed Trustee from being as it is asked for.
pub fn contact(
    trustee: &Trustee,
    operator: &Operator,
    deployment: Option<&Finding>,
    lacks_secret: bool,
    external_only: bool,
) -> Contact {
    let names_operators_secret =
        trustee.spec.external.as_ref().is_some_and(|it| it.admin_key_secret_ref.name == ADMIN_SECRET);
    match deployment {
        // One that an earlier revision deployed goes on serving nodes, so withdrawals must still reach it.
        Some(why) if external_only => Contact::Try(why.clone()),
        Some(why) if why.reason == Reason::NotOurs => Contact::Blocked(why.clone()),
        // Without an image its Secret was never made, which is not the Secret's fault.
        Some(why) if why.reason == Reason::UnusableImage && lacks_secret => Contact::Blocked(why.clone()),
        _ if lacks_secret && operator.is_present() && names_operators_secret => {
            Contact::Blocked(Reason::NoAdminApi.because(format!(
                "the operator has made no Secret {ADMIN_SECRET}. Unless it is still installing, it is 0.2.2 or older, \
                 whose Trustee has no admin API and cannot be taken over. Leave that Trustee as it is: it serves the \
                 disk keys"
            )))
        }
        _ => Contact::Connect,
    }
}

/// Why there is no first delivery yet, if so. What someone else has left in Trustee is not replaced while a list
/// of the namespace has failed.
pub fn first_delivery_blocker<'a>(approved: &'a Approved, trustee: &Trustee) -> Option<&'a Finding> {
    // Without the keys' CRD there is no key that we do not see, and those that Trustee has stay.
    let unseen_keys = approved.keys_unknown.as_ref().filter(|why| why.reason != Reason::CrdMissing);
    approved.images_unknown.as_ref().or(unseen_keys).filter(|_| !trustee.has_published())
}
