//! The scenarios that are also played under faults.

use anyhow::Result;
use handover_lab::{FaultScenario, Objects, TestEnv, scenarios};
use serde_json::{Value, json};

use crate::{
    cases::{
        basics::{
            every_kind_rolls_once_however_it_uses_the_secret,
            named_secrets_and_configmaps_are_followed_whatever_they_hold,
        },
        releases::a_release_asks_takes_over_and_answers,
    },
    demo,
    fixture::{Fixture, rule},
};

/// The main scenarios, for the fault runs.
pub fn subjects() -> Vec<FaultScenario> {
    let cases = scenarios![rule =>
        every_kind_rolls_once_however_it_uses_the_secret,
        named_secrets_and_configmaps_are_followed_whatever_they_hold,
        a_release_asks_takes_over_and_answers,
    ];
    let scenarios = [demo::act()].into_iter().chain(cases);
    scenarios
        .zip([8, 12, 8, 8])
        .map(|(scenario, writes)| FaultScenario::new(scenario, writes, sources, end_state))
        .collect()
}

/// Not before the adoption: a pod that is older than a source that was never seen is rightly in doubt for good.
fn sources(env: &TestEnv) -> Vec<Objects> {
    if !Fixture::on(env).all_are_adopted() {
        return Vec::new();
    }
    vec![env.objects("v1/secrets"), env.objects("v1/configmaps")]
}

async fn end_state(env: &TestEnv) -> Result<Value> {
    let fixture = Fixture::on(env);
    let mut workloads = Vec::new();
    for name in fixture.names() {
        let workload = fixture.get(&name).await?;
        let record = fixture.record(&name).await?;
        let pods = fixture.pods(&name).await?;
        workloads.push(json!({
            "name": name,
            "rolls": fixture.rolls(&name).await?,
            "template": workload["spec"]["template"]["metadata"]["annotations"],
            "pods": pods.iter().map(|pod| &pod["metadata"]["annotations"]).collect::<Vec<_>>(),
            "record": {"pending": record["pending"], "stamp": record["roll"]["stamp"], "landed": record["roll"]["landed"]},
            "servedBy": record["servedBy"],
            "current": fixture.metric("workload_state", &name, &[("state", "current")]).await?,
        }));
    }
    let secrets: Vec<Value> = fixture.secrets().list().await?.iter().map(|s| s["metadata"]["name"].clone()).collect();
    Ok(json!({"workloads": workloads, "secrets": secrets}))
}
