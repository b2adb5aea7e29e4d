//! Decides which values go to Trustee, and when one is withdrawn.
//!
//! **What goes to Trustee** ([`desired`]). "Upstream" is the trusted-execution-clusters operator.
//!
//! | Name | Has | Goes if upstream runs, or may ([`our_share`]) |
//! |---|---|---|
//! | `tpm_pcr_tuples` | The allowed combinations of PCRs 4, 7, 11, 12 and 14 ([`pcr_values`]) | yes |
//! | `handover_images` | The predictions that those were combined from, for a restore | yes |
//! | `handover_access` | Each trusted key with the paths that it names, and the reserved paths | yes |
//! | `tpm_pcr4`, `tpm_pcr7`, `tpm_pcr11`, `tpm_pcr14` | Each PCR's values alone | no |
//! | `trusted_aks` | The trusted keys alone | no |
//! | `tpm_svn` | Always `["1"]` | no |
//!
//! The PCR values are those of each image that has a prediction and a BootPlatform ([`choose_images`]), with the mixed
//! states of an upgrade between them. The keys are each valid one of ours, and each that upstream trusts
//! ([`add_keys`]). A new image or key that does not fit Trustee's limit on a request is left out.
//!
//! **A value is withdrawn** only when a complete live list shows that its image or key is deleted or edited, that its
//! platform has gone, or that its image is refused and has no prediction. It stays while
//! - a list has failed, or a stored prediction is damaged;
//! - its object may have gone with a CRD, or a restore may still bring it;
//! - its image has lost its status, or has a successor that is yet to be computed;
//! - the values would not fit Trustee's limit without dropping something that nodes may be using.
//!
//! **How they get there** is [`delivery`]'s part. It adds a `handover_copy_NAME` of each value, and the record
//! `handover_pcr_store`, which names their owner. In an external Trustee without `takeOver`, it leaves what others
//! wrote under a name that does not begin with `handover_`. It writes nothing while Trustee has another owner's record,
//! while a takeover waits and upstream does not run, or while a list fails before the first delivery. What it proves
//! then decides about the [`finalizers`].
//!
//! So there is no single `plan`, as writes come between its parts: [`prepare`], [`desired`], [`delivery`], [`finalizers`].

mod access;
pub mod contents;
pub mod copies;
pub mod delivered;
pub mod delivery;
mod desired;
pub mod differences;
mod enforcing;
pub mod finalizers;
pub(super) mod nodes;
pub(super) mod planner;
pub(super) mod prepare;
pub(super) mod retry;
mod size_limit;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod writes;

pub use self::desired::{Desired, Inherited, Left, too_large};

use std::collections::BTreeSet;

use handover_common::conditions::Because;
use jiff::Timestamp;
use kube::ResourceExt;

use self::{
    access::{AccessList, KeyCandidate, Priority},
    size_limit::ImageCandidate,
};
use super::snapshot::Approved;
use crate::{
    api::{ApprovedImage, CLAIM, DEFAULT_PLATFORM, Reason, ResourcePattern, Trustee},
    boot::{
        combine::{Tuple, combine},
        event::{Digest, PCRS},
        prediction::Prediction,
    },
    rsa_key::ak_public,
    trustee::values::{
        self, ACCESS, Access, IMAGES, Image, Images, KEYS, PCR_LISTS, TUPLES, Values, is_about_keys, needed_bytes,
        to_json,
    },
    upstream::{UpstreamKey, is_copy},
};

/// All that [`Desired`] depends on.
struct Inputs<'a> {
    approved: &'a Approved,
    trustee: &'a Trustee,
    inherited: &'a Values,
    /// Whether the inherited values are those of an earlier Trustee resource, which this one replaces.
    replaces_trustee: bool,
    /// Whether, moreover, further objects may be on their way.
    is_restoring: bool,
}

/// Works out every value for `trustee`, given what it has already. [`our_share`] then says which of them we write.
pub fn desired(approved: &Approved, trustee: &Trustee, inherited: &Inherited, now: Timestamp) -> Desired {
    let replaces_trustee = inherited.is_recorded && !trustee.has_published();
    let is_restoring = replaces_trustee && trustee.is_new(now);
    let inputs = Inputs { approved, trustee, inherited: &inherited.values, replaces_trustee, is_restoring };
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
    let fitted = size_limit::fit(&all, limit, pcr_values);
    (desired.values, desired.combinations, desired.needed_bytes) =
        (fitted.values, fitted.combinations, fitted.needed_bytes);
    let (admitted, left_out) = all.split_at(fitted.images);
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

/// The per-PCR values and the tuples for these images, and how many tuples there are.
fn pcr_values(images: &[ImageCandidate]) -> (Values, usize) {
    let predictions = images.iter().flat_map(|each| &each.image.predictions);
    let states = combine(predictions.filter(|prediction| prediction.is_sound()));
    let mut values = Values::from([("tpm_svn", to_json(&["1"]))]);
    for (pcr, name) in PCRS.into_iter().zip(PCR_LISTS) {
        values.insert(name, to_json(&states.keys().filter_map(|tuple| tuple.get(pcr)).collect::<BTreeSet<Digest>>()));
    }
    // A tuple has PCR 7 only if a BootPlatform states it. Upstream's policy never read the PCR 7 of what was imported,
    // so nobody knows whether the nodes match it.
    let bound = |(tuple, stated): (Tuple, bool)| Tuple { pcr07: tuple.pcr07.filter(|_| stated), ..tuple };
    let tuples: BTreeSet<Tuple> = states.into_iter().map(bound).collect();
    values.insert(TUPLES, to_json(&tuples));
    (values, tuples.len())
}

/// The images to publish. Those that nodes may be running come first, and then the oldest.
fn choose_images(desired: &mut Desired, inputs: &Inputs) -> Vec<ImageCandidate> {
    let stored: Option<Images> = values::parse(inputs.inherited, IMAGES);
    let lost = inputs.approved.lost;
    // Whether Trustee has PCR values of which it does not say which images they are for.
    let has_unattributed_values = (inputs.replaces_trustee || lost.images || lost.platforms)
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
                "Trustee's PCR values stay as they are until image {name} is computed or deleted, as some may belong \
                 to it"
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
