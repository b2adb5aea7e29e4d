//! What is in Trustee while another program writes to it too.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use handover_lab::{Controller, TestEnv, until};
use pcr_store::upstream::GROUP;
use serde_json::{Value, json};
use trustee_double::{Kind, storage::RESOURCE_POLICY};

use crate::{
    fixture::{Fixture, attestation_key, condition, object, pcr, reaches, ready, remove, some_checks_pass, withhold},
    operator::{Operator, disk_key, install_upstream, upstream},
    takeover::{approve_upstream, computed, quote, take_over},
    tpm::{self, Node},
};

/// Those that the operator writes, or did in 0.2.2, and the one more that we publish with them.
const THEIRS: [&str; 6] = ["trusted_aks", "tpm_svn", "tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14"];

async fn their_values(fixture: &Fixture) -> Result<Vec<Value>> {
    try_join_all(THEIRS.map(|name| fixture.verifier.read(name))).await
}

async fn count(controller: &Controller, what: &str) -> Result<f64> {
    Ok(controller.metric(&format!("handover_pcr_store_trustee_{what}_total"), &[]).await?.unwrap_or_default())
}

pub async fn the_operator_keeps_running_and_our_rules_apply(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (operator, verifier) = (Operator::install(&fixture).await?, &*fixture.verifier);
    let controller = fixture.launch().start().await?;
    let image = computed(&fixture, "os", 1).await?;
    approve_upstream(&operator, &image).await?;
    let boot = tpm::predicted(&image)?;
    let (a, b) = (Node::new(env, &boot).await?, Node::new(env, &boot).await?);
    for (id, node) in [("a", &a), ("b", &b)] {
        operator.register(id, &node.public_key).await?;
        fixture.keys.create(&object("AttestationKey", id, json!({"publicKey": node.public_key}))).await?;
    }
    let each_gets_its_own = async || {
        // A repair reads values, and a read that meets an attestation hangs this Trustee.
        until("our policies", async || {
            let has_both = verifier.has_policy() && verifier.storage.policy(RESOURCE_POLICY)?.contains("pcr-store");
            has_both.then_some(()).context("they are not there")
        })
        .await?;
        some_checks_pass(&controller).await?;
        for (node, own, other) in [(&a, "a", "b"), (&b, "b", "a")] {
            node.gets(verifier, &disk_key(own)).await?;
            node.is_denied(verifier, &disk_key(other)).await?;
        }
        anyhow::Ok(())
    };
    let before = their_values(&fixture).await?;
    a.gets(verifier, &disk_key("b")).await?;
    take_over(&fixture, json!({})).await?;
    ready(&fixture.trustees, "main").await?;
    each_gets_its_own().await?;

    env.say("What we approve and withdraw leaves the operator's names alone.");
    fixture.publish("ours", 2, 2).await?;
    let (public_key, own_key) = attestation_key()?;
    fixture.keys.create(&object("AttestationKey", "own", json!({"publicKey": public_key}))).await?;
    ready(&fixture.keys, "own").await?;
    ensure!(their_values(&fixture).await? == before);

    env.say("What is written under those names changes no verdict, and causes no read, write or change of status.");
    let at_rest = async || {
        // A fault leads to reads and writes of its own.
        if env.has_faults() {
            return Ok(None);
        }
        some_checks_pass(&controller).await?;
        let status = fixture.trustees.get("main").await?["status"].take();
        anyhow::Ok(Some((verifier.reads()?, count(&controller, "writes").await?, status)))
    };
    let (rest, stranger) = (at_rest().await?, attestation_key()?.1);
    for name in THEIRS {
        verifier.write(name, json!([stranger])).await?;
    }
    ensure!(at_rest().await? == rest);
    ensure!(verifier.accepts(&quote(&image, &own_key)).await? && !verifier.accepts(&quote(&image, &stranger)).await?);
    ensure!(verifier.list("trusted_aks").await? == [stranger]);

    env.say("The operator restarts, and sends its policies. Ours are put back without a read, and that is counted.");
    operator.restart().await?;
    each_gets_its_own().await?;
    if !env.has_faults() {
        until("the Event", async || env.events("main", "PolicyRestored").await?.pop().context("none")).await?;
        ensure!(at_rest().await? == rest && count(&controller, "repairs").await? >= 1.0);
    }

    env.say("Trustee's pod is replaced, and the operator writes first. Then again, and we do.");
    fixture.excuse();
    controller.process().kill();
    operator.replace_trustee().await?;
    controller.restart(env).await?;
    each_gets_its_own().await?;
    verifier.stop();
    verifier.storage.wipe()?;
    verifier.restart().await?;
    until("our policy", async || verifier.has_policy().then_some(()).context("it is not there")).await?;
    ensure!(their_values(&fixture).await?.iter().all(Value::is_null));
    operator.restart().await?;
    each_gets_its_own().await?;
    env.say("And both at once.");
    operator.replace_trustee().await?;
    each_gets_its_own().await?;
    ensure!(their_values(&fixture).await? == before);

    env.say("Without the operator, those names are ours again.");
    for machine in ["machine-a", "machine-b"] {
        // The garbage collector does this only if it has come to know their kind in time.
        operator.machines.patch(machine, &json!({"metadata": {"ownerReferences": null}})).await?;
    }
    let orphan = ["delete", &format!("trustedexecutionclusters.{GROUP}"), "cluster", "--cascade=orphan"];
    env.kubectl(&orphan, "").await?;
    ensure!(upstream(env, "trustedexecutionclusters").list().await?.is_empty());
    remove(&fixture.images, "ours").await?;
    ensure!(fixture.published("trusted_aks", 3).await?.contains(&own_key));
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn the_operators_names_are_left_alone_while_we_cannot_tell_whether_it_runs(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let image = fixture.publish("os", 1, 1).await?;
    install_upstream(env).await?;
    let is_clusters =
        |rule: &Value| rule["resources"].as_array().is_some_and(|it| it.contains(&json!("trustedexecutionclusters")));
    let comes_to = async |verbs: &[&str], reason: &str| {
        withhold(env, env.namespace(), is_clusters, verbs).await?;
        until(reason, async || {
            let nudge = json!({"metadata": {"annotations": {"nudge": fastrand::u32(..).to_string()}}});
            fixture.platforms.patch("default", &nudge).await?;
            some_checks_pass(&controller).await?;
            let trustee = fixture.trustees.get("main").await?;
            (condition(&trustee, "Ready")["reason"] == reason)
                .then_some(())
                .with_context(|| trustee["status"].to_string())
        })
        .await
    };
    let (forbidden, allowed, reads) = (["get"], ["list", "watch"], fixture.verifier.reads()?);
    comes_to(&forbidden, "ListFailed").await?;
    comes_to(&allowed, "Published").await?;
    ensure!(fixture.verifier.reads()? == reads, "a list that failed has led to a read");
    comes_to(&forbidden, "ListFailed").await?;
    fixture.publish("next", 2, 2).await?;
    ensure!(
        fixture.verifier.our_pcr4().await?.len() == 4 && fixture.verifier.list("tpm_pcr4").await? == [pcr(&image, 4)]
    );

    env.say("They are still known as ours afterwards, even without takeOver.");
    fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": false}}})).await?;
    reaches(&fixture.trustees, "main", "PolicyInstalled", "NotOurs").await?;
    comes_to(&allowed, "Published").await?;
    fixture.published("tpm_pcr4", 4).await.map(drop)
}

pub async fn the_same_keys_in_another_order_are_no_disagreement(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (verifier, controller) = (&*fixture.verifier, fixture.launch().start().await?);
    let mut claims = Vec::new();
    for name in ["a", "b", "c"] {
        let (public_key, claim) = attestation_key()?;
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": public_key}))).await?;
        claims.push(claim);
    }
    claims.sort();
    let shuffled = |order: [usize; 4]| json!(order.map(|index| &claims[index]));
    verifier.restart().await?;
    verifier.write("trusted_aks", shuffled([2, 0, 1, 2])).await?;
    for which in ["attestation", "resource"] {
        verifier.set_policy(which, &env.cli("pcr-store", &["policy", which], "").await?).await?;
    }
    fixture.connect(json!({})).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(verifier.read("trusted_aks").await? == shuffled([2, 0, 1, 2]));

    some_checks_pass(&controller).await?;
    let before = (verifier.reads()?, fixture.trustees.get("main").await?);
    verifier.write("trusted_aks", shuffled([1, 1, 2, 0])).await?;
    some_checks_pass(&controller).await?;
    ensure!((verifier.reads()?, fixture.trustees.get("main").await?) == before);
    verifier.write("trusted_aks", shuffled([1, 1, 2, 2])).await?;
    reaches(&fixture.trustees, "main", "Ready", "NotOurs").await.map(drop)
}
