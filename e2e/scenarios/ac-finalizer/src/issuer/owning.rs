//! Restores, claims and forged ledgers: a resource revokes only what it owns.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, output, scenarios};
use handover_runtime::{CLAIM, lock};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions, expect, expect_event, expect_gone, items, text},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        a_restore_drill_that_is_deleted_leaves_the_original_alone,
        a_moved_resource_revokes_what_it_inherited_once_it_is_claimed,
        a_resource_that_is_restored_in_place_is_the_same_owner,
        a_forged_ledger_revokes_nothing_of_anyone_else,
    ]
}

async fn claim(cloud: &Cloud, value: &str) -> Result<()> {
    cloud.resources.patch(RESOURCE, &json!({"metadata": {"annotations": {CLAIM: value}}})).await.map(drop)
}

fn has_inherited(status: &Value) -> bool {
    items(&status["conditions"]).any(|condition| condition["type"] == "Inherited")
}

async fn a_restore_drill_that_is_deleted_leaves_the_original_alone(env: &TestEnv) -> Result<()> {
    let (controller, cloud, drill) = Cloud::start_with_neighbour(env).await?;
    let first = cloud.issue(json!({"revoke": "AtExpiry"})).await?;
    let second = cloud.renew(&first).await?;
    let record = format!("owner {}/{RESOURCE}", cloud.namespace_uid().await?);
    ensure_mentions(text(&cloud.described(&second).await?["description"]), &record)?;
    // No pod uses them, so nothing but their owner keeps them.
    lock(&cloud.consumers()).bystanders.extend([first.clone(), second.clone()]);
    claim(&cloud, &cloud.namespace_uid().await?).await?;
    let mut backup = cloud.back_up().await?;
    backup.resource["spec"]["revoke"] = json!("WhenUnused");

    env.say("The drill gets a credential of its own, and says what it has inherited. The claim is not for it.");
    drill.restore(&backup, &controller).await?;
    let own = drill.after(&second).await?;
    let message = drill.condition("Inherited", "ClaimRequired").await?;
    ensure_mentions(&message, &format!("{CLAIM}={}", drill.namespace_uid().await?))?;
    drill.kept(&second, "belongs to another ApplicationCredential").await?;
    cloud.keystone_has(&[&first, &second, &own]).await?;

    // The controller's Role goes with the namespace, so its holds must have gone first.
    drill.delete().await?;
    let namespaces = env.cluster().objects("v1/namespaces");
    env.expect_forbidden();
    namespaces.delete(&drill.fixture.namespace).await?;
    expect_gone(&namespaces, &drill.fixture.namespace).await?;
    cloud.keystone_has(&[&first, &second]).await?;
    cloud.published(TARGET, &second).await.map(drop)
}

async fn a_moved_resource_revokes_what_it_inherited_once_it_is_claimed(env: &TestEnv) -> Result<()> {
    let (controller, cloud, moved) = Cloud::start_with_neighbour(env).await?;
    let first = cloud.issue(json!({"target": {"name": TARGET, "immutable": true}})).await?;
    let backup = cloud.back_up().await?;
    let inherited = text(&backup.resource["status"]["secretName"]);
    cloud.change(json!({"deletionPolicy": "Orphan"})).await?;
    cloud.delete().await?;

    moved.restore(&backup, &controller).await?;
    let own = moved.after(&first).await?;
    moved.kept(&first, CLAIM).await?;
    moved.published(inherited, &first).await?;

    claim(&moved, &format!(" {}\n", moved.namespace_uid().await?.to_uppercase())).await?;
    moved.keystone_has(&[&own]).await?;
    expect_gone(&moved.fixture.secrets(), inherited).await?;
    moved.status("nothing inherited", |status| !has_inherited(status)).await.map(drop)
}

