//! The status of a Trustee resource.

use handover_common::conditions::{self, Because, Conditions, READY, Status};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{crds, objects::unready};
use crate::{
    api::{
        DEPLOYED, ENFORCING, Finding, MATCHES_UPSTREAM, Outcome, POLICY_INSTALLED, RESTORE_WINDOW, Reason, Transport,
        Trustee, TrusteeStatus, WITHIN_LIMIT, set_condition,
    },
    managed::{plan::version, rollout::Rollout},
    publisher::{
        plan::{
            Desired,
            delivered::{Delivered, Delivery, Enforcing},
            differences::{Ours, on_way_back},
            nodes::NodeRemovals,
            takeover, too_large,
        },
        snapshot::{Approved, Snapshot, Target, deleting},
    },
    trustee::policy::MAX_RESERVED_BYTES,
    upstream::{UpstreamKey, operator::Theirs},
};

/// From this share of Trustee's limit, in percent, the condition warns.
const WARNING_SHARE: usize = 80;

/// The status of the one that counts. `remark` is what else keeps it from being Ready.
pub fn active(
    Target { trustee, owner }: &Target,
    delivery: &Delivery,
    remark: Option<&Finding>,
    now: Timestamp,
) -> TrusteeStatus {
    let (Delivery { delivered, rollout, .. }, desired) = (delivery, &delivery.delivered.desired);
    let (mut status, rollout) = (trustee.status.clone().unwrap_or_default(), rollout.as_ref());
    let room = within_limit(desired, trustee.request_limit());
    let deployed: Option<Outcome> = rollout.map(|Rollout { serving, blocker }| {
        let runs =
            format!("its pod runs {}, and serves {}", serving.as_deref().unwrap_or_default(), transport(trustee));
        blocker.clone().map_or(Ok(Reason::RolledOut.because(runs)), Err)
    });
    let (serving, blocker) = (rollout.and_then(|it| it.serving.as_ref()), rollout.and_then(|it| it.blocker.as_ref()));
    let restoring = desired.awaits_restore.then(|| {
        Reason::Restoring.because(format!(
            "Trustee holds images or keys that this namespace lacks. A restore may still bring them, so they stay \
             until this resource is {} s old",
            RESTORE_WINDOW.as_secs()
        ))
    });
    let problems = [
        // Without a pod, that is the cause of the rest. With one, what it does matters more than its image.
        blocker.filter(|_| serving.is_none()),
        delivered.policy.as_ref().err().filter(|why| takeover::is_wait(why)),
        delivered.doubt_on_pcrs(),
        delivered.doubt_on_keys(),
        delivered.policy.as_ref().err().filter(|_| trustee.is_ours_alone()),
        delivered.enforcing.doubt(),
        blocker,
        // It has to be fixed before the wait for a restore ends.
        remark.filter(|why| why.reason == Reason::SecretNotOwned),
        restoring.as_ref(),
        room.as_ref().err().filter(|why| why.reason == Reason::TooLarge),
        remark,
    ];
    let ready = match problems.into_iter().flatten().next() {
        Some(why) if why.reason == Reason::CrdMissing => {
            Err(why.reason.because(format!("{}. It goes on trusting {}", why.message, delivered.summary())))
        }
        Some(why) => Err(why.clone()),
        None => Ok(Reason::Published.because("Trustee holds and enforces all that is approved")),
    };

    if let Some(image) = serving {
        status.version = Some(version(image).to_owned());
        status.image = Some(image.clone());
    }
    if matches!(deployed, Some(Ok(_))) {
        status.operator_version = Some(crate::VERSION.to_owned());
    }
    status.observed_generation = trustee.metadata.generation;
    if delivered.doubt_on_pcrs().is_none() && restoring.is_none() {
        (status.published, status.published_by) = (true, trustee.uid());
    }
    if let Ok(owner) = owner {
        status.ownership = owner.ownership(delivered.owner.as_deref(), delivered.is_in_force);
    }
    status.takeover_waits |= delivered.policy.as_ref().is_err_and(takeover::is_wait);
    status.takeover_waits &= trustee.awaits_takeover() && !delivered.is_in_force;
    if delivered.keys.is_ok() {
        status.reserved_resources = desired.reserved.difference(&desired.awaited).cloned().collect();
    }
    for (count, now, doubt) in [
        (&mut status.combinations, desired.combinations, &desired.keep_pcrs),
        (&mut status.keys, desired.keys, &desired.keep_keys),
    ] {
        let least = if doubt.as_ref().is_some_and(|why| why.reason.is_unknown()) { *count } else { 0 };
        *count = now.try_into().unwrap_or(u32::MAX).max(least);
    }

    let [keeps_enforcing, keeps_limit] =
        [(ENFORCING, delivered.enforcing.doubt()), (WITHIN_LIMIT, room.as_ref().err())]
            .map(|(type_, why)| why.is_some_and(|why| keep_warning(&mut status, type_, why)));
    let conditions = &mut Conditions::new(&mut status.conditions, trustee.metadata.generation, now);
    set_condition(conditions, READY, &ready);
    let (enforcing, why) = match &delivered.enforcing {
        Enforcing::True(why) => (Status::True, why),
        Enforcing::False(why) => (Status::False, why),
        Enforcing::Unknown(why) => (Status::Unknown, why),
    };
    if !keeps_enforcing {
        conditions.set(ENFORCING, enforcing, &why.reason.word(), &why.message);
    }
    set_condition(conditions, POLICY_INSTALLED, &delivered.policy);
    if !keeps_limit {
        set_condition(conditions, WITHIN_LIMIT, &room);
    }
    if let Some(deployed) = &deployed {
        set_condition(conditions, DEPLOYED, deployed);
    }
    status
}

