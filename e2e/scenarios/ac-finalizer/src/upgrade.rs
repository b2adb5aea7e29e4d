//! From the last release to today's program, and back.

use anyhow::{Context, Result};
use handover_lab::{Controller, Launch, Scenario, TestEnv, kubelet::Behaviour, scenarios, upgrade, workspace::Profile};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions, expect, expect_metric, key, text, workload},
    service::{Heat, crd, heat_crd, profiles},
};

const CONSUMER: &str = "cinder-csi";

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_revoked =>
        an_upgrade_issues_releases_and_revokes_nothing,
        a_rollback_and_a_second_upgrade_finish_each_others_handovers,
    ];
    all.into_iter().map(Scenario::upgrading).collect()
}

/// Starts the controller, and applies the profiles of its chart.
async fn install(env: &TestEnv, launch: Launch) -> Result<Controller> {
    let objects = launch.render().await?;
    let controller = launch.start().await?;
    for profile in objects.iter().filter(|object| object["kind"] == "ConsumerProfile") {
        profiles(env).apply(profile).await?;
    }
    Ok(controller)
}

async fn an_upgrade_issues_releases_and_revokes_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let launch = fixture.launch().value("issuer", json!({"enabled": true, "verifyInterval": "2s"}));
    for kind in [heat_crd(), crd("nova.openstack.org", "v1beta1", "Nova", "nova")] {
        env.cluster().install_crd(&kind).await?;
    }
    install(env, launch.clone().profile(Profile::LastRelease)).await?;

    env.say("Under the last release's guard, Heat is on its way from a to b, and a pod uses c.");
    let [guard] = upgrade::example("ac-finalizer/examples/guard.yaml").await?;
    fixture.issue(&["a", "b", "c"]).await?;
    fixture.guard(guard["spec"].clone()).await?;
    let heat = Heat::create(&fixture, "heat", "a").await?;
    heat.deploy().await?;
    fixture.proven("heat", "a").await?;
    heat.names("b").await?;
    fixture.run_pod("job", "c").await?;

    env.say("Its issuer has renewed a credential, and keeps the old one for a rollout that is stuck.");
    let cloud = Cloud::new(&fixture).await?;
    let [mut resource] = upgrade::example("ac-finalizer/examples/cloud-config.yaml").await?;
    resource["metadata"]["name"] = RESOURCE.into();
    cloud.resources.create(&resource).await?;
    let first = cloud.after("").await?;
    fixture.deployments().apply(&workload("Deployment", CONSUMER, Some(TARGET))).await?;
    fixture.rolled(CONSUMER).await?;
    fixture.pods_behave(Behaviour::Stuck);
    let second = cloud.renew(&first).await?;
    expect(&fixture.deployments(), CONSUMER, "a second pod", |found| found["status"]["replicas"] == 2).await?;
    for pod in fixture.pods().list().await? {
        let name = text(&pod["metadata"]["name"]);
        expect(&fixture.pods(), name, "running", |pod| pod["status"]["phase"] == "Running").await?;
    }
    let settled = async || {
        for (secret, holder) in [("a", "Heat/heat"), ("b", "Heat/heat"), ("c", "Pod/job")] {
            fixture.held(secret, &[holder]).await?;
        }
        fixture.held(LOGIN, &["ApplicationCredential/cloud"]).await?;
        fixture.blocked("heat", "a: its status is not yet about generation 2").await?;
        fixture.guard_is("Guarding").await?;
        cloud.kept(&first, &format!("of Deployment/{CONSUMER}")).await?;
        // The gauges are this process's own word that it has judged both.
        expect_metric(env, "handover_ac_holds", &[("state", "blocked")], |holds| holds == 1.0).await?;
        expect_metric(env, "handover_ac_previous_credentials", &[], |kept| kept == 1.0).await?;
        let controller = env.controllers().pop().context("no controller runs")?;
        controller.counts("handover_reconciles_total", &[("controller", "issuer"), ("result", "success")], 2).await
    };
    settled().await?;
    let stored = [fixture.secrets(), fixture.guards(), cloud.resources.clone(), fixture.deployments(), fixture.pods()];
    let stored = upgrade::stop(env, stored).await?;

    env.say("Today's program keeps every hold, both credentials and the pods.");
    let (backup, drill) = (cloud.back_up().await?, cloud.neighbour().await?);
    let controller =
        install(env, launch.value("namespaces", json!([fixture.namespace, drill.fixture.namespace]))).await?;
    let owner = format!("{}/{RESOURCE}", cloud.namespace_uid().await?);
    let is_owned = |status: &Value| status["current"]["owner"] == owner && status["previous"][0]["owner"] == owner;
    cloud.status("an owner for each credential", is_owned).await?;
    settled().await?;
    stored.ensure_kept(&[]).await?;
    cloud.keystone_has(&[&first, &second]).await?;
    cloud.published(TARGET, &second).await?;

    env.say("Restored in another namespace, a backup from before the upgrade owns nothing.");
    drill.restore(&backup, &controller).await?;
    ensure_mentions(&drill.condition("Inherited", "ClaimRequired").await?, "(unknown)")?;
    drill.delete().await?;
    cloud.keystone_has(&[&first, &second]).await?;

    env.say("It ends the handovers that it inherited, and makes one of each kind itself.");
    fixture.let_pods_go().await?;
    cloud.keystone_has(&[&second]).await?;
    fixture.released_by(&["a"], heat.deploy()).await?;
    fixture.released_by(&["c"], fixture.pods().delete("job")).await?;
    heat.names("c").await?;
    fixture.held("c", &["Heat/heat"]).await?;
    fixture.released_by(&["b"], heat.deploy()).await?;
    let third = cloud.renew(&second).await?;
    cloud.keystone_has(&[&third]).await?;
    let config = key(&cloud.published(TARGET, &third).await?, "cloud.conf")?;
    ensure_mentions(&config, &format!("application-credential-id={third}"))
}

