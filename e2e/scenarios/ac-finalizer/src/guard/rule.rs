//! The part of the safety rule that takes no script's word: it reads from the cluster what uses a Secret.
//!
//! What ties a Secret is noted while the Secret is protected. If it is then found unprotected, and the very same tie
//! is still there afterwards, it was there all along.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use anyhow::{Result, ensure};
use handover_runtime::lock;
use serde_json::Value;

use crate::{
    fixture::{Fixture, HOLDS, is_protected, items, text},
    service::HEATS,
};

/// By namespace and name, the Secrets that were ever held, each with its UID and its ties when last seen protected.
#[derive(Default)]
pub struct Ties(pub Mutex<BTreeMap<(String, String), Noted>>);

type Noted = (Value, BTreeSet<Tie>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tie {
    /// A running pod mounts the Secret, under a guard. Both by UID.
    Mounted { pod: String, guard: String },
    /// A Heat had a hold, names another Secret, and is not Ready at this generation. No guard is needed for that.
    Leaving { heat: String, generation: i64 },
}

pub async fn no_tie_is_cut(fixture: &Fixture, name: &str) -> Result<()> {
    let (ties, key) = (fixture.env.state::<Ties>(), (fixture.namespace.clone(), name.to_owned()));
    let Some((uid, before)) = lock(&ties.0).get(&key).cloned() else { return Ok(()) };
    let secret = fixture.secrets().find(name).await?.unwrap_or_default();
    let record: Value = serde_json::from_str(text(&secret["metadata"]["annotations"][HOLDS])).unwrap_or_default();
    let heats = items(&record["holds"]).filter(|hold| hold["kind"] == "Heat").map(|hold| text(&hold["name"]));
    let earlier =
        before.iter().filter_map(|tie| if let Tie::Leaving { heat, .. } = tie { Some(&**heat) } else { None });
    let heats = heats.filter(|name| !name.starts_with('*')).take(3).chain(earlier).collect();
    let now = read(fixture, name, heats).await?;
    let was_protected = is_protected(&secret) && fixture.secrets().find(name).await?.as_ref() == Some(&secret);
    let mut ties = lock(&ties.0);
    let Some(noted) = ties.get_mut(&key) else { return Ok(()) };
    let is_replaced = !secret.is_null() && secret["metadata"]["uid"] != uid;
    let cut = before.intersection(&now).next().filter(|_| !is_protected(&secret) && !is_replaced);
    ensure!(cut.is_none(), "Secret {name} was released in spite of {cut:?}");
    *noted = (secret["metadata"]["uid"].clone(), if was_protected { now } else { BTreeSet::new() });
    Ok(())
}

async fn read(fixture: &Fixture, secret: &str, heats: BTreeSet<&str>) -> Result<BTreeSet<Tie>> {
    let uid = |object: &Value| text(&object["metadata"]["uid"]).to_owned();
    let mut ties = BTreeSet::new();
    let mounts = |pod: &Value| items(&pod["spec"]["volumes"]).any(|volume| volume["secret"]["secretName"] == secret);
    for pod in fixture.pods().list_where("fieldSelector=status.phase=Running").await?.iter().filter(|pod| mounts(pod)) {
        ties.extend(
            fixture.guards().list().await?.iter().map(|guard| Tie::Mounted { pod: uid(pod), guard: uid(guard) }),
        );
    }
    for name in heats {
        let Some(heat) = fixture.objects(HEATS).find(name).await? else { continue };
        let (spec, status, generation) = (&heat["spec"], &heat["status"], &heat["metadata"]["generation"]);
        let names_it = spec["auth"]["applicationCredentialSecret"] == secret || spec["credential"] == secret;
        let is_ready = status["observedGeneration"] == *generation && status["conditions"][0]["status"] == "True";
        let tie = Tie::Leaving { heat: name.to_owned(), generation: generation.as_i64().unwrap_or_default() };
        ties.extend((!names_it && !is_ready).then_some(tie));
    }
    Ok(ties)
}
