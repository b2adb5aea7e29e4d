//! Decides when our finalizer leaves an image, a key or one of upstream's nodes.
//!
//! It leaves once a delivery has proven that Trustee no longer has the object's values. It leaves without proof only
//! where none can ever come: there is no Trustee, or a CRD or the namespace is going. On one of upstream's nodes, it
//! also waits while another object has the same key.

use std::{cell::LazyCell, collections::BTreeSet};

use handover_common::conditions::Because;
use kube::ResourceExt;

use super::{
    copies,
    delivered::{Delivered, Enforcing},
    nodes::{self, NodeObject, NodeRemovals, NodeTrust},
};
use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, FINALIZER, Finding, Reason, Trustee, WITHDRAWN},
    publisher::snapshot::{Approved, Snapshot, crds::Crds},
    rsa_key::ak_public,
};

/// What is known of Trustee, for the decisions about one kind.
pub enum Evidence<'a> {
    /// A CRD or the namespace is being removed, which withdraws nothing. No proof will come.
    Exempt(Finding),
    /// Something that the kind depends on cannot be listed.
    Unknown(&'a Finding),
    /// The namespace has no Trustee.
    NoTrustee,
    /// What a delivery has just shown.
    Delivered(&'a Trustee, &'a Delivered),
}

/// What becomes of our finalizer on an image or a key.
#[derive(Debug, PartialEq)]
pub enum Decision {
    /// The object is not being deleted.
    Keep,
    /// Its deletion waits.
    Wait(Finding),
    /// The deletion may end.
    Remove,
}

/// What becomes of all our finalizers in a namespace.
pub(crate) struct Plan<'a> {
    /// For each of the snapshot's images, in its order.
    pub images: Vec<Decision>,
    pub for_images: Evidence<'a>,
    /// For each of the snapshot's keys, in its order.
    pub keys: Vec<Decision>,
    pub for_keys: Evidence<'a>,
    /// `None` while it is not known whether there is a Trustee.
    pub nodes: Option<NodeRemovals<'a>>,
}

/// Decides about the finalizers. `delivered` is absent if the namespace has no Trustee that we write to.
pub(crate) fn plan<'a>(snapshot: &'a Snapshot, delivered: Option<&'a Delivered>) -> Plan<'a> {
    let (approved, [images_exempt, keys_exempt]) = (&snapshot.approved, exemptions(snapshot));
    let delivery = snapshot.active().map(|target| &target.trustee).zip(delivered);
    let evidence =
        |exempt, unlisted: Option<&'a Finding>| match (exempt, unlisted.or(snapshot.target.as_ref().err()), delivery) {
            (Some(why), ..) => Evidence::Exempt(why),
            (_, Some(why), _) => Evidence::Unknown(why),
            (.., Some((trustee, delivered))) => Evidence::Delivered(trustee, delivered),
            (.., None) => Evidence::NoTrustee,
        };
    let (for_images, for_keys) =
        (evidence(images_exempt, approved.images_unknown.as_ref()), evidence(keys_exempt, None));
    Plan {
        images: approved.images.iter().map(|image| image_finalizer(image, &for_images)).collect(),
        keys: approved.keys.iter().map(|key| key_finalizer(key, approved, &for_keys)).collect(),
        nodes: snapshot.target.is_ok().then(|| node_finalizers(snapshot, delivery)),
        for_images,
        for_keys,
    }
}

/// Why the images, and why the keys, lose their finalizer without proof when they are deleted, if they do.
pub(super) fn exemptions(snapshot: &Snapshot) -> [Option<Finding>; 2] {
    let crds = snapshot.crds.as_ref();
    let all = snapshot.removal.clone().or_else(|| start_blocker(crds?, &snapshot.active()?.trustee));
    [
        all.clone().or_else(|| crds?.images.absence::<ApprovedImage>()),
        all.or_else(|| crds?.keys.absence::<AttestationKey>()),
    ]
}

/// Why `trustee` cannot begin, if a CRD is missing. It would replace what Trustee has with policies and no image.
pub(super) fn start_blocker(crds: &Crds, trustee: &Trustee) -> Option<Finding> {
    let absence = crds.images.absence::<ApprovedImage>().or(crds.platforms.absence::<BootPlatform>());
    absence.filter(|_| !trustee.has_published())
}

