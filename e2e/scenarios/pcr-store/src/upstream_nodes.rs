//! Nodes that the trusted-execution-clusters operator registers and removes.

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, Objects, TestEnv, until};
use pcr_store::{
    api::{FINALIZER, IMPORTED, KEY_LABEL},
    boot::event::Digest,
    trustee::values::ACCESS,
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, attestation_key, object, reaches, ready, remove, says, some_checks_pass, withhold},
    import::import,
    operator::{Operator, disk_key, set_true, theirs},
    tpm::{self, Node},
};

const SHARED: &str = "default/all/motd";

/// Starts the operator and the controller, and takes over while neither trusts anything.
pub async fn alongside_operator(fixture: &Fixture) -> Result<(Operator<'_>, Controller)> {
    let operator = Operator::install(fixture).await?;
    let controller = fixture.launch().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    Ok((operator, controller))
}

/// Approves an image, and boots it on machines with software TPMs.
pub async fn boot<const N: usize>(fixture: &Fixture) -> Result<[Node; N]> {
    let (measurements, mut nodes) = (tpm::predicted(&fixture.publish("os", 1, 1).await?)?, Vec::new());
    tpm::store(&fixture.verifier, &[SHARED]).await?;
    for _ in 0..N {
        nodes.push(Node::new(&fixture.env, &measurements).await?);
    }
    nodes.try_into().ok().context("there are too few")
}

/// Waits for a whole pass after this moment. One that follows a write of the operator's may read values, which must
/// not meet an attestation.
pub async fn settle(fixture: &Fixture) -> Result<()> {
    let limit = fixture.trustees.get("main").await?["spec"]["requestLimitBytes"].as_u64().unwrap_or(1 << 21);
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": limit - 1}})).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn gets(fixture: &Fixture, node: &Node, path: &str) -> Result<()> {
    until(&format!("a node to get {path}"), async || node.gets(&fixture.verifier, path).await).await
}

pub async fn loses(fixture: &Fixture, node: &Node, path: &str) -> Result<()> {
    until(&format!("a node to be denied {path}"), async || node.is_denied(&fixture.verifier, path).await).await
}

/// The paths of a key, or null if Trustee does not trust it.
pub async fn paths_of(fixture: &Fixture, claim: &str) -> Result<Value> {
    Ok(fixture.verifier.read(ACCESS).await?["keys"][claim].take())
}

pub async fn comes_to_name(fixture: &Fixture, claim: &str, paths: Value) -> Result<()> {
    until(&format!("a key to name {paths}"), async || {
        let found = paths_of(fixture, claim).await?;
        ensure!(found == paths, "it names {found}");
        Ok(())
    })
    .await
}

pub async fn has_finalizer(objects: &Objects, name: &str) -> Result<bool> {
    let object = objects.get(name).await?;
    Ok(object["metadata"]["finalizers"].as_array().is_some_and(|all| all.contains(&json!(FINALIZER))))
}

pub async fn finalizer_becomes(operator: &Operator<'_>, id: &str, expected: bool) -> Result<()> {
    until(&format!("node {id} to have our finalizer: {expected}"), async || {
        ensure!(has_finalizer(&operator.machines, &format!("machine-{id}")).await? == expected, "not its Machine");
        ensure!(has_finalizer(&operator.keys, &format!("ak-{id}")).await? == expected, "not its key");
        Ok(())
    })
    .await
}

/// Registers a node that needs no TPM, and returns its claim once it is trusted and has our finalizer.
pub async fn join(fixture: &Fixture, operator: &Operator<'_>, id: &str) -> Result<String> {
    let (public_key, claim) = attestation_key()?;
    operator.register(id, &public_key).await?;
    comes_to_name(fixture, &claim, json!([format!("default/{id}/*")])).await?;
    finalizer_becomes(operator, id, true).await?;
    Ok(claim)
}

/// Lets the operator work until an object has gone.
pub async fn finalized(operator: &Operator<'_>, objects: &Objects, name: &str) -> Result<()> {
    until(&format!("{name} to go"), async || {
        operator.finalize().await?;
        objects.find(name).await?.map_or(Ok(()), |it| Err(anyhow::anyhow!("it has {}", it["metadata"])))
    })
    .await
}

