//! The scenarios that are also played under faults.

use anyhow::{Context, Result};
use handover_lab::{FaultScenario, Objects, TestEnv, keystone::Keystone};
use handover_runtime::lock;
use serde_json::{Value, json};

use crate::{
    cloud::Consumers,
    fixture::{API, Fixture, holders, key, text},
};

/// Each scenario, and the writes that it is sure to make.
const MAIN: [(&str, usize); 11] = [
    ("the_new_secret_is_held_at_once_and_the_old_until_the_rollout_is_proven", 7),
    ("a_deployment_holds_its_old_secret_until_the_new_pods_are_ready", 7),
    ("a_running_pod_keeps_its_secret_under_a_profile_without_pods", 6),
    ("a_guard_that_is_created_before_the_old_one_goes_inherits_its_holds", 8),
    ("a_secret_whose_annotations_are_full_is_held_all_the_same", 6),
    ("two_rotations_wait_for_a_stuck_consumer", 35),
    ("deletion_waits_for_pods_and_then_revokes", 25),
    ("the_quick_start_over_a_real_cloud_conf_loses_nothing", 35),
    ("deletion_waits_for_a_pod_that_uses_a_copy", 25),
    ("an_expiry_and_a_deletion_that_no_issuer_handles_are_reported", 4),
    (WITHOUT_CRDS, 8),
];
/// Only its Secrets can be restored or compared, since our kinds go.
const WITHOUT_CRDS: &str = "deleting_all_crds_ends_and_revokes_and_releases_nothing_in_use";

/// The main scenarios, for the fault runs.
pub fn subjects() -> Result<Vec<FaultScenario>> {
    let subject = |(name, writes)| {
        let scenario = crate::all().into_iter().find(|scenario| scenario.name == name);
        let scenario = scenario.with_context(|| format!("no scenario is named {name}"))?;
        Ok(match name {
            WITHOUT_CRDS => {
                FaultScenario::new(scenario, writes, |env| vec![Fixture::of(env).secrets()], built_in_state)
            }
            _ => FaultScenario::new(scenario, writes, held, end_state),
        })
    };
    MAIN.into_iter().map(subject).collect()
}

fn held(env: &TestEnv) -> Vec<Objects> {
    vec![Fixture::of(env).secrets(), Fixture::of(env).guards()]
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

async fn end_state(env: &TestEnv) -> Result<Value> {
    let (fixture, mut state) = (Fixture::of(env), built_in_state(env).await?);
    for guard in fixture.guards().list().await? {
        state["guards"][name(&guard)] = guard["status"].clone();
    }
    for resource in fixture.objects(&format!("{API}/applicationcredentials")).list().await? {
        let status = &resource["status"];
        state["resources"][name(&resource)] = json!({
            "finalizers": resource["metadata"]["finalizers"],
            "conditions": status["conditions"],
            "ledger": [status["previous"], status["current"]["id"], status["pending"], status["refusedLogins"]],
        });
    }
    Ok(state)
}

/// What is in Keystone, and in the kinds that need no CRD.
async fn built_in_state(env: &TestEnv) -> Result<Value> {
    let (fixture, mut state) = (Fixture::of(env), json!({}));
    for secret in fixture.secrets().list().await? {
        let (finalizers, credential) = (&secret["metadata"]["finalizers"], key(&secret, "AC_ID").ok());
        state["secrets"][name(&secret)] =
            json!({"finalizers": finalizers, "holders": holders(&secret), "credential": credential});
    }
    for deployment in fixture.deployments().list().await? {
        state["templates"][name(&deployment)] = deployment["spec"]["template"]["metadata"]["annotations"].clone();
    }
    let user = lock(&env.state::<std::sync::Mutex<Consumers>>()).watched.clone();
    if let Some(user) = user {
        let credentials = Keystone::shared().await?.credentials(&user).await?;
        state["keystone"] = credentials.iter().map(|credential| credential["id"].clone()).collect();
    }
    Ok(state)
}
