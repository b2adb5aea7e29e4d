//! When an old credential goes, and when it does not.

use anyhow::{Result, bail, ensure};
use handover_lab::{Scenario, TestEnv, kubelet::Behaviour, scenarios, until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    NAME,
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{
        Fixture, ensure_mentions, expect, expect_event, expect_gone, expect_metric, finalizers, items, text, workload,
    },
    rights::{set_rules, withhold},
    service::{Heat, crd, ship_profile},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        renewal_follows_the_expiry_and_a_stale_pod_is_warned_of_but_not_cut_off,
        a_deleted_namespace_revokes_first_and_then_lets_the_login_go,
        restarts_reach_every_workload_and_a_stale_pod_is_named,
        at_expiry_keeps_an_unused_credential,
        a_restored_secret_puts_its_credential_back_in_use,
        nothing_is_revoked_on_the_word_of_a_cache,
        an_immutable_secret_lasts_until_its_consumers_have_moved,
        a_stable_name_serves_consumers_that_profiles_describe,
        deletion_waits_for_pods_and_then_revokes,
        a_secret_that_comes_back_goes_only_if_we_revoked_its_credential,
        orphan_and_the_release_command_leave_credentials_alone,
    ]
}

async fn renewal_follows_the_expiry_and_a_stale_pod_is_warned_of_but_not_cut_off(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({"lifetime": "20s", "renewBefore": "10s", "revoke": "AtExpiry"})).await?;
    fixture.run_pod("stale", TARGET).await?;
    let status = cloud.status("a time for renewal", |status| status["renewAt"].is_string()).await?;
    let described = cloud.described(text(&status["current"]["id"])).await?;
    let expiry: Timestamp = format!("{}Z", text(&described["expires_at"])).parse()?;
    ensure!(text(&status["current"]["expiresAt"]).parse::<Timestamp>()? == expiry, "status differs from Keystone");

    cloud.after(&first).await?;
    cloud.change(json!({"lifetime": "1h"})).await?;
    ensure_mentions(&cloud.condition("ConsumersCurrent", "RolloutPending").await?, "Pod/stale")?;
    ensure_mentions(&cloud.condition("CredentialExpiring", "Expired").await?, "Pod/stale")?;
    expect_event(env, RESOURCE, "CredentialExpiring").await?;
    cloud.kept(&first, "Pod/stale").await?;

    fixture.pods().delete("stale").await?;
    let status = cloud.status("the expired ones revoked", |status| status["previous"].is_null()).await?;
    cloud.keystone_has(&[text(&status["current"]["id"])]).await?;
    expect_metric(env, "handover_ac_credentials_issued_total", &[("reason", "Due")], |count| count >= 1.0).await?;
    expect_metric(env, "handover_ac_revocations_total", &[("reason", "Expired")], |count| count >= 2.0).await
}

async fn a_deleted_namespace_revokes_first_and_then_lets_the_login_go(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::disposable(env).await?;
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({})).await?;
    fixture.pods_behave(Behaviour::Lingering);
    fixture.run_pod("slow", TARGET).await?;
    fixture.held(TARGET, &["Pod/slow"]).await?;
    fixture.held(LOGIN, &["ApplicationCredential/cloud"]).await?;
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, "Pod/slow").await?;

    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&fixture.namespace).await?;
    env.say("The Secrets and the resource are deleted while the pod still runs.");
    fixture.secrets().delete(LOGIN).await?;
    // Newer apiservers delete nothing else in a namespace until its pods are gone.
    cloud.resources.delete(RESOURCE).await?;
    cloud.condition("Ready", "InUse").await?;
    cloud.keystone_has(&[&first, &second]).await?;
    fixture.released_by(&[TARGET, LOGIN], fixture.let_pods_go()).await?;
    expect_gone(&namespaces, &fixture.namespace).await?;
    cloud.keystone_has(&[]).await?;
    let created = env.requests()?.into_iter().find(|request| request.verb == "create" && request.code != 201);
    ensure!(created.is_none(), "something was created in the terminating namespace: {created:?}");
    Ok(())
}