/// Makes the copy of a key as the import of e8e3835 did, with no word of its Machine.
pub async fn import_as_before(fixture: &Fixture, operator: &Operator<'_>, name: &str) -> Result<()> {
    let original = operator.keys.get(name).await?;
    let public_key = original["spec"]["publicKey"].as_str().unwrap_or_default();
    let mut copy = object("AttestationKey", name, json!({"publicKey": public_key}));
    copy["metadata"]["annotations"] = json!({IMPORTED: Digest::of(public_key)});
    copy["metadata"]["ownerReferences"] = json!([
        {"apiVersion": original["apiVersion"], "kind": "AttestationKey", "name": name, "uid": original["metadata"]["uid"]}
    ]);
    operator.secrets.patch(name, &json!({"metadata": {"labels": {KEY_LABEL: "true"}}})).await?;
    fixture.keys.create(&copy).await.map(drop)
}

#[derive(Debug, Clone, Copy)]
enum Way {
    DeleteMachine(&'static str),
    DeleteKey(&'static str),
    DeleteSecret,
    EditSecret,
    DisownSecret,
    ChangeUuid,
}

pub async fn every_way_in_which_upstream_removes_a_node_denies_it(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, _controller) = alongside_operator(&fixture).await?;
    let [node, bystander] = boot(&fixture).await?;
    operator.register("stays", &bystander.public_key).await?;
    let policies = ["Background", "Foreground", "Orphan"];
    let others = [Way::DeleteSecret, Way::EditSecret, Way::DisownSecret, Way::ChangeUuid];
    let ways = [&policies.map(Way::DeleteMachine)[..], &policies.map(Way::DeleteKey), &others].concat();
    let other_key = attestation_key()?.0;
    for (number, (way, is_copied)) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]).enumerate() {
        env.say(format!("{way:?}, with the operator down. The key has a copy: {is_copied}."));
        let id = format!("n{number}");
        let (machine, key) = (format!("machine-{id}"), format!("ak-{id}"));
        operator.register(&id, &node.public_key).await?;
        if is_copied {
            import_as_before(&fixture, &operator, &key).await?;
            ready(&fixture.keys, &key).await?;
        }
        settle(&fixture).await?;
        gets(&fixture, &node, &disk_key(&id)).await?;
        finalizer_becomes(&operator, &id, true).await?;
        let patch = async |objects: &Objects, patch: Value| objects.patch(&key, &patch).await.map(drop);
        match way {
            Way::DeleteMachine(policy) => {
                operator.machines.delete_with(&machine, &json!({"propagationPolicy": policy})).await?;
            }
            Way::DeleteKey(policy) => operator.keys.delete_with(&key, &json!({"propagationPolicy": policy})).await?,
            Way::DeleteSecret => operator.secrets.delete(&key).await?,
            Way::EditSecret => patch(&operator.secrets, json!({"stringData": {"public_key": other_key}})).await?,
            Way::DisownSecret => patch(&operator.secrets, json!({"metadata": {"ownerReferences": null}})).await?,
            Way::ChangeUuid => patch(&operator.keys, json!({"spec": {"uuid": "another"}})).await?,
        }
        loses(&fixture, &node, &disk_key(&id)).await?;
        loses(&fixture, &node, SHARED).await?;

        // What an orphaning deletion leaves behind must not bring the node back.
        match way {
            Way::DeleteMachine(_) => finalized(&operator, &operator.machines, &machine).await?,
            Way::DeleteKey(_) => finalized(&operator, &operator.keys, &key).await?,
            Way::DisownSecret => {
                says(&fixture.trustees, "main", "Ready", &key).await?;
                operator.machines.delete(&machine).await?;
                finalized(&operator, &operator.machines, &machine).await?;
            }
            _ => {}
        }
        settle(&fixture).await?;
        node.is_denied(&fixture.verifier, &disk_key(&id)).await?;
    }
    gets(&fixture, &bystander, &disk_key("stays")).await
}

