//! A new image for a managed Trustee.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, until};
use pcr_store::{
    api::TRUSTEE_LABEL,
    managed::rollout::{FAILED, LAST_GOOD},
};
use serde_json::json;

use super::{
    FIRST, NAME, SECOND, field_becomes,
    pod::{FUSSY, MISSING},
    start,
};
use crate::{
    fixture::{Fixture, condition, gone, message, reaches, ready, remove},
    restore::backed_up,
};

const TRIAL: &str = "main-kbs-trial";
const IMAGE: &str = "/spec/template/spec/containers/0/image";

/// Makes a Deployment's deadline pass, by telling its controller that the last progress was long ago.
async fn let_the_deadline_pass(env: &TestEnv, name: &str) -> Result<()> {
    let deployments = env.objects("apps/v1/deployments");
    until("the deadline to pass", async || {
        let mut deployment = deployments.get(name).await?;
        let status = &deployment["status"];
        ensure!(status["updatedReplicas"] == 1 && status["observedGeneration"] == deployment["metadata"]["generation"]);
        let all = deployment["status"]["conditions"].as_array_mut().context("it has no conditions")?;
        let progressing = all.iter().find(|it| it["type"] == "Progressing").context("it has not begun")?;
        ensure!(progressing["status"] == "True");
        // Now and then that controller never times the rollout. pcr-store then goes by how long no pod was available.
        let (type_, status, time) = match progressing["reason"].as_str() {
            Some("NewReplicaSetAvailable") => ("Available", "False", "lastTransitionTime"),
            _ => ("Progressing", "True", "lastUpdateTime"),
        };
        let timed = all.iter_mut().find(|it| it["type"] == type_ && it["status"] == status);
        timed.context("the old pod is still available")?[time] = "2020-01-01T00:00:00Z".into();
        let seen = json!({"resourceVersion": deployment["metadata"]["resourceVersion"]});
        deployments.patch(&format!("{name}/status"), &json!({"metadata": seen, "status": deployment["status"]})).await
    })
    .await
    .map(drop)
}

async fn says(fixture: &Fixture, words: &str) -> Result<()> {
    until(words, async || {
        let trustee = reaches(&fixture.trustees, "main", "Deployed", "DeploymentFailed").await?;
        ensure!(message(&trustee, "Deployed").contains(words) && condition(&trustee, "Enforcing")["status"] == "True");
        Ok(())
    })
    .await
}

pub async fn the_last_good_image_serves_while_a_new_one_does_not_start(env: &TestEnv) -> Result<()> {
    let (fixture, mut controller) = start(env, json!({})).await?;
    let (deployments, pods) = (env.objects("apps/v1/deployments"), env.objects("v1/pods"));
    let mut upgrade_to = async |image: &str| {
        controller.process().kill();
        controller = fixture.launch().value("trusteeImage", json!(image)).start().await?;
        anyhow::Ok(())
    };
    ready(&fixture.trustees, "main").await?;
    let pod = pods.list().await?.pop().context("there is no pod")?["metadata"]["name"].take();

    env.say("The new image cannot be pulled. The pod that serves is not touched.");
    upgrade_to(&format!("registry.example/kbs:{MISSING}")).await?;
    let_the_deadline_pass(env, TRIAL).await?;
    says(&fixture, &format!("{FIRST}, serves meanwhile")).await?;
    fixture.publish("os", 1, 1).await?;
    ensure!(pods.get(pod.as_str().unwrap_or_default()).await?["metadata"]["deletionTimestamp"].is_null());

    env.say("The next starts in its trial, and not with the volume. The last good one comes back, and stays.");
    let fussy = format!("registry.example/kbs:{FUSSY}");
    upgrade_to(&fussy).await?;
    field_becomes(&deployments, NAME, IMAGE, &json!(fussy)).await?;
    let_the_deadline_pass(env, NAME).await?;
    let is_back = format!("{FAILED} from Secret {NAME}. The last good image, {FIRST}, serves");
    says(&fixture, &is_back).await?;

    env.say("Even a Trustee that is created again knows both.");
    let again = backed_up(fixture.trustees.get("main").await?);
    remove(&fixture.trustees, "main").await?;
    gone(&deployments, NAME).await?;
    fixture.trustees.create(&again).await?;
    says(&fixture, &is_back).await?;
    ensure!(
        fixture.trustees.get("main").await?["status"]["image"] == FIRST && deployments.find(TRIAL).await?.is_none()
    );
    env.objects("v1/secrets").patch(NAME, &json!({"metadata": {"annotations": {FAILED: null}}})).await?;
    field_becomes(&deployments, NAME, IMAGE, &json!(fussy)).await?;

    upgrade_to(SECOND).await?;
    field_becomes(&fixture.trustees, "main", "/status/image", &json!(SECOND)).await?;
    ready(&fixture.trustees, "main").await?;
    gone(&deployments, TRIAL).await
}

/// For the fault runs, whose proxy speaks plain HTTP. The last good image is an earlier one, as after an upgrade.
pub async fn a_managed_trustee_is_deployed_and_gets_a_new_image(env: &TestEnv) -> Result<()> {
    let metadata = json!({"name": NAME, "labels": {TRUSTEE_LABEL: NAME}, "annotations": {LAST_GOOD: SECOND}});
    env.objects("v1/secrets").create(&json!({"metadata": metadata})).await?;
    let (fixture, _) = start(env, json!({"managed": {"plainHttp": true}})).await?;
    field_becomes(&fixture.trustees, "main", "/status/image", &json!(FIRST)).await?;
    gone(&env.objects("apps/v1/deployments"), TRIAL).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}
