//! The keys, the CA and the volume of a managed Trustee.

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{TestEnv, until};
use handover_runtime::lock;
use pcr_store::managed::keys::{TOKEN_AUTHORITY, TOKEN_CHAIN, TOKEN_KEY};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ECDSA_P256_SHA256};
use serde_json::{Value, json};

use super::{NAME, node, replace_pod, start};
use crate::{
    admission::OWN,
    fixture::{gone, object, reaches, ready, remove},
    restore::backed_up,
};

pub async fn a_managed_trustee_takes_its_keys_ca_and_volume_back(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = start(env, json!({})).await?;
    let (verifier, node) = (&*fixture.verifier, node(&fixture).await?);
    let kinds = ["v1/secrets", "v1/configmaps", "v1/services", "apps/v1/deployments"].map(|it| env.objects(it));
    let ([secrets, .., deployments], claims) = (&kinds, env.objects("v1/persistentvolumeclaims"));
    let kept = async || {
        let (secret, claim) = (secrets.get(NAME).await?, claims.get(NAME).await?);
        ensure!([&secret, &claim].iter().all(|it| it["metadata"]["ownerReferences"].is_null()), "it has an owner");
        Ok(json!([secret["data"], claim["metadata"]["uid"], *lock(&verifier.authority)]))
    };
    let (before, trustee) = (kept().await?, backed_up(fixture.trustees.get("main").await?));
    let is_as_before = async || {
        ready(&fixture.trustees, "main").await?;
        ensure!(kept().await? == before, "a key, the CA or the claim has changed");
        node.gets(verifier, OWN).await
    };

    env.say("The resource is deleted and created again.");
    remove(&fixture.trustees, "main").await?;
    gone(deployments, NAME).await?;
    fixture.trustees.create(&trustee).await?;
    is_as_before().await?;

    env.say("It is stopped, as for a snapshot of its volume.");
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"stopped": true}}})).await?;
    reaches(&fixture.trustees, "main", "Ready", "Stopped").await?;
    until("its pod to go", async || env.objects("v1/pods").list().await?.is_empty().then_some(()).context("it runs"))
        .await?;
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"stopped": null}}})).await?;
    is_as_before().await?;

    env.say("A restore brings the resource before the Secret.");
    let secret = backed_up(secrets.get(NAME).await?);
    remove(&fixture.trustees, "main").await?;
    gone(deployments, NAME).await?;
    secrets.delete(NAME).await?;
    fixture.trustees.create(&trustee).await?;
    reaches(&fixture.trustees, "main", "Ready", "Restoring").await?;
    secrets.create(&secret).await?;
    is_as_before().await?;

    env.say("All its objects are restored by another program, the Trustee last.");
    controller.process().kill();
    let mut backup = Vec::new();
    for objects in &kinds {
        backup.push(backed_up(objects.get(NAME).await?));
    }
    remove(&fixture.trustees, "main").await?;
    secrets.delete(NAME).await?;
    for (objects, mut object) in kinds.iter().zip(backup) {
        gone(objects, NAME).await?;
        if object["kind"] == "Service" {
            (object["spec"]["clusterIP"], object["spec"]["clusterIPs"]) = (Value::Null, Value::Null);
        }
        objects.create(&object).await?;
    }
    let restored = fixture.trustees.create(&trustee).await?;
    controller.restart(env).await?;
    is_as_before().await?;
    ensure!(deployments.get(NAME).await?["metadata"]["ownerReferences"][0]["uid"] == restored["metadata"]["uid"]);

    env.say("It gets another name. Only the server's certificate changes.");
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"serverNames": ["KBS.example", "::1"]}}})).await?;
    ready(&fixture.trustees, "main").await?;
    let after = kept().await?;
    let changed = before[0].as_object().into_iter().flatten().filter(|(key, value)| after[0][key] != **value);
    ensure!(Vec::from_iter(changed.map(|(key, _)| key)) == ["tls.crt", "tls.key"] && after[2] == before[2]);
    ensure!(env.events("main", "NewAuthority").await?.is_empty());
    node.gets(verifier, OWN).await
}

/// A key to sign verdicts with, whose x begins with a zero byte, and its certificates.
fn short_signer() -> Result<Value> {
    let mut keys = std::iter::repeat_with(|| KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)).flatten();
    let key = keys.find(|key| key.public_key_raw()[1] == 0).context("there is no such key")?;
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let chain = CertificateParams::default().signed_by(&key, &authority)?.pem() + &authority.pem();
    Ok(json!({TOKEN_KEY: key.serialize_pem(), TOKEN_CHAIN: chain, TOKEN_AUTHORITY: authority.pem()}))
}

pub async fn a_verdict_key_with_a_short_coordinate_is_replaced(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = start(env, json!({})).await?;
    let (verifier, node) = (&*fixture.verifier, node(&fixture).await?);
    controller.process().kill();
    let (secrets, signer) = (env.objects("v1/secrets"), short_signer()?);
    secrets.patch(NAME, &json!({"stringData": signer})).await?;
    replace_pod(&fixture).await?;
    let refusal = node.gets(verifier, OWN).await.err().context("this key does no harm")?;
    ensure!(refusal.to_string().contains("TokenVerifierError"), "{refusal}");

    env.say("A pcr-store that may not replace the key names the cause.");
    let (url, authority) = (format!("https://{}", verifier.address), lock(&verifier.authority).clone());
    let external = json!({"url": url, "caBundle": authority, "adminKeySecretRef": {"name": NAME}});
    let managed = backed_up(fixture.trustees.get("main").await?);
    env.kubectl(&["delete", "trustees.attestation.handover.dev", "main", "--cascade=orphan"], "").await?;
    fixture.trustees.create(&object("Trustee", "main", json!({"external": external}))).await?;
    controller.restart(env).await?;
    reaches(&fixture.trustees, "main", "Ready", "VerdictRefused").await?;

    remove(&fixture.trustees, "main").await?;
    fixture.trustees.create(&managed).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(
        secrets.get(NAME).await?["data"][TOKEN_KEY] != STANDARD.encode(signer[TOKEN_KEY].as_str().unwrap_or_default())
    );
    node.gets(verifier, OWN).await
}
