//! A Trustee that pcr-store deploys.

mod images;
mod keys;
mod pod;

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, Launch, Objects, TestEnv, kubelet::Behaviour, pki::Authority, until};
use handover_runtime::lock;
use pcr_store::trustee::policy::ResourcePolicy;
use serde_json::{Value, json};
use trustee_double::{Kind, admin::Admin};

pub use self::{images::*, keys::*, pod::run_pods};
use crate::{
    admission::{OWN, SHARED},
    fixture::{Fixture, GROUP, condition, gone, message, object, reaches, ready, remove, says},
    lockout::hang,
    tpm::{self, Node},
    webhook::{Decision, Webhook},
};

pub const NAME: &str = "main-kbs";
/// No tag tells its admin schema.
pub const FIRST: &str = "registry.example/kbs:stable";
const SECOND: &str = "registry.example/kbs:next";

/// A running controller, and the managed Trustee `main` with these further fields of its spec.
pub async fn start(env: &TestEnv, mut spec: Value) -> Result<(Fixture, Controller)> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    run_pods(&fixture);
    let controller = fixture.launch().value("trusteeImage", json!(FIRST)).start().await?;
    let plain = spec["managed"]["plainHttp"] == true;
    spec["managed"]["url"] =
        if plain { fixture.verifier_url().await? } else { format!("https://{}", fixture.verifier.address) }.into();
    fixture.describe_machines().await?;
    fixture.trustees.create(&object("Trustee", "main", spec)).await?;
    Ok((fixture, controller))
}

async fn field_becomes(objects: &Objects, name: &str, pointer: &str, expected: &Value) -> Result<()> {
    until(&format!("{pointer} of {name} to be {expected}"), async || {
        let object = objects.get(name).await?;
        ensure!(object.pointer(pointer) == Some(expected), "it is {:?}", object.pointer(pointer));
        Ok(())
    })
    .await
}

/// Deletes its pod, and waits until another serves.
async fn replace_pod(fixture: &Fixture) -> Result<()> {
    fixture.env.kubectl(&["delete", "pods", "--all"], "").await?;
    until("a new pod", async || lock(&fixture.verifier.running).as_ref().map(drop).context("none runs")).await
}

/// A trusted node that has booted an approved image, and a stored secret of its own.
async fn node(fixture: &Fixture) -> Result<Node> {
    let node = Node::new(&fixture.env, &tpm::predicted(&fixture.publish("os", 1, 1).await?)?).await?;
    fixture.trust("node-a", &node).await?;
    tpm::store(&fixture.verifier, &[OWN]).await?;
    Ok(node)
}