fn within_limit(desired: &Desired, limit: usize) -> Outcome {
    match desired.needed_bytes {
        needed if needed > limit || desired.lacks_room => Err(too_large(limit)),
        _ if desired.reserved_bytes * 100 >= MAX_RESERVED_BYTES * WARNING_SHARE => Err(Reason::NearLimit.because(format!(
            "the reserved paths take over {WARNING_SHARE}% of 512 KiB: free those of removed nodes with sharedResources"
        ))),
        needed if needed * 100 >= limit * WARNING_SHARE => Err(Reason::NearLimit.because(format!(
            "the reference values take over {WARNING_SHARE}% of Trustee's limit of {limit} bytes on a request: \
             withdraw old images or keys"
        ))),
        _ => match desired.unseen() {
            Some(why) => Err(why.clone()),
            None => Ok(Reason::Fits.because("the reference values are well within Trustee's limit on a request")),
        },
    }
}

/// A failed read, which `Ready` reports, ends no warning. If that is all that `why` says, this leaves a false condition
/// as it is, at the status's generation, and returns true.
fn keep_warning(status: &mut TrusteeStatus, type_: &str, why: &Finding) -> bool {
    let applies = why.reason.is_unknown() && [ENFORCING, WITHIN_LIMIT].contains(&type_);
    let warning = status.conditions.iter_mut().find(|it| applies && it.type_ == type_ && it.status == "False");
    warning.map(|warning| warning.observed_generation = status.observed_generation).is_some()
}

/// The first thing besides the delivery that keeps the Trustee from being Ready.
pub fn remark(
    snapshot: &Snapshot,
    target: &Target,
    delivery: &Delivery,
    nodes: Option<&NodeRemovals>,
    watch_failure: Option<Finding>,
) -> Option<Finding> {
    let left = &delivery.delivered.desired.left;
    let still_trusted = || {
        let NodeRemovals::Each(all) = nodes? else { return None };
        all.iter().find_map(|(_, why)| why.clone().filter(|it| it.reason == Reason::StillTrusted))
    };
    (snapshot.crds.as_ref().and_then(|read| crds::leftovers(read, left, target.owner.as_ref().ok())))
        .or(watch_failure)
        .or_else(still_trusted)
        .or_else(|| delivery.unprotected.clone())
        .or_else(|| snapshot.approved.operator.doubt().cloned())
        .or_else(|| disowned(snapshot.approved.followed_keys(&target.trustee)))
}