pub async fn upstreams_secret_says_which_key_is_trusted(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    let ([first, second], path) = (boot(&fixture).await?, disk_key("a"));
    operator.register("a", &first.public_key).await?;

    env.say("An edit of the spec reaches neither upstream's Trustee nor the import.");
    operator.keys.patch("ak-a", &json!({"spec": {"publicKey": second.public_key}})).await?;
    import(env, &[]).await?;
    ready(&fixture.keys, "ak-a").await?;
    gets(&fixture, &first, &path).await?;
    second.is_denied(&fixture.verifier, SHARED).await?;

    env.say("Nothing is withdrawn while the Secret or the Machines cannot be read.");
    for resources in [json!(["namespaces", "secrets"]), json!(["machines"])] {
        withhold(env, env.namespace(), |rule| rule["resources"] == resources, &["watch"]).await?;
        until("the failure to be noticed", async || {
            operator
                .keys
                .patch("ak-a", &json!({"metadata": {"labels": {"touched": fastrand::u32(..).to_string()}}}))
                .await?;
            some_checks_pass(&controller).await?;
            let status = fixture.trustees.get("main").await?["status"].to_string();
            ensure!(status.contains("ListFailed") || status.contains("ReadFailed"), "{status}");
            Ok(())
        })
        .await?;
        first.gets(&fixture.verifier, &path).await?;
        withhold(env, env.namespace(), |_| false, &[]).await?;
        ready(&fixture.trustees, "main").await?;
    }

    env.say("An edit of the Secret does.");
    operator.secrets.patch("ak-a", &json!({"stringData": {"public_key": second.public_key}})).await?;
    reaches(&fixture.keys, "ak-a", "Ready", "Superseded").await?;
    gets(&fixture, &second, &path).await?;
    loses(&fixture, &first, SHARED).await?;
    remove(&fixture.keys, "ak-a").await?;
    gets(&fixture, &second, &path).await
}

pub async fn a_node_gets_its_own_disk_key_and_no_other(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, _controller) = alongside_operator(&fixture).await?;
    let ([a, b], verifier) = (boot(&fixture).await?, &fixture.verifier);
    operator.register("a", &a.public_key).await?;
    operator.register("b", &b.public_key).await?;
    settle(&fixture).await?;
    gets(&fixture, &a, &disk_key("a")).await?;
    gets(&fixture, &b, &disk_key("b")).await?;
    a.is_denied(verifier, &disk_key("b")).await?;

    env.say("A Machine without a key has its path to itself, unless nodes may have no key.");
    operator.add_machine("keyless").await?;
    loses(&fixture, &a, &disk_key("keyless")).await?;
    remove(&operator.keys, "ak-b").await?;
    fixture.trustees.patch("main", &json!({"spec": {"requireTrustedKey": false}})).await?;
    gets(&fixture, &a, &disk_key("keyless")).await?;
    a.is_denied(verifier, &disk_key("b")).await?;
    operator.machines.delete("machine-b").await?;
    finalized(&operator, &operator.machines, "machine-b").await?;
    fixture.trustees.patch("main", &json!({"spec": {"requireTrustedKey": true}})).await?;
    ready(&fixture.trustees, "main").await?;
    a.is_denied(verifier, &disk_key("b")).await?;

    env.say("An id that is no part of a path gains and reserves nothing.");
    operator.machines.create(&theirs("Machine", "star", json!({"id": "*"}))).await?;
    let key = operator
        .keys
        .create(&theirs("AttestationKey", "star", json!({"publicKey": b.public_key, "uuid": "*"})))
        .await?;
    set_true(&operator.keys, "star", "Approved", "MachineCreated").await?;
    let owner =
        json!({"apiVersion": key["apiVersion"], "kind": key["kind"], "name": "star", "uid": key["metadata"]["uid"]});
    let metadata = json!({"name": "star", "ownerReferences": [owner]});
    operator.secrets.create(&json!({"metadata": metadata, "stringData": {"public_key": b.public_key}})).await?;
    import(env, &[]).await?;
    ready(&fixture.keys, "star").await?;
    gets(&fixture, &b, SHARED).await?;
    b.is_denied(verifier, &disk_key("a")).await?;
    gets(&fixture, &a, SHARED).await?;

    env.say("The resources of a copy are widened neither by its original nor by another import.");
    fixture.keys.patch("ak-a", &json!({"spec": {"resources": ["default/a/other"]}})).await?;
    ready(&fixture.keys, "ak-a").await?;
    import(env, &[]).await?;
    settle(&fixture).await?;
    a.is_denied(verifier, &disk_key("a")).await?;
    b.is_denied(verifier, &disk_key("a")).await?;
    fixture.keys.patch("ak-a", &json!({"spec": {"resources": null}})).await?;
    gets(&fixture, &a, &disk_key("a")).await
}