/// Upstream only ever creates its workloads, so a new operator leaves old images running.
pub async fn a_managed_trustee_converges_and_upgrades(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = start(env, json!({})).await?;
    let trustee = ready(&fixture.trustees, "main").await?;
    ensure!(trustee["status"]["version"] == "stable" && trustee["status"]["operatorVersion"] == pcr_store::VERSION);
    fixture.publish("os", 1, 1).await?;
    let [deployments, services, maps, secrets] =
        ["apps/v1/deployments", "v1/services", "v1/configmaps", "v1/secrets"].map(|r| env.objects(r));
    let (keys, config) = (secrets.get(NAME).await?, maps.get(NAME).await?);
    let affinity = deployments.get(NAME).await?["spec"]["template"]["spec"]["affinity"].to_string();
    ensure!(affinity.contains("kubernetes.io/arch") && affinity.contains("amd64"), "{affinity}");

    env.say("pcr-store is upgraded, with a new RELATED_IMAGE_TRUSTEE whose pod is slow to come up.");
    controller.process().kill();
    env.cluster().kubelet.behave(env.namespace(), |_| Behaviour::Stuck);
    fixture.launch().value("trusteeImage", json!(SECOND)).start().await?;
    let rolling = reaches(&fixture.trustees, "main", "Deployed", "RollingOut").await?;
    ensure!(rolling["status"]["image"] == FIRST, "the status is ahead of the pods");
    env.cluster().kubelet.behave(env.namespace(), |_| Behaviour::Ready);
    field_becomes(&fixture.trustees, "main", "/status/version", &json!("next")).await?;
    ensure!(secrets.get(NAME).await?["data"] == keys["data"], "the keys changed");

    env.say("Its objects are edited and deleted by hand.");
    services.delete(NAME).await?;
    maps.patch(NAME, &json!({"data": {"kbs-config.toml": "edited"}})).await?;
    field_becomes(&services, NAME, "/spec/ports/0/port", &json!(8080)).await?;
    field_becomes(&maps, NAME, "/data", &config["data"]).await?;
    env.kubectl(&["set", "image", &format!("deployment/{NAME}"), "kbs=registry.example/other:1"], "").await?;
    field_becomes(&deployments, NAME, "/spec/template/spec/containers/0/image", &json!(SECOND)).await?;

    env.say("Its admin key is replaced.");
    let admin = Admin::generate()?;
    env.register_secret(admin.private.lines().nth(1).unwrap_or_default());
    secrets.patch(NAME, &json!({"stringData": {"private.key": admin.private}})).await?;
    until("a pod with the new key", async || {
        (lock(&fixture.verifier.admin).public == admin.public).then_some(()).context("no")
    })
    .await?;
    fixture.publish("next", 1, 2).await?;
    ready(&fixture.trustees, "main").await?;

    env.say("It is being deleted, and no longer answers. Images do not wait for it.");
    fixture.trustees.patch("main", &json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    fixture.trustees.delete("main").await?;
    // That withdraws nothing, and its liveness probe may start it again before its pod is collected.
    fixture.excuse();
    fixture.verifier.stop();
    remove(&fixture.images, "os").await?;
    fixture.trustees.patch("main", &json!({"metadata": {"finalizers": null}})).await?;
    gone(&deployments, NAME).await
}

pub async fn a_managed_trustee_serves_nothing_until_it_has_a_resource_policy(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = start(env, json!({"keepResourcePolicy": true})).await?;
    let verifier = &*fixture.verifier;
    fixture.excuse();
    let closed = reaches(&fixture.trustees, "main", "Ready", "NoResourcePolicy").await?;
    ensure!(message(&closed, "Ready").contains("keepResourcePolicy"), "{closed}");
    let stranger = Node::new(env, &vec![(4, Default::default())]).await?;
    tpm::store(verifier, &[SHARED]).await?;
    stranger.is_denied(verifier, SHARED).await?;

    env.say("The user's policy is never replaced, and is judged by whether it refuses a stranger.");
    verifier.set_policy("resource", "package policy\ndefault allow := true\n").await?;
    reaches(&fixture.trustees, "main", "Ready", "AdmitsStrangers").await?;
    stranger.gets(verifier, SHARED).await?;
    verifier.set_policy("resource", "package").await?;
    reaches(&fixture.trustees, "main", "Ready", "PolicyDiffers").await?;
    verifier.set_policy("resource", &ResourcePolicy::printed().text).await?;
    let node = node(&fixture).await?;
    node.gets(verifier, OWN).await?;
    fixture.trustees.patch("main", &json!({"spec": {"keepResourcePolicy": false}})).await?;
    ready(&fixture.trustees, "main").await?;

    env.say("While pcr-store is down, a new pod serves as before, and one that has lost its storage serves nobody.");
    controller.process().kill();
    replace_pod(&fixture).await?;
    node.gets(verifier, OWN).await?;
    stranger.is_denied(verifier, SHARED).await?;
    verifier.storage.wipe()?;
    replace_pod(&fixture).await?;
    tpm::store(verifier, &[OWN, SHARED]).await?;
    stranger.is_denied(verifier, SHARED).await?;
    node.is_denied(verifier, OWN).await?;
    controller.restart(env).await?;
    until("the repair", async || env.events("main", "Repaired").await?.pop().context("none")).await?;
    node.gets(verifier, OWN).await
}

pub async fn a_managed_trustee_speaks_plain_http_only_when_told_to(env: &TestEnv) -> Result<()> {
    let (fixture, _) = start(env, json!({"managed": {"tlsSecretRef": {"name": "given"}}})).await?;
    let (verifier, authority) = (&*fixture.verifier, Authority::new()?);
    let identity = authority.issue(&[&verifier.address.ip().to_string()])?;
    let data = json!({"tls.crt": identity.certificate, "tls.key": identity.key, "ca.crt": authority.certificate()});
    env.objects("v1/secrets").create(&json!({"metadata": {"name": "given"}, "stringData": data})).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(*lock(&verifier.authority) == Some(authority.certificate()) && verifier.has_policy());

    let other_key = json!({"stringData": {"tls.key": authority.issue(&["other"])?.key}});
    env.objects("v1/secrets").patch("given", &other_key).await?;
    fixture.trustees.patch("main", &json!({"metadata": {"labels": {"touched": "again"}}})).await?;
    ensure!(
        condition(&reaches(&fixture.trustees, "main", "Deployed", "InvalidSecret").await?, "Enforcing")["status"]
            == "True"
    );

    let plain = format!("http://{}", verifier.address);
    let answers_plainly =
        async || reqwest::Client::builder().no_proxy().build()?.get(format!("{plain}/metrics")).send().await;
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"tlsSecretRef": null, "url": plain}}})).await?;
    let refused = reaches(&fixture.trustees, "main", "Ready", "PlainHttpRefused").await?;
    ensure!(["Ready", "Deployed"].iter().all(|it| message(&refused, it).contains("plainHttp")), "{refused}");
    ensure!(condition(&refused, "Deployed")["status"] == "True" && answers_plainly().await.is_err());
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"plainHttp": true}}})).await?;
    ready(&fixture.trustees, "main").await?;
    Ok(answers_plainly().await.map(drop)?)
}

