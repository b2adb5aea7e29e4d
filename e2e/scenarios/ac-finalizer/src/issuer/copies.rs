//! Copies of an issued Secret in other namespaces, and namespaces that cannot be seen.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, RESOURCE, TARGET, nothing_in_use_is_revoked, transplanted},
    fixture::{Fixture, ensure_mentions, expect_gone, text},
};

const COPY: &str = "copy";

pub fn scenarios() -> Vec<Scenario> {
    let shared = scenarios![nothing_in_use_is_revoked =>
        deletion_waits_for_a_pod_that_uses_a_copy,
        a_copy_that_is_kept_in_step_holds_what_its_pods_have_read,
        a_namespace_that_cannot_be_seen_stops_revocations_alone_until_it_is_gone,
    ];
    let alone =
        scenarios![nothing_in_use_is_revoked => a_drill_anywhere_in_the_cluster_and_its_original_spare_each_other];
    shared.into_iter().chain(alone.into_iter().map(Scenario::alone)).collect()
}

/// Makes or updates a copy of the target that has these parts of its metadata.
async fn copy(from: &Cloud, to: &Cloud, kept: &[&str]) -> Result<()> {
    let mut copy = transplanted(&from.fixture.secrets().get(TARGET).await?);
    let original = copy["metadata"].take();
    copy["metadata"] = kept.iter().map(|&field| (field, original[field].clone())).collect();
    copy["metadata"]["name"] = json!(COPY);
    to.fixture.secrets().apply(&copy).await.map(drop)
}

pub async fn next_second() -> Result<()> {
    let start = Timestamp::now().as_second();
    until("the next second", async || {
        ensure!(Timestamp::now().as_second() > start);
        Ok(())
    })
    .await
}

async fn deletion_waits_for_a_pod_that_uses_a_copy(env: &TestEnv) -> Result<()> {
    let (_, cloud, other) = Cloud::start_with_neighbour(env).await?;
    let id = cloud.issue(json!({})).await?;
    copy(&cloud, &other, &["labels", "annotations"]).await?;
    other.fixture.run_pod("user", COPY).await?;
    other.fixture.held(COPY, &["Pod/user"]).await?;

    cloud.resources.delete(RESOURCE).await?;
    let waits = format!("the copy {}/{COPY}: Pod/user", other.fixture.namespace);
    // While a read is refused, the message names that instead.
    until("the copy to be named", async || ensure_mentions(&cloud.condition("Ready", "InUse").await?, &waits)).await?;
    let told = env.events(RESOURCE, "InUse").await?.concat();
    ensure!(!told.contains("Pod/user"), "an Event names another namespace's pod: {told}");
    cloud.published(TARGET, &id).await?;
    other.fixture.released_by(&[COPY], other.fixture.pods().delete("user")).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    cloud.keystone_has(&[]).await?;
    other.fixture.secrets().get(COPY).await.map(drop)
}

async fn a_copy_that_is_kept_in_step_holds_what_its_pods_have_read(env: &TestEnv) -> Result<()> {
    let (controller, cloud, other) = Cloud::start_with_neighbour(env).await?;
    let mut old = cloud.issue(json!({})).await?;
    for kept in ["annotations", "labels"] {
        env.say(format!("The copy has only the {kept} of its original."));
        copy(&cloud, &other, &[kept]).await?;
        other.fixture.run_pod("early", COPY).await?;
        let new = cloud.renew(&old).await?;
        cloud.kept(&old, "Pod/early uses").await?;

        env.say("New content is not adoption there either, also for a controller that never saw the old.");
        next_second().await?;
        copy(&cloud, &other, &[kept]).await?;
        controller.restart(env).await?;
        cloud.kept(&old, "Pod/early started before").await?;
        next_second().await?;
        other.fixture.run_pod("late", COPY).await?;
        other.fixture.pods().delete("early").await?;
        cloud.keystone_has(&[&new]).await?;
        other.fixture.pods().delete("late").await?;
        expect_gone(&other.fixture.pods(), "late").await?;
        old = new;
    }
    Ok(())
}

async fn a_namespace_that_cannot_be_seen_stops_revocations_alone_until_it_is_gone(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (controller, cloud, other) = Cloud::start_with_neighbour(env).await?;
    let first = cloud.issue(json!({})).await?;
    copy(&cloud, &other, &["annotations"]).await?;
    other.fixture.run_pod("hidden", COPY).await?;
    let bindings = other.fixture.objects("rbac.authorization.k8s.io/v1/rolebindings");
    for binding in bindings.list().await? {
        bindings.delete(text(&binding["metadata"]["name"])).await?;
    }

    env.say("Renewals go on, while its watches are still open and after a restart.");
    let unseen = format!("namespace {} may have a copy", other.fixture.namespace);
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, &unseen).await?;
    controller.restart(env).await?;
    let third = cloud.renew(&second).await?;
    cloud.kept(&second, &unseen).await?;
    cloud.condition("Ready", "Issued").await?;

    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&other.fixture.namespace).await?;
    expect_gone(&namespaces, &other.fixture.namespace).await?;
    let fourth = cloud.renew(&third).await?;
    cloud.keystone_has(&[&fourth]).await
}

async fn a_drill_anywhere_in_the_cluster_and_its_original_spare_each_other(env: &TestEnv) -> Result<()> {
    let cloud = Cloud::new(&Fixture::of(env)).await?;
    let controller = cloud.fixture.launch().cluster_wide().value("issuer", json!({"enabled": true})).start().await?;
    let (first, drill) = (cloud.issue(json!({})).await?, cloud.neighbour().await?);
    let mut backup = cloud.back_up().await?;
    cloud.fixture.run_pod("production", TARGET).await?;
    backup.resource["spec"]["suspend"] = json!(true);
    drill.restore(&backup, &controller).await?;
    drill.fixture.run_pod("drill", TARGET).await?;

    env.say("The drill overwrites its copy. Its ledger still tells the original who has read it.");
    drill.change(json!({"suspend": false})).await?;
    drill.after(&first).await?;
    let second = cloud.renew(&first).await?;
    cloud.fixture.pods().delete("production").await?;
    cloud.fixture.run_pod("successor", TARGET).await?;
    let only_drill = |status: &Value| text(&status["previous"][0]["blockedBy"]).starts_with("the copy");
    cloud.status("a wait for the drill", only_drill).await?;
    cloud.kept(&first, "Pod/drill started before").await?;

    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&drill.fixture.namespace).await?;
    expect_gone(&namespaces, &drill.fixture.namespace).await?;
    cloud.keystone_has(&[&second]).await
}
