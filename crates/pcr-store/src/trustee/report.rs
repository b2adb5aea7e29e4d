//! What a read-back proves about each image, key and Trustee.

use handover_common::conditions::{self, Conditions, READY};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    delivery::Delivered,
    managed::{self, Rollout},
    wanted::{self, Approved, Wanted},
};
use crate::{
    api::{
        ApprovedImage, ApprovedImageStatus, AttestationKey, AttestationKeyStatus, COMMITTED, DEPLOYED, FINALIZER,
        POLICY_INSTALLED, Trustee, TrusteeStatus, WITHIN_LIMIT,
    },
    status::{self, Outcome, Reason, Verdict},
};

/// From this share of Trustee's limit, in percent, the condition warns.
const WARNING_SHARE: usize = 80;

/// What to do with an image or a key.
#[derive(Debug, PartialEq)]
pub enum Step<S> {
    /// It is someone else's turn.
    Leave,
    /// Remove our finalizer.
    Release,
    /// Store this status.
    Report(S),
}

/// A delivery to the namespace's Trustee.
pub struct Evidence<'a> {
    /// The Trustee.
    pub trustee: &'a Trustee,
    /// What it should hold.
    pub wanted: &'a Wanted,
    /// What it was seen to hold.
    pub delivered: &'a Delivered,
}

/// The Trustee that counts, which is the oldest. A managed one that is being deleted takes its values with it.
pub fn active(trustees: &[Trustee]) -> Option<&Trustee> {
    (trustees.iter())
        .filter(|trustee| trustee.spec.managed.is_none() || trustee.metadata.deletion_timestamp.is_none())
        .min_by_key(|trustee| (trustee.creation_timestamp(), trustee.status.is_none(), trustee.name_any()))
}

fn no_trustee() -> Verdict {
    Reason::NoTrustee.because("there is no Trustee in this namespace")
}

fn blocked(why: &Verdict) -> Verdict {
    why.reason.because(format!(
        "the deletion waits until Trustee no longer holds this: {}. If that Trustee is gone for good, delete its \
         Trustee resource, or remove the finalizer {FINALIZER}",
        why.message
    ))
}

/// Decides about an image.
pub fn image(image: &ApprovedImage, evidence: Option<&Evidence>, now: Timestamp) -> Step<ApprovedImageStatus> {
    let mut status = image.status.clone().unwrap_or_default();
    let generation = image.metadata.generation;
    let committed = conditions::is_true(&status.conditions, COMMITTED) && status.observed_generation == generation;
    let proof = evidence.map(|evidence| (evidence, &evidence.delivered.pcrs));
    let ready = match (image.metadata.deletion_timestamp.is_some(), proof) {
        (true, Some((_, Err(why)))) if image.predictions().next().is_some() => Err(blocked(why)),
        (true, _) => return Step::Release,
        _ if !committed => return Step::Leave,
        (_, None) => Err(no_trustee()),
        (_, Some((_, Err(why)))) => Err(why.clone()),
        (_, Some((evidence, _))) if evidence.wanted.left_out_images.contains(&image.name_any()) => {
            Err(wanted::too_large(evidence.trustee.request_limit()))
        }
        _ if image.predictions().any(|prediction| prediction.platform.is_none()) => {
            Ok(Reason::PublishedWithoutPlatform.because(
                "Trustee holds the values. They assume that Secure Boot is on and nothing is enrolled, and PCR 7 is \
                 not checked: name a BootPlatform in platformRefs",
            ))
        }
        _ => Ok(Reason::Published.because("Trustee holds the values")),
    };
    status.published |= ready.is_ok();
    // A deletion raises the generation, and changes nothing that the other conditions are about.
    status.observed_generation = generation;
    status.conditions.iter_mut().for_each(|condition| condition.observed_generation = generation);
    status::set(&mut Conditions::new(&mut status.conditions, generation, now), READY, &ready);
    Step::Report(status)
}

