//! Keystone's lockout, limit and rules, and a Keystone that is down.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use handover_lab::{
    Scenario, TestEnv,
    keystone::{LOCKOUT_ATTEMPTS, USER_LIMIT},
    scenarios, until,
};
use http::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::failures::{behind_a_gateway, struck};
use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions, expect, expect_condition, expect_metric, items},
    gateway::{Fault, Gateway},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        a_changed_password_is_tried_once_and_locks_nobody_out,
        a_crash_loop_that_never_stores_a_refusal_locks_nobody_out,
        an_expired_credential_gives_way_at_the_users_limit,
        each_refusal_of_a_login_has_its_true_reason,
        a_silent_keystone_delays_no_other,
        a_leader_that_wakes_without_its_lease_calls_keystone_no_more,
    ]
}

async fn a_changed_password_is_tried_once_and_locks_nobody_out(env: &TestEnv) -> Result<()> {
    let (controller, cloud, other) = Cloud::start_with_neighbour(env).await?;
    let (keystone, user, gateway) = (cloud.keystone, &cloud.user, Gateway::start(cloud.address).await?);
    let clouds = cloud.clouds_yaml(&format!("http://{}", gateway.address));
    cloud.set_login(json!({"clouds.yaml": clouds})).await?;
    other.set_login(json!({"clouds.yaml": clouds.replace("project_name: ", "project_name: not-")})).await?;
    let first = cloud.issue(json!({})).await?;
    let refused = async |cloud: &Cloud, name: &str| {
        ensure_mentions(&expect_condition(&cloud.resources, name, "Ready", "LoginRefused").await?, "not tried again")
    };

    env.say("The password changes, and then many resources need it at once. A proxy hides Keystone's words.");
    gateway.inject(Fault::ErrorPage);
    keystone.update(user, json!({"password": "the-next-password"})).await?;
    let names = Vec::from_iter((0..=LOCKOUT_ATTEMPTS).map(|number| format!("more-{number}")));
    futures::future::try_join_all(names.iter().map(|name| cloud.create_named(name, json!({})))).await?;
    cloud.request(&first).await?;
    for name in names.iter().map(String::as_str).chain([RESOURCE]) {
        refused(&cloud, name).await?;
    }

    env.say("A new label on the Secret is no new password, and the status has nothing that follows from the old.");
    let labelled = cloud.fixture.secrets().patch(LOGIN, &json!({"metadata": {"labels": {"team": "cloud"}}})).await?;
    let version = &labelled["metadata"]["resourceVersion"];
    cloud.status("the new version noted", |status| status["refusedLogins"][0]["secretVersion"] == *version).await?;

    env.say("After a restart, the first to need it is in another namespace, and has never heard of the refusal.");
    for name in names.iter().map(String::as_str).chain([RESOURCE]) {
        cloud.resources.patch(name, &json!({"spec": {"suspend": true}})).await?;
    }
    controller.restart(env).await?;
    other.create(json!({})).await?;
    refused(&other, RESOURCE).await?;
    cloud.change(json!({"suspend": false})).await?;
    refused(&cloud, RESOURCE).await?;
    ensure!(gateway.refused_passwords() == 1, "the password was tried {} times", gateway.refused_passwords());

    cloud.set_login(json!({"clouds.yaml": clouds.replace(&user.password, "the-next-password")})).await?;
    cloud.keystone_has(&[&cloud.after(&first).await?]).await?;
    cloud.status("the refusal forgotten", |status| status["refusedLogins"].is_null()).await?;

    env.say("A control: this Keystone does lock out.");
    for _ in 0..LOCKOUT_ATTEMPTS {
        keystone.accepts_password(user, "wrong").await?;
    }
    ensure!(!keystone.accepts_password(user, "the-next-password").await?, "there is no lockout");
    Ok(())
}

