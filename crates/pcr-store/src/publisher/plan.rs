//! Decides which values go to Trustee, when one is withdrawn, and when a finalizer leaves.
//!
//! **What goes to Trustee** ([`desired`]): the PCR values of each image that has a prediction and a BootPlatform, with
//! the mixed states of an upgrade between them; each valid key of ours and each key that upstream trusts; and the paths
//! that those keys name.
//! Where upstream's operator runs, only the names that it does not write go ([`our_share`]). Without `takeOver`, a name
//! that someone else has written is reported and not overwritten.
//!
//! **A value is withdrawn** only when a complete live list shows that its image or key is deleted or edited, that its
//! platform has gone, or that its image is refused and has no prediction. It stays while
//! - a list has failed, or a stored prediction is damaged;
//! - its object may have gone with a CRD, or a restore may still bring it;
//! - its image has lost its status, or has a successor that is yet to be computed;
//! - the values would not fit Trustee's limit without dropping something that nodes may be using.
//!
//! **A finalizer leaves** ([`finalizers`]) once a delivery has proven that Trustee no longer has the object's values.
//! It leaves without proof only where none can ever come: there is no Trustee, or a CRD or the namespace is going.
//! On one of upstream's nodes, it also waits while another object has the same key.
//!
//! The two are separate calls because the proof comes between them. [`delivery`] works out the reads and writes that
//! get the desired values into Trustee, and what they prove.

mod access;
pub mod contents;
pub mod copies;
pub mod delivered;
pub mod delivery;
mod desired;
pub mod differences;
mod enforcing;
pub(super) mod nodes;
mod pcrs;
pub(super) mod planner;
pub(super) mod prepare;
pub(super) mod retry;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod writes;

pub use self::desired::{Desired, Inherited, Left, too_large};

use std::{cell::LazyCell, collections::BTreeSet};

use handover_common::conditions::Because;
use jiff::Timestamp;
use kube::ResourceExt;

use self::{
    access::{AccessList, KeyCandidate, Priority},
    delivered::{Delivered, Enforcing},
    nodes::{NodeObject, NodeRemovals, NodeTrust},
    pcrs::ImageCandidate,
};
use super::snapshot::{Approved, Snapshot, crds::Crds};
use crate::{
    api::{
        ApprovedImage, AttestationKey, BootPlatform, CLAIM, DEFAULT_PLATFORM, FINALIZER, Finding, Reason,
        ResourcePattern, Trustee, WITHDRAWN,
    },
    boot::{combine::Tuple, prediction::Prediction},
    rsa_key::ak_public,
    trustee::values::{
        self, ACCESS, Access, IMAGES, Image, Images, KEYS, TUPLES, Values, is_about_keys, needed_bytes, to_json,
    },
    upstream::{UpstreamKey, is_copy},
};

/// All that [`Desired`] depends on.
struct Inputs<'a> {
    approved: &'a Approved,
    trustee: &'a Trustee,
    inherited: &'a Values,
    /// Whether the values are those of a resource that this one takes the place of.
    is_successor: bool,
    /// Whether, moreover, further objects may be on their way.
    is_restoring: bool,
}

/// Works out what `trustee` should have, given what it has already.
pub fn desired(approved: &Approved, trustee: &Trustee, inherited: &Inherited, now: Timestamp) -> Desired {
    let is_successor = inherited.is_recorded && !trustee.has_published();
    let is_restoring = is_successor && trustee.is_new(now);
    let inputs = Inputs { approved, trustee, inherited: &inherited.values, is_successor, is_restoring };
    let mut desired = Desired::default();
    add_pcrs(&mut desired, &inputs);
    add_keys(&mut desired, &inputs);
    desired
}

/// Leaves out the names that upstream's operator writes, unless we are alone in Trustee.
fn our_share(mut desired: Desired, is_alone: bool) -> Desired {
    desired.values.retain(|name, _| is_alone || !values::is_upstreams(name));
    desired
}