fn image_finalizer(image: &ApprovedImage, evidence: &Evidence) -> Decision {
    let delivered = match evidence {
        _ if image.metadata.deletion_timestamp.is_none() => return Decision::Keep,
        Evidence::Exempt(_) | Evidence::NoTrustee => return Decision::Remove,
        Evidence::Unknown(why) => return Decision::Wait((*why).clone()),
        Evidence::Delivered(_, delivered) => delivered,
    };
    // An image that has no values in its status may have lost them in a restore.
    let (name, known) = (image.name_any(), delivered.known_images.as_ref());
    let may_be_in_trustee = image.predictions().next().is_some() || known.is_none_or(|known| known.contains(&name));
    if let Some(why) = delivered.doubt_on_pcrs().filter(|_| may_be_in_trustee) {
        Decision::Wait(unproven(why))
    } else if let Some(successor) = delivered.desired.successors.get(&name) {
        Decision::Wait(Reason::AwaitingSuccessor.because(format!(
            "its values stay until {successor}, which approves the same image, is computed, refused or deleted"
        )))
    } else if let Some(Finding { reason, message }) = &delivered.unrecorded {
        Decision::Wait(
            reason.because(format!("it is withdrawn, and stays so that no import brings it back: {message}")),
        )
    } else {
        Decision::Remove
    }
}

fn key_finalizer(key: &AttestationKey, approved: &Approved, evidence: &Evidence) -> Decision {
    let (trustee, delivered) = match evidence {
        _ if key.metadata.deletion_timestamp.is_none() => return Decision::Keep,
        Evidence::Exempt(_) | Evidence::NoTrustee => return Decision::Remove,
        Evidence::Unknown(why) => return Decision::Wait((*why).clone()),
        Evidence::Delivered(trustee, delivered) => (trustee, delivered),
    };
    let may_be_in_trustee = ak_public(&key.spec.public_key).is_ok() || key.was_published();
    if let Some(why) = delivered.doubt_on_keys().filter(|_| may_be_in_trustee) {
        Decision::Wait(unproven(why))
    } else if let Some(twin) = copies::followed_twin(key, approved, trustee) {
        Decision::Wait(Reason::StillTrusted.because(format!(
            "the deletion waits, as upstream's AttestationKey {} has the same key: delete its Machine, or give \
             that key the annotation {WITHDRAWN}. To keep the node, remove the finalizer {FINALIZER}",
            twin.name
        )))
    } else {
        Decision::Remove
    }
}

fn unproven(why: &Finding) -> Finding {
    why.reason.because(format!(
        "the deletion waits until Trustee no longer holds this: {}. If that Trustee is gone for good, delete its \
         Trustee resource, or remove the finalizer {FINALIZER}",
        why.message
    ))
}

/// Whether a part of pcr-store or of upstream is being removed, or upstream's keys are not followed.
pub(super) fn ignores_nodes(snapshot: &Snapshot, trustee: &Trustee) -> bool {
    trustee.spec.ignore_upstream_keys
        || exemptions(snapshot)[1].is_some()
        || snapshot.crds.as_ref().is_some_and(|crds| crds.missing_upstream().is_some())
}

/// Our finalizer on upstream's Machines and keys keeps a deletion from ending while Trustee still admits the node. It
/// does so only where we decide who is admitted. Under its own policy, upstream withdraws a key only once its objects
/// have gone, so our finalizer would keep the node admitted.
fn node_finalizers<'a>(snapshot: &'a Snapshot, delivery: Option<(&Trustee, &Delivered)>) -> NodeRemovals<'a> {
    let in_charge = delivery.filter(|(trustee, delivered)| {
        let is_other_policy = !trustee.is_ours_alone() && matches!(delivered.enforcing, Enforcing::False(_));
        !ignores_nodes(snapshot, trustee) && !is_other_policy
    });
    let (nodes, trustee, delivered) = match (&snapshot.nodes, in_charge) {
        (Ok(nodes), Some((trustee, delivered))) => (nodes, trustee, delivered),
        (Ok(nodes), None) => return NodeRemovals::Each(nodes::protected(nodes).map(|it| (it, None)).collect()),
        (Err(_), Some(_)) => return NodeRemovals::Each(Vec::new()),
        (Err(_), None) => return NodeRemovals::AllUnread,
    };
    let doubt = delivered.doubt_on_keys().or(delivered.enforcing.doubt());
    // Upstream's Trustee and its admin key go with the TrustedExecutionCluster. Only then can no proof ever come.
    let has_lost_trustee = trustee.spec.external.is_some()
        && doubt.is_some_and(|why| matches!(why.reason, Reason::InvalidSecret | Reason::NoAdminApi));
    let exempt = if has_lost_trustee { nodes::going_with_cluster(nodes) } else { BTreeSet::new() };
    let trust = LazyCell::new(|| NodeTrust::new(nodes, &snapshot.approved, &delivered.desired));
    let blocker = |object: NodeObject| match object.machine() {
        Some(machine) if exempt.contains(machine) => None,
        _ => doubt.cloned().or_else(|| trust.blocker(object)),
    };
    NodeRemovals::Each(nodes::protected(nodes).filter(|it| it.is_removed()).map(|it| (it, blocker(it))).collect())
}
