//! A cluster in its everyday life.

use anyhow::{Context, Result, ensure};
use handover_common::conditions;
use handover_lab::{TestEnv, chart, until};
use kms_hsm::{
    api::{KEY_EXPIRING, KeyState, Progress},
    files::load_keyring,
    keyring::Keyring,
    rotation::apply::rewrite,
};
use serde_json::{Value, json};

use crate::{
    handover::{Handover, state_of},
    manual,
    traffic::{self, Traffic},
};

pub(super) async fn new_versions_are_followed_and_a_failing_key_is_announced(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..30).await?;
    let handover = &Handover::adopt(env).await?;
    let (fixture, old) = (&handover.fixture, &handover.fixture.first_key);
    the_manifests_are_valid(env, handover).await?;
    a_pass_outlives_its_cursor_and_its_objects(env, handover).await?;

    env.say("The key will expire in ten days.");
    let end = jiff::Timestamp::now().as_second() + 10 * 86_400;
    fixture.vault.update(old, json!({"exp": end})).await?;
    handover.until("the warning", |status| conditions::is_true(&status.conditions, KEY_EXPIRING)).await?;
    handover.has_event(KEY_EXPIRING).await?;
    until("its metric", async || {
        let shown = handover.controller.metric("handover_kms_key_expiry_timestamp_seconds", &[]).await?;
        ensure!(shown == Some(end as f64), "the metric is {shown:?}");
        Ok(())
    })
    .await?;

    env.say("The vault makes a new version, as its rotation policy would.");
    let traffic = Traffic::start(env)?;
    handover.edit(json!({"backupRetention": "30d", "azure": {"followVersions": true}})).await?;
    let new = fixture.vault.new_version().await?;
    let status = handover.verified(&new).await?;
    traffic.stop().await?;
    ensure!(state_of(&status, old) == Some(KeyState::Unused), "a key that backups need is retirable");
    ensure!(!conditions::is_true(&status.conditions, KEY_EXPIRING), "the warning outlived its key");

    let exported = env.write("joining-node/placeholder", "")?.with_file_name("new-folder/keyring.json");
    env.cli("kms-hsm", &["keyring", "--file", &exported.to_string_lossy()], "").await?;
    let printed = Keyring::parse(&env.cli("kms-hsm", &["keyring"], "").await?)?;
    ensure!(load_keyring(&exported)? == status.keyring && Some(printed) == status.keyring, "the export differs");

    env.say("The write key is disabled. The apiserver stays alive, is no longer ready, and recovers.");
    let apiserver = fixture.nodes[0].apiserver()?;
    fixture.vault.update(&new, json!({"enabled": false})).await?;
    handover.ready_says("KeyUnusable", "KeyDisabled").await?;
    let check = manual::steps_with_vault(
        env,
        "kms-hsm/troubleshooting.md#the-vault-refuses-a-key-or-a-plugin-is-not-ready",
        &new,
    )?;
    let refusal = check.run().await.err().context("a disabled key passed the check")?;
    ensure!(format!("{refusal:#}").contains("KeyDisabled"), "{refusal:#}");
    until("readiness to fail", async || apiserver.get("/readyz").await.err().context("it is ready")).await?;
    apiserver.get("/livez").await?;
    fixture.vault.update(&new, json!({"enabled": true})).await?;
    apiserver.ready().await?;
    handover.verified(&new).await?;

    handover.resources.delete("cluster").await?;
    until("the gauges to go", async || {
        ensure!(handover.controller.metric("handover_kms_phase", &[]).await?.is_none(), "they are still there");
        Ok(())
    })
    .await?;
    traffic::verify(env).await.map(drop)
}

async fn the_manifests_are_valid(env: &TestEnv, handover: &Handover) -> Result<()> {
    let sidecars = json!({"agent": {"enabled": false}, "replicaCount": 2, "encryptedResources": ["a.example.com"]});
    for mut values in [json!({}), sidecars] {
        // The CRDs are installed already, and kubectl would warn that it did not make them.
        values["crds"] = json!({"enabled": false});
        values["fullnameOverride"] = "second".into();
        chart::verify(env, "kms-hsm", &values).await?;
    }
    let values = serde_saphyr::from_str(&handover.fixture.config("chart-values.yaml", &[]).await?)?;
    let objects = chart::render(env, "kms-hsm", &values).await?;
    let (agent, folder) = (chart::pod_spec(&objects, "DaemonSet")?, "/etc/kubernetes/encryption");
    let has = |list: &Value, wanted: Value| list.as_array().is_some_and(|list| list.contains(&wanted));
    let (container, name) = (&agent["containers"][0], "encryption-config");
    ensure!(
        has(&container["args"], format!("--encryption-config={folder}/encryption-config.yaml").into())
            && has(&container["volumeMounts"], json!({"name": name, "mountPath": folder, "readOnly": true}))
            && has(&agent["volumes"], json!({"name": name, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}})),
        "the agent cannot read the apiserver's file: {agent}"
    );
    let pod = handover.fixture.config("static-pod.yaml", &[]).await?;
    env.kubectl(&["create", "--namespace=kube-system", "--dry-run=server", "--validate=strict", "-f-"], &pod).await?;

    let patch = env.write("patch.yaml", handover.fixture.config("kube-apiserver+json.yaml", &[]).await?)?;
    let container = json!({"name": "a", "image": "a", "command": ["kube-apiserver"], "volumeMounts": []});
    let spec = json!({"containers": [container], "volumes": []});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}).to_string();
    let patch = ["patch", "--local", "-f-", "--type=json", "-ojson", "--patch-file", &patch.to_string_lossy()];
    let patched = env.kubectl(&patch, &pod).await?;
    env.kubectl(&["create", "--dry-run=server", "--validate=strict", "-f-"], &patched).await?;
    let command = &serde_json::from_str::<Value>(&patched)?["spec"]["containers"][0]["command"];
    ensure!(command[1].as_str().is_some_and(|flag| flag.starts_with("--encryption-provider-config=")), "{command}");
    Ok(())
}

/// The list is a snapshot, so an object that is deleted after its first page is still on a later one.
async fn a_pass_outlives_its_cursor_and_its_objects(env: &TestEnv, handover: &Handover) -> Result<()> {
    let (client, secrets) = (env.cluster().client(), env.objects("v1/secrets"));
    secrets.create(&json!({"metadata": {"name": "vanishing"}})).await?;
    let listed = i64::try_from(handover.fixture.raw("secrets").await?.len())?;
    let mut progress = Progress { pending: vec!["secrets".to_owned()], ..Progress::default() };
    rewrite(&client, &mut progress, 1).await?;
    ensure!(progress.cursor.is_some() && progress.settled == 2, "the rate was not kept: {progress:?}");
    secrets.delete("vanishing").await?;

    let mut resumed = progress.clone();
    let mut lost = Progress { cursor: Some("damaged".to_owned()), settled: 0, ..progress };
    for (pass, expected) in [(&mut resumed, listed), (&mut lost, listed - 1)] {
        while !pass.pending.is_empty() && pass.error.is_none() {
            rewrite(&client, pass, 0).await?;
        }
        ensure!(pass.settled == expected && pass.refused == 0 && pass.error.is_none(), "{pass:?}, not {expected}");
    }
    Ok(())
}
