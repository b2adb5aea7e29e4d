//! What is issued, when, and in what form.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, output, pki::Authority, registry::behind_tls, scenarios, workspace};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{
        API, Fixture, ensure_mentions, expect_condition, expect_event, expect_gone, expect_metric, finalizers, items,
        key, text,
    },
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        the_real_openstack_client_works_with_what_is_written,
        a_changed_spec_gets_a_new_credential_and_suspend_holds_it_back,
        clouds_yaml_is_read_as_people_write_it,
        a_private_ca_is_trusted_and_passed_on,
        an_existing_secret_is_taken_over_only_with_adopt,
        a_lost_secret_or_credential_is_replaced,
        the_issuer_is_off_by_default,
    ]
}

async fn the_real_openstack_client_works_with_what_is_written(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let example = fs_err::read_to_string(workspace::root().join("deploy/ac-finalizer/examples/cloud-config.yaml"))?;
    let mut spec = serde_saphyr::from_str::<Value>(&example)?["spec"].take();
    spec["target"]["env"] = json!(true);
    let id = cloud.issue(spec).await?;
    let secret = cloud.published(TARGET, &id).await?;
    cloud.condition("Ready", "Issued").await?;
    expect_event(env, RESOURCE, "Issued").await?;
    expect_metric(env, "handover_ac_credential_expiry_timestamp_seconds", &[("state", "current")], |at| at > 0.0)
        .await?;

    let mut by_file = cloud.keystone.client();
    by_file
        .env("OS_CLIENT_CONFIG_FILE", env.write("clouds.yaml", key(&secret, "clouds.yaml")?)?)
        .env("OS_CLOUD", "openstack");
    let mut by_variables = cloud.keystone.client();
    for name in
        secret["data"].as_object().into_iter().flatten().map(|(name, _)| name).filter(|name| name.starts_with("OS_"))
    {
        by_variables.env(name, key(&secret, name)?);
    }
    for mut client in [by_file, by_variables] {
        client.args(["token", "issue", "--format=value", "--column=project_id"]);
        ensure!(
            output(client, "").await?.trim() == cloud.user.project_id,
            "the client got a token for another project"
        );
    }

    let conf = key(&secret, "cloud.conf")?;
    ensure_mentions(&conf, &format!("application-credential-id={id}\n"))?;
    ensure_mentions(&conf, "region=RegionOne\n\n[BlockStorage]\nrescan-on-resize=true\n")?;
    ensure!(!(conf + &key(&secret, "clouds.yaml")?).contains("project"), "a scope was rendered");
    ensure!(
        !secret["metadata"]["labels"].to_string().contains("application-credential"),
        "keystone-operator would collect it"
    );
    Ok(())
}

async fn a_changed_spec_gets_a_new_credential_and_suspend_holds_it_back(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let first = cloud.issue(json!({})).await?;
    cloud.change(json!({"renewBefore": "1d", "restartConsumers": true})).await?;
    ensure_mentions(&cloud.condition("Ready", "Issued").await?, &first)?;

    let rule = json!({"service": "compute", "method": "GET", "path": "/v2.1/servers/*"});
    cloud.change(json!({"suspend": true, "roles": ["reader"], "accessRules": [rule], "unrestricted": true})).await?;
    cloud.condition("Ready", "Suspended").await?;
    cloud.keystone_has(&[&first]).await?;

    cloud.change(json!({"suspend": false})).await?;
    let second = cloud.after(&first).await?;
    cloud.published(TARGET, &second).await?;
    let described = cloud.described(&second).await?;
    let roles: Vec<&str> = items(&described["roles"]).map(|role| text(&role["name"])).collect();
    ensure!(roles == ["reader"] && described["unrestricted"] == true, "{described}");
    ensure!(described["access_rules"][0]["path"] == rule["path"], "{described}");

    env.say("A new target gets a new credential, and the old Secret goes with the old one.");
    cloud.change(json!({"target": {"name": "moved"}})).await?;
    let third = cloud.after(&second).await?;
    cloud.keystone_has(&[&third]).await?;
    expect_gone(&cloud.fixture.secrets(), TARGET).await?;

    cloud.change(json!({"renewBefore": "99d"})).await?;
    ensure_mentions(&cloud.condition("Stalled", "InvalidSpec").await?, "renewBefore")?;
    cloud.change(json!({"renewBefore": null, "target": {"templates": {"a.conf": "{{ typo }}"}}})).await?;
    ensure_mentions(&cloud.condition("Stalled", "InvalidSpec").await?, "undefined")?;
    let refused =
        cloud.change(json!({"target": {"immutable": true}})).await.err().context("a contradiction was accepted")?;
    ensure_mentions(&format!("{refused:#}"), "restartConsumers")?;
    cloud.change(json!({"target": {"templates": null}})).await?;
    ensure_mentions(&cloud.condition("Ready", "Issued").await?, &third)
}

