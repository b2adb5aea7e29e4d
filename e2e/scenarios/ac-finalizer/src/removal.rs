//! Parts of the product go away: the issuer by a rollback, or the CRDs.

use anyhow::{Result, ensure};
use handover_lab::{Objects, Scenario, TestEnv, scenarios, until};
use serde_json::json;

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{
        API, Fixture, ensure_mentions, expect, expect_condition, expect_event, expect_gone, expect_metric, finalizers,
        is_protected,
    },
    service::Heat,
};

const CONDITION: &str = "handover_ac_credential_condition";

pub fn scenarios() -> Vec<Scenario> {
    let alone = scenarios![nothing_in_use_is_revoked =>
        deleting_all_crds_ends_and_revokes_and_releases_nothing_in_use,
        the_issuer_works_without_the_other_two_crds,
        the_guard_works_without_the_issuers_crd,
    ];
    let shared = scenarios![nothing_in_use_is_revoked =>
        a_credential_that_nobody_renews_is_not_ready_and_is_warned_of,
        a_release_without_the_issuer_leaves_alone_what_another_renews,
        an_expiry_and_a_deletion_that_no_issuer_handles_are_reported,
    ];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn delete_crds(env: &TestEnv, plurals: &[&str]) -> Result<()> {
    let crds: Objects = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let names = Vec::from_iter(plurals.iter().map(|plural| format!("{plural}.credentials.handover.dev")));
    futures::future::try_join_all(names.iter().map(|name| crds.delete(name))).await?;
    futures::future::try_join_all(names.iter().map(|name| expect_gone(&crds, name))).await.map(drop)
}

async fn deleting_all_crds_ends_and_revokes_and_releases_nothing_in_use(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let setting = async {
        // A fault run gets the cluster that the last one has left.
        for crd in fixture.launch().render().await?.iter().filter(|it| it["kind"] == "CustomResourceDefinition") {
            env.cluster().install_crd(crd).await?;
        }
        let (controller, cloud) = Cloud::start(&fixture).await?;
        let used = cloud.issue(json!({})).await?;
        fixture.run_pod("user", TARGET).await?;
        env.say("Nothing in the cluster uses the second credential, but something outside may.");
        cloud.create_named("outside", json!({})).await?;
        expect_condition(&cloud.resources, "outside", "Ready", "Issued").await?;
        Heat::install(env).await?;
        let heat = Heat::guarded(&fixture).await?;
        let gone = Heat::create(&fixture, "gone", "b").await?;
        fixture.held("b", &["Heat/gone"]).await?;
        anyhow::Ok((controller, cloud, used, heat, gone))
    };
    let (controller, cloud, used, heat, gone) = env.without_faults(setting).await?;

    delete_crds(env, &["applicationcredentials", "credentialguards", "consumerprofiles"]).await?;
    ensure!(cloud.keystone.credentials(&cloud.user).await?.len() == 2, "a credential was revoked");
    cloud.published(TARGET, &used).await?;
    // A fault may strike the Event itself.
    if !env.has_faults() {
        ensure_mentions(&expect_event(env, RESOURCE, "LeftInKeystone").await?, &used)?;
    }
    ensure!(finalizers(&fixture.secrets().get(LOGIN).await?).is_empty(), "the login is still held");
    fixture.listed("the CRD of its guard was deleted").await?;

    env.say("A Secret that is deleted still waits for its consumer, and no longer, also after a restart.");
    fixture.secrets().delete("a").await?;
    controller.restart(env).await?;
    fixture.released_by(&["b"], gone.objects.delete("gone")).await?;
    fixture.released_by(&["a"], heat.objects.delete("heat")).await?;
    expect_gone(&fixture.secrets(), "a").await
}

async fn the_issuer_works_without_the_other_two_crds(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, cloud) = Cloud::start(&fixture).await?;
    let old = cloud.issue(json!({})).await?;
    delete_crds(env, &["credentialguards", "consumerprofiles"]).await?;
    controller.restart(env).await?;
    fixture.run_pod("user", TARGET).await?;
    expect(&fixture.secrets(), TARGET, "held", is_protected).await?;
    let new = cloud.renew(&old).await?;
    cloud.kept(&old, "Pod/user").await?;
    expect_metric(env, "handover_ac_guard_failures", &[], |failures| failures == 1.0).await?;
    fixture.pods().delete("user").await?;
    cloud.keystone_has(&[&new]).await?;
    cloud.delete().await?;
    cloud.keystone_has(&[]).await
}