async fn a_resource_that_is_restored_in_place_is_the_same_owner(env: &TestEnv) -> Result<()> {
    let (controller, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let first = cloud.issue(json!({})).await?;
    let backup = cloud.back_up().await?;
    cloud.change(json!({"deletionPolicy": "Orphan"})).await?;
    cloud.delete().await?;
    for name in [LOGIN, TARGET] {
        cloud.fixture.secrets().delete(name).await?;
        expect_gone(&cloud.fixture.secrets(), name).await?;
    }
    cloud.restore(&backup, &controller).await?;
    let second = cloud.renew(&first).await?;
    cloud.keystone_has(&[&second]).await?;
    ensure!(env.events(RESOURCE, "ClaimRequired").await?.is_empty(), "a claim was asked for");
    cloud.status("a renewal on request", |status| status["current"]["reason"] == "Requested").await.map(drop)
}

async fn a_forged_ledger_revokes_nothing_of_anyone_else(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let own = cloud.issue(json!({})).await?;
    cloud.create_named("other", json!({"deletionPolicy": "Orphan"})).await?;
    let other = expect(&cloud.resources, "other", "issued", |it| it["status"]["current"].is_object()).await?;
    let theirs = &other["status"]["current"];
    // Nothing in the cluster tells of it any more, as if it were another cluster's.
    cloud.resources.delete("other").await?;
    expect_gone(&cloud.resources, "other").await?;
    let mut client = cloud.keystone.client();
    let login = env.write("clouds.yaml", cloud.clouds_yaml(&format!("http://{}/v3", cloud.keystone.address)))?;
    client.env("OS_CLIENT_CONFIG_FILE", login).env("OS_CLOUD", "openstack");
    client.envs(["OS_USER_DOMAIN_ID", "OS_PROJECT_DOMAIN_ID"].map(|name| (name, "default")));
    client.args(["application", "credential", "create", "by-hand", "--format=value", "--column=ID"]);
    let by_hand = output(client, "").await?.trim().to_owned();
    let all = [&*own, text(&theirs["id"]), &by_hand];
    lock(&cloud.consumers()).bystanders.extend(all[1..].iter().map(|&id| id.to_owned()));

    let template = cloud.status("any", |_| true).await?["current"].take();
    let forged = |id: &str, name: &Value| {
        let mut entry = template.clone();
        (entry["id"], entry["name"], entry["secretName"]) = (json!(id), name.clone(), json!("other"));
        entry
    };
    env.say("The ledger lists another resource's credential as old, and as its own.");
    cloud.set_status(json!({"previous": [forged(all[1], &theirs["name"])]})).await?;
    cloud.kept(all[1], text(&theirs["owner"])).await?;
    ensure_mentions(&expect_event(env, RESOURCE, "ClaimRequired").await?, all[1])?;

    env.say("It lists that credential as pending, which would have it tested with the wrong secret and deleted.");
    for digest in [&template["specHash"], &json!("outdated")] {
        let mut pending = forged("", &theirs["name"]);
        (pending["secretName"], pending["specHash"]) = (json!(TARGET), digest.clone());
        cloud.set_status(json!({"previous": null, "pending": pending})).await?;
        cloud.status("nothing pending", |status| status["pending"].is_null()).await?;
    }

    env.say("Not even a claim reaches a credential that a person made, and an ID is never taken for a path.");
    claim(&cloud, &cloud.namespace_uid().await?).await?;
    cloud.set_status(json!({"previous": [forged(&by_hand, &json!("by-hand"))]})).await?;
    cloud.status("the entry dropped", |status| status["previous"].is_null()).await?;
    let path = forged(&format!("../application_credentials/{own}"), &template["name"]);
    cloud.set_status(json!({"previous": [path]})).await?;
    let is_dealt_with = |status: &Value| status["previous"].is_null() || status["conditions"][0]["status"] == "False";
    cloud.status("the entry dropped or refused", is_dealt_with).await?;
    cloud.keystone_has(&all).await?;
    cloud.published("other", all[1]).await.map(drop)
}
