//! Kills, lost replies, and Keystone's refusals.

use anyhow::{Result, ensure};
use handover_lab::{Controller, Scenario, TestEnv, keystone::USER_LIMIT, scenarios, until};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{API, Fixture, ensure_mentions, expect_condition, expect_event, expect_gone, expect_metric},
    gateway::{Fault, Gateway},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        a_kill_after_any_call_leaves_neither_an_orphan_nor_a_duplicate,
        a_lost_reply_is_recovered_and_an_abandoned_credential_is_deleted,
        nothing_is_published_until_it_has_logged_in,
        keystones_refusals_become_conditions_that_name_the_cause,
        two_controllers_at_once_issue_one_credential,
        an_overtaken_controller_leaves_the_published_credential_alone,
        a_credential_that_was_published_unrecorded_outlasts_its_secret,
        a_refused_attempt_does_not_outlast_its_login,
        a_secret_that_is_staged_too_late_is_deleted,
    ]
}

pub async fn behind_a_gateway(env: &TestEnv) -> Result<(Controller, Cloud, Gateway)> {
    let (controller, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let gateway = Gateway::start(cloud.address).await?;
    cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", gateway.address))})).await?;
    Ok((controller, cloud, gateway))
}

pub async fn struck(gateway: &Gateway) -> Result<()> {
    until("the fault to strike", async || {
        ensure!(gateway.has_struck());
        Ok(())
    })
    .await
}

/// Waits until the rotation is over, with one credential in Keystone and no Secret but the login and the target.
async fn settled_on(cloud: &Cloud, id: &str) -> Result<()> {
    let status =
        cloud.status("nothing in hand", |status| status["previous"].is_null() && status["pending"].is_null()).await?;
    ensure!(status["current"]["id"] == id, "one request led to a second credential");
    cloud.keystone_has(&[id]).await?;
    ensure!(cloud.fixture.secrets().list().await?.len() == 2, "a Secret was left behind");
    cloud.published(TARGET, id).await.map(drop)
}

async fn a_kill_after_any_call_leaves_neither_an_orphan_nor_a_duplicate(env: &TestEnv) -> Result<()> {
    let (controller, cloud, gateway) = behind_a_gateway(env).await?;
    let mut current = cloud.issue(json!({})).await?;
    let to_issue = ["check of the password", "login", "search", "creation", "test"];
    let to_revoke = ["second check of the password", "second login", "look-up", "revocation"];
    for (index, call) in to_issue.iter().chain(&to_revoke).enumerate() {
        env.say(format!("The controller dies as Keystone answers its {call}."));
        cloud.condition("Ready", "Issued").await?;
        gateway.inject(Fault::HangAfter(index));
        cloud.request(&current).await?;
        struck(&gateway).await?;
        controller.restart(env).await?;
        current = cloud.after(&current).await?;
        settled_on(&cloud, &current).await?;
    }

    env.say("The status is set back to what a kill between the Secret's write and its own would leave.");
    cloud.change(json!({"revoke": "AtExpiry"})).await?;
    let newest = cloud.renew(&current).await?;
    controller.process().kill();
    let status = cloud.status("any", |_| true).await?;
    let mut old = status["previous"][0].clone();
    old["overwritten"] = Value::Null;
    let rewound = json!({"pending": status["current"], "current": old, "previous": null, "lastHandledRenew": null});
    cloud.resources.patch(&format!("{RESOURCE}/status"), &json!({"status": rewound})).await?;
    cloud.change(json!({"revoke": "WhenUnused"})).await?;
    controller.restart(env).await?;
    settled_on(&cloud, &newest).await
}

async fn a_lost_reply_is_recovered_and_an_abandoned_credential_is_deleted(env: &TestEnv) -> Result<()> {
    let (controller, cloud, gateway) = behind_a_gateway(env).await?;
    gateway.inject(Fault::LoseCreation);
    let first = cloud.issue(json!({})).await?;
    ensure!(gateway.has_struck(), "no reply was lost");
    settled_on(&cloud, &first).await?;

    env.say("The resource is deleted while Keystone has a credential that the controller never heard of.");
    cloud.condition("Ready", "Issued").await?;
    gateway.inject(Fault::HangAfter(3));
    cloud.request(&first).await?;
    struck(&gateway).await?;
    controller.process().kill();
    ensure!(cloud.keystone.credentials(&cloud.user).await?.len() == 2, "the creation did not get through");
    cloud.resources.delete(RESOURCE).await?;

    env.say("A web server's 404 is not Keystone saying that a credential is gone.");
    gateway.inject(Fault::NotFound);
    controller.restart(env).await?;
    ensure_mentions(&cloud.condition("Ready", "KeystoneError").await?, "check auth_url")?;
    gateway.inject(Fault::None);
    expect_gone(&cloud.resources, RESOURCE).await?;
    cloud.keystone_has(&[]).await
}

async fn nothing_is_published_until_it_has_logged_in(env: &TestEnv) -> Result<()> {
    let (_, cloud, gateway) = behind_a_gateway(env).await?;
    let first = cloud.issue(json!({})).await?;
    gateway.inject(Fault::RefuseCredentials);
    cloud.request(&first).await?;
    cloud.condition("Ready", "NewCredentialRefused").await?;
    cloud.published(TARGET, &first).await?;

    gateway.inject(Fault::QuoteRequest);
    let message = cloud.condition("Ready", "RequestRejected").await?;
    ensure_mentions(&message, "Could not use token [redacted]")?;
    expect_event(env, RESOURCE, "RequestRejected").await?;
    for secret in gateway.quoted() {
        ensure!(secret.len() >= 64 && !message.contains(&secret), "the condition quotes a secret");
        env.register_secret(secret);
    }
    cloud.keystone_has(&[&first]).await?;
    gateway.inject(Fault::None);
    settled_on(&cloud, &cloud.after(&first).await?).await
}

async fn keystones_refusals_become_conditions_that_name_the_cause(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let clouds = cloud.clouds_yaml(&format!("http://{}", cloud.address));
    fixture.secrets().delete(LOGIN).await?;
    cloud.create(json!({"roles": ["admin"]})).await?;
    ensure_mentions(&cloud.condition("Ready", "AuthSecretUnusable").await?, "does not exist")?;
    cloud.set_login(json!({"clouds.yaml": clouds.replace(&cloud.user.password, "wrong")})).await?;
    cloud.condition("Ready", "LoginRefused").await?;
    expect_metric(env, "handover_ac_issuer_errors_total", &[("reason", "LoginRefused")], |count| count >= 1.0).await?;
    cloud.set_login(json!({"clouds.yaml": clouds})).await?;
    ensure_mentions(&cloud.condition("Ready", "RequestRejected").await?, "role")?;
    cloud.change(json!({"roles": ["no-such-role"]})).await?;
    ensure_mentions(&cloud.condition("Ready", "RequestRejected").await?, "no-such-role")?;
    cloud.change(json!({"roles": ["member"]})).await?;
    let first = cloud.after("").await?;
    settled_on(&cloud, &first).await?;
    expect_event(env, RESOURCE, "Recovered").await?;

    env.say("A restricted credential is no login for an issuer.");
    let spec = json!({"authSecretRef": {"name": TARGET}, "target": {"name": "child"}});
    cloud
        .resources
        .create(
            &json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": "child"}, "spec": spec}),
        )
        .await?;
    expect_condition(&cloud.resources, "child", "Ready", "Forbidden").await?;
    cloud.resources.delete("child").await?;
    expect_gone(&cloud.resources, "child").await?;

    env.say("A new password takes effect with no restart, and is no reason for a new credential.");
    let password = "it's #new: yes";
    cloud.keystone.update(&cloud.user, json!({"password": password})).await?;
    cloud.set_login(json!({"clouds.yaml": clouds.replace(&cloud.user.password, &json!(password).to_string())})).await?;
    let second = cloud.renew(&first).await?;
    settled_on(&cloud, &second).await?;

    env.say("Rotation needs a spare place under Keystone's limit.");
    cloud.change(json!({"revoke": "AtExpiry"})).await?;
    let mut current = second;
    for _ in 1..USER_LIMIT {
        current = cloud.renew(&current).await?;
    }
    cloud.request(&current).await?;
    ensure_mentions(&cloud.condition("Ready", "LimitReached").await?, &USER_LIMIT.to_string())?;
    cloud.published(TARGET, &current).await?;
    cloud.change(json!({"revoke": "WhenUnused"})).await?;
    settled_on(&cloud, &cloud.after(&current).await?).await
}

async fn two_controllers_at_once_issue_one_credential(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    fixture.launch().value("issuer", json!({"enabled": true})).start().await?;
    let mut current = cloud.issue(json!({})).await?;
    for _ in 0..3 {
        settled_on(&cloud, &current).await?;
        current = cloud.renew(&current).await?;
    }
    settled_on(&cloud, &current).await
}

async fn an_overtaken_controller_leaves_the_published_credential_alone(env: &TestEnv) -> Result<()> {
    let (slow, cloud, gateway) = behind_a_gateway(env).await?;
    let first = cloud.issue(json!({"revoke": "AtExpiry"})).await?;
    cloud.condition("Ready", "Issued").await?;
    gateway.inject(Fault::HangAfter(2));
    cloud.request(&first).await?;
    struck(&gateway).await?;
    slow.process().kill();

    env.say("One controller takes up the pending credential and waits for its login, while another publishes it.");
    gateway.inject(Fault::Pause);
    slow.restart(env).await?;
    struck(&gateway).await?;
    let fast = cloud.fixture.launch().value("issuer", json!({"enabled": true})).start().await?;
    let second = cloud.after(&first).await?;
    fast.process().kill();
    gateway.resume();
    // Reconciles never overlap, so a further renewal shows that the slow one is over.
    let third = cloud.renew(&second).await?;
    cloud.keystone_has(&[&first, &second, &third]).await?;
    ensure!(cloud.fixture.secrets().list().await?.len() == 2, "a Secret was left behind");
    Ok(())
}

async fn a_credential_that_was_published_unrecorded_outlasts_its_secret(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, cloud) = Cloud::start(&fixture).await?;
    let mut current = cloud.issue(json!({})).await?;
    for (pod, roles) in [("resumed", ["member"]), ("abandoned", ["reader"])] {
        env.say("The controller dies before it records a credential that a pod has, and then the Secret is deleted.");
        fixture.run_pod(pod, TARGET).await?;
        controller.process().kill();
        let rewound = json!({"pending": cloud.status("any", |_| true).await?["current"], "current": null});
        cloud.resources.patch(&format!("{RESOURCE}/status"), &json!({"status": rewound})).await?;
        fixture.secrets().patch(TARGET, &json!({"metadata": {"finalizers": null}})).await?;
        fixture.secrets().delete(TARGET).await?;
        cloud.change(json!({"roles": roles})).await?;
        controller.restart(env).await?;

        let next = cloud.after(&current).await?;
        cloud.kept(&current, &format!("Pod/{pod}")).await?;
        fixture.pods().delete(pod).await?;
        settled_on(&cloud, &next).await?;
        current = next;
    }
    Ok(())
}