async fn the_guard_works_without_the_issuers_crd(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let controller = fixture.launch().value("issuer", json!({"enabled": true})).start().await?;
    delete_crds(env, &["applicationcredentials"]).await?;
    controller.restart(env).await?;
    Heat::install(env).await?;
    let heat = Heat::guarded(&fixture).await?;
    heat.names("b").await?;
    fixture.released_by(&["a"], heat.deploy()).await
}

async fn a_credential_that_nobody_renews_is_not_ready_and_is_warned_of(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (issuer, cloud) = Cloud::start(&fixture).await?;
    let id = cloud.issue(json!({"lifetime": "30s", "renewBefore": "15s"})).await?;
    cloud.condition("Ready", "Issued").await?;
    issuer.process().kill();
    let ledger = cloud.status("its ledger", |_| true).await?["current"].take();
    env.say("The release is rolled back to a revision without the issuer, and so without the issuer's rights.");
    let guard = fixture.launch().start().await?;
    expect_metric(env, "handover_ac_credential_expiry_timestamp_seconds", &[("state", "current")], |at| at > 0.0)
        .await?;
    ensure_mentions(&cloud.condition("Ready", "NoIssuer").await?, "issuer.enabled")?;
    expect_metric(env, CONDITION, &[("type", "Ready")], |value| value == 0.0).await?;
    expect_metric(env, CONDITION, &[("type", "CredentialExpiring")], |value| value == 1.0).await?;
    expect_event(env, RESOURCE, "CredentialExpiring").await?;
    ensure!(cloud.status("its ledger", |_| true).await?["current"] == ledger, "the ledger was changed");

    guard.process().kill();
    fixture.launch().value("issuer", json!({"enabled": true})).start().await?;
    cloud.after(&id).await?;
    cloud.condition("Ready", "Issued").await.map(drop)
}

async fn a_release_without_the_issuer_leaves_alone_what_another_renews(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let other = fixture.launch().value("fullnameOverride", json!("other")).start().await?;
    // If issuing took all the time until the renewal, that would come at two thirds of the lifetime instead.
    let first = cloud.issue(json!({"lifetime": "10m", "renewBefore": "585s"})).await?;
    cloud.after(&cloud.after(&first).await?).await?;
    until("the other to see it", async || {
        ensure!(other.metric(CONDITION, &[("type", "Ready")]).await? == Some(1.0), "it is not Ready there");
        Ok(())
    })
    .await?;
    let written = env.requests()?.into_iter().find(|made| made.verb == "patch" && made.uri.contains("/status"));
    ensure!(written.is_none(), "the other wrote its status: {written:?}");
    Ok(())
}

/// The status is one that an issuer left long ago, so that nothing here depends on the time.
async fn an_expiry_and_a_deletion_that_no_issuer_handles_are_reported(env: &TestEnv) -> Result<()> {
    const REVOKE: &str = "credentials.handover.dev/revoke";
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    let resources = fixture.objects(&format!("{API}/applicationcredentials"));
    let resource = json!({
        "apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": RESOURCE, "finalizers": [REVOKE]},
        "spec": {"authSecretRef": {"name": LOGIN}, "target": {"name": TARGET}, "lifetime": "9s"},
    });
    resources.create(&resource).await?;
    let (issued, end) = ("2020-01-01T00:00:00Z", "2020-01-01T00:00:09Z");
    let current = json!({
        "id": "1", "name": "n", "reason": "First", "secretName": TARGET, "authSecretRef": {"name": LOGIN},
        "authUrl": "https://keystone.invalid", "userId": "u", "specHash": "h", "issuedAt": issued, "expiresAt": end,
    });
    let ready =
        json!({"type": "Ready", "status": "True", "reason": "Issued", "message": "", "lastTransitionTime": issued});
    let status = json!({"status": {"current": current, "conditions": [ready]}});
    let ledger = resources.patch(&format!("{RESOURCE}/status"), &status).await?["status"]["current"].take();
    ensure_mentions(&expect_condition(&resources, RESOURCE, "Ready", "NoIssuer").await?, end)?;
    expect_condition(&resources, RESOURCE, "CredentialExpiring", "Expired").await?;

    resources.delete(RESOURCE).await?;
    until("the way out of the deletion", async || {
        ensure_mentions(&expect_condition(&resources, RESOURCE, "Ready", "NoIssuer").await?, REVOKE)
    })
    .await?;
    let left = resources.get(RESOURCE).await?;
    ensure!(left["status"]["current"] == ledger && finalizers(&left) == [REVOKE], "more was changed: {left}");
    Ok(())
}
