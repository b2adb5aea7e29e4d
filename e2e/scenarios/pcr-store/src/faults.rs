//! The scenarios that are also played under faults.

use anyhow::{Context, Result};
use handover_lab::{Objects, Stage, Subject, scenarios};
use pcr_store::trustee::wanted::NAMES;
use serde_json::{Value, json};

use crate::{
    act,
    delivery::keys_are_trusted_changed_and_withdrawn,
    world::{self, GROUP, rule},
};

/// The main scenarios, for the fault runs.
pub fn subjects() -> Vec<Subject> {
    let scenarios = [act()].into_iter().chain(scenarios![rule => keys_are_trusted_changed_and_withdrawn]);
    scenarios.map(|scenario| Subject::new(scenario, 40, resources, end_state)).collect()
}

fn resources(stage: &Stage) -> Vec<Objects> {
    ["approvedimages", "attestationkeys", "trustees"].map(|plural| stage.objects(&format!("{GROUP}/{plural}"))).into()
}

async fn end_state(stage: &Stage) -> Result<Value> {
    let verifier = world::verifier(stage).context("there is no verifier")?;
    let mut state = json!({"has a policy": verifier.has_policy()});
    for name in NAMES {
        state["trustee"][name] = verifier.read(name).await?;
    }
    for collection in resources(stage) {
        for object in collection.list().await? {
            let (metadata, status) = (&object["metadata"], &object["status"]);
            state[format!("{}/{}", object["kind"], metadata["name"]).replace('"', "")] = json!({
                "finalizers": metadata["finalizers"],
                "conditions": status["conditions"],
                "pcrs": ([4, 7, 14].map(|id| world::pcr(&object, id))),
                "key": status["akPublic"],
            });
        }
    }
    Ok(state)
}
