//! Reports what the plan has decided, as the status, Events and metrics. It decides nothing.

use handover_common::{
    conditions::{self, Conditions, READY, RECONCILING, STALLED, Status},
    duration, one_line,
};
use handover_runtime::{
    calls::{store_status, throttled_for},
    process::EventType,
};
use jiff::SignedDuration;
use kube::{Api, Client, Resource, ResourceExt};
use tracing::{info, warn};

use super::{
    context::{Context, ResourceMemory},
    error::Error,
    plan::{
        Blocker, Plan,
        members::{Members, overruled},
        warnings::Expiry,
    },
    reason::{Finding, list},
    snapshot::Snapshot,
};
use crate::api::{
    EncryptionStatus, EtcdEncryption, KEY_EXPIRING, KeyState, MANAGER, NodeStatus, OutsideUse, UP_TO_DATE,
};

/// How old `keysCheckedAt` may get while nothing changes. Renewing it is the only write at rest.
const RENEW_CLAIMS_AFTER: SignedDuration = SignedDuration::from_mins(5);
/// The Events of a cluster-scoped resource go to `default`, where tenants may read them, so they name no key or object.
const EVENT_NOTE: &str = "the details are in the resource's status and the controller's log";
const SERVED_ELSEWHERE: &str = "ServedElsewhere";

/// Stores the status, provided that the resource is still the one that it was planned from, and returns it.
pub(super) async fn report(
    context: &Context,
    memory: &mut ResourceMemory,
    client: Client,
    resource: &EtcdEncryption,
    snapshot: &Snapshot,
    plan: &Plan,
) -> Result<EncryptionStatus, Error> {
    memory.idle = None;
    let status = describe(snapshot, plan);
    let stored = store_status(&Api::all(client), resource, status.clone(), MANAGER).await;
    // An alert need not wait for the apiserver.
    if stored.as_ref().err().is_none_or(|error| throttled_for(error).is_some()) {
        context.metrics.show(Some(&status));
    }
    if let Some(stored) = stored.map_err(Error::Status)? {
        memory.version = stored.resource_version();
    }
    for (type_, reason, details) in events(&resource.status.clone().unwrap_or_default(), &status, &plan.ready) {
        match type_ {
            EventType::Warning => warn!(reason, "{}", one_line(&details)),
            EventType::Normal => info!(reason, "{}", one_line(&details)),
        }
        context.manager.event(resource.object_ref(&()), type_, &reason, EVENT_NOTE).await;
    }
    Ok(status)
}

pub(super) fn report_no_resource(context: &Context, memory: &mut ResourceMemory) {
    if becomes_idle(context, memory, "NoResource") {
        warn!("there is no EtcdEncryption, or no CRD for it: the nodes keep their keys, and nothing watches them");
    }
}

pub(super) async fn report_served_elsewhere(context: &Context, memory: &mut ResourceMemory, resource: &EtcdEncryption) {
    if becomes_idle(context, memory, SERVED_ELSEWHERE) {
        let note = "a second release waits until the one in status.servedBy stops";
        context.manager.event(resource.object_ref(&()), EventType::Warning, SERVED_ELSEWHERE, note).await;
    }
}

/// Shows that nothing is served, and returns whether the reason is new.
fn becomes_idle(context: &Context, memory: &mut ResourceMemory, reason: &'static str) -> bool {
    context.metrics.show_idle(reason);
    memory.idle.replace(reason) != Some(reason)
}

/// The plan's status, with the parts that only people read: `heldBy`, the nodes and the conditions.
pub fn describe(snapshot: &Snapshot, plan: &Plan) -> EncryptionStatus {
    let (mut status, Plan { ready, up_to_date, now, .. }) = (plan.status.clone(), plan);
    status.observed_generation = snapshot.generation;
    for key in &mut status.keys {
        let blockers = plan.blockers.iter().filter(|(blocked, _)| *blocked == key.url);
        let words = Vec::from_iter(blockers.map(|(_, blocker)| held_by(blocker)));
        key.held_by = (!words.is_empty()).then(|| one_line(&words.join(". Also, ")));
    }
    let claims = status.keys.iter().any(|key| matches!(key.state, KeyState::Unused | KeyState::Retired));
    let is_recent = status.keys_checked_at.is_some_and(|at| now.duration_since(at).abs() < RENEW_CLAIMS_AFTER);
    if claims && (!is_recent || status.keys != snapshot.status.keys) {
        status.keys_checked_at = Some(*now);
    }
    status.nodes = nodes(&status, snapshot, &Members::of(&snapshot.membership, *now));

    let (expiring, expiry_reason, expiry_message) = key_expiring(&plan.expiry);
    let mut conditions = Conditions::new(&mut status.conditions, snapshot.generation, *now);
    conditions.set(KEY_EXPIRING, expiring, expiry_reason, &expiry_message);
    for (type_, Finding { reason, message }) in [(UP_TO_DATE, up_to_date), (READY, ready)] {
        conditions.set(type_, reason.status(), &reason.to_string(), message);
    }
    for (type_, applies) in [(RECONCILING, ready.reason.is_progress()), (STALLED, ready.reason.stalls())] {
        if applies {
            conditions.set(type_, true, &ready.reason.to_string(), &ready.message);
        } else {
            conditions.remove(type_);
        }
    }
    status
}