pub async fn a_hung_managed_trustee_is_restarted_by_its_liveness_probe(env: &TestEnv) -> Result<()> {
    let (fixture, _) = start(env, json!({})).await?;
    fixture.publish("os", 1, 1).await?;
    hang(&fixture.verifier).await?;
    fixture.publish("next", 1, 2).await.map(drop)
}

pub async fn an_object_that_appears_during_a_deployment_is_left_alone(env: &TestEnv) -> Result<()> {
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    webhook.enforce(|resource, _| if resource == "services" { Decision::Delay } else { Decision::Allow });
    let (fixture, _) = start(env, json!({})).await?;
    env.say("pcr-store has found no ConfigMap and made its Secret. Just then, someone creates one of that name.");
    until("the Secret", async || env.objects("v1/secrets").get(NAME).await).await?;
    let maps = env.objects("v1/configmaps");
    let theirs = maps.create(&json!({"metadata": {"name": NAME}, "data": {"mine": "kept"}})).await?;
    webhook.enforce(|_, _| Decision::Allow);
    until("the ConfigMap to be noticed", async || {
        let (trustee, map) = (fixture.trustees.get("main").await?, maps.get(NAME).await?);
        ensure!(map != theirs || condition(&trustee, "Deployed")["reason"] == "NotOurs", "{trustee}");
        Ok(())
    })
    .await?;
    ensure!(maps.get(NAME).await? == theirs, "the ConfigMap was changed");
    Ok(())
}

