//! The keys of the trusted-execution-clusters operator.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, manual, until};
use pcr_store::{
    api::{CLAIM, KEY_LABEL},
    upstream::{GROUP, KEYS_CRD, served_as},
};
use serde_json::{Value, json};

use crate::{
    fixture::{
        Fixture, attestation_key, gone, message, object, reaches, ready, remove, says, some_checks_pass, withhold,
    },
    import::import,
    operator::{install_upstream, set_true, theirs, upstream},
    removal::{event_says, still_has, stored},
};

/// Registers a key as upstream does. An approved one gets an unlabelled Secret with `in_secret`.
async fn register(env: &TestEnv, name: &str, public_key: &str, in_secret: Option<&str>) -> Result<()> {
    let keys = upstream(env, "attestationkeys");
    let key = keys.create(&theirs("AttestationKey", name, json!({"publicKey": public_key}))).await?;
    let Some(in_secret) = in_secret else { return Ok(()) };
    set_true(&keys, name, "Approved", "MachineCreated").await?;
    let owner =
        json!({"apiVersion": key["apiVersion"], "kind": "AttestationKey", "name": name, "uid": key["metadata"]["uid"]});
    let secret =
        json!({"metadata": {"name": name, "ownerReferences": [owner]}, "stringData": {"public_key": in_secret}});
    env.objects("v1/secrets").create(&secret).await.map(drop)
}

pub async fn upstream_keys_are_imported_and_followed(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    ready(&fixture.trustees, "main").await?;
    install_upstream(env).await?;
    let [plain, edited, stale, pending, later] = [(); 5].map(|()| attestation_key());
    let (plain, edited, stale, pending, later) = (plain?, edited?, stale?, pending?, later?);
    register(env, "ak-plain", &plain.0, Some(&plain.0)).await?;
    register(env, "ak-pending", &pending.0, None).await?;
    ensure!(fixture.published("trusted_aks", 1).await? == [plain.1.as_str()]);
    register(env, "ak-edited", &edited.0, Some(&stale.0)).await?;

    let secrets = env.objects("v1/secrets");
    let planned = import(env, &["--dry-run"]).await?;
    ensure!(fixture.keys.list().await?.is_empty() && secrets.get("ak-plain").await?["metadata"]["labels"].is_null());
    ensure!(import(env, &[]).await? == planned && planned.contains(&"AttestationKey/ak-pending Skip".to_owned()));
    ensure!(secrets.get("ak-plain").await?["metadata"]["labels"][KEY_LABEL] == "true");
    let trusted = fixture.published("trusted_aks", 2).await?;
    ensure!(trusted.contains(&stale.1), "the node still has the key in its Secret");

    env.say("Upstream changes one key and removes the other.");
    secrets.patch("ak-edited", &json!({"stringData": {"public_key": later.0}})).await?;
    reaches(&fixture.keys, "ak-edited", "Ready", "Superseded").await?;
    upstream(env, "attestationkeys").delete("ak-plain").await?;
    gone(&fixture.keys, "ak-plain").await?;
    ensure!(fixture.published("trusted_aks", 1).await? == [later.1]);
    Ok(())
}

pub async fn upstream_keys_stay_when_their_version_is_no_longer_served(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    install_upstream(env).await?;
    let (public_key, trusted) = attestation_key()?;
    register(env, "ak", &public_key, Some(&public_key)).await?;
    fixture.published("trusted_aks", 1).await?;

    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let name = format!("attestationkeys.{GROUP}");
    let mut versions = vec![definitions.get(&name).await?["spec"]["versions"][0].take(); 2];
    (versions[0]["served"], versions[0]["storage"], versions[1]["name"]) = (json!(false), json!(false), json!("v1"));
    definitions.patch(&name, &json!({"spec": {"versions": versions}})).await?;
    until("the old version to go", async || {
        ensure!(upstream(env, "attestationkeys").list().await.is_err(), "it is served");
        Ok(())
    })
    .await?;
    fixture.trustees.patch("main", &json!({"metadata": {"labels": {"touched": "again"}}})).await?;
    reaches(&fixture.trustees, "main", "Ready", "ListFailed").await?;
    ensure!(fixture.verifier.list("trusted_aks").await? == [trusted]);

    env.say("Nor does the end of the kind end its keys. The setting does.");
    definitions.delete(&name).await?;
    says(&fixture.trustees, "main", "Ready", "set ignoreUpstreamKeys").await?;
    ensure!(fixture.verifier.list("trusted_aks").await?.len() == 1);
    fixture.trustees.patch("main", &json!({"spec": {"ignoreUpstreamKeys": true}})).await?;
    fixture.published("trusted_aks", 0).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn upstream_keys_stay_when_their_kind_goes_before_a_status_names_it(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    ready(&fixture.trustees, "main").await?;
    let is_of_statuses = |rule: &Value| rule["resources"].to_string().contains("trustees/status");
    withhold(env, env.namespace(), is_of_statuses, &["watch"]).await?;
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 1 << 21}})).await?;
    install_upstream(env).await?;
    let (public_key, trusted) = attestation_key()?;
    register(env, "ak", &public_key, Some(&public_key)).await?;
    fixture.published("trusted_aks", 1).await?;

    env.say("Neither a list nor discovery shows the kind, as for a moment when its version changes.");
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let mut versions = definitions.get(KEYS_CRD).await?["spec"]["versions"].take();
    versions[0]["served"] = false.into();
    definitions.patch(KEYS_CRD, &json!({"spec": {"versions": versions}})).await?;
    until("the kind to go", async || {
        ensure!(served_as(&env.cluster().client(), "AttestationKey").await?.is_none(), "it is served");
        Ok(())
    })
    .await?;
    some_checks_pass(&controller).await?;
    withhold(env, env.namespace(), |_| false, &[]).await?;
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": null}})).await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    ensure!(fixture.verifier.list("trusted_aks").await? == [trusted]);
    Ok(())
}

