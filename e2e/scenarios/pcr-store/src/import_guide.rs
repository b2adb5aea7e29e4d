//! The guide to running alongside the operator, as it is typed, and the way back.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, manual, pki::Authority, registry::behind_tls, until};
use pcr_store::api::{ENFORCING, MATCHES_UPSTREAM};
use serde_json::{Value, json};
use trustee_double::{Kind, Version};

use crate::{
    fixture::{Fixture, attestation_key, condition, object, reaches, ready, remove, says, some_checks_pass},
    import::{import, offer, pushed, refused},
    operator::{Operator, disk_key, set_true},
    removal::event_says,
    tpm::{self, Node},
    verifier::REAL,
};

async fn all_unlock(fixture: &Fixture, nodes: &[(String, Node)]) -> Result<()> {
    for (id, node) in nodes {
        node.gets(&fixture.verifier, &disk_key(id)).await?;
    }
    Ok(())
}

/// The operator's Trustee behind TLS, under a certificate that has its public address and no name of its Service.
async fn install_with_tls(fixture: &Fixture) -> Result<(Operator<'_>, impl Sized)> {
    let authority = Authority::new()?;
    let identity = authority.issue(&["127.0.0.1"])?;
    let (address, server) = behind_tls(fixture.verifier.address, &identity).await?;
    let spec = json!({"publicTrusteeAddr": address, "trusteeSecret": "tls", "trusteeKbsPort": 8443});
    let operator = Operator::install_with(fixture, spec).await?;
    let data = json!({"ca.crt": authority.certificate(), "tls.crt": identity.certificate, "tls.key": identity.key});
    operator.secrets.create(&json!({"metadata": {"name": "tls"}, "stringData": data})).await?;
    let config = json!({"data": {"kbs-config.toml": "http_server.certificate = \"/etc/tls/tls.crt\""}});
    fixture.env.objects("v1/configmaps").patch("trustee-data", &config).await?;
    let labels = json!({"app": "kbs"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "kbs", "image": "kbs"}]}});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": pod});
    let deployment = json!({"metadata": {"name": "trustee-deployment", "labels": labels}, "spec": spec});
    fixture.env.objects("apps/v1/deployments").create(&deployment).await?;
    Ok((operator, server))
}

