//! Writes reference values to Trustee, and believes only what it reads back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    RESOURCE_POLICY, attestation_policy,
    client::Kbs,
    wanted::{KEYS, NAMES, Values, Wanted, to_json},
};
use crate::{
    boot::event::Digest,
    status::{Outcome, Reason, Verdict},
};

/// The reference value in which we note what we wrote. It lives and is lost together with the values themselves.
pub const RECORD: &str = "handover_pcr_store";
const RECORD_VERSION: u32 = 1;

/// The content of [`RECORD`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The UID of the Trustee resource.
    owner: String,
    /// For each name, the digests of what we wrote or are about to.
    values: BTreeMap<String, BTreeSet<Digest>>,
    /// The digest of the policies that we installed. Trustee does not show those.
    policy: Option<Digest>,
}

/// What Trustee holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Held {
    /// The digest of each of our names that has a value.
    pub digests: BTreeMap<&'static str, Digest>,
    /// The trusted keys.
    pub keys: BTreeSet<String>,
    /// The record. One that cannot be read has no owner.
    pub record: Option<Record>,
}

/// Who writes, and with what rights.
pub struct Writer<'a> {
    /// The UID of the Trustee resource.
    pub owner: &'a str,
    /// Whether it may overwrite what it did not write, the policies included.
    pub take_over: bool,
    /// Whether the resource policy is someone else's all the same.
    pub keep_resource_policy: bool,
    /// Whether the attestation policy refuses evidence that has no trusted key.
    pub require_trusted_key: bool,
    /// Whether Trustee has been in sight, and had our policies, ever since they were last sent.
    pub policy_is_fresh: bool,
}

/// The writes that bring Trustee in step.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// What each name should hold afterwards.
    pub goal: Values,
    /// The names to write.
    pub writes: Vec<&'static str>,
    /// The names that differ and are someone else's.
    pub foreign: Vec<&'static str>,
    /// The record to store first, so that a write which is cut short is still known as ours. `None` if it is not ours.
    pub intent: Option<Record>,
}

/// What the read-back showed.
#[derive(Debug, Clone)]
pub struct Delivered {
    /// Whether Trustee holds exactly the wanted PCR values.
    pub pcrs: Result<(), Verdict>,
    /// Whether it holds exactly the wanted keys.
    pub keys: Result<(), Verdict>,
    /// Whether it has our policy.
    pub policy: Outcome,
    /// Whether it keeps our record.
    pub record: Result<(), Verdict>,
    /// What it holds now, or why that is not known.
    pub held: Result<Held, Verdict>,
    /// How many reference values were written.
    pub writes: usize,
    /// Whether it held none of them before.
    pub was_empty: bool,
}

impl Delivered {
    /// Nothing is proven.
    pub fn nothing(why: Verdict) -> Self {
        let failed = Err(why.clone());
        Self {
            pcrs: failed.clone(),
            keys: failed.clone(),
            record: failed,
            policy: Err(why.clone()),
            held: Err(why),
            writes: 0,
            was_empty: false,
        }
    }
}

/// Reads all our names.
pub async fn inspect(kbs: &Kbs) -> Result<Held, Verdict> {
    let mut held = Held::default();
    for name in NAMES {
        let Some(value) = kbs.read(name).await? else { continue };
        held.digests.insert(name, Digest::of(value.to_string()));
        if name == KEYS {
            held.keys = value.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect();
        }
    }
    held.record = kbs.read(RECORD).await?.map(|value| serde_json::from_value(value).unwrap_or_default());
    Ok(held)
}

/// Decides what to write.
pub fn plan(wanted: &Wanted, held: &Held, writer: &Writer) -> Plan {
    let mut goal = wanted.values.clone();
    if wanted.keep_keys.is_some() {
        let mut keys: BTreeSet<String> =
            goal.get(KEYS).and_then(|keys| serde_json::from_str(keys).ok()).unwrap_or_default();
        keys.extend(held.keys.iter().cloned());
        goal.insert(KEYS, to_json(&keys));
    }
    let record = held.record.as_ref().filter(|record| record.version == RECORD_VERSION && record.owner == writer.owner);
    let usable = writer.take_over || record.is_some() || held.record.is_none();
    let mut intent = Record {
        version: RECORD_VERSION,
        owner: writer.owner.to_owned(),
        values: BTreeMap::new(),
        policy: record.and_then(|record| record.policy).filter(|_| writer.take_over),
    };
    let (mut writes, mut foreign) = (Vec::new(), Vec::new());
    for (name, value) in &goal {
        let (old, new) = (held.digests.get(name).copied(), Digest::of(value));
        let recorded = |old| record.and_then(|record| record.values.get(*name)).is_some_and(|ours| ours.contains(&old));
        let ours = usable && (writer.take_over || old.is_none_or(recorded));
        let kept = wanted.keep_pcrs.is_some() && *name != KEYS && old.is_some();
        let differs = old != Some(new) && !kept;
        if differs {
            if ours { &mut writes } else { &mut foreign }.push(*name);
        }
        if ours {
            intent.values.insert((*name).to_owned(), old.into_iter().chain(differs.then_some(new)).collect());
        }
    }
    // Whatever lost or replaced a value may have done the same to the policies, which cannot be read. Carrying the
    // note over could also plant it in a Trustee that has restarted since it was inspected.
    if !writes.is_empty() {
        intent.policy = None;
    }
    Plan { goal, writes, foreign, intent: usable.then_some(intent) }
}

