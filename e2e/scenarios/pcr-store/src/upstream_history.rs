//! Upstream's nodes across a restore and across the upgrade from the last release.

use anyhow::{Result, ensure};
use handover_lab::{Objects, TestEnv, manual, output, until, upgrade, workspace};
use pcr_store::{api::MACHINE, trustee::values::ACCESS};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, attestation_key, gone, object, reaches, ready, remove, says},
    import::import,
    operator::{Operator, disk_key},
    removal::event_says,
    restore::backed_up,
    tpm,
    upstream_nodes::{boot, finalized, finalizer_becomes, gets, join, loses, paths_of},
};

/// Loses the objects, and creates them again as Velero does: with new UIDs, and without their owners.
async fn restore(collections: &[&Objects], has_statuses: bool) -> Result<()> {
    let mut backup = Vec::new();
    for objects in collections {
        backup.extend(objects.list().await?.into_iter().map(|object| (objects, object)));
    }
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    for (objects, object) in &backup {
        objects.patch(&name(object), &json!({"metadata": {"finalizers": null, "ownerReferences": null}})).await?;
    }
    for (objects, object) in backup.iter().rev() {
        remove(objects, &name(object)).await?;
    }
    for (objects, object) in &backup {
        objects.create(&backed_up(object.clone())).await?;
        if has_statuses && object["status"].is_object() {
            objects.patch(&format!("{}/status", name(object)), &json!({"status": object["status"]})).await?;
        }
    }
    Ok(())
}

async fn restore_alongside_a_second_tenant(env: &TestEnv, has_statuses: bool) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let other = Fixture::new(&env.neighbour("other").await?, Kind::Memory).await?;
    fixture.excuse();
    let (operator, theirs) = (Operator::install(&fixture).await?, Operator::install(&other).await?);
    let namespaces = json!([env.namespace(), other.env.namespace()]);
    let controller = fixture.launch().value("namespaces", namespaces).start().await?;
    for tenant in [&fixture, &other] {
        tenant.connect(json!({"takeOver": true})).await?;
        ready(&tenant.trustees, "main").await?;
    }
    let [copied, followed] = boot(&fixture).await?;
    operator.register("copied", &copied.public_key).await?;
    let early = join(&fixture, &operator, "early").await?;
    import(env, &[]).await?;
    ready(&fixture.keys, "ak-copied").await?;
    operator.keys.patch("ak-early", &json!({"spec": {"publicKey": attestation_key()?.0}})).await?;
    operator.register("followed", &followed.public_key).await?;
    finalizer_becomes(&operator, "followed", true).await?;
    theirs.register("copied", &copied.public_key).await?;
    finalizer_becomes(&theirs, "copied", true).await?;
    let untouched = until("the other tenant's node to be trusted", async || {
        let access = other.verifier.read(ACCESS).await?;
        ensure!(access["keys"].as_object().is_some_and(|keys| !keys.is_empty()), "it has {access}");
        Ok(access)
    })
    .await?;

    env.say("No Secret has its owner after the restore, so upstream trusts no node. That is said.");
    controller.process().kill();
    restore(&[&operator.machines, &operator.keys, &operator.secrets, &fixture.keys, &fixture.trustees], has_statuses)
        .await?;
    controller.restart(env).await?;
    says(&fixture.trustees, "main", "Ready", "ak-copied, ak-early, ak-followed").await?;
    gets(&fixture, &followed, &disk_key("followed")).await?;

    env.say("A copy has lost its owner too. The deletion of its Machine does not end while it is trusted.");
    finalizer_becomes(&operator, "early", true).await?;
    operator.machines.delete("machine-early").await?;
    event_says(env, "machine-early", "DeletionWaits", "pcr-store's AttestationKey ak-early").await?;

    env.say("The guide's command gives both their owners back.");
    manual::steps(env, "pcr-store/migrating.md#restore-the-operators-keys")?.run().await?;
    gone(&operator.machines, "machine-early").await?;
    ensure!(paths_of(&fixture, &early).await?.is_null());
    ready(&fixture.trustees, "main").await?;
    gets(&fixture, &copied, &disk_key("copied")).await?;
    gets(&fixture, &followed, &disk_key("followed")).await?;
    finalizer_becomes(&operator, "followed", true).await?;
    operator.machines.delete("machine-copied").await?;
    gone(&operator.machines, "machine-copied").await?;
    copied.is_denied(&fixture.verifier, &disk_key("copied")).await?;

    ready(&other.trustees, "main").await?;
    ensure!(other.verifier.read(ACCESS).await? == untouched);
    finalizer_becomes(&theirs, "copied", true).await
}

pub async fn nodes_are_restored_without_owners_or_statuses(env: &TestEnv) -> Result<()> {
    restore_alongside_a_second_tenant(env, false).await
}

pub async fn nodes_are_restored_without_owners_and_with_statuses(env: &TestEnv) -> Result<()> {
    restore_alongside_a_second_tenant(env, true).await
}

pub async fn an_upgrade_keeps_upstreams_nodes_and_denies_one_that_was_removed(env: &TestEnv) -> Result<()> {
    let (fixture, released) = (Fixture::new(env, Kind::LocalFs).await?, workspace::Profile::LastRelease);
    fixture.excuse();
    let operator = Operator::install(&fixture).await?;
    fixture.launch().profile(released).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "platformRefs": [{"name": "default"}]});
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    let (measurements, mut nodes) = (tpm::predicted(&ready(&fixture.images, "os").await?)?, Vec::new());
    for id in ["copied", "removed", "followed"] {
        if id == "followed" {
            let mut command = env.cluster().command(workspace::binary("pcr-store", released).await?, "default")?;
            command.args(["import", "--namespace", env.namespace()]);
            output(command, "").await?;
        }
        let node = tpm::Node::new(env, &measurements).await?;
        operator.register(id, &node.public_key).await?;
        nodes.push(node);
    }
    let [copied, removed, followed] = &nodes[..] else { anyhow::bail!("a node is missing") };

    env.say("With the operator at zero, as that release's guide left it, a Machine's deletion denied no node.");
    operator.machines.delete("machine-removed").await?;
    ready(&fixture.keys, "ak-removed").await?;
    until("three keys", async || {
        let status = ready(&fixture.trustees, "main").await?["status"].take();
        ensure!(status["keys"] == 3, "{status}");
        Ok(())
    })
    .await?;
    upgrade::stop(env, [fixture.keys.clone()]).await?;

    fixture.launch().start().await?;
    reaches(&fixture.trustees, "main", "Enforcing", "TestPassed").await?;
    reaches(&fixture.keys, "ak-removed", "Ready", "Superseded").await?;
    ensure!(fixture.keys.get("ak-copied").await?["metadata"]["annotations"][MACHINE] == "copied");
    for (id, node) in [("copied", copied), ("followed", followed)] {
        finalizer_becomes(&operator, id, true).await?;
        gets(&fixture, node, &disk_key(id)).await?;
        node.is_denied(&fixture.verifier, &disk_key("removed")).await?;
    }
    loses(&fixture, removed, &disk_key("removed")).await?;
    finalized(&operator, &operator.keys, "ak-removed").await?;
    gone(&fixture.keys, "ak-removed").await
}
