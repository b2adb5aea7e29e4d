//! Turns what the planner found into the parts of the status that people read.

use handover_common::{
    conditions::{self, Conditions, READY, RECONCILING, STALLED, Status},
    duration, one_line,
};
use jiff::{SignedDuration, Timestamp};

use super::{
    evidence::Snapshot,
    hold::{Hold, Reason, list},
    members::{Members, overruled, problem, served},
    retirement::{Case, Standing},
    target::Wanted,
    uses::new_uses,
};
use crate::{
    api::{EncryptionStatus, KEY_EXPIRING, KeyState, KeyStatus, NodeStatus, Phase, UP_TO_DATE},
    key::Key,
    report::PluginReport,
};

/// How old `keysCheckedAt` may get while nothing changes. Renewing it is the only write at rest.
const RENEW_CLAIMS_AFTER: SignedDuration = SignedDuration::from_mins(5);

/// What the planner found, beyond what it stored.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// The first step that does not hold. `None` means that all live data is proven to be under the write key.
    pub hold: Option<Hold>,
    /// Why the spec's key is not followed. The key in use is looked after all the same.
    pub objection: Option<Hold>,
    /// The key that is to become the write key.
    pub target: Option<Key>,
    /// Whether every apiserver was seen to have the provider, and every plugin to work.
    pub all_can_read: bool,
    /// Why `spec.resources` is not proven to be all that the apiservers encrypt.
    pub configuration_gap: Option<String>,
}

/// Fills in the phase, the keys, the nodes and the conditions, and returns the reason of `Ready`.
pub(super) fn describe(
    status: &mut EncryptionStatus,
    snapshot: &Snapshot,
    wanted: Option<&Wanted>,
    members: &Members,
    findings: &Findings,
    now: Timestamp,
) -> Reason {
    status.observed_generation = snapshot.generation;
    status.phase = phase(status, findings);
    status.keys = keys(status, snapshot, wanted, members, findings, now);
    let claims = status.keys.iter().any(|key| matches!(key.state, KeyState::Unused | KeyState::Retired));
    let is_recent = status.keys_checked_at.is_some_and(|at| now.duration_since(at).abs() < RENEW_CLAIMS_AFTER);
    if claims && (!is_recent || status.keys != snapshot.status.keys) {
        status.keys_checked_at = Some(now);
    }
    status.nodes = nodes(status, snapshot, members);

    let up_to_date = verdict(status, findings);
    let ready = broken_key(status, members).or_else(|| standing_warning(snapshot, members, &up_to_date));
    let ready = ready.unwrap_or_else(|| up_to_date.clone());
    let (expiring, expiry_reason, expiry_message) = expiry(status, wanted, members, now);
    let mut conditions = Conditions::new(&mut status.conditions, snapshot.generation, now);
    conditions.set(KEY_EXPIRING, expiring, expiry_reason, &expiry_message);
    for (type_, Hold { reason, message }) in [(UP_TO_DATE, &up_to_date), (READY, &ready)] {
        conditions.set(type_, reason.status(), &reason.to_string(), message);
    }
    for (type_, holds) in [(RECONCILING, ready.reason.is_progress()), (STALLED, ready.reason.stalls())] {
        if holds {
            conditions.set(type_, true, &ready.reason.to_string(), &ready.message);
        } else {
            conditions.remove(type_);
        }
    }
    ready.reason
}

fn phase(status: &EncryptionStatus, findings: &Findings) -> Phase {
    let ever_written = status.rotation.is_some() || !status.history.is_empty();
    match &status.proof {
        _ if findings.target.is_some() => Phase::ReadOnlyDeploy,
        None if ever_written || findings.all_can_read => Phase::WritePromote,
        None => Phase::ReadOnlyDeploy,
        Some(_) if status.keyring.as_ref().is_some_and(|keyring| keyring.interim) => Phase::Migrating,
        Some(proof) if proof.verified_at.is_some() && status.undeclared_resources.is_empty() => Phase::Completed,
        Some(_) => Phase::Migrating,
    }
}