/// Brings Trustee in step as far as it can be, and reports what it then holds.
pub async fn deliver(kbs: &Kbs, wanted: &Wanted, writer: &Writer<'_>) -> Delivered {
    try_deliver(kbs, wanted, writer).await.unwrap_or_else(Delivered::nothing)
}

async fn try_deliver(kbs: &Kbs, wanted: &Wanted, writer: &Writer<'_>) -> Result<Delivered, Verdict> {
    let mut held = inspect(kbs).await?;
    let (first, was_empty) = (plan(wanted, &held, writer), held.digests.is_empty());
    // Names go one by one, so that each has the whole limit, and one that fails does not hold up a revocation.
    let mut failures = BTreeMap::new();
    if let Some(intent) = first.intent.as_ref().filter(|_| !first.writes.is_empty()) {
        kbs.write(RECORD, &to_json(intent)).await?;
        for (name, value) in first.goal.iter().filter(|(name, _)| first.writes.contains(name)) {
            failures.extend(kbs.write(name, value).await.err().map(|why| (*name, why)));
        }
        held = inspect(kbs).await?;
    }

    let after = plan(wanted, &held, writer);
    let proof = |keys: bool, kept: &Option<Verdict>| {
        let concerned = |name: &&&str| (**name == KEYS) == keys;
        if let Some(name) = after.writes.iter().find(concerned) {
            return Err(failures.get(name).cloned().unwrap_or_else(|| dropped(name)));
        }
        after.foreign.iter().find(concerned).map(|name| not_ours(name)).or(kept.clone()).map_or(Ok(()), Err)
    };
    let (pcrs, keys) = (proof(false, &wanted.keep_pcrs), proof(true, &wanted.keep_keys));

    let Some(mut record) = after.intent else {
        let why = not_ours(RECORD);
        return Ok(Delivered {
            pcrs,
            keys,
            policy: Err(why.clone()),
            record: Err(why),
            held: Ok(held),
            writes: 0,
            was_empty,
        });
    };
    let policy = match after.writes.first() {
        _ if !writer.take_over => Err(Reason::NotOurs.because(
            "the policies are left alone, and the values bind only if they read them: install those that \
             `pcr-store policy` prints, or set takeOver",
        )),
        // A new policy that came before its values would refuse every node.
        Some(name) if record.policy.is_none() => Err(Reason::Publishing.because(format!("waiting for {name}"))),
        _ => install_policies(kbs, writer, &mut record).await,
    };
    let mut kept = Ok(());
    if held.record.as_ref() != Some(&record) {
        kbs.write(RECORD, &to_json(&record)).await?;
        held.record = kbs.read(RECORD).await?.and_then(|value| serde_json::from_value(value).ok());
        if held.record.as_ref() != Some(&record) {
            kept = Err(dropped(RECORD));
        }
    }
    Ok(Delivered { pcrs, keys, policy, record: kept, held: Ok(held), writes: first.writes.len(), was_empty })
}

async fn install_policies(kbs: &Kbs, writer: &Writer<'_>, record: &mut Record) -> Outcome {
    let resource_policy = Some(RESOURCE_POLICY).filter(|_| !writer.keep_resource_policy);
    let attestation = attestation_policy(writer.require_trusted_key);
    let digest = Digest::of([attestation.as_str(), resource_policy.unwrap_or_default()].concat());
    if !writer.policy_is_fresh || record.policy != Some(digest) {
        kbs.set_attestation_policy(&attestation).await?;
        if let Some(rego) = resource_policy {
            kbs.set_resource_policy(rego).await?;
        }
        record.policy = Some(digest);
    }
    Ok(Reason::Installed.because("Trustee accepted the policy; it offers no way to read it back"))
}

fn dropped(name: &str) -> Verdict {
    Reason::WriteDropped.because(format!(
        "Trustee accepted a new {name} but does not hold it: v0.20.0 does that with LocalJson storage, and so do \
         replicas that share no storage"
    ))
}

fn not_ours(name: &str) -> Verdict {
    Reason::NotOurs.because(format!("someone else wrote {name}: stop that writer, then set the Trustee's takeOver"))
}