async fn clouds_yaml_is_read_as_people_write_it(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let (user, address) = (&cloud.user, cloud.address);
    let by_ids = format!(
        "  by-ids:\n    auth: {{auth_url: 'http://{address}/v3/', user_id: {}, password: {}, project_id: {}}}\n",
        user.id, user.password, user.project_id
    );
    let from_windows =
        format!("\u{feff}{}{by_ids}", cloud.clouds_yaml(&format!("http://{address}/"))).replace('\n', "\r\n");
    cloud.set_login(json!({"clouds.yaml": from_windows, "cacert": "\n"})).await?;
    cloud.create(json!({"unrestricted": true})).await?;
    ensure_mentions(&cloud.condition("Ready", "InvalidCloudsYaml").await?, "one of: by-ids, openstack")?;

    let mut id = String::new();
    for name in ["openstack", "by-ids"] {
        cloud.change(json!({"authSecretRef": {"cloud": name}})).await?;
        id = cloud.after(&id).await?;
        ensure_mentions(&key(&cloud.published(TARGET, &id).await?, "clouds.yaml")?, name)?;
    }

    env.say("An unrestricted credential can itself be a login.");
    let spec = json!({"authSecretRef": {"name": TARGET}, "target": {"name": "child"}});
    cloud
        .resources
        .create(
            &json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": "child"}, "spec": spec}),
        )
        .await?;
    cloud.fixture.held(TARGET, &["ApplicationCredential/child"]).await?;
    expect_condition(&cloud.resources, "child", "Ready", "Issued").await.map(drop)
}

async fn a_private_ca_is_trusted_and_passed_on(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let authority = Authority::new()?;
    let (address, _front) = behind_tls(cloud.address, &authority.issue(&["127.0.0.1"])?).await?;
    let clouds = cloud.clouds_yaml(&format!("https://{address}")) + "    verify: false\n";
    cloud.set_login(json!({"clouds.yaml": clouds, "cacert": Authority::new()?.certificate()})).await?;
    cloud.create(json!({"target": {"name": TARGET, "caFile": "/etc/openstack/cacert"}})).await?;
    ensure_mentions(&cloud.condition("Ready", "KeystoneUnreachable").await?, "certificate")?;

    cloud.set_login(json!({"clouds.yaml": clouds, "cacert": authority.certificate()})).await?;
    let secret = cloud.published(TARGET, &cloud.after("").await?).await?;
    ensure!(key(&secret, "cacert")? == authority.certificate(), "the CA was not passed on");
    ensure_mentions(&key(&secret, "clouds.yaml")?, "cacert: \"/etc/openstack/cacert\"")
}

async fn an_existing_secret_is_taken_over_only_with_adopt(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let metadata = json!({"name": TARGET, "labels": {"application-credentials": "true"}});
    fixture
        .secrets()
        .create(&json!({"metadata": metadata, "stringData": {"AC_ID": "mine", "notes": "keep me"}}))
        .await?;
    cloud.create(json!({})).await?;
    ensure_mentions(&cloud.condition("Ready", "TargetConflict").await?, "keystone-operator")?;
    fixture.secrets().patch(TARGET, &json!({"metadata": {"labels": null}})).await?;
    cloud.status("a hint at adopt", |status| status["conditions"].to_string().contains("set target.adopt")).await?;
    ensure!(key(&fixture.secrets().get(TARGET).await?, "AC_ID")? == "mine", "the Secret was overwritten");
    cloud.keystone_has(&[]).await?;

    cloud.change(json!({"target": {"adopt": true}})).await?;
    let secret = cloud.published(TARGET, &cloud.after("").await?).await?;
    ensure!(key(&secret, "notes")? == "keep me", "the user's key is lost");

    let spec = json!({"authSecretRef": {"name": LOGIN}, "target": {"name": TARGET, "adopt": true}});
    cloud
        .resources
        .create(
            &json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": "rival"}, "spec": spec}),
        )
        .await?;
    ensure_mentions(&expect_condition(&cloud.resources, "rival", "Ready", "TargetConflict").await?, "belongs to")?;
    cloud.resources.delete("rival").await?;

    cloud.resources.delete(RESOURCE).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    let left = fixture.secrets().get(TARGET).await?;
    ensure!(key(&left, "notes")? == "keep me" && key(&left, "AC_SECRET").is_err(), "only our keys should have gone");
    cloud.keystone_has(&[]).await
}

async fn a_lost_secret_or_credential_is_replaced(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().value("issuer", json!({"enabled": true, "verifyInterval": "1s"})).start().await?;
    let cloud = Cloud::new(&fixture).await?;
    let first = cloud.issue(json!({})).await?;
    fixture.secrets().delete(TARGET).await?;
    let second = cloud.after(&first).await?;
    fixture.secrets().patch(TARGET, &json!({"stringData": {"clouds.yaml": "edited"}})).await?;
    let third = cloud.after(&second).await?;
    cloud.revoke(&third).await?;
    let fourth = cloud.after(&third).await?;
    cloud.published(TARGET, &fourth).await?;
    cloud.keystone_has(&[&fourth]).await?;
    expect_metric(env, "handover_ac_credentials_issued_total", &[("reason", "SecretChanged")], |count| count == 2.0)
        .await?;
    expect_metric(env, "handover_ac_credentials_issued_total", &[("reason", "Refused")], |count| count == 1.0).await
}

async fn the_issuer_is_off_by_default(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    let cloud = Cloud::new(&fixture).await?;
    cloud.create(json!({})).await?;
    fixture.guard(json!({"pods": {"secretSelector": {}}})).await?;
    fixture.guard_is("Guarding").await?;
    let resource = cloud.resources.get(RESOURCE).await?;
    ensure!(resource["status"].is_null() && finalizers(&resource).is_empty(), "it was acted on: {resource}");
    Ok(())
}