async fn a_refused_attempt_does_not_outlast_its_login(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let right = cloud.clouds_yaml(&format!("http://{}", cloud.address));
    let other = cloud.keystone.create_user().await?;
    let wrong = right.replace(&cloud.user.name, &other.name).replace(&cloud.user.password, &other.password);
    let fail = async || {
        cloud.set_login(json!({"clouds.yaml": wrong})).await?;
        cloud.create(json!({"roles": ["admin"]})).await?;
        cloud.condition("Ready", "RequestRejected").await
    };

    env.say("A resource that never had a credential can be deleted when its login has ceased to work.");
    fail().await?;
    cloud.set_login(json!({"clouds.yaml": wrong.replace(&other.password, "wrong")})).await?;
    cloud.resources.delete(RESOURCE).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    expect_event(env, RESOURCE, "LeftInKeystone").await?;

    env.say("The right user may not look among the wrong user's credentials, and gets one all the same.");
    fail().await?;
    cloud.set_login(json!({"clouds.yaml": right})).await?;
    cloud.change(json!({"roles": ["member"]})).await?;
    settled_on(&cloud, &cloud.after("").await?).await
}

async fn a_secret_that_is_staged_too_late_is_deleted(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let secrets = cloud.fixture.secrets();
    let stage_late = async || {
        let uid = &cloud.resources.get(RESOURCE).await?["metadata"]["uid"];
        let owner = json!({"apiVersion": API, "kind": "ApplicationCredential", "name": RESOURCE, "uid": uid});
        secrets.create(&json!({"metadata": {"name": "handover-pending-late", "ownerReferences": [owner]}})).await?;
        expect_gone(&secrets, "handover-pending-late").await
    };
    let uids = async || {
        anyhow::Ok(secrets.list().await?.iter().map(|secret| secret["metadata"]["uid"].clone()).collect::<Vec<_>>())
    };

    env.say("The pending credential's Secret stays, and so does one that only has such a name.");
    secrets.create(&json!({"metadata": {"name": "handover-pending-by-a-user"}})).await?;
    cloud.create(json!({"roles": ["admin"]})).await?;
    cloud.condition("Ready", "RequestRejected").await?;
    let before = uids().await?;
    ensure!(before.len() == 3, "no secret is staged");
    stage_late().await?;
    ensure!(uids().await? == before, "another Secret was deleted");
    secrets.delete("handover-pending-by-a-user").await?;

    env.say("At rest, nothing but the late Secret itself wakes the controller.");
    cloud.change(json!({"roles": ["member"]})).await?;
    settled_on(&cloud, &cloud.after("").await?).await?;
    // The rotation may have left a reconcile or two in the queue.
    for _ in 0..4 {
        stage_late().await?;
    }
    Ok(())
}
