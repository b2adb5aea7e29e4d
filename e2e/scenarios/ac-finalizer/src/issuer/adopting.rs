//! `target.adopt` over what users and other resources have.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, output, scenarios, workspace};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions, expect_condition, expect_event, key, text},
};

const CONF: &str = "\u{feff}# Ask the platform team\r\n[Global]\r\nauth-url = http://old.invalid\r\nusername = csi\r\n\
    password = the-password-of-csi\r\ntenant-name = shop\r\nregion = RegionOne ; the only one\r\n\r\n[LoadBalancer]\r\n\
    floating-network-id = 1234\r\n\r\n[BlockStorage]\r\nrescan-on-resize = false\r\n";
const OTHER_CLOUD: &str =
    "  # Keep this one\n  staging:\n    auth: {auth_url: 'http://staging.invalid', password: 007}\n";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        the_quick_start_over_a_real_cloud_conf_loses_nothing,
        what_another_resource_needs_is_never_adopted,
    ]
}

async fn the_quick_start_over_a_real_cloud_conf_loses_nothing(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let secrets = cloud.fixture.secrets();
    env.register_secret("the-password-of-csi");
    let clouds = cloud.clouds_yaml("http://old.invalid") + "    verify: true # always\n" + OTHER_CLOUD;
    let files = json!({"cloud.conf": CONF, "clouds.yaml": clouds, "notes": "keep me"});
    secrets.create(&json!({"metadata": {"name": TARGET}, "stringData": files})).await?;
    secrets.create(&json!({"metadata": {"name": format!("{TARGET}-original-1")}, "stringData": {"a": "b"}})).await?;
    let example = fs_err::read_to_string(workspace::root().join("deploy/ac-finalizer/examples/cloud-config.yaml"))?;
    let mut spec = serde_saphyr::from_str::<Value>(&example)?["spec"].take();
    spec["target"]["adopt"] = json!(true);

    let has_the_users = |secret: &Value| {
        let (conf, clouds) = (key(secret, "cloud.conf")?, key(secret, "clouds.yaml")?);
        ensure!(conf.starts_with("\u{feff}# Ask the platform team\r\n[Global]\r\n"), "the start of the file is lost");
        ensure_mentions(&conf, "region = RegionOne ; the only one\r\n")?;
        ensure_mentions(&conf, "[LoadBalancer]\r\nfloating-network-id = 1234\r\n\r\n[BlockStorage]\r\n")?;
        ensure!(conf.contains("rescan-on-resize = false") && !conf.contains("=true"), "the template won");
        ensure!(!conf.contains("password") && !conf.contains("tenant"), "the old login would still be used");
        ensure!(clouds.contains("verify: true # always\n") && clouds.ends_with(OTHER_CLOUD), "clouds.yaml lost some");
        ensure!(key(secret, "notes")? == "keep me", "the user's key is lost");
        Ok(conf)
    };
    let first = cloud.issue(spec).await?;
    let conf = has_the_users(&cloud.published(TARGET, &first).await?)?;
    ensure_mentions(&conf, &format!("application-credential-id={first}\r\n"))?;

    env.say("A later edit is no reason for a new credential, and outlasts the next.");
    secrets.patch(TARGET, &json!({"stringData": {"cloud.conf": conf + "[Route]\r\nrouter-id = 7\r\n"}})).await?;
    let second = cloud.renew(&first).await?;
    cloud.status("a renewal on request", |status| status["current"]["reason"] == "Requested").await?;
    let secret = cloud.published(TARGET, &second).await?;
    let conf = has_the_users(&secret)?;
    ensure!(conf.contains(&second) && conf.contains(&key(&secret, "AC_SECRET")?), "it lacks the new credential");
    ensure!(conf.ends_with("router-id = 7\r\n") && !conf.contains(&first), "the edit is lost");
    let mut client = cloud.keystone.client();
    client.env("OS_CLIENT_CONFIG_FILE", env.write("clouds.yaml", key(&secret, "clouds.yaml")?)?);
    client.args(["--os-cloud=openstack", "token", "issue", "--format=value", "--column=project_id"]);
    ensure!(output(client, "").await?.trim() == cloud.user.project_id, "the merged clouds.yaml does not log in");

    env.say("Deletion takes out the credential alone. One Secret has the files as they were.");
    cloud.delete().await?;
    ensure!(!has_the_users(&secrets.get(TARGET).await?)?.contains(&second), "the dead credential is left");
    let original = secrets.get(&format!("{TARGET}-original-2")).await?;
    ensure!(key(&original, "cloud.conf")? == CONF && key(&original, "clouds.yaml")? == clouds, "it differs");
    ensure!(secrets.list().await?.len() == 4, "there is more than one new original");
    // Under faults, the Event itself may be the write that is lost.
    if !env.has_faults() {
        ensure_mentions(&expect_event(env, RESOURCE, "Adopted").await?, text(&original["metadata"]["name"]))?;
    }
    Ok(())
}

async fn what_another_resource_needs_is_never_adopted(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let (secrets, clouds) = (cloud.fixture.secrets(), cloud.clouds_yaml(&format!("http://{}", cloud.address)));
    let adopting = |name: &str| json!({"target": {"name": name, "adopt": true}});
    let refused = async |name: &str, why: &str| {
        ensure_mentions(&expect_condition(&cloud.resources, name, "Ready", "TargetConflict").await?, why)
    };

    env.say("The login of a resource that has not held it yet.");
    secrets.create(&json!({"metadata": {"name": "theirs"}, "stringData": {"clouds.yaml": clouds}})).await?;
    cloud.create_named("idle", json!({"authSecretRef": {"name": "theirs"}, "suspend": true})).await?;
    cloud.create_named("taker", adopting("theirs")).await?;
    refused("taker", "is the login of ApplicationCredential idle").await?;
    ensure!(key(&secrets.get("theirs").await?, "clouds.yaml")? == clouds, "the login was overwritten");
    cloud.keystone_has(&[]).await?;

    env.say("A target that has lost its marks, as to a tool that applies the Secret anew.");
    secrets.create(&json!({"metadata": {"name": TARGET}, "stringData": {"notes": "mine"}})).await?;
    let first = cloud.issue(adopting(TARGET)).await?;
    cloud.change(json!({"suspend": true})).await?;
    cloud.condition("Ready", "Suspended").await?;
    secrets.patch(TARGET, &json!({"metadata": {"labels": null, "annotations": null}})).await?;
    cloud.create_named("rival", adopting(TARGET)).await?;
    refused("rival", "belongs to ApplicationCredential cloud").await?;
    cloud.resources.delete("rival").await?;
    cloud.change(json!({"suspend": false})).await?;
    let second = cloud.after(&first).await?;

    env.say("An adopted Secret that is given the login of a resource which comes later.");
    cloud.create_named("later", json!({"authSecretRef": {"name": TARGET}, "suspend": true})).await?;
    secrets.patch(TARGET, &json!({"stringData": {"clouds.yaml": clouds}})).await?;
    cloud.request(&second).await?;
    refused(RESOURCE, "is the login of ApplicationCredential later").await?;
    ensure!(key(&secrets.get(TARGET).await?, "clouds.yaml")? == clouds, "the later login was overwritten");
    cloud.keystone_has(&[&second]).await
}