async fn a_crash_loop_that_never_stores_a_refusal_locks_nobody_out(env: &TestEnv) -> Result<()> {
    let (controller, cloud, gateway) = behind_a_gateway(env).await?;
    cloud.keystone.update(&cloud.user, json!({"password": "the-next-password"})).await?;
    gateway.inject(Fault::HangAfter(0));
    cloud.create(json!({})).await?;
    env.say("Each process dies as Keystone refuses the password.");
    for _ in 0..LOCKOUT_ATTEMPTS {
        until("a try, or the end of them", async || {
            let status = &cloud.resources.get(RESOURCE).await?["status"];
            ensure!(gateway.has_struck() || items(&status["conditions"]).any(|it| it["reason"] == "LoginRefused"));
            Ok(())
        })
        .await?;
        controller.process().kill();
        gateway.inject(Fault::HangAfter(0));
        controller.restart(env).await?;
    }
    ensure!(gateway.refused_passwords() == 3, "the password was tried {} times", gateway.refused_passwords());
    ensure_mentions(&cloud.condition("Ready", "LoginRefused").await?, "kept stopping")?;

    gateway.inject(Fault::None);
    let clouds = cloud.clouds_yaml(&format!("http://{}", gateway.address));
    cloud.set_login(json!({"clouds.yaml": clouds.replace(&cloud.user.password, "the-next-password")})).await?;
    cloud.after("").await?;
    cloud.status("the tries forgotten", |status| status["refusedLogins"].is_null()).await.map(drop)
}

async fn an_expired_credential_gives_way_at_the_users_limit(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    env.say("A pod that never restarts keeps two expired credentials, and valid ones take up the other places.");
    let first = cloud.issue(json!({"lifetime": "6s", "revoke": "AtExpiry"})).await?;
    cloud.fixture.run_pod("stale", TARGET).await?;
    cloud.status("two credentials", |status| status["previous"].is_array()).await?;
    cloud.change(json!({"lifetime": "1h"})).await?;
    let is_long = |status: &Value| status["current"]["reason"] != "Due" || status["observedGeneration"] == 2;
    let status = cloud.status("a lasting credential", |status| is_long(status) && status["pending"].is_null()).await?;
    let mut current = status["current"]["id"].as_str().unwrap_or_default().to_owned();
    while cloud.keystone.credentials(&cloud.user).await?.len() < USER_LIMIT {
        current = cloud.renew(&current).await?;
    }
    cloud.condition("CredentialExpiring", "Expired").await?;
    let gave_way = |status: &Value| items(&status["previous"]).filter(|old| old["gaveWay"] == true).count();
    let before = gave_way(&cloud.status("any", |_| true).await?);

    current = cloud.renew(&current).await?;
    cloud.published(TARGET, &current).await?;
    cloud.status("one place made", |status| gave_way(status) == before + 1).await?;
    ensure!(cloud.described(&first).await.is_err(), "the oldest did not give way");
    ensure_mentions(&cloud.condition("CredentialExpiring", "Expired").await?, "Pod/stale")?;

    env.say("It also gives way to another resource of the same user.");
    cloud.create_named("other", json!({})).await?;
    expect_condition(&cloud.resources, "other", "Ready", "Issued").await?;
    expect_metric(env, "handover_ac_revocations_total", &[("reason", "GaveWay")], |count| count >= 2.0).await
}

async fn each_refusal_of_a_login_has_its_true_reason(env: &TestEnv) -> Result<()> {
    let (controller, cloud, gateway) = behind_a_gateway(env).await?;
    let clouds = cloud.clouds_yaml(&format!("http://{}", gateway.address));
    let reason = async |reason: &str, words: &str| {
        let message = cloud.condition("Ready", reason).await?;
        ensure!(!message.contains("auth_url") && !message.contains(char::is_control), "{message:?}");
        ensure_mentions(&message, words)
    };
    gateway.inject(Fault::Unavailable);
    cloud.create(json!({})).await?;
    reason("KeystoneUnavailable", "503").await?;

    let rules =
        json!({"multi_factor_auth_enabled": true, "multi_factor_auth_rules": [["password", "application_credential"]]});
    cloud.keystone.update(&cloud.user, json!({"options": rules})).await?;
    gateway.inject(Fault::None);
    reason("MultiFactorRequired", "second factor").await?;
    cloud.keystone.update(&cloud.user, json!({"options": {"multi_factor_auth_enabled": false}})).await?;

    env.say("A cloud's name stays text, and a wrong project does not count against the password.");
    let forging = "  \"x\\n\\e[2Jforged\": {}\n";
    cloud.set_login(json!({"clouds.yaml": clouds.replace("project_name: ", "project_name: not-") + forging})).await?;
    reason("InvalidCloudsYaml", r"x\n\u{1b}[2Jforged").await?;
    cloud.change(json!({"authSecretRef": {"cloud": "openstack"}})).await?;
    reason("NoProject", "the password is right").await?;
    cloud.set_login(json!({"clouds.yaml": clouds})).await?;
    let first = cloud.after("").await?;

    env.say("Nor does a project that is disabled after it has worked.");
    let project = format!("projects/{}", cloud.user.project_id);
    let enable = async |enabled: bool| {
        cloud.keystone.admin(Method::PATCH, &project, Some(&json!({"project": {"enabled": enabled}}))).await
    };
    enable(false).await?;
    cloud.request(&first).await?;
    reason("NoProject", "the password is right").await?;
    enable(true).await?;
    cloud.after(&first).await?;
    let log = controller.process().log();
    ensure!(log.contains("forged") && !log.contains("\u{1b}[2J"), "the log has the name raw, or not at all");
    Ok(())
}

