//! The condition `Ready` of images and keys. Only a delivery's proof turns it on.

use handover_common::conditions::{Because, Conditions, READY};
use jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    api::{
        ApprovedImage, ApprovedImageStatus, AttestationKey, AttestationKeyStatus, Finding, IMPORTED, Outcome, Reason,
        Reported, Trustee, set_condition,
    },
    boot::event::UKI_ADDITIONS,
    publisher::{
        plan::{self, copies, delivered::Delivered, finalizers::Evidence, too_large},
        snapshot::Approved,
    },
    rsa_key::ak_public,
};

/// Why nothing is published.
pub fn no_trustee() -> Finding {
    Reason::NoTrustee.because("there is no Trustee in this namespace")
}

/// The status of an image that is not being deleted, or `None` while its prediction is awaited.
pub fn image(
    image: &ApprovedImage,
    approved: &Approved,
    evidence: &Evidence,
    now: Timestamp,
) -> Option<ApprovedImageStatus> {
    let delivery = match evidence {
        _ if !image.is_committed() => return None,
        Evidence::Exempt(why) | &Evidence::Unknown(why) => return Some(unready(image, why, now)),
        Evidence::NoTrustee => None,
        Evidence::Delivered(trustee, delivered) => Some((*trustee, *delivered)),
    };
    let published = match delivery {
        Some((_, delivered)) if delivered.desired.left.without_platform.contains(&image.name_any()) => {
            Err(Reason::PlatformRequired.because(
                "its BootPlatform went with a deleted CRD, so Trustee keeps the values that it has: create it again",
            ))
        }
        _ if !plan::has_platform(approved, image) => Err(Reason::PlatformRequired.because(
            "the values are not published, as nothing says which machines may boot this image: create a BootPlatform \
             named default with `pcr-store platform`, or name one in platformRefs",
        )),
        // The platform is new, and the image is about to be computed for it.
        _ if plan::publishable(approved, image).next().is_none() => return None,
        None => Err(no_trustee()),
        Some((trustee, delivered)) => match delivered.doubt_on_pcrs() {
            Some(why) => Err(why.clone()),
            None if delivered.desired.left_out_images.contains(&image.name_any()) => {
                Err(too_large(trustee.request_limit()))
            }
            None => Ok(Reason::Published.because(image_is_published(image))),
        },
    };
    let is_published = published.is_ok();
    let mut status = with_ready(image, &enforced(published, delivery), now);
    status.published |= is_published;
    Some(status)
}

fn image_is_published(image: &ApprovedImage) -> String {
    if image.predictions().any(|it| it.imported) {
        format!(
            "Trustee holds the values. The imported ones leave PCR 7 unchecked, until you remove the annotation {IMPORTED}"
        )
    } else if image.predictions().any(|it| it.pcr(11).is_some_and(|pcr| !pcr.events.is_empty())) {
        format!(
            "Trustee holds the values. A boot that adds to the UKI in PCR {UKI_ADDITIONS} is refused, unless the \
             BootPlatform has that in ukiAdditions"
        )
    } else {
        "Trustee holds the values".to_owned()
    }
}

/// The status of a key. `blocker` is why its deletion waits, if it is being deleted.
pub fn key(
    key: &AttestationKey,
    approved: &Approved,
    evidence: &Evidence,
    blocker: Option<Finding>,
    now: Timestamp,
) -> AttestationKeyStatus {
    let delivery = match evidence {
        Evidence::Exempt(why) | &Evidence::Unknown(why) => return unready(key, why, now),
        Evidence::NoTrustee => None,
        Evidence::Delivered(trustee, delivered) => Some((*trustee, *delivered)),
    };
    let (claim, in_use) = (ak_public(&key.spec.public_key), key.published_ak());
    let is_superseded = copies::is_superseded(key, approved);
    let published = match (blocker, &claim, delivery) {
        (Some(why), ..) => Err(why),
        (_, Err(why), _) => {
            let earlier = if in_use.is_some() { "; the earlier key stays trusted" } else { "" };
            Err(Reason::InvalidKey.because(format!("{why}{earlier}")))
        }
        _ if is_superseded => Err(Reason::Superseded
            .because("the key that this was imported from, its Secret or its Machine has changed or was removed")),
        (.., None) => Err(no_trustee()),
        (_, Ok(claim), Some((trustee, delivered))) => {
            // A key that was added is proven by its presence, even while nothing may be removed.
            let is_added = |doubt: &Finding| {
                delivered.keys.is_ok()
                    && doubt.reason != Reason::TooLarge
                    && in_use.as_ref().is_none_or(|it| it == claim)
            };
            match delivered.doubt_on_keys() {
                Some(why) if !is_added(why) => Err(why.clone()),
                _ if delivered.desired.left_out_keys.contains(&key.name_any()) => {
                    Err(too_large(trustee.request_limit()))
                }
                _ => Ok(Reason::Published.because(key_is_published(key, trustee))),
            }
        }
    };
    let is_published = published.is_ok();
    let mut status = with_ready(key, &enforced(published, delivery), now);
    if is_published {
        status.ak_public = claim.ok();
    }
    status.superseded = is_superseded;
    status
}

fn key_is_published(key: &AttestationKey, trustee: &Trustee) -> String {
    if trustee.spec.keep_resource_policy {
        return "Trustee holds the key. Your own resource policy decides what it gets".to_owned();
    }
    let own = Vec::from_iter(key.resources().into_iter().map(|pattern| pattern.0)).join(", ");
    format!("Trustee holds the key. It gets the paths that no key has named, and those in its resources: [{own}]")
}

/// What Trustee has binds nothing unless it also enforces it.
fn enforced(published: Outcome, delivery: Option<(&Trustee, &Delivered)>) -> Outcome {
    let doubt = delivery.and_then(|(_, delivered)| delivered.enforcing.doubt());
    published.and_then(|published| doubt.cloned().map_or(Ok(published), Err))
}

/// The status of an object whose finalizer was not added or removed. One that has only changed meanwhile gets none, as
/// its event brings the next reconcile.
pub fn failed_write<K: Reported>(object: &K, why: &Finding, now: Timestamp) -> Option<K::Status> {
    (why.reason != Reason::Publishing).then(|| unready(object, why, now))
}

/// The object's status, in which it is not Ready.
pub fn unready<K: Reported>(object: &K, why: &Finding, now: Timestamp) -> K::Status {
    with_ready(object, &Err(why.clone()), now)
}

fn with_ready<K: Reported>(object: &K, ready: &Outcome, now: Timestamp) -> K::Status {
    let (mut status, generation) = (object.status().cloned().unwrap_or_default(), object.meta().generation);
    let (conditions, observed) = K::parts(&mut status);
    // A deletion raises the generation, and changes nothing that the other conditions are about.
    *observed = generation;
    conditions.iter_mut().for_each(|condition| condition.observed_generation = generation);
    set_condition(&mut Conditions::new(conditions, generation, now), READY, ready);
    status
}