async fn restarts_reach_every_workload_and_a_stale_pod_is_named(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({})).await?;
    let kinds = ["Deployment", "StatefulSet", "DaemonSet"];
    let of_kind = |kind: &str| fixture.objects(&format!("apps/v1/{}s", kind.to_lowercase()));
    for kind in kinds {
        of_kind(kind).apply(&workload(kind, &kind.to_lowercase(), Some(TARGET))).await?;
        let is_ready = |found: &Value| found["status"]["readyReplicas"] == 1 || found["status"]["numberReady"] == 1;
        expect(&of_kind(kind), &kind.to_lowercase(), "ready", is_ready).await?;
    }
    fixture.deployments().apply(&workload("Deployment", "unrelated", None)).await?;
    fixture.run_pod("bare", TARGET).await?;

    env.say("New content is not adoption, and nothing is restarted unasked.");
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, "of Deployment/deployment started before").await?;
    ensure!(env.events(RESOURCE, "Restarted").await?.is_empty(), "something was restarted");

    cloud.change(json!({"restartConsumers": true})).await?;
    let only_bare = "Pod/bare started before the Secret changed";
    cloud.status("one stale pod", |status| status["previous"][0]["blockedBy"] == only_bare).await?;
    ensure_mentions(&cloud.condition("ConsumersCurrent", "RolloutPending").await?, only_bare)?;
    for kind in kinds {
        ensure!(
            of_kind(kind).get(&kind.to_lowercase()).await?["metadata"]["generation"] == 2,
            "{kind} was not restarted once"
        );
    }
    ensure!(fixture.deployments().get("unrelated").await?["metadata"]["generation"] == 1, "a bystander was restarted");

    env.say("The ledger is set to a day before the old credential ends.");
    let in_days = |days: i64| (Timestamp::now() + SignedDuration::from_hours(24 * days)).strftime("%FT%TZ").to_string();
    let mut old = cloud.status("any", |_| true).await?["previous"][0].take();
    (old["issuedAt"], old["expiresAt"]) = (json!(in_days(-29)), json!(in_days(1)));
    cloud.resources.patch(&format!("{RESOURCE}/status"), &json!({"status": {"previous": [old]}})).await?;
    cloud.change(json!({"renewBefore": "10d"})).await?;
    ensure_mentions(&cloud.condition("CredentialExpiring", "ExpiresSoon").await?, only_bare)?;
    expect_event(env, RESOURCE, "CredentialExpiring").await?;

    fixture.pods().delete("bare").await?;
    cloud.keystone_has(&[&second]).await?;
    cloud.condition("ConsumersCurrent", "Current").await?;
    expect_metric(env, "handover_ac_revocations_total", &[("reason", "Unused")], |count| count == 1.0).await
}

async fn a_restored_secret_puts_its_credential_back_in_use(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({"revoke": "AtExpiry"})).await?;
    let backup = cloud.published(TARGET, &first).await?;
    let second = cloud.renew(&first).await?;
    cloud.change(json!({"suspend": true})).await?;
    cloud.condition("Ready", "Suspended").await?;
    fixture.secrets().patch(TARGET, &json!({"data": backup["data"]})).await?;
    fixture.run_pod("late", TARGET).await?;

    cloud.change(json!({"suspend": false, "revoke": "WhenUnused"})).await?;
    let third = cloud.after(&second).await?;
    cloud.kept(&first, "Pod/late started before").await?;
    fixture.pods().delete("late").await?;
    cloud.keystone_has(&[&third]).await
}

async fn at_expiry_keeps_an_unused_credential(env: &TestEnv) -> Result<()> {
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let first = cloud.issue(json!({"revoke": null})).await?;
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, "revoke is AtExpiry").await?;
    cloud.change(json!({"revoke": "WhenUnused", "suspend": true})).await?;
    cloud.condition("Ready", "Suspended").await?;
    cloud.keystone_has(&[&first, &second]).await?;
    cloud.change(json!({"suspend": false})).await?;
    cloud.keystone_has(&[&second]).await
}