async fn a_silent_keystone_delays_no_other(env: &TestEnv) -> Result<()> {
    let (_, cloud, tenant) = Cloud::start_with_neighbour(env).await?;
    let silent = Gateway::start(cloud.address).await?;
    silent.inject(Fault::Silence);
    for number in 0..12 {
        let (name, clouds) =
            (format!("login-{number}"), cloud.clouds_yaml(&format!("http://{}/{number}", silent.address)));
        tenant
            .fixture
            .secrets()
            .create(&json!({"metadata": {"name": name}, "stringData": {"clouds.yaml": clouds}}))
            .await?;
        for copy in ["a", "b"] {
            tenant.create_named(&format!("{copy}-{number}"), json!({"authSecretRef": {"name": name}})).await?;
        }
    }
    env.say("More resources wait for it than run at once, and another is served before any of them has given up.");
    until("the calls", async || {
        ensure!(silent.calls().len() >= 8);
        Ok(())
    })
    .await?;
    cloud.issue(json!({})).await?;
    ensure!(
        tenant.resources.list().await?.iter().all(|it| it["status"]["conditions"].is_null()),
        "it had to wait for them"
    );
    Ok(())
}

async fn a_leader_that_wakes_without_its_lease_calls_keystone_no_more(env: &TestEnv) -> Result<()> {
    const LEASE: Duration = Duration::from_secs(10);
    let fixture = Fixture::of(env);
    let launch =
        fixture.launch().value("issuer", json!({"enabled": true})).value("leaderElection", json!({"enabled": true}));
    let controller = launch.env("HANDOVER_LEASE_DURATION", format!("{}s", LEASE.as_secs())).start().await?;
    let cloud = Cloud::new(&fixture).await?;
    let gateway = Gateway::start(cloud.address).await?;
    cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", gateway.address))})).await?;
    let first = cloud.issue(json!({"revoke": "AtExpiry"})).await?;
    let second = cloud.renew(&first).await?;
    expect(&fixture.secrets(), LOGIN, "held", |secret| secret["metadata"]["finalizers"].is_array()).await?;

    env.say("It freezes while it logs in to revoke, and another takes the Lease.");
    gateway.inject(Fault::Pause);
    cloud.change(json!({"revoke": "WhenUnused"})).await?;
    struck(&gateway).await?;
    controller.process().signal(Signal::STOP)?;
    let (frozen, calls, leases) = (Instant::now(), gateway.calls(), fixture.objects("coordination.k8s.io/v1/leases"));
    gateway.resume();
    until("its term to end", async || {
        ensure!(frozen.elapsed() > LEASE);
        Ok(())
    })
    .await?;
    for lease in leases.list().await? {
        let name = lease["metadata"]["name"].as_str().unwrap_or_default();
        leases.patch(name, &json!({"spec": {"holderIdentity": "another"}})).await?;
    }
    controller.process().signal(Signal::CONT)?;
    controller.process().ended().await?;
    ensure!(gateway.calls() == calls && !calls.contains(&Method::DELETE), "it called Keystone again");
    cloud.keystone_has(&[&first, &second]).await
}