pub async fn upstream_keys_and_their_copies_outlive_their_crd(env: &TestEnv) -> Result<()> {
    install_upstream(env).await?;
    let (fixture, controller) = Fixture::standard(env).await?;
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let (detached, imported, followed) = (attestation_key()?, attestation_key()?, attestation_key()?);
    register(env, "detached", &detached.0, Some(&detached.0)).await?;
    import(env, &[]).await?;
    manual::steps(env, "pcr-store/migrating.md#uninstall-the-operator")?.run().await?;
    register(env, "imported", &imported.0, Some(&imported.0)).await?;
    import(env, &[]).await?;
    fixture.keys.patch("imported", &json!({"spec": {"resources": ["default/machine/*"]}})).await?;
    ready(&fixture.keys, "imported").await?;
    register(env, "followed", &followed.0, Some(&followed.0)).await?;
    fixture.published("trusted_aks", 3).await?;
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 1 << 21}})).await?;
    ready(&fixture.trustees, "main").await?;
    let before = stored(&fixture).await?;

    env.say("The operator's CRD is deleted. One of its keys lingers under a finalizer, and a copy is collected.");
    let (keys, finalizers) = (upstream(env, "attestationkeys"), |all| json!({"metadata": {"finalizers": all}}));
    keys.patch("followed", &finalizers(json!(["example.com/slow"]))).await?;
    definitions.delete(KEYS_CRD).await?;
    gone(&fixture.keys, "imported").await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    event_says(env, "imported", "LeftInTrustee", KEYS_CRD).await?;
    still_has(&fixture, &before).await?;
    keys.patch("followed", &finalizers(Value::Null)).await?;
    gone(&definitions, KEYS_CRD).await?;

    env.say("After a restart, one key is withdrawn as the guide says.");
    controller.restart(env).await?;
    fixture.keys.create(&object("AttestationKey", "followed", json!({"publicKey": followed.0}))).await?;
    ready(&fixture.keys, "followed").await?;
    remove(&fixture.keys, "followed").await?;
    let (before, trusted) = (stored(&fixture).await?, fixture.verifier.list("trusted_aks").await?);
    ensure!(trusted.len() == 2 && !trusted.contains(&followed.1), "Trustee has {trusted:?}");

    env.say("The CRD is installed again, empty. The claim gives up what is left.");
    install_upstream(env).await?;
    let waiting = reaches(&fixture.trustees, "main", "Ready", "CrdReinstalled").await?;
    still_has(&fixture, &before).await?;
    let uid = message(&waiting, "Ready").rsplit_once(&format!("{CLAIM}=")).context("it names no claim")?.1;
    fixture.trustees.patch("main", &json!({"metadata": {"annotations": {CLAIM: uid}}})).await?;
    ensure!(fixture.published("trusted_aks", 1).await? == [detached.1]);
    ready(&fixture.trustees, "main").await?;

    env.say("With only a detached key, the operator goes and nothing is amiss.");
    definitions.delete(KEYS_CRD).await?;
    gone(&definitions, KEYS_CRD).await?;
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": null}})).await?;
    ensure!(ready(&fixture.trustees, "main").await?["status"]["crds"][KEYS_CRD].is_null());
    Ok(())
}