/// Adds the PCR values. If anything sets `keep_pcrs`, those in Trustee stay exactly as they are.
fn add_pcrs(desired: &mut Desired, inputs: &Inputs) {
    let limit = inputs.trustee.request_limit();
    desired.keep_pcrs.clone_from(&inputs.approved.images_unknown);
    let all = if desired.keep_pcrs.is_some() { Vec::new() } else { choose_images(desired, inputs) };
    if let Some(damaged) = all.iter().find(|each| !each.image.predictions.iter().all(Prediction::is_sound)) {
        let message = format!("the stored events of image {} do not replay, so the list is incomplete", damaged.name);
        desired.keep_pcrs = Some(Reason::DamagedStatus.because(message));
    }

    // A new image waits for room. It does not push out one that nodes may be running.
    let (admitted, left_out) = all.split_at(pcrs::fit(desired, &all, limit));
    desired.images = admitted.iter().map(|each| each.name.clone()).collect();
    desired.left_out_images = left_out.iter().map(|each| each.name.clone()).collect();
    if left_out.iter().any(|each| each.is_published) {
        desired.keep_pcrs = Some(too_large(limit));
    }

    let images = to_json(&Images::from_iter(admitted.iter().map(|each| (each.name.clone(), each.image.clone()))));
    let is_whole = desired.keep_pcrs.is_none() && needed_bytes(IMAGES, images.len()) <= limit;
    desired.values.insert(IMAGES, if is_whole { images } else { to_json(&()) });
    if desired.keep_pcrs.is_some() {
        let kept = inputs.inherited.iter().filter(|(name, _)| !is_about_keys(name));
        desired.values.extend(kept.map(|(name, value)| (*name, value.clone())));
        desired.combinations = values::parse::<Vec<Tuple>>(&desired.values, TUPLES).map_or(0, |tuples| tuples.len());
    }
}

/// The images to publish. Those that nodes may be running come first, and then the oldest.
fn choose_images(desired: &mut Desired, inputs: &Inputs) -> Vec<ImageCandidate> {
    let stored: Option<Images> = values::parse(inputs.inherited, IMAGES);
    let lost = inputs.approved.lost;
    // Whether Trustee has PCR values of which it does not say which images they are for.
    let has_unattributed_values = (inputs.is_successor || lost.images || lost.platforms)
        && stored.is_none()
        && inputs.inherited.get(TUPLES).is_some_and(|it| it != "[]");
    if has_unattributed_values && inputs.is_restoring {
        let message = "Trustee's PCR values stay as they are for a minute, as a restore may still bring their images";
        desired.keep_pcrs = Some(Reason::Restoring.because(message));
    }
    let mut stored = stored.unwrap_or_default();
    let mut images: Vec<&ApprovedImage> = inputs.approved.images.iter().collect();
    images.sort_by_cached_key(|image| (image.creation_timestamp(), image.name_any()));

    let mut all = Vec::new();
    for image in images {
        let name = image.name_any();
        let earlier = stored.remove(&name).filter(|earlier| earlier.image == image.spec.image);
        let has_platform = has_platform(inputs.approved, image);
        if !(has_platform || inputs.is_restoring || lost.platforms) {
            continue;
        }
        let is_published = earlier.is_some() || image.was_published();
        if image.metadata.deletion_timestamp.is_some() {
            // A deleted image is withdrawn, unless nodes may be running it and it is approved anew under another name.
            let Some(successor) = successor(image, inputs.approved).filter(|_| is_published) else { continue };
            desired.successors.insert(name.clone(), successor.name_any());
        }
        let predictions: Vec<Prediction> = publishable(inputs.approved, image).cloned().collect();
        if !predictions.is_empty() {
            let image = Image { image: image.spec.image.clone(), predictions };
            all.push(ImageCandidate { name, image, is_published });
        } else if image.is_stalled() && (has_platform || !lost.platforms) {
            // It was refused, so what Trustee has for it is withdrawn.
        } else if let Some(image) = earlier {
            // It has lost its status, so what Trustee has for it stays until it is computed again.
            desired.awaits_restore |= !has_platform && inputs.is_restoring;
            desired.left.without_platform.extend((!has_platform && lost.platforms).then(|| name.clone()));
            all.push(ImageCandidate { name, image, is_published: true });
        } else if has_unattributed_values {
            desired.keep_pcrs = Some(Reason::Restoring.because(format!(
                "Trustee's PCR values stay as they are until image {name} is computed or deleted, as some may be its"
            )));
        }
    }
    if lost.images {
        // An image that is back under another name counts by itself, and its deletion must withdraw it.
        let is_decided = |it: &&ApprovedImage| {
            it.metadata.deletion_timestamp.is_some() || publishable(inputs.approved, it).next().is_some()
        };
        let back = BTreeSet::from_iter(inputs.approved.images.iter().filter(is_decided).map(|it| &it.spec.image));
        stored.retain(|_, earlier| !back.contains(&earlier.image));
        desired.left.images = stored.keys().cloned().collect();
        if has_unattributed_values {
            desired.keep_pcrs = Some(Reason::CrdReinstalled.because(format!(
                "Trustee's PCR values stay as they are, as some may be of images that went with a deleted CRD. Once \
                 all that should stay are back, set {CLAIM} on the Trustee resource"
            )));
        }
    }
    if inputs.is_restoring || lost.images {
        desired.awaits_restore |= inputs.is_restoring && !stored.is_empty();
        all.extend(stored.into_iter().map(|(name, image)| ImageCandidate { name, image, is_published: true }));
    }
    all.sort_by_key(|each| !each.is_published);
    all
}