fn verdict(status: &EncryptionStatus, findings: &Findings) -> Hold {
    match (&findings.hold, &findings.objection, &findings.target) {
        // An objection comes first, since no wait ends it.
        (_, Some(hold), _) | (Some(hold), None, _) => hold.clone(),
        (None, None, Some(target)) => Reason::WaitingForNodes.because(format!("it is the turn of {target}")),
        (None, None, None) => {
            let key = list(status.keyring.iter().map(|keyring| &keyring.write));
            let resources = list(status.proof.iter().flat_map(|proof| &proof.resources));
            let encoding = status.keyring.as_ref().and_then(|keyring| keyring.encoding);
            let encoding = encoding.map(|encoding| format!(", in the {encoding} encoding")).unwrap_or_default();
            Reason::Verified.because(format!("all {resources} are under {key}{encoding}"))
        }
    }
}

fn keys(
    status: &EncryptionStatus,
    snapshot: &Snapshot,
    wanted: Option<&Wanted>,
    members: &Members,
    findings: &Findings,
    now: Timestamp,
) -> Vec<KeyStatus> {
    let Some(keyring) = &status.keyring else { return Vec::new() };
    let nodes = |concerned: &dyn Fn(&PluginReport) -> bool| {
        members.plugins().filter(|(_, plugin)| concerned(plugin)).map(|(name, _)| name).collect()
    };
    let pending = findings.target.iter().filter(|target| !keyring.contains(target));
    let describe = |key: &Key| {
        let before = status.keys.iter().find(|before| before.url == *key);
        let role = match &findings.target {
            _ if *key == keyring.write => Some(KeyState::Active),
            Some(target) if target == key && keyring.contains(key) => Some(KeyState::Staged),
            Some(target) if target == key => Some(KeyState::Pending),
            _ => None,
        };
        let stored = snapshot.status.keys.iter().find(|stored| stored.url == *key);
        let case = Case {
            verified: findings.hold.is_none(),
            unused_since: before.and_then(|before| before.unused_since),
            retention: wanted.map(|wanted| wanted.retention),
            just_used: stored.is_some_and(|stored| !new_uses(stored, &snapshot.roll.reports).is_empty()),
            outside_use: before.and_then(|before| before.outside_use.as_ref()),
            configuration_gap: findings.configuration_gap.as_deref(),
            not_counting: nodes(&|plugin| plugin.uses.is_none()),
            falling_back: nodes(&|plugin| plugin.fallback.as_ref() == Some(key)),
            named_by: wanted.and_then(|wanted| wanted.field_naming(key)),
        };
        let Standing { state, unused_since, retires_at, held_by } = match role {
            Some(state) => Standing { state, unused_since: None, retires_at: None, held_by: None },
            None => case.judge(now),
        };
        KeyStatus {
            url: key.clone(),
            fingerprint: key.fingerprint(),
            once_retired: state == KeyState::Retired || before.is_some_and(|before| before.once_retired),
            expires_at: expiry_date(key, members).unwrap_or_else(|| before?.expires_at),
            state,
            unused_since,
            retires_at,
            held_by: held_by.as_deref().map(one_line),
            last_uses: before.map(|before| before.last_uses.clone()).unwrap_or_default(),
            outside_use: case.outside_use.cloned(),
        }
    };
    keyring.keys().chain(pending).map(describe).collect()
}

fn nodes(status: &EncryptionStatus, snapshot: &Snapshot, members: &Members) -> Vec<NodeStatus> {
    let nodes = snapshot.roll.reports.iter().map(|(name, report)| {
        let (fresh, keyring) = (members.names().any(|member| member == name), served(report));
        NodeStatus {
            name: name.clone(),
            current: fresh && keyring.is_some() && keyring == status.keyring.as_ref(),
            epoch: keyring.map(|keyring| keyring.epoch),
            write_key: keyring.map(|keyring| keyring.write.clone()),
            encoding: report.plugin.as_ref().and_then(|plugin| plugin.encoding.as_ref()?.writes),
            problem: if fresh {
                problem(report).cloned().or_else(|| overruled(report)).as_deref().map(one_line)
            } else {
                Some("its report is stale".to_owned())
            },
        }
    });
    // A list that failed says nothing of who has left.
    let is_unread = |node: &&NodeStatus| snapshot.roll.gap.is_some() && !snapshot.roll.reports.contains_key(&node.name);
    let unread = status.nodes.iter().filter(is_unread).map(|node| NodeStatus {
        current: false,
        problem: node.problem.clone().or_else(|| Some("its report cannot be read".to_owned())),
        ..node.clone()
    });
    nodes.chain(unread).collect()
}

