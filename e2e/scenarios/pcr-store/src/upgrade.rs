//! From the last release to today's program.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use axum::{Router, extract::Request, http::Method};
use futures::future::try_join_all;
use handover_lab::{
    Controller, TestEnv, http_stub, output, until, upgrade,
    workspace::{self, Profile},
};
use handover_runtime::lock;
use pcr_store::{api::BootPlatformSpec, trustee::record::RECORD};
use rcgen::{KeyPair, PKCS_RSA_SHA256};
use serde_json::{Value, json};
use trustee_double::{Kind, Version, policy::allows, storage::RESOURCE_POLICY};

use crate::{
    admission::{OTHERS, OWN, SHARED},
    fixture::{Fixture, attestation_key, gone, message, object, pcr, reaches, ready, remove, says},
    front::relay,
    managed::{NAME, run_pods},
    operator::{install_upstream, theirs, upstream},
    takeover::quote,
    tpm::{self, Node},
};

/// The values that the last release writes to Trustee.
const NAMES: [&str; 7] = ["tpm_pcr_tuples", "tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14", "tpm_svn", "trusted_aks"];

pub async fn an_upgrade_keeps_the_values_and_the_record_in_trustee(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let released = fixture.launch().profile(Profile::LastRelease).start().await?;
    fixture.verifier.restart().await?;
    fixture.share_admin_key().await?;
    fixture.put_secret("registry-login", ".dockerconfigjson", r#"{"auths": {}}"#).await?;

    env.say("The last release publishes an image and a key, from its own examples.");
    let [mut trustee] = upgrade::example("pcr-store/examples/external-trustee.yaml").await?;
    let [mut platform, mut image] = upgrade::example("pcr-store/examples/approved-image.yaml").await?;
    let [mut key] = upgrade::example("pcr-store/examples/attestation-key.yaml").await?;
    trustee["spec"]["external"]["url"] = fixture.verifier_url().await?.into();
    trustee["spec"]["external"]["takeOver"] = true.into();
    platform["spec"]["variables"] = json!(BootPlatformSpec::from(&fixture.distribution.machine()).variables);
    image["spec"]["image"] = fixture.push(1, 1).await?.into();
    key["spec"]["publicKey"] = KeyPair::generate_for(&PKCS_RSA_SHA256)?.public_key_pem().into();
    let collections = [&fixture.trustees, &fixture.platforms, &fixture.images, &fixture.keys];
    for (objects, object) in collections.iter().zip([trustee, platform, image, key]) {
        objects.create(&object).await?;
    }
    let settled = async |controller: &Controller| {
        for (objects, name) in [(&fixture.images, "stable"), (&fixture.keys, "node-1"), (&fixture.trustees, "external")]
        {
            ready(objects, name).await?;
        }
        controller.counts("handover_reconciles_total", &[("controller", "trustee"), ("result", "success")], 3).await?;
        try_join_all(NAMES.map(|name| fixture.verifier.read(name))).await
    };
    let before = settled(&released).await?;
    ensure!(!before.iter().any(|value| value.is_null()), "a name is missing: {before:?}");
    let stable = fixture.images.get("stable").await?;
    let node = &fixture.published("trusted_aks", 1).await?[0];
    let quote = json!({"tpm": {
        "pcr04": pcr(&stable, 4), "pcr07": pcr(&stable, 7), "pcr14": pcr(&stable, 14), "ak_public": node,
    }});
    let stored = upgrade::stop(env, collections.map(Clone::clone)).await?;

    env.say("Today's program changes none of it, and the node still passes.");
    let today = fixture.launch().start().await?;
    reaches(&fixture.trustees, "external", "Enforcing", "TestPassed").await?;
    let after = settled(&today).await?;
    ensure!(after == before, "Trustee had {before:?}, and has {after:?}");
    stored.ensure_kept(&[]).await?;
    let namespace = env.cluster().objects("v1/namespaces").get(env.namespace()).await?;
    let owner = format!("{}/external", namespace["metadata"]["uid"].as_str().unwrap_or_default());
    ensure!(fixture.verifier.read(RECORD).await?["owner"] == owner, "the values have not got their owner");
    ensure!(fixture.verifier.accepts(&quote).await?, "the node is locked out");

    env.say("Without takeOver, only the inherited record lets it replace the image.");
    fixture.trustees.patch("external", &json!({"spec": {"external": {"takeOver": false}}})).await?;
    let next = fixture.publish("next", 2, 2).await?;
    remove(&fixture.images, "stable").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&next, 4)] && !fixture.verifier.accepts(&quote).await?);
    Ok(())
}