/// Whether an image may be published. Without a platform, nothing says whether Secure Boot is checked.
pub fn has_platform(approved: &Approved, image: &ApprovedImage) -> bool {
    approved.platforms.contains(DEFAULT_PLATFORM) || !image.spec.platform_refs.is_empty()
}

/// The predictions of an image that may be published. One that only assumes a machine never is. Imported values were
/// computed for no platform, so they need one to exist.
pub fn publishable<'a>(
    approved: &Approved,
    image: &'a ApprovedImage,
) -> impl Iterator<Item = &'a Prediction> + use<'a> {
    let exists = match image.spec.platform_refs.as_slice() {
        [] => approved.platforms.contains(DEFAULT_PLATFORM),
        named => named.iter().any(|platform| approved.platforms.contains(&platform.name)),
    };
    let has_platform = has_platform(approved, image);
    image.predictions().filter(move |it| if it.imported { exists } else { has_platform && it.platform.is_some() })
}

/// Another approval of the same image that is yet to be computed, as after a rename or a move to another registry.
fn successor<'a>(deleted: &ApprovedImage, approved: &'a Approved) -> Option<&'a ApprovedImage> {
    approved.images.iter().find(|other| {
        other.digest() == deleted.digest()
            && other.metadata.deletion_timestamp.is_none()
            && has_platform(approved, other)
            && publishable(approved, other).next().is_none()
            && !other.is_stalled()
    })
}

/// Adds the keys and the reserved paths. If anything sets `keep_keys`, keys are added and none is withdrawn.
fn add_keys(desired: &mut Desired, inputs: &Inputs) {
    let Inputs { approved, trustee, .. } = inputs;
    let (limit, upstream) = (trustee.request_limit(), approved.followed_keys(trustee));
    let has_lost = approved.lost.keys || approved.lost.upstream;
    let mut earlier: Access = values::parse(inputs.inherited, ACCESS).unwrap_or_default();
    let missing = approved.keys_unknown.as_ref().or(approved.keys_incomplete.as_ref());
    desired.keep_keys = missing.or(approved.upstream_keys.as_ref().err()).cloned();

    // A path stays reserved when its key has gone, until `sharedResources` ends that.
    earlier.reserved = &earlier.reserved - &earlier.awaited;
    earlier.reserved.extend(trustee.status.iter().flat_map(|status| status.reserved_resources.iter().cloned()));
    let mut reserved = earlier.reserved.clone();
    // A pattern frees only the reservation that is the same text, or a wide one would free the paths of nodes that have
    // gone. Nothing is freed while a key that we cannot see may still name it.
    if missing.is_none() && !has_lost {
        trustee.spec.shared_resources.iter().for_each(|shared| _ = reserved.remove(shared));
    }
    let mut list = AccessList::new(Access {
        reserved,
        reserved_in_verdict: !trustee.takes_our_resource_policy(),
        require_trusted_key: trustee.spec.require_trusted_key,
        ..Access::default()
    });

    let mut keys = Vec::from_iter(approved.keys.iter().map(|key| (key, key.published_ak())));
    keys.retain(|(key, _)| key.metadata.deletion_timestamp.is_none() || !approved.has_lost_original(key));
    keys.sort_by_cached_key(|(key, in_use)| (in_use.is_none(), key.creation_timestamp(), key.name_any()));
    let may_lack_copies = approved.keys_unknown.is_some() || approved.lost.keys || inputs.is_restoring;
    let mut candidates = access::upstream_candidates(upstream, &approved.keys, &earlier, may_lack_copies);
    candidates.extend(keys.iter().enumerate().map(|(position, (key, in_use))| {
        let is_trusted = key.metadata.deletion_timestamp.is_none() && !copies::is_superseded(key, approved);
        let priority =
            if in_use.is_some() { Priority::Published } else { Priority::NewOfOurs(position, key.name_any()) };
        KeyCandidate { ak: key.ak().filter(|_| is_trusted), named: key.resources(), priority }
    }));
    candidates.sort_by(|a, b| a.priority.cmp(&b.priority));
    for KeyCandidate { ak, named, priority } in candidates {
        match (list.add(ak, named, limit), priority) {
            (true, _) => {}
            (false, Priority::Published) => desired.keep_keys = Some(too_large(limit)),
            (false, Priority::NewOfOurs(_, name)) => _ = desired.left_out_keys.insert(name),
            (false, Priority::NewUpstream) => desired.lacks_room = true,
        }
    }
    // A disk key exists before its node has registered a key. A node on Azure never does, and needs its path shared.
    if !trustee.spec.ignore_upstream_keys && trustee.spec.require_trusted_key {
        let mut awaited =
            BTreeSet::from_iter(approved.machine_ids.iter().filter_map(|id| ResourcePattern::of_machine(id)));
        if approved.upstream_keys.is_err() || approved.lost.upstream {
            awaited.append(&mut earlier.awaited);
        }
        for path in awaited.into_iter().filter(|path| !trustee.spec.shared_resources.contains(path)) {
            desired.lacks_room |= !list.await_key(path, limit);
        }
    }
    desired.reserved_bytes = list.reserved_length;
    desired.needed_bytes = desired.needed_bytes.max(needed_bytes(ACCESS, list.length));

    let mut access = list.access;
    keep_absent_keys(desired, &mut access, earlier, inputs);
    desired.keys = access.keys.len();
    desired.values.insert(KEYS, to_json(&BTreeSet::from_iter(access.keys.keys())));
    desired.values.insert(ACCESS, to_json(&access));
    (desired.reserved, desired.awaited) = (access.reserved, access.awaited);
}

