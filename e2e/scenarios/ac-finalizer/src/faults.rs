//! The scenarios that are also played under faults.

use anyhow::{Context, Result};
use handover_common::lock;
use handover_lab::{Objects, Stage, Subject, keystone::Keystone};
use serde_json::{Value, json};

use crate::{
    cloud::Consumers,
    site::{API, Site, holders, key, text},
};

/// Each scenario, and the writes that it is sure to make.
const MAIN: [(&str, usize); 9] = [
    ("the_new_secret_is_held_at_once_and_the_old_until_the_rollout_is_proven", 7),
    ("a_deployment_holds_its_old_secret_until_the_new_pods_are_ready", 7),
    ("a_running_pod_keeps_its_secret_under_a_profile_without_pods", 6),
    ("a_guard_that_is_created_before_the_old_one_goes_inherits_its_holds", 8),
    ("a_secret_whose_annotations_are_full_is_held_all_the_same", 6),
    ("two_rotations_wait_for_a_stuck_consumer", 35),
    ("deletion_waits_for_pods_and_then_revokes", 25),
    ("the_quick_start_over_a_real_cloud_conf_loses_nothing", 35),
    ("deletion_waits_for_a_pod_that_uses_a_copy", 25),
];

/// The main scenarios, for the fault runs.
pub fn subjects() -> Result<Vec<Subject>> {
    let subject = |(name, writes)| {
        let scenario = crate::all().into_iter().find(|scenario| scenario.name == name);
        Ok(Subject::new(scenario.with_context(|| format!("no scenario is named {name}"))?, writes, held, end_state))
    };
    MAIN.into_iter().map(subject).collect()
}

fn held(stage: &Stage) -> Vec<Objects> {
    vec![Site::of(stage).secrets(), Site::of(stage).guards()]
}

async fn end_state(stage: &Stage) -> Result<Value> {
    let site = Site::of(stage);
    let name = |object: &Value| text(&object["metadata"]["name"]).to_owned();
    let mut state = json!({});
    for secret in site.secrets().list().await? {
        let (finalizers, credential) = (&secret["metadata"]["finalizers"], key(&secret, "AC_ID").ok());
        state["secrets"][name(&secret)] =
            json!({"finalizers": finalizers, "holders": holders(&secret), "credential": credential});
    }
    for guard in site.guards().list().await? {
        state["guards"][name(&guard)] = guard["status"].clone();
    }
    for deployment in site.deployments().list().await? {
        state["templates"][name(&deployment)] = deployment["spec"]["template"]["metadata"]["annotations"].clone();
    }
    for resource in site.objects(&format!("{API}/applicationcredentials")).list().await? {
        let status = &resource["status"];
        state["resources"][name(&resource)] = json!({
            "finalizers": resource["metadata"]["finalizers"],
            "conditions": status["conditions"],
            "ledger": [status["previous"], status["current"]["id"], status["pending"], status["refusedLogins"]],
        });
    }
    let user = lock(&stage.state::<std::sync::Mutex<Consumers>>()).watched.clone();
    if let Some(user) = user {
        let credentials = Keystone::shared().await?.credentials(&user).await?;
        state["keystone"] = credentials.iter().map(|credential| credential["id"].clone()).collect();
    }
    Ok(state)
}