async fn a_rollback_and_a_second_upgrade_finish_each_others_handovers(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let launch = fixture.launch().value("issuer", json!({"enabled": true}));
    env.cluster().install_crd(&heat_crd()).await?;
    let today = install(env, launch.clone()).await?;
    let (heat, cloud) = (Heat::guarded(&fixture).await?, Cloud::new(&fixture).await?);
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    let first = cloud.issue(json!({})).await?;
    fixture.run_pod("early", TARGET).await?;
    let second = cloud.renew(&first).await?;
    cloud.kept(&first, "Pod/early").await?;
    today.process().kill();

    env.say("The last release comes back with its CRDs, which have no place for the ledger's owners.");
    let former = install(env, launch.clone().profile(Profile::LastRelease)).await?;
    cloud.status("no owner", |status| status["current"]["owner"].is_null()).await?;
    expect_metric(env, "handover_ac_holds", &[("state", "blocked")], |holds| holds == 1.0).await?;
    expect_metric(env, "handover_ac_previous_credentials", &[], |kept| kept == 1.0).await?;
    cloud.keystone_has(&[&first, &second]).await?;
    fixture.released_by(&["a"], heat.deploy()).await?;
    fixture.run_pod("late", TARGET).await?;
    fixture.pods().delete("early").await?;
    cloud.keystone_has(&[&second]).await?;
    let third = cloud.renew(&second).await?;
    cloud.kept(&second, "Pod/late").await?;
    former.process().kill();

    env.say("Today's program again knows both for its own, whichever of the two made them.");
    install(env, launch).await?;
    cloud.status("an owner", |status| status["current"]["owner"].is_string()).await?;
    cloud.kept(&second, "Pod/late").await?;
    fixture.released_by(&[TARGET], fixture.pods().delete("late")).await?;
    cloud.keystone_has(&[&third]).await?;
    cloud.delete().await?;
    cloud.keystone_has(&[]).await
}