/// Adds to `access` the keys that Trustee has and the namespace lacks, unless they are known to be withdrawn.
fn keep_absent_keys(desired: &mut Desired, access: &mut Access, earlier: Access, inputs: &Inputs) {
    let Inputs { approved, trustee, .. } = inputs;
    let (upstream, has_lost) = (approved.followed_keys(trustee), approved.lost.keys || approved.lost.upstream);
    let mut absent = earlier.keys;
    let listed: Option<BTreeSet<String>> = values::parse(inputs.inherited, KEYS);
    for ak in listed.iter().flatten() {
        absent.entry(ak.clone()).or_default();
    }
    // A key that we do not see may be upstream's too, and would lose its paths.
    for (ak, patterns) in access.keys.iter_mut().filter(|_| approved.keys_unknown.is_some()) {
        patterns.extend(absent.get(ak).into_iter().flatten().cloned());
    }
    absent.retain(|ak, _| !access.keys.contains_key(ak) && listed.as_ref().is_none_or(|it| it.contains(ak)));
    if desired.keep_keys.is_some() {
        desired.awaits_restore |= inputs.is_restoring && !absent.is_empty();
        access.keys.extend(absent);
    } else if inputs.is_restoring || has_lost {
        // What the namespace has withdrawn is not waited for.
        // But a restore may still bring the original of a copy, or a key's Secret or Machine.
        let ours = approved.keys.iter().filter(|key| match key.metadata.deletion_timestamp {
            Some(_) => !approved.has_lost_original(key),
            None => !(inputs.is_restoring && is_copy(key)),
        });
        let ours = ours.flat_map(|key| [ak_public(&key.spec.public_key).ok(), key.published_ak()]);
        let theirs = upstream.iter().filter(|key| key.is_removed || !inputs.is_restoring);
        for ak in ours.flatten().chain(theirs.map(UpstreamKey::ak)) {
            absent.remove(&ak);
        }
        desired.awaits_restore |= inputs.is_restoring && !absent.is_empty();
        desired.left.keys = if has_lost { absent.len() } else { 0 };
        access.keys.extend(absent);
    }
}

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
pub(super) struct Plan<'a> {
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
pub(super) fn finalizers<'a>(snapshot: &'a Snapshot, delivered: Option<&'a Delivered>) -> Plan<'a> {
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
fn exemptions(snapshot: &Snapshot) -> [Option<Finding>; 2] {
    let crds = snapshot.crds.as_ref();
    let all = snapshot.removal.clone().or_else(|| start_blocker(crds?, &snapshot.active()?.trustee));
    [
        all.clone().or_else(|| crds?.images.absence::<ApprovedImage>()),
        all.or_else(|| crds?.keys.absence::<AttestationKey>()),
    ]
}

/// Why `trustee` cannot begin, if a CRD is missing. It would replace what Trustee has with policies and no image.
fn start_blocker(crds: &Crds, trustee: &Trustee) -> Option<Finding> {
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
fn ignores_nodes(snapshot: &Snapshot, trustee: &Trustee) -> bool {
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