pub async fn a_trustee_that_we_did_not_deploy_is_left_alone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.verifier.restart().await?;
    env.kubectl(&["create", "deployment", NAME, "--image=registry.example/kbs:v0.17.0", "--replicas=0"], "").await?;
    fixture.launch().value("trusteeImage", json!("registry.example/kbs:v0.17.0")).start().await?;
    fixture
        .trustees
        .create(&object("Trustee", "main", json!({"managed": {"url": fixture.verifier_url().await?}})))
        .await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "NotOurs").await?;
    ensure!(message(&trustee, "Deployed").contains("Deployment main-kbs"), "{trustee}");
    let written = || {
        let mut requests = env.requests()?.into_iter();
        anyhow::Ok(requests.find(|r| r.is_write() && !["trustees", "events", "leases"].contains(&&*r.resource)))
    };
    ensure!(written()?.is_none() && fixture.verifier.read("tpm_pcr4").await?.is_null(), "{:?}", written()?);

    env.say("Nor is any other kind, though its user has made the Trustee its owner to have it collected.");
    let uid = &trustee["metadata"]["uid"];
    let owners = json!([{"apiVersion": GROUP, "kind": "Trustee", "name": "main", "uid": uid}]);
    let (trial, storage) = (format!("{NAME}-trial"), json!({"requests": {"storage": "1Gi"}}));
    let mut last = (env.objects("apps/v1/deployments"), NAME);
    let workload = last.0.get(NAME).await?["spec"].take();
    for (resource, kind, name, spec) in [
        ("v1/secrets", "Secret", NAME, Value::Null),
        ("v1/configmaps", "ConfigMap", NAME, Value::Null),
        ("v1/services", "Service", NAME, json!({"ports": [{"port": 80}]})),
        ("apps/v1/deployments", "Deployment", &trial, workload),
        (
            "v1/persistentvolumeclaims",
            "PersistentVolumeClaim",
            NAME,
            json!({"accessModes": ["ReadWriteOnce"], "resources": storage}),
        ),
    ] {
        let objects = env.objects(resource);
        objects.create(&json!({"metadata": {"name": name, "ownerReferences": owners}, "spec": spec})).await?;
        remove(&last.0, last.1).await?;
        fixture.trustees.patch("main", &json!({"metadata": {"annotations": {"touched": kind}}})).await?;
        says(&fixture.trustees, "main", "Deployed", &format!("{kind} {name} exists")).await?;
        last = (objects, name);
    }
    ensure!(written()?.is_none(), "{:?}", written()?);

    last.0.patch(NAME, &json!({"metadata": {"finalizers": null}})).await?;
    remove(&last.0, NAME).await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "UnusableImage").await?;
    ensure!(message(&trustee, "Ready").contains("older than"), "{trustee}");
    Ok(())
}

pub async fn a_managed_trustee_without_an_image_says_what_to_set(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    run_pods(&fixture);
    let mut controller = fixture.launch().start().await?;
    let spec = json!({"managed": {"url": format!("https://{}", fixture.verifier.address)}});
    fixture.trustees.create(&object("Trustee", "main", spec)).await?;
    fixture.approve("os", &fixture.push(1, 1).await?).await?;
    for (objects, name) in [(&fixture.trustees, "main"), (&fixture.images, "os")] {
        let found = reaches(objects, name, "Ready", "UnusableImage").await?;
        ensure!(message(&found, "Ready").contains("trusteeImage"), "{found}");
    }
    let forbidden = env.requests()?.into_iter().find(|request| request.forbidden);
    ensure!(forbidden.is_none(), "it wants a right that the chart withholds: {forbidden:?}");

    let mut replace_by = async |launch: Launch| {
        controller.process().kill();
        controller = launch.start().await?;
        anyhow::Ok(())
    };
    replace_by(fixture.launch().value("trusteeImage", json!(FIRST))).await?;
    ready(&fixture.images, "os").await?;

    env.say("The image comes without the rights, as with the plain manifests. Withdrawals still reach Trustee.");
    env.expect_forbidden();
    replace_by(fixture.launch().env("RELATED_IMAGE_TRUSTEE", FIRST)).await?;
    says(&fixture.trustees, "main", "Deployed", "deploy/pcr-store/managed").await?;
    remove(&fixture.images, "os").await?;
    fixture.published("tpm_pcr4", 0).await.map(drop)
}