pub async fn the_import_guide_leads_there_and_back_with_five_disk_keys(env: &TestEnv) -> Result<()> {
    // The storage that the operator configures, to which only its later Trustee can write a name twice.
    let is_old = REAL.as_ref().is_some_and(|(_, version)| *version == Version::V0_20);
    let fixture = Fixture::new(env, if is_old { Kind::LocalFs } else { Kind::LocalJson }).await?;
    let verifier = &*fixture.verifier;
    fixture.excuse();
    let (operator, _tls) = install_with_tls(&fixture).await?;
    let boot = |pcrs: &Value| tpm::predicted(&json!({"status": {"pcrs": pcrs}}));
    let images = [offer(&fixture, &operator, "old", 1).await?.1, offer(&fixture, &operator, "new", 2).await?.1];
    let mut nodes = Vec::new();
    for number in 0..5 {
        let (id, node) = (format!("node{number}"), Node::new(env, &boot(&images[number % 2])?).await?);
        operator.register(&id, &node.public_key).await?;
        nodes.push((id, node));
    }
    all_unlock(&fixture, &nodes).await?;

    env.say("The three steps of the switch.");
    let controller = fixture.launch().start().await?;
    manual::steps(env, "pcr-store/migrating.md#switch-to-pcr-store/1")?.run().await?;
    manual::steps(env, "pcr-store/migrating.md#switch-to-pcr-store/2")?.run().await?;
    ensure!(fixture.trustees.get("main").await?["spec"]["external"]["url"].to_string().contains("https://127.0.0.1:"));
    ensure!(!verifier.has_policy());
    all_unlock(&fixture, &nodes).await?;
    manual::steps(env, "pcr-store/migrating.md#switch-to-pcr-store/3")?.run().await?;
    ensure!(verifier.has_policy());
    reaches(&fixture.trustees, "main", MATCHES_UPSTREAM, "SameAsUpstream").await?;
    all_unlock(&fixture, &nodes).await?;

    env.say("Trustee's pod is replaced, and both fill the new one.");
    operator.replace_trustee().await?;
    until("our policy", async || verifier.has_policy().then_some(()).context("the operator's holds")).await?;
    // The repair reads values, which must not meet an attestation.
    some_checks_pass(&controller).await?;
    all_unlock(&fixture, &nodes).await?;

    env.say("The operator goes on registering nodes.");
    let sixth = Node::new(env, &boot(&images[0])?).await?;
    operator.register("node5", &sixth.public_key).await?;
    until("its disk key", async || sixth.gets(verifier, &disk_key("node5")).await).await?;
    operator.machines.delete("machine-node5").await?;
    until("the node to be removed", async || {
        operator.finalize().await?;
        ensure!(operator.machines.find("machine-node5").await?.is_none(), "its Machine is there");
        ensure!(operator.keys.find("ak-node5").await?.is_none(), "its key is there");
        ensure!(operator.secrets.find("ak-node5").await?.is_none(), "its key's Secret is there");
        sixth.is_denied(verifier, &disk_key("node5")).await
    })
    .await?;

    env.say("One node moves to an image that only pcr-store approves, and an unused one is withdrawn only here.");
    let (only_ours, pcrs) = pushed(&fixture, 3).await?;
    fixture.images.create(&object("ApprovedImage", "newest", json!({"image": only_ours}))).await?;
    offer(&fixture, &operator, "bad", 4).await?;
    import(env, &[]).await?;
    remove(&fixture.images, "bad").await?;
    ready(&fixture.images, "newest").await?;
    nodes[0].1.boot(&boot(&pcrs)?).await?;
    until("five disk keys", async || all_unlock(&fixture, &nodes).await).await?;

    env.say("The way back is refused until both are mended.");
    let refusal = manual::steps(env, "pcr-store/migrating.md#go-back-to-the-operator/3")?
        .run()
        .await
        .err()
        .context("a node would be lost")?;
    let refusal = format!("{refusal:#}");
    let rows = Vec::from_iter(refusal.lines().map(|line| Vec::from_iter(line.split_whitespace().take(3)).join(" ")));
    ensure!(["Image newest Lost", "Image bad Admitted"].iter().all(|row| rows.contains(&(*row).into())), "{refusal}");
    ensure!(fixture.trustees.get("main").await?["spec"]["external"]["takeOver"] == true);
    operator.withdraw("bad").await?;
    manual::steps(env, "pcr-store/migrating.md#go-back-to-the-operator/2")?.run().await?;
    refused(env, &["check-revert"], "wait until upstream's image is Committed").await?;
    // The double computes an image only as it creates it.
    ensure!(operator.images.get("newest").await?["spec"]["image"] == only_ours);
    operator.images.delete("newest").await?;
    operator.approve("newest", &only_ours, &pcrs).await?;

    manual::steps(env, "pcr-store/migrating.md#go-back-to-the-operator/1")?.run().await?;

    let resync = async {
        until("a change to Trustee's Deployment", async || {
            let deployment = env.objects("apps/v1/deployments").get("trustee-deployment").await?;
            deployment["metadata"]["annotations"]["handed-back"].as_str().map(drop).context("there is none")
        })
        .await?;
        operator.restart().await
    };
    tokio::try_join!(manual::steps(env, "pcr-store/migrating.md#go-back-to-the-operator/3")?.run(), resync)?;
    ensure!(!verifier.has_policy() && fixture.images.list().await?.is_empty() && fixture.keys.list().await?.is_empty());
    all_unlock(&fixture, &nodes).await?;

    env.say("Nothing is left that would keep a later switch from importing everything.");
    let planned = import(env, &["--dry-run"]).await?;
    ensure!(planned.iter().filter(|line| line.ends_with(" Import")).count() == 8, "{planned:?}");
    Ok(())
}

