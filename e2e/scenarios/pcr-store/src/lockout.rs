//! What must not keep an approved node from its secret.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, until};
use handover_runtime::lock;
use pcr_store::trustee::{
    record::RECORD,
    values::{self, NAMES},
};
use reqwest::Method;
use serde_json::json;
use trustee_double::{
    Kind,
    storage::{ATTESTATION_POLICY, RESOURCE_POLICY, value_file},
};

use crate::{
    admission::{OTHERS, OWN},
    fixture::{Fixture, attestation_key, condition, gone, message, object, reaches, ready, remove, some_checks_pass},
    tpm::{self, Node},
    verifier::Verifier,
};

pub async fn nodes_attest_undisturbed_as_no_value_is_read(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let (verifier, boot) = (&*fixture.verifier, tpm::predicted(&fixture.publish("os", 1, 1).await?)?);
    let (a, b) = (Node::new(env, &boot).await?, Node::new(env, &boot).await?);
    fixture.trust("node-a", &a).await?;
    fixture.trust("node-b", &b).await?;
    tpm::store(verifier, &[OWN, OTHERS]).await?;
    let reads = verifier.reads()?;
    ensure!(reads == 6, "a new Trustee is asked for its record and five lists, and was read {reads} times");

    env.say("Two nodes attest without a pause: at rest, while pcr-store restarts, and while images come and go.");
    let is_over = Cell::new(false);
    let attest = async |node: &Node, path| {
        let mut rounds = 0;
        while rounds < 25 || !is_over.get() {
            node.gets(verifier, path).await.with_context(|| format!("after {rounds} rounds"))?;
            rounds += 1;
        }
        anyhow::Ok(())
    };
    let work = async {
        some_checks_pass(&controller).await?;
        controller.restart(env).await?;
        some_checks_pass(&controller).await?;
        fixture.publish("next", 2, 2).await?;
        remove(&fixture.images, "next").await?;
        is_over.set(true);
        anyhow::Ok(())
    };
    tokio::try_join!(attest(&a, OWN), attest(&b, OTHERS), work)?;
    ensure!(verifier.reads()? == reads, "values were read");
    Ok(())
}

/// Reads a value, as another administrator might, until a read has met one of pcr-store's test attestations.
pub async fn hang(verifier: &Verifier) -> Result<()> {
    let read = async || {
        let request = verifier.as_admin(Method::GET, "reference-value/tpm_pcr4")?.timeout(Duration::from_secs(5));
        anyhow::Ok(request.send().await.is_ok())
    };
    let reader = async || {
        while read().await? {}
        anyhow::Ok(())
    };
    let readers = futures::future::try_join_all((0..2).map(|_| reader()));
    tokio::time::timeout(Duration::from_secs(120), readers).await.context("it does not hang")?.map(drop)
}

pub async fn a_hung_trustee_is_named_with_its_version(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    fixture.publish("os", 1, 1).await?;
    hang(&fixture.verifier).await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "TrusteeHung").await?;
    ensure!(message(&trustee, "Ready").contains("v0.21.0") && condition(&trustee, "Enforcing")["status"] == "Unknown");
    fixture.verifier.restart().await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn what_a_crash_left_empty_or_someone_changed_is_written_again(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let (verifier, storage) = (&*fixture.verifier, &fixture.verifier.storage);
    fixture.excuse();
    fixture.publish("os", 1, 1).await?;
    for name in ["kept", "withdrawn", "late"] {
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": attestation_key()?.0}))).await?;
        ready(&fixture.keys, name).await?;
    }
    let comes_back = async |name: &str, damage: &dyn Fn() -> Result<()>| {
        let before = verifier.read(name).await?;
        damage()?;
        until(name, async || {
            let now = storage.value(name)?.context("it is gone")?;
            ensure!(if name == RECORD { now["owner"] == before["owner"] } else { now == before }, "it is {now}");
            Ok(())
        })
        .await?;
        // The next damage must not be undone by the same repair.
        some_checks_pass(&controller).await
    };
    let empty = |file: &str| storage.put(file, b"", true);
    let copy = values::copy_name(values::KEYS);
    for name in [values::KEYS, values::TUPLES, values::ACCESS, "tpm_pcr14", RECORD, &copy] {
        comes_back(name, &|| empty(&value_file(name))).await?;
    }
    for file in [ATTESTATION_POLICY, RESOURCE_POLICY] {
        let before = storage.policy(file)?;
        empty(file)?;
        until(file, async || (storage.policy(file)? == before).then_some(()).context("it differs")).await?;
    }
    for name in NAMES {
        let before = verifier.read(name).await?;
        verifier.write(name, json!(["someone else's"])).await?;
        until(name, async || (verifier.read(name).await? == before).then_some(()).context("it differs")).await?;
    }

    env.say("Without takeOver, the record shows that a damaged value is ours, and a key can be withdrawn.");
    fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": false}}})).await?;
    ready(&fixture.trustees, "main").await?;
    comes_back(RECORD, &|| empty(&value_file(RECORD))).await?;
    empty(&value_file(values::KEYS))?;
    remove(&fixture.keys, "withdrawn").await?;
    fixture.published(values::KEYS, 2).await?;

    env.say("The crash came at the first write of a withdrawal, which is that of the record.");
    controller.process().kill();
    fixture.keys.delete("late").await?;
    empty(&value_file(RECORD))?;
    controller.restart(env).await?;
    gone(&fixture.keys, "late").await?;
    fixture.published(values::KEYS, 1).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn an_issuer_and_an_audience_are_sent_and_a_refusal_names_them(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    *lock(&fixture.verifier.token_rules) = r#"issuer = "TrusteeInHelm", audience = "KBS", "#.to_owned();
    fixture.launch().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    for field in [json!({"issuer": "TrusteeInHelm"}), json!({"audience": "KBS"})] {
        let refused = reaches(&fixture.trustees, "main", "Ready", "Unauthorized").await?;
        ensure!(["external.issuer", "external.audience"].iter().all(|name| message(&refused, "Ready").contains(name)));
        fixture.trustees.patch("main", &json!({"spec": {"external": field}})).await?;
    }
    ready(&fixture.trustees, "main").await.map(drop)
}