pub(super) fn held_by(blocker: &Blocker) -> String {
    match blocker {
        Blocker::OutsideUse(OutsideUse { node, at }) => format!(
            "at {at:.0} the plugin on {node} was asked to decrypt with it by a client other than kube-apiserver; \
             rewrite the data of whatever shares the plugin, then set spec.outsideDataRewrittenAt"
        ),
        Blocker::ConfigurationUnproven(why) => why.clone(),
        Blocker::UsesNotCounted(nodes) => format!("the plugin on {} does not count uses; upgrade it", list(nodes)),
        Blocker::Fallback(nodes) => {
            format!(
                "without its keyring file the plugin on {} would write with it; pass --require-keyring",
                list(nodes)
            )
        }
        Blocker::NamedBySpec(field) => format!("{field} names it"),
    }
}

fn key_expiring(expiry: &Expiry) -> (Status, &'static str, String) {
    let unknown = |why: &str| (Status::Unknown, "ExpiryUnknown", why.to_owned());
    match expiry {
        Expiry::NoWriteKey => unknown("there is no write key yet, or the spec is invalid"),
        Expiry::Unread => {
            unknown("no plugin has read the write key's attributes, which needs the permission to read the key")
        }
        Expiry::Never(key) => (Status::False, "NoExpiry", format!("{key} has no expiry date")),
        Expiry::Later(key, end) => (Status::False, "NotSoon", format!("{key} expires at {end}")),
        Expiry::Soon(key, end, within) => {
            let within = duration::format(*within);
            (Status::True, "ExpiresSoon", format!("{key} expires at {end}, within {within}; rotate before then"))
        }
        Expiry::Past(key, end) => (Status::True, "Expired", format!("{key} expired at {end}; rotate now")),
    }
}

fn nodes(status: &EncryptionStatus, snapshot: &Snapshot, members: &Members) -> Vec<NodeStatus> {
    let nodes = snapshot.membership.reports.iter().map(|(name, report)| {
        let (fresh, keyring) = (members.names().any(|member| member == name), report.served());
        NodeStatus {
            name: name.clone(),
            current: fresh && keyring.is_some() && keyring == status.keyring.as_ref(),
            epoch: keyring.map(|keyring| keyring.epoch),
            write_key: keyring.map(|keyring| keyring.write.clone()),
            encoding: report.plugin.as_ref().and_then(|plugin| plugin.encoding.as_ref()?.writes),
            problem: if fresh {
                report.any_problem().cloned().or_else(|| overruled(report)).as_deref().map(one_line)
            } else {
                Some("its report is stale".to_owned())
            },
        }
    });
    // A list that failed says nothing of who has left.
    let is_unread =
        |node: &&NodeStatus| snapshot.membership.gap.is_some() && !snapshot.membership.reports.contains_key(&node.name);
    let unread = status.nodes.iter().filter(is_unread).map(|node| NodeStatus {
        current: false,
        problem: node.problem.clone().or_else(|| Some("its report cannot be read".to_owned())),
        ..node.clone()
    });
    nodes.chain(unread).collect()
}

/// What is worth telling of the change from `before`.
fn events(before: &EncryptionStatus, after: &EncryptionStatus, ready: &Finding) -> Vec<(EventType, String, String)> {
    let changed = |type_| {
        let former = conditions::find(&before.conditions, type_).map(|former| &former.reason);
        conditions::find(&after.conditions, type_).filter(|condition| former != Some(&condition.reason))
    };
    let mut events = Vec::new();
    if before.phase != after.phase {
        let message = conditions::find(&after.conditions, READY).map(|ready| ready.message.clone());
        events.push((EventType::Normal, format!("{:?}", after.phase), message.unwrap_or_default()));
    }
    if let Some(condition) = changed(READY).filter(|_| !ready.reason.is_progress()) {
        let type_ = if ready.reason.status() == Status::True { EventType::Normal } else { EventType::Warning };
        events.push((type_, condition.reason.clone(), condition.message.clone()));
    }
    if let Some(expiry) = changed(KEY_EXPIRING).filter(|expiry| expiry.status == "True") {
        events.push((EventType::Warning, KEY_EXPIRING.to_owned(), expiry.message.clone()));
    }
    for key in &after.keys {
        let Some(former) = before.keys.iter().find(|former| former.url == key.url) else { continue };
        let (url, held_by) = (&key.url, key.held_by.as_deref());
        let keep = || format!("keep {url} enabled{}", held_by.map(|why| format!(": {why}")).unwrap_or_default());
        let (type_, reason, note) = match (former.state, key.state) {
            (was, is) if was == is && (held_by.is_none() || former.held_by == key.held_by) => continue,
            (_, KeyState::Retired) => {
                let note = format!("{url} is safe to disable; do not delete the key, as that deletes all its versions");
                (EventType::Normal, "KeyRetired", note)
            }
            (KeyState::Unverified | KeyState::Unused | KeyState::Retired, KeyState::ReadOnly) => {
                (EventType::Warning, "KeyNeededAgain", keep())
            }
            (_, KeyState::Unused) if held_by.is_some() => {
                (if key.once_retired { EventType::Warning } else { EventType::Normal }, "KeyHeld", keep())
            }
            _ => continue,
        };
        events.push((type_, reason.to_owned(), note));
    }
    events
}