pub async fn differences_after_an_import_are_on_the_resource_and_in_its_last_warning(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.excuse();
    let operator = Operator::install(&fixture).await?;
    fixture.launch().start().await?;
    let (_, pcrs) = offer(&fixture, &operator, "one", 1).await?;
    let (_, others) = offer(&fixture, &operator, "two", 2).await?;
    import(env, &[]).await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    reaches(&fixture.trustees, "main", MATCHES_UPSTREAM, "SameAsUpstream").await?;
    let differences = async || {
        let printed = refused(env, &["check-revert", "-o", "json"], r#""safe": false"#).await?;
        let json = printed.find('{').zip(printed.rfind('}')).and_then(|(from, to)| printed.get(from..=to));
        let report: Value = serde_json::from_str(json.context("there is no JSON")?)?;
        let row = |it: &Value| format!("{} {}", it["kind"], it["nodes"]).replace('"', "");
        let rows = Vec::from_iter(report["differences"].as_array().into_iter().flatten().map(row));
        anyhow::Ok((rows, report["manifests"].clone()))
    };

    env.say("Upstream's lists have each image's own values, and no mixed state.");
    let maps = env.objects("v1/configmaps");
    let whole = maps.get("trustee-rv-data").await?["data"].take();
    let mut lists: Value = serde_json::from_str(whole["reference-values.json"].as_str().unwrap_or_default())?;
    for list in lists.as_array_mut().into_iter().flatten().filter(|list| list["name"] == "tpm_pcr4") {
        list["value"] = json!([pcrs[0]["value"], others[0]["value"]]);
    }
    maps.patch("trustee-rv-data", &json!({"data": {"reference-values.json": lists.to_string()}})).await?;
    ensure!(differences().await?.0 == ["MixedState Lost"; 2]);
    maps.patch("trustee-rv-data", &json!({"data": whole})).await?;

    env.say("An image has no values, as after a restore with its registry away. Trustee may hold them all the same.");
    let unpushed = format!("{}/{}", fixture.registry.address, fixture.distribution.image(3, 3)?.name());
    fixture.approve("restored", &unpushed).await?;
    until("it to be named", async || {
        let rows = differences().await?.0;
        (rows == ["Image Lost"]).then_some(()).with_context(|| format!("it has {rows:?}"))
    })
    .await?;
    remove(&fixture.images, "restored").await?;

    env.say("A key is trusted only here. The printed manifests give it to upstream.");
    fixture.keys.create(&object("AttestationKey", "own", json!({"publicKey": attestation_key()?.0}))).await?;
    says(&fixture.trustees, "main", MATCHES_UPSTREAM, "denies the nodes of Key own").await?;
    let (rows, manifests) = differences().await?;
    ensure!(rows == ["Key Lost"] && manifests[0]["spec"]["id"] == manifests[1]["spec"]["uuid"], "{manifests}");
    operator.machines.create(&manifests[0]).await?;
    let key = operator.keys.create(&manifests[1]).await?;
    let name = key["metadata"]["name"].as_str().unwrap_or_default();
    let owner =
        json!({"apiVersion": key["apiVersion"], "kind": key["kind"], "name": name, "uid": key["metadata"]["uid"]});
    let (metadata, data) =
        (json!({"name": name, "ownerReferences": [owner]}), json!({"public_key": key["spec"]["publicKey"]}));
    operator.secrets.create(&json!({"metadata": metadata, "stringData": data})).await?;
    set_true(&operator.keys, name, "Approved", "MachineCreated").await?;
    reaches(&fixture.trustees, "main", MATCHES_UPSTREAM, "SameAsUpstream").await?;
    env.cli("pcr-store", &["check-revert"], "").await?;

    env.say("An image is withdrawn upstream out of habit, and another one only here.");
    operator.withdraw("one").await?;
    remove(&fixture.images, "two").await?;
    let words = "denies the nodes of Image one, and admits the nodes of Image two";
    says(&fixture.trustees, "main", MATCHES_UPSTREAM, words).await?;
    let trustee = ready(&fixture.trustees, "main").await?;
    ensure!(
        condition(&trustee, MATCHES_UPSTREAM)["status"] == "False"
            && condition(&trustee, ENFORCING)["status"] == "True"
    );
    remove(&fixture.trustees, "main").await?;
    if !env.has_faults() {
        event_says(env, "main", "LeftInTrustee", words).await?;
    }
    Ok(())
}

pub async fn after_the_guide_a_node_has_only_its_own_key_and_its_withdrawal_is_named(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.excuse();
    let operator = Operator::install(&fixture).await?;
    let (_, pcrs) = offer(&fixture, &operator, "os", 1).await?;
    let node = Node::new(env, &tpm::predicted(&json!({"status": {"pcrs": pcrs}}))?).await?;
    operator.register("own", &node.public_key).await?;
    operator.register("other", &attestation_key()?.0).await?;
    fixture.launch().start().await?;
    manual::steps(env, "pcr-store/migrating.md#switch-to-pcr-store/2")?.run().await?;
    manual::steps(env, "pcr-store/migrating.md#switch-to-pcr-store/3")?.run().await?;
    node.gets(&fixture.verifier, &disk_key("own")).await?;
    node.is_denied(&fixture.verifier, &disk_key("other")).await?;

    env.say("An approval upstream is noticed by itself, and so is a key that is withdrawn only here.");
    offer(&fixture, &operator, "habit", 2).await?;
    says(&fixture.trustees, "main", MATCHES_UPSTREAM, "admits the nodes of Image habit").await?;
    remove(&fixture.keys, "ak-own").await?;
    says(&fixture.trustees, "main", MATCHES_UPSTREAM, "Key ak-own").await?;
    let remedy =
        format!("kubectl delete attestationkeys.trusted-execution-clusters.io ak-own --namespace {}", env.namespace());
    refused(env, &["check-revert"], &remedy).await.map(drop)
}