/// The steps of `CHANGELOG.md`, for a user who has taken none of them beforehand.
pub async fn an_upgrade_fails_closed_and_each_refusal_names_its_edit(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let verifier = &*fixture.verifier;
    fixture.excuse();
    run_pods(&fixture);
    let tag = if verifier.version == Version::V0_20 { "v0.20.0" } else { "v0.21.0" };
    let launch = fixture.launch().value("trusteeImage", json!(format!("registry.example/kbs:{tag}")));
    launch.clone().profile(Profile::LastRelease).start().await?;

    env.say("The last release runs a managed Trustee with its defaults, an image with no platform, and three keys.");
    fixture
        .trustees
        .create(&object("Trustee", "main", json!({"managed": {"url": fixture.verifier_url().await?}})))
        .await?;
    fixture.images.create(&object("ApprovedImage", "os", json!({"image": fixture.push(1, 1).await?}))).await?;
    let image = ready(&fixture.images, "os").await?;
    let node = Node::new(env, &tpm::predicted(&image)?).await?;
    fixture.trust("node-a", &node).await?;
    for (name, key) in [("node-b", KeyPair::generate_for(&PKCS_RSA_SHA256)?), ("elliptic", KeyPair::generate()?)] {
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": key.public_key_pem()}))).await?;
        ready(&fixture.keys, name).await?;
    }
    ready(&fixture.trustees, "main").await?;
    tpm::store(verifier, &[OWN, OTHERS, SHARED]).await?;
    let stored = upgrade::stop(env, ["v1/secrets", "v1/persistentvolumeclaims"].map(|it| env.objects(it))).await?;
    let azure = json!({"az-snp-vtpm": {"tpm": {"pcr04": pcr(&image, 4), "pcr14": pcr(&image, 14)}}});
    ensure!(verifier.accepts(&azure).await?);
    node.gets(verifier, OTHERS).await?;

    env.say("After the upgrade it serves HTTPS, until plainHttp is set.");
    let today = launch.clone().start().await?;
    let refused = reaches(&fixture.trustees, "main", "Ready", "PlainHttpRefused").await?;
    ensure!(message(&refused, "Deployed").contains("plainHttp") && message(&refused, "Ready").contains("plainHttp"));
    ensure!(env.events("main", "NewAuthority").await?.len() == 1);
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"plainHttp": true}}})).await?;
    let trustee = ready(&fixture.trustees, "main").await?;

    env.say("The image is withdrawn until it has a platform.");
    reaches(&fixture.images, "os", "Ready", "PlatformRequired").await?;
    node.is_denied(verifier, OWN).await?;
    fixture.describe_machines().await?;
    ready(&fixture.images, "os").await?;
    node.gets(verifier, OWN).await?;
    node.gets(verifier, SHARED).await?;

    env.say("The node has lost another's secret, the elliptic-curve key is withdrawn, and Azure needs its setting.");
    node.is_denied(verifier, OTHERS).await?;
    ensure!(message(&ready(&fixture.keys, "node-a").await?, "Ready").contains("resources"));
    reaches(&fixture.keys, "elliptic", "Ready", "InvalidKey").await?;
    ensure!(verifier.list("trusted_aks").await?.len() == 2);
    ensure!(!verifier.accepts(&azure).await? && message(&trustee, "Enforcing").contains("requireTrustedKey: false"));
    fixture.trustees.patch("main", &json!({"spec": {"requireTrustedKey": false}})).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(verifier.accepts(&azure).await?);

    // The admin key is the same one in another form, as public.pub shows.
    stored.ensure_kept(&["/data/private.key", "/metadata/ownerReferences"]).await?;
    ensure!(env.objects("v1/secrets").get(NAME).await?["metadata"]["ownerReferences"].is_null());

    env.say("The way back needs the Secret's owner.");
    today.process().terminate().await?;
    let owners = env.objects("v1/services").get(NAME).await?["metadata"]["ownerReferences"].take();
    env.objects("v1/secrets").patch(NAME, &json!({"metadata": {"ownerReferences": owners}})).await?;
    launch.profile(Profile::LastRelease).start().await?;
    remove(&fixture.keys, "node-b").await?;
    until("the old release to run it", async || {
        let pod = env.objects("apps/v1/deployments").get(NAME).await?["spec"]["template"]["spec"].take();
        ensure!(pod["containers"][0]["command"][0] == "/usr/local/bin/kbs", "{pod}");
        Ok(())
    })
    .await
}

/// Installs the policies that a program prints, as a user would.
async fn install(fixture: &Fixture, profile: Profile) -> Result<()> {
    for which in ["attestation", "resource"] {
        let mut command = fixture.env.cluster().sandbox.command(workspace::binary("pcr-store", profile).await?);
        command.args(["policy", which]);
        fixture.verifier.set_policy(which, &output(command, "").await?).await?;
    }
    Ok(())
}

