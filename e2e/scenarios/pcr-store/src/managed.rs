//! A Trustee that pcr-store deploys.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::FutureExt;
use handover_common::lock;
use handover_lab::{Objects, Stage, kubelet::Behaviour, until};
use serde_json::{Value, json};
use trustee_double::{Kind, admin::Admin};

use crate::{
    verifier::Verifier,
    world::{World, gone, message, object, reaches, ready, remove},
};

const NAME: &str = "main-kbs";
const FIRST: &str = "registry.example/kbs:v0.20.0";
const SECOND: &str = "registry.example/kbs:v0.20.1";

struct Pod(Arc<Verifier>);

impl Drop for Pod {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Makes the namespace's pods run the verifier, with the configuration and keys that their volumes give them.
fn run_pods(world: &World) {
    let (verifier, secrets, maps) =
        (world.verifier.clone(), world.stage.objects("v1/secrets"), world.stage.objects("v1/configmaps"));
    world.stage.cluster().kubelet.run(world.stage.namespace(), move |pod, _| {
        let (verifier, secrets, maps) = (verifier.clone(), secrets.clone(), maps.clone());
        async move {
            let (secret, map) = (secrets.get(NAME).await?, maps.get(NAME).await?);
            let file = |key: &str| {
                anyhow::Ok(String::from_utf8(STANDARD.decode(secret["data"][key].as_str().context("no key")?)?)?)
            };
            let volumes = pod.spec.and_then(|spec| spec.volumes).unwrap_or_default();
            let mounted = volumes.into_iter().filter_map(|volume| volume.secret?.items).flatten();
            let keys: BTreeMap<_, _> = mounted.map(|item| Ok((item.path, file(&item.key)?))).collect::<Result<_>>()?;
            ensure!(!keys.contains_key("private.key"), "the pod has the private admin key");
            *lock(&verifier.admin) = Admin { private: file("private.key")?, public: file("public.pub")? };
            verifier.start_with(map["data"]["kbs-config.toml"].as_str().context("no configuration")?, &keys).await?;
            let pod = Pod(verifier);
            Ok(futures::future::pending().map(move |()| drop(pod)).boxed())
        }
    });
}

async fn field_becomes(objects: &Objects, name: &str, pointer: &str, wanted: &Value) -> Result<()> {
    until(&format!("{pointer} of {name} to be {wanted}"), async || {
        let object = objects.get(name).await?;
        ensure!(object.pointer(pointer) == Some(wanted), "it is {:?}", object.pointer(pointer));
        Ok(())
    })
    .await
}

/// Upstream only ever creates its workloads, so a new operator leaves old images running.
pub async fn a_managed_trustee_converges_and_upgrades(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    run_pods(&world);
    let controller = world.launch().value("trusteeImage", json!(FIRST)).start().await?;
    world.trustees.create(&object("Trustee", "main", json!({"managed": {"url": world.verifier_url().await?}}))).await?;
    let trustee = ready(&world.trustees, "main").await?;
    ensure!(trustee["status"]["version"] == "v0.20.0" && trustee["status"]["operatorVersion"] == pcr_store::VERSION);
    world.publish("os", 1, 1).await?;
    world.verifier.post("resource/default/node/root", "disk key".to_owned()).await?;
    let [deployments, services, maps, secrets, claims] =
        ["apps/v1/deployments", "v1/services", "v1/configmaps", "v1/secrets", "v1/persistentvolumeclaims"]
            .map(|r| stage.objects(r));
    let (claim, keys, config) = (claims.get(NAME).await?, secrets.get(NAME).await?, maps.get(NAME).await?);

    stage.say("pcr-store is upgraded, with a new RELATED_IMAGE_TRUSTEE whose pod is slow to come up.");
    controller.process().kill();
    stage.cluster().kubelet.behave(stage.namespace(), |_| Behaviour::Stuck);
    world.launch().env("RELATED_IMAGE_TRUSTEE", SECOND).start().await?;
    let rolling = reaches(&world.trustees, "main", "Deployed", "RollingOut").await?;
    ensure!(rolling["status"]["image"] == FIRST, "the status is ahead of the pods");
    stage.cluster().kubelet.behave(stage.namespace(), |_| Behaviour::Ready);
    field_becomes(&world.trustees, "main", "/status/version", &json!("v0.20.1")).await?;
    ensure!(secrets.get(NAME).await?["data"] == keys["data"], "the keys changed");

    stage.say("Its objects are edited and deleted by hand.");
    services.delete(NAME).await?;
    maps.patch(NAME, &json!({"data": {"kbs-config.toml": "edited"}})).await?;
    field_becomes(&services, NAME, "/spec/ports/0/port", &json!(8080)).await?;
    field_becomes(&maps, NAME, "/data", &config["data"]).await?;
    stage.kubectl(&["set", "image", &format!("deployment/{NAME}"), "kbs=registry.example/other:1"], "").await?;
    field_becomes(&deployments, NAME, "/spec/template/spec/containers/0/image", &json!(SECOND)).await?;

    stage.say("Its admin key is replaced.");
    let admin = Admin::generate()?;
    stage.conceal(admin.private.lines().nth(1).unwrap_or_default());
    secrets.patch(NAME, &json!({"stringData": {"private.key": admin.private}})).await?;
    until("a pod with the new key", async || {
        (lock(&world.verifier.admin).private == admin.private).then_some(()).context("no")
    })
    .await?;
    world.publish("next", 1, 2).await?;
    ready(&world.trustees, "main").await?;
    let volumes = deployments.get(NAME).await?["spec"]["template"]["spec"]["volumes"].to_string();
    ensure!(volumes.contains(&format!("\"claimName\":\"{NAME}\"")), "{volumes}");
    ensure!(world.verifier.holds_resource("default/node/root", "disk key")?);

    stage.say("It is being deleted, and no longer answers. Images do not wait for it.");
    world.trustees.patch("main", &json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    world.trustees.delete("main").await?;
    world.verifier.stop();
    remove(&world.images, "os").await?;
    world.trustees.patch("main", &json!({"metadata": {"finalizers": null}})).await?;
    gone(&deployments, NAME).await?;
    let kept = claims.get(NAME).await?["metadata"].take();
    ensure!(
        kept["uid"] == claim["metadata"]["uid"]
            && kept["deletionTimestamp"].is_null()
            && kept["ownerReferences"].is_null()
    );
    Ok(())
}

pub async fn a_trustee_that_we_did_not_deploy_is_left_alone(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    world.verifier.restart().await?;
    stage.kubectl(&["create", "deployment", NAME, "--image=registry.example/kbs:v0.17.0", "--replicas=0"], "").await?;
    world.launch().start().await?;
    world.trustees.create(&object("Trustee", "main", json!({"managed": {"url": world.verifier_url().await?}}))).await?;
    let trustee = reaches(&world.trustees, "main", "Ready", "NotOurs").await?;
    ensure!(message(&trustee, "Deployed").contains("Deployment main-kbs"), "{trustee}");
    let written = stage
        .requests()?
        .into_iter()
        .find(|r| r.is_write() && !r.uri.contains("trustees") && !r.uri.contains("events"));
    ensure!(written.is_none() && world.verifier.read("tpm_pcr4").await?.is_null(), "{written:?}");

    remove(&stage.objects("apps/v1/deployments"), NAME).await?;
    world.trustees.patch("main", &json!({"metadata": {"annotations": {"nudge": "1"}}})).await?;
    let trustee = reaches(&world.trustees, "main", "Ready", "UnusableImage").await?;
    ensure!(message(&trustee, "Ready").contains("RELATED_IMAGE_TRUSTEE"), "{trustee}");
    Ok(())
}