async fn nothing_is_revoked_on_the_word_of_a_cache(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({})).await?;
    let rules = withhold(&fixture, "pods", "list").await?;
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, "cannot list").await?;
    set_rules(&fixture, &rules).await?;
    cloud.keystone_has(&[&second]).await
}

async fn an_immutable_secret_lasts_until_its_consumers_have_moved(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    Heat::install(env).await?;
    let newest = async || anyhow::Ok(text(&cloud.status("any", |_| true).await?["secretName"]).to_owned());
    let first = cloud.issue(json!({"target": {"name": "ac", "immutable": true}})).await?;
    let old = newest().await?;
    ensure!(cloud.published(&old, &first).await?["immutable"] == true, "the Secret can be changed");

    env.say("There is no guard here: issued Secrets are always guarded.");
    let mut idle = workload("Deployment", "idle", Some(&old));
    idle["spec"]["replicas"] = json!(0);
    fixture.deployments().apply(&idle).await?;
    let heat = Heat::create(&fixture, "heat", &old).await?;
    heat.deploy().await?;
    fixture.held(&old, &["Deployment/idle", "Heat/heat"]).await?;

    let second = cloud.renew(&first).await?;
    cloud.published(&old, &first).await?;
    heat.names(newest().await?).await?;
    cloud.kept(&first, "Heat/heat uses").await?;
    heat.deploy().await?;
    fixture.held(&old, &["Deployment/idle"]).await?;
    cloud.kept(&first, "Deployment/idle uses").await?;
    fixture.released_by(&[&old], fixture.deployments().delete("idle")).await?;
    cloud.keystone_has(&[&second]).await?;
    expect_gone(&fixture.secrets(), &old).await
}

async fn a_stable_name_serves_consumers_that_profiles_describe(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let (group, version) = ("infrastructure.cluster.x-k8s.io", "v1beta2");
    env.cluster().install_crd(&crd(group, version, "OpenStackCluster", "openstackclusters")).await?;
    ship_profile(env, "openstackcluster").await?;
    Heat::install(env).await?;
    let first = cloud.issue(json!({})).await?;
    let spec = json!({"identityRef": {"name": TARGET, "cloudName": "openstack"}});
    let cluster = json!({
        "apiVersion": format!("{group}/{version}"),
        "kind": "OpenStackCluster",
        "metadata": {"name": "prod"},
        "spec": spec,
    });
    fixture.objects(&format!("{group}/{version}/openstackclusters")).create(&cluster).await?;
    let heat = Heat::create(&fixture, "heat", TARGET).await?;
    heat.deploy().await?;
    fixture.held(TARGET, &["Heat/heat", "OpenStackCluster/prod"]).await?;
    let uid = fixture.secrets().get(TARGET).await?["metadata"]["uid"].take();

    env.say("Cluster API reads the Secret anew each time. Heat's pods have a copy, though none mounts it.");
    let second = cloud.renew(&first).await?;
    ensure!(cloud.published(TARGET, &second).await?["metadata"]["uid"] == uid, "the Secret was replaced");
    cloud.kept(&first, "of Deployment/heat started before").await?;
    env.kubectl(&["rollout", "restart", "deployment/heat"], "").await?;
    cloud.keystone_has(&[&second]).await
}

async fn deletion_waits_for_pods_and_then_revokes(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({"revoke": "AtExpiry"})).await?;
    let second = cloud.renew(&first).await?;
    fixture.run_pod("user", TARGET).await?;
    fixture.held(TARGET, &["Pod/user"]).await?;
    fixture.held(LOGIN, &["ApplicationCredential/cloud"]).await?;
    cloud.change(json!({"suspend": true})).await?;

    fixture.secrets().delete(LOGIN).await?;
    cloud.resources.delete(RESOURCE).await?;
    ensure_mentions(&cloud.condition("Ready", "InUse").await?, "Pod/user")?;
    cloud.published(TARGET, &second).await?;
    fixture.released_by(&[TARGET, LOGIN], fixture.pods().delete("user")).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    cloud.keystone_has(&[]).await?;
    ensure!(fixture.secrets().list().await?.is_empty(), "a Secret is left");
    until("the gauges to go", async || {
        ensure!(controller.metric("handover_ac_previous_credentials", &[]).await?.is_none());
        Ok(())
    })
    .await
}