/// Why upstream denies nodes that nobody has removed, if it does.
fn disowned(keys: &[UpstreamKey]) -> Option<Finding> {
    let keys = keys.iter().filter(|key| key.is_disowned && key.machine_id.is_some() && !key.is_removed);
    let names = Vec::from_iter(keys.map(|key| key.name.as_str()));
    (!names.is_empty()).then(|| {
        Reason::SecretNotOwned.because(format!(
            "upstream does not trust {} of its keys, as their Secrets have no owner, which a restore may have dropped: \
             {:.300}. Give each Secret the AttestationKey of its name as its owner, or delete the Machine",
            names.len(),
            names.join(", ")
        ))
    })
}

/// Sets `MatchesUpstream`, and returns why it is not true.
pub fn compare_upstream(
    trustee: &Trustee,
    delivered: &Delivered,
    approved: &Approved,
    status: &mut TrusteeStatus,
    now: Timestamp,
) -> Option<Finding> {
    let had_operator = conditions::find(&status.conditions, MATCHES_UPSTREAM).is_some();
    let conditions = &mut Conditions::new(&mut status.conditions, trustee.metadata.generation, now);
    let namespace = trustee.namespace().unwrap_or_default();
    let outcome = match approved.operator.theirs() {
        Ok(Some(theirs)) => matches_upstream(approved, delivered, theirs),
        Err(why) if had_operator || approved.operator.is_present() => Err(why.clone()),
        Ok(None) | Err(_) => {
            conditions.remove(MATCHES_UPSTREAM);
            return None;
        }
    };
    let outcome = outcome.map_err(|why| {
        let is_known = why.reason == Reason::DiffersFromUpstream;
        let doubt = if is_known { "" } else { "it is not known whom the upstream operator admits: " };
        why.reason.because(format!("{doubt}{:.600}. See `pcr-store check-revert --namespace {namespace}`", why.message))
    });
    set_condition(conditions, MATCHES_UPSTREAM, &outcome);
    outcome.err()
}

fn matches_upstream(approved: &Approved, delivered: &Delivered, theirs: &Theirs) -> Outcome {
    if let Some(why) = approved.images_unknown.as_ref().or(approved.keys_unknown.as_ref()) {
        return Err(if why.reason.is_unknown() { why.clone() } else { Reason::ListFailed.because(&why.message) });
    }
    delivered.unrecorded.clone().map_or(Ok(()), Err)?;
    match on_way_back::summary(&on_way_back::differences(&Ours::new(approved, &delivered.desired), theirs)) {
        Some(summary) => Err(Reason::DiffersFromUpstream.because(summary)),
        None => Ok(Reason::SameAsUpstream.because("the upstream operator approves the same")),
    }
}

fn transport(trustee: &Trustee) -> String {
    match trustee.spec.managed.as_ref().map(Transport::of) {
        Some(Transport::Own) => format!(
            "HTTPS under the ca.crt in ConfigMap {}. Nodes that speak plain HTTP are refused, unless you set \
             managed.plainHttp",
            trustee.managed_name()
        ),
        Some(Transport::Given(secret)) => format!("HTTPS with the certificate in Secret {secret}"),
        _ => "plain HTTP".to_owned(),
    }
}

/// The status of a Trustee of which nothing is checked, as when the Trustees cannot be listed.
pub fn unchecked(trustee: &Trustee, why: &Finding, now: Timestamp) -> TrusteeStatus {
    let mut status = unready(trustee, why, now);
    for type_ in Vec::from_iter(status.conditions.iter().map(|condition| condition.type_.clone())) {
        if !keep_warning(&mut status, &type_, why) {
            let conditions = &mut Conditions::new(&mut status.conditions, trustee.metadata.generation, now);
            set_condition(conditions, &type_, &Err(why.clone()));
        }
    }
    status
}

/// The status of a Trustee that is not the one that counts.
pub fn duplicate(trustee: &Trustee, active: &Trustee, now: Timestamp) -> TrusteeStatus {
    if trustee.metadata.deletion_timestamp.is_some() {
        return unchecked(trustee, &deleting("this resource"), now);
    }
    let generation = trustee.metadata.generation;
    let mut conditions = trustee.status.clone().unwrap_or_default().conditions;
    conditions.retain(|condition| condition.type_ == READY);
    let why = Reason::NonUnique.because(format!("a namespace has one Trustee, and {} is older", active.name_any()));
    set_condition(&mut Conditions::new(&mut conditions, generation, now), READY, &Err(why));
    TrusteeStatus { observed_generation: generation, conditions, ..TrusteeStatus::default() }
}