pub async fn an_upgrade_leaves_policies_that_the_user_installed_in_force(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let verifier = &*fixture.verifier;
    fixture.launch().profile(Profile::LastRelease).start().await?;
    fixture.connect(json!({})).await?;
    install(&fixture, Profile::LastRelease).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "platformRefs": [{"name": "default"}]});
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    let (public_key, claim) = attestation_key()?;
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": public_key}))).await?;
    let (image, _) = (ready(&fixture.images, "os").await?, ready(&fixture.keys, "node").await?);
    ready(&fixture.trustees, "main").await?;
    let quote = json!({"tpm": {"pcr04": pcr(&image, 4), "pcr14": pcr(&image, 14), "ak_public": claim}});
    let stored = upgrade::stop(env, [&fixture.trustees, &fixture.images, &fixture.keys].map(Clone::clone)).await?;

    fixture.launch().start().await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "PolicyDiffers").await?;
    ensure!(message(&trustee, "Ready").contains("pcr-store policy") && verifier.accepts(&quote).await?);
    reaches(&fixture.keys, "node", "Ready", "PolicyDiffers").await?;
    install(&fixture, Profile::Debug).await?;
    ready(&fixture.keys, "node").await?;
    ensure!(verifier.accepts(&quote).await?);
    stored.ensure_kept(&[]).await
}

/// The last release, after the cutover of its guide: the operator's objects are there, and it is scaled to zero.
/// Returns the claims of the nodes `node-a` and `node-b`.
async fn released_alongside_operator(fixture: &Fixture, external: Value) -> Result<[Value; 2]> {
    let env = &fixture.env;
    install_upstream(env).await?;
    upstream(env, "trustedexecutionclusters").create(&theirs("TrustedExecutionCluster", "cluster", json!({}))).await?;
    fixture.launch().profile(Profile::LastRelease).start().await?;
    fixture.connect(external).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "platformRefs": [{"name": "default"}]});
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    let image = ready(&fixture.images, "os").await?;
    let add = async |name| {
        let (public_key, claim) = attestation_key()?;
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": public_key}))).await?;
        ready(&fixture.keys, name).await?;
        anyhow::Ok(quote(&image, &claim))
    };
    let nodes = [add("node-a").await?, add("node-b").await?];
    ready(&fixture.trustees, "main").await?;
    upgrade::stop(env, [fixture.trustees.clone()]).await?;
    Ok(nodes)
}

pub async fn an_upgrade_alongside_the_operator_denies_no_node_at_any_write(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    // Who is watched, and whether each was served after each write.
    let watched = Arc::new(Mutex::new((Vec::<Value>::new(), Vec::<Vec<Option<bool>>>::new())));
    let (verifier, seen) = (fixture.verifier.clone(), watched.clone());
    let front = async move |request: Request| {
        let is_write = request.method() == Method::POST && request.headers().contains_key("authorization");
        let (response, storage) = (relay(verifier.address, request).await, &verifier.storage);
        let serves =
            |claims| allows(&storage.policy(RESOURCE_POLICY)?, &storage.verdict(claims)?, &format!("resource/{OWN}"));
        let machines = lock(&seen).0.clone();
        if is_write && !machines.is_empty() {
            let served = machines.iter().map(|claims| serves(claims).ok()).collect();
            lock(&seen).1.push(served);
        }
        response
    };
    let (address, _server) = http_stub::serve(|_| Router::new().fallback(front)).await?;
    let [node, other] =
        released_alongside_operator(&fixture, json!({"url": format!("http://{address}"), "takeOver": true})).await?;
    let mut stranger = node.clone();
    stranger["tpm"]["ak_public"] = attestation_key()?.1.into();
    lock(&watched).0 = vec![node, stranger];

    env.say("Upstream approves nothing of what we do, and yet there is no wait: this Trustee was taken over.");
    fixture.launch().start().await?;
    reaches(&fixture.trustees, "main", "Enforcing", "TestPassed").await?;
    remove(&fixture.keys, "node-b").await?;
    ensure!(!fixture.verifier.accepts(&other).await? && fixture.verifier.list("trusted_aks").await?.len() == 2);
    let served = lock(&watched).1.clone();
    ensure!(served.len() > 8 && served.iter().all(|each| *each == [Some(true), Some(false)]), "{served:?}");
    Ok(())
}

pub async fn an_upgrade_alongside_the_operator_ends_no_deletion_that_the_users_policy_misses(
    env: &TestEnv,
) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let verifier = &*fixture.verifier;
    verifier.restart().await?;
    install(&fixture, Profile::LastRelease).await?;
    let [node, other] = released_alongside_operator(&fixture, json!({})).await?;

    env.say("That policy reads trusted_aks, which is now the operator's to write.");
    fixture.launch().start().await?;
    reaches(&fixture.trustees, "main", "Ready", "PolicyDiffers").await?;
    fixture.keys.delete("node-b").await?;
    says(&fixture.keys, "node-b", "Ready", "trusted_aks is left to the operator").await?;
    ensure!(verifier.accepts(&node).await? && verifier.accepts(&other).await?);
    install(&fixture, Profile::Debug).await?;
    gone(&fixture.keys, "node-b").await?;
    ensure!(verifier.accepts(&node).await? && !verifier.accepts(&other).await?);
    ready(&fixture.trustees, "main").await.map(drop)
}