async fn orphan_and_the_release_command_leave_credentials_alone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({"deletionPolicy": "Orphan"})).await?;
    fixture.run_pod("user", TARGET).await?;
    fixture.held(TARGET, &["Pod/user"]).await?;
    fixture.released_by(&[TARGET, LOGIN], cloud.resources.delete(RESOURCE)).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    cloud.published(TARGET, &first).await?;

    let second = cloud.issue(json!({"target": {"name": "another"}})).await?;
    controller.process().kill();
    cloud.resources.delete(RESOURCE).await?;
    let rows: Value =
        serde_json::from_str(&env.cli(NAME, &["release", "--all", "-n", env.namespace(), "-o", "json"], "").await?)?;
    ensure!(items(&rows).map(|row| text(&row["name"])).eq([LOGIN, RESOURCE]), "{rows}");
    expect_gone(&cloud.resources, RESOURCE).await?;
    ensure!(finalizers(&fixture.secrets().get(LOGIN).await?).is_empty(), "the login is still held");
    cloud.keystone_has(&[&first, &second]).await
}

async fn a_secret_that_comes_back_goes_only_if_we_revoked_its_credential(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let issue = async |spec: Value| {
        cloud.issue(spec).await?;
        let Value::Object(mut secret) = fixture.secrets().get(TARGET).await? else { bail!("the Secret is no object") };
        let metadata = &mut secret["metadata"];
        *metadata = json!({"name": TARGET, "labels": metadata["labels"], "annotations": metadata["annotations"]});
        anyhow::Ok(Value::Object(secret))
    };
    let delete = async || {
        cloud.resources.delete(RESOURCE).await?;
        expect_gone(&cloud.resources, RESOURCE).await
    };
    let comes_back = async |secret: &Value| {
        expect_gone(&fixture.secrets(), TARGET).await?;
        fixture.secrets().create(secret).await
    };
    let reads = || {
        let requests = env.requests()?;
        anyhow::Ok(requests.iter().filter(|request| request.verb == "get" && request.uri.contains(TARGET)).count())
    };
    // Reconciles of one resource never overlap, so two that read the Secret show that the first has left it.
    let stays = async |secret: &Value| {
        comes_back(secret).await?;
        for round in ["a", "b"] {
            let before = reads()?;
            fixture.secrets().patch(TARGET, &json!({"metadata": {"labels": {"round": round}}})).await?;
            until("the controller to look at the Secret", async || {
                ensure!(reads()? > before);
                Ok(())
            })
            .await?;
        }
        ensure!(fixture.secrets().get(TARGET).await?["data"] == secret["data"], "the Secret was changed");
        fixture.secrets().delete(TARGET).await
    };

    env.say("A frozen leader's Secret arrives when its credential and its resource have gone.");
    let late = issue(json!({})).await?;
    delete().await?;
    comes_back(&late).await?;

    env.say("It stays if a user has changed a key, or added one.");
    for key in ["AC_SECRET", "note"] {
        let mut edited = late.clone();
        edited["data"][key] = json!("bWluZQ==");
        stays(&edited).await?;
    }

    env.say("So does one of the same name whose credential still works.");
    let restored = issue(json!({"deletionPolicy": "Orphan"})).await?;
    delete().await?;
    fixture.secrets().delete(TARGET).await?;
    stays(&restored).await?;

    env.say("A resource that has no use for the name does not keep the dead Secret.");
    cloud.issue(json!({"target": {"name": TARGET, "immutable": true}})).await?;
    comes_back(&late).await?;
    expect_gone(&fixture.secrets(), TARGET).await
}