/// Decides about a key.
pub fn key(
    key: &AttestationKey,
    approved: &Approved,
    evidence: Option<&Evidence>,
    now: Timestamp,
) -> Step<AttestationKeyStatus> {
    let mut status = key.status.clone().unwrap_or_default();
    let claim = wanted::ak_public(&key.spec.public_key);
    // A key that was added is proven by its presence, even while nothing may be removed.
    let is_held = |evidence: &Evidence| {
        evidence.delivered.held.as_ref().is_ok_and(|held| claim.as_ref().is_some_and(|claim| held.keys.contains(claim)))
            && (status.ak_public.is_none() || status.ak_public == claim)
    };
    let proof = evidence.map(|evidence| (evidence, &evidence.delivered.keys));
    let ready = match (key.metadata.deletion_timestamp.is_some(), proof) {
        (true, Some((_, Err(why)))) if claim.is_some() || status.ak_public.is_some() => Err(blocked(why)),
        (true, _) => return Step::Release,
        _ if claim.is_none() => Err(Reason::InvalidKey.because(match status.ak_public {
            Some(_) => "publicKey is not one PEM block \"PUBLIC KEY\"; the earlier key stays trusted",
            None => "publicKey is not one PEM block \"PUBLIC KEY\"",
        })),
        _ if wanted::is_superseded(key, approved.upstream_keys.as_deref().unwrap_or_default()) => {
            Err(Reason::Superseded.because("the key that this was imported from has changed or is no longer approved"))
        }
        (_, None) => Err(no_trustee()),
        (_, Some((evidence, Err(why)))) if !is_held(evidence) => Err(why.clone()),
        (_, Some((evidence, _))) if evidence.wanted.left_out_keys.contains(&key.name_any()) => {
            Err(wanted::too_large(evidence.trustee.request_limit()))
        }
        _ => Ok(Reason::Published.because("Trustee holds the key")),
    };
    if ready.is_ok() {
        status.ak_public = claim;
    }
    status.observed_generation = key.metadata.generation;
    status::set(&mut Conditions::new(&mut status.conditions, key.metadata.generation, now), READY, &ready);
    Step::Report(status)
}

/// The status of the Trustee that counts. `rollout` is there if it is managed.
pub fn trustee(evidence: &Evidence, rollout: Option<&Rollout>, now: Timestamp) -> TrusteeStatus {
    let Evidence { trustee, wanted, delivered } = evidence;
    let mut status = trustee.status.clone().unwrap_or_default();
    let limit = trustee.request_limit();
    let room: Outcome = match wanted.needed_bytes {
        needed if needed > limit => Err(wanted::too_large(limit)),
        needed if needed * 100 >= limit * WARNING_SHARE => Err(Reason::NearLimit.because(format!(
            "the reference values take over {WARNING_SHARE}% of Trustee's limit of {limit} bytes on a request: \
             withdraw old images or keys"
        ))),
        _ => Ok(Reason::Fits.because("the reference values are well within Trustee's limit on a request")),
    };
    let deployed = rollout.map(|rollout| match rollout {
        Ok(image) => Ok(Reason::RolledOut.because(format!("its pod runs {image}"))),
        Err(why) => Err(why.clone()),
    });
    let problems = [
        deployed.as_ref().and_then(|deployed| deployed.as_ref().err()),
        delivered.pcrs.as_ref().err(),
        delivered.keys.as_ref().err(),
        delivered.record.as_ref().err(),
        delivered.policy.as_ref().err().filter(|_| trustee.is_ours_alone()),
        room.as_ref().err().filter(|why| why.reason == Reason::TooLarge),
    ];
    let ready = match problems.into_iter().flatten().next() {
        Some(why) => Err(why.clone()),
        None => Ok(Reason::Published.because("all that is approved was read back")),
    };

    if let Some(Ok(image)) = rollout {
        status.version = Some(managed::version(image).to_owned());
        status.image = Some(image.clone());
        status.operator_version = Some(crate::VERSION.to_owned());
    }
    status.observed_generation = trustee.metadata.generation;
    status.published |= delivered.pcrs.is_ok();
    status.combinations = wanted.combinations.try_into().unwrap_or(u32::MAX);
    status.keys = wanted.keys.try_into().unwrap_or(u32::MAX);
    let conditions = &mut Conditions::new(&mut status.conditions, trustee.metadata.generation, now);
    status::set(conditions, READY, &ready);
    status::set(conditions, POLICY_INSTALLED, &delivered.policy);
    status::set(conditions, WITHIN_LIMIT, &room);
    if let Some(deployed) = &deployed {
        status::set(conditions, DEPLOYED, deployed);
    }
    status
}

/// The status of a Trustee that is not the one that counts.
pub fn bystander(trustee: &Trustee, active: &Trustee, now: Timestamp) -> TrusteeStatus {
    let generation = trustee.metadata.generation;
    let mut conditions = trustee.status.clone().unwrap_or_default().conditions;
    conditions.retain(|condition| condition.type_ == READY);
    let why = Reason::NonUnique.because(format!("a namespace has one Trustee, and {} is older", active.name_any()));
    status::set(&mut Conditions::new(&mut conditions, generation, now), READY, &Err(why));
    TrusteeStatus { observed_generation: generation, conditions, ..TrusteeStatus::default() }
}
