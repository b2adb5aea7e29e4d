//! The commands of the guide and of the troubleshooting page, from the install to the uninstall.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, manual, scenarios, until};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, TARGET, nothing_in_use_is_revoked, transplanted},
    fixture::{Fixture, ensure_mentions, expect, expect_gone, finalizers, text},
    service::{Heat, heat_crd},
};

/// What the guide calls its `ApplicationCredential`.
const RESOURCE: &str = "cloud-config";

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_revoked => the_guide_leads_from_the_install_to_the_uninstall];
    all.into_iter().map(Scenario::alone).collect()
}

async fn the_guide_leads_from_the_install_to_the_uninstall(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    env.cluster().install_crd(&heat_crd()).await?;
    manual::steps(env, "ac-finalizer/guide.md#install")?.with("REGISTRY", "registry.example").run().await?;
    // The release's pod is simulated, so this process does its work. The CRDs stay Helm's.
    let launch = fixture.launch().value("issuer", json!({"enabled": true})).value("crds", json!({"enabled": false}));
    let (controller, cloud) = tokio::try_join!(launch.start(), Cloud::new(&fixture))?;
    guard(&fixture).await?;
    let current = issue(&cloud).await?;

    manual::steps(env, "ac-finalizer/guide.md#uninstall/1")?.run().await?;
    manual::steps(env, "ac-finalizer/guide.md#uninstall/2")?.run().await?;
    controller.process().kill();
    manual::steps(env, "ac-finalizer/guide.md#uninstall/3")?.run().await?;
    let secrets = fixture.secrets().list().await?;
    ensure!(secrets.iter().all(|secret| finalizers(secret).is_empty()), "a Secret is still held");
    cloud.published(TARGET, &current).await.map(drop)
}

async fn guard(fixture: &Fixture) -> Result<()> {
    let env = &fixture.env;
    fixture.issue(&["a", "b"]).await?;
    let heat = Heat::create(fixture, "heat", "a").await?;
    heat.deploy().await?;
    let holds = manual::steps(env, "ac-finalizer/guide.md#guard-keystone-operators-credentials")?.run().await?;
    ensure_mentions(&holds, "Heat/heat")?;
    ensure_mentions(
        &manual::steps(env, "ac-finalizer/troubleshooting.md#a-guard-is-not-ready")?.run().await?,
        "Guarding",
    )?;

    heat.names("b").await?;
    let holds = manual::steps(env, "ac-finalizer/troubleshooting.md#an-old-secret-is-not-released/1")?.run().await?;
    ensure_mentions(&holds, "Blocked")?;
    let release = manual::steps(env, "ac-finalizer/troubleshooting.md#an-old-secret-is-not-released/2")?;
    fixture.released_by(&["a"], release.with("SECRET", "a").run()).await
}

/// Returns the ID of the current credential.
async fn issue(cloud: &Cloud) -> Result<String> {
    let (fixture, env) = (&cloud.fixture, &cloud.fixture.env);
    let after = async |old: &str| {
        let is_new = |it: &Value| it["status"]["current"]["id"].as_str().is_some_and(|id| id != old);
        let resource = expect(&cloud.resources, RESOURCE, "a new credential", is_new).await?;
        anyhow::Ok(text(&resource["status"]["current"]["id"]).to_owned())
    };
    fixture.secrets().delete(LOGIN).await?;
    expect_gone(&fixture.secrets(), LOGIN).await?;
    env.write("clouds.yaml", cloud.clouds_yaml(&format!("http://{}", cloud.address)))?;
    manual::steps(env, "ac-finalizer/guide.md#issue-a-credential")?.run().await?;
    let first = after("").await?;
    let describe = manual::steps(env, "ac-finalizer/troubleshooting.md#an-applicationcredential-is-not-ready")?;
    ensure_mentions(&describe.with("NAME", RESOURCE).run().await?, &first)?;
    restore(cloud, &first).await?;

    let login = fixture.secrets().get(LOGIN).await?["data"].take();
    fixture.secrets().patch(LOGIN, &json!({"stringData": {"clouds.yaml": "oops"}})).await?;
    manual::steps(env, "ac-finalizer/troubleshooting.md#the-login-fails")?.with("SECRET", LOGIN).run().await?;
    ensure!(fixture.secrets().get(LOGIN).await?["data"] == login, "the login Secret was not repaired");

    fixture.run_pod("bare", TARGET).await?;
    manual::steps(env, "ac-finalizer/guide.md#renew-a-credential-now")?.run().await?;
    until("the pod to be named", async || {
        let blockers = manual::steps(env, "ac-finalizer/troubleshooting.md#an-old-credential-is-not-revoked")?;
        ensure_mentions(&blockers.with("NAME", RESOURCE).run().await?, &format!("{first}: Pod/bare"))
    })
    .await?;

    manual::steps(env, "ac-finalizer/guide.md#restore-or-move-an-applicationcredential/3")?.run().await?;
    let annotations = cloud.resources.get(RESOURCE).await?["metadata"]["annotations"].take();
    ensure!(annotations[handover_runtime::CLAIM] == cloud.namespace_uid().await?, "no claim is in {annotations}");
    after(&first).await
}

/// The resource and its target Secret are lost, and come back with the same credential.
async fn restore(cloud: &Cloud, current: &str) -> Result<()> {
    let (env, secrets) = (&cloud.fixture.env, cloud.fixture.secrets());
    manual::steps(env, "ac-finalizer/guide.md#restore-or-move-an-applicationcredential/1")?.run().await?;
    let target = secrets.get(TARGET).await?;
    cloud.resources.patch(RESOURCE, &json!({"spec": {"deletionPolicy": "Orphan"}})).await?;
    for (objects, name) in [(&cloud.resources, RESOURCE), (&secrets, TARGET)] {
        objects.delete(name).await?;
        expect_gone(objects, name).await?;
    }
    secrets.create(&transplanted(&target)).await?;
    manual::steps(env, "ac-finalizer/guide.md#restore-or-move-an-applicationcredential/2")?.run().await?;
    let status = cloud.resources.get(RESOURCE).await?["status"].take();
    ensure!(status["current"]["id"] == current, "the restore issued a credential: {status}");
    cloud.keystone_has(&[current]).await
}