/// What `Ready` warned of, if this turn could not see whether that is over.
fn standing_warning(snapshot: &Snapshot, members: &Members, found: &Hold) -> Option<Hold> {
    let ready = conditions::find(&snapshot.status.conditions, READY)?;
    let former =
        Hold::of(ready).filter(|former| former.reason.status() == Status::False && !former.reason.is_progress())?;
    let read_failed = snapshot.roll.gap.is_some() || found.reason == Reason::Throttled;
    let stands = match former.reason {
        Reason::KeyUnusable | Reason::KeyUnreadable => {
            snapshot.roll.gap.is_some() || members.all_present(snapshot.spec.api_servers).is_err()
        }
        _ => read_failed && ready.observed_generation == snapshot.generation,
    };
    stands.then_some(former)
}

/// When `key` expires, or that it never does, if any plugin can tell.
fn expiry_date(key: &Key, members: &Members) -> Option<Option<Timestamp>> {
    let trials = || members.plugins().filter_map(|(_, plugin)| plugin.trial(key));
    trials().any(|trial| !trial.expiry_unknown).then(|| trials().filter_map(|trial| trial.expires_at).min())
}

/// A key that the apiservers may need, and that the vault refuses. Their caches hide that until they restart.
fn broken_key(status: &EncryptionStatus, members: &Members) -> Option<Hold> {
    let needed = status.keys.iter().filter(|key| matches!(key.state, KeyState::Active | KeyState::ReadOnly));
    needed.flat_map(|key| members.plugins().map(move |member| (key, member))).find_map(|(key, (name, plugin))| {
        let failure = plugin.trial(&key.url)?.failure.as_ref().filter(|failure| failure.cause.is_definite())?;
        let reason = match key.state {
            KeyState::Active => Reason::KeyUnusable,
            _ if failure.cause.still_decrypts() => return None,
            _ => Reason::KeyUnreadable,
        };
        Some(reason.because(format!("node {name}: {}", failure.message)))
    })
}

/// An expired key still decrypts, so nothing fails until an apiserver next needs it to encrypt.
fn expiry(
    status: &EncryptionStatus,
    wanted: Option<&Wanted>,
    members: &Members,
    now: Timestamp,
) -> (Status, &'static str, String) {
    let unknown = |why: &str| (Status::Unknown, "ExpiryUnknown", why.to_owned());
    let active = status.keys.iter().find(|key| key.state == KeyState::Active);
    let Some((KeyStatus { url, expires_at, .. }, wanted)) = active.zip(wanted) else {
        return unknown("there is no write key to judge");
    };
    let is_near = |end: &Timestamp| !now.checked_add(wanted.expiry_warning).is_ok_and(|horizon| horizon < *end);
    // The last known date is enough for a warning, though not for an all-clear.
    if expiry_date(url, members).is_none() && !expires_at.as_ref().is_some_and(is_near) {
        return unknown("no plugin has read the write key's attributes, which takes the permission to get the key");
    }
    match expires_at {
        None => (Status::False, "NoExpiry", format!("{url} has no expiry date")),
        Some(end) if *end <= now => (Status::True, "Expired", format!("{url} expired at {end}; rotate now")),
        Some(end) if !is_near(end) => (Status::False, "NotSoon", format!("{url} expires at {end}")),
        Some(end) => {
            let within = duration::format(wanted.expiry_warning);
            (Status::True, "ExpiresSoon", format!("{url} expires at {end}, within {within}; rotate before then"))
        }
    }
}
