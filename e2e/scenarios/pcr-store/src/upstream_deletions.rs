//! When the deletion of upstream's Machines and keys waits, and when it does not.

use anyhow::{Result, ensure};
use handover_lab::{TestEnv, manual, until};
use pcr_store::{
    api::{MACHINE, MATCHES_UPSTREAM, WITHDRAWN},
    trustee::values::ACCESS,
    upstream::{GROUP, OWNER_CRDS},
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, attestation_key, gone, object, reaches, ready, remove, says, some_checks_pass},
    import::import,
    operator::{Operator, install_upstream, upstream},
    removal::event_says,
    upstream_nodes::{
        alongside_operator, comes_to_name, finalized, finalizer_becomes, has_finalizer, import_as_before, join,
        paths_of, settle,
    },
    webhook::{Decision, Webhook},
};

/// It is played under faults too.
pub async fn a_removed_node_is_denied_before_its_objects_go(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, _controller) = alongside_operator(&fixture).await?;
    let mut claims = Vec::new();
    for id in ["a", "b", "c", "d"] {
        claims.push(join(&fixture, &operator, id).await?);
        import_as_before(&fixture, &operator, &format!("ak-{id}")).await?;
        until("the copy to have its Machine's id", async || {
            ensure!(ready(&fixture.keys, &format!("ak-{id}")).await?["metadata"]["annotations"][MACHINE] == id);
            Ok(())
        })
        .await?;
    }
    operator.machines.delete("machine-a").await?;
    finalized(&operator, &operator.machines, "machine-a").await?;
    ensure!(paths_of(&fixture, &claims[0]).await?.is_null(), "its Machine has gone");
    gone(&fixture.keys, "ak-a").await?;
    finalized(&operator, &operator.secrets, "ak-a").await?;
    operator.keys.delete_with("ak-b", &json!({"propagationPolicy": "Orphan"})).await?;
    gone(&operator.keys, "ak-b").await?;
    ensure!(paths_of(&fixture, &claims[1]).await?.is_null(), "its key has gone");

    env.say("Deleting a copy withdraws its key, until the annotation is removed from the original.");
    remove(&fixture.keys, "ak-c").await?;
    ensure!(paths_of(&fixture, &claims[2]).await?.is_null(), "its copy has gone");
    ensure!(import(env, &[]).await?.contains(&"AttestationKey/ak-c Skip".to_owned()));
    ready(&fixture.trustees, "main").await?;
    let trusted = fixture.verifier.read(ACCESS).await?["keys"].take();
    ensure!(trusted == json!({&claims[3]: ["default/d/*"]}), "Trustee has {trusted}");
    operator.keys.patch("ak-c", &json!({"metadata": {"annotations": {WITHDRAWN: null}}})).await?;
    comes_to_name(&fixture, &claims[2], json!(["default/c/*"])).await?;
    finalizer_becomes(&operator, "c", true).await?;

    env.say("A copy is all that trusts a key that is not followed. No import brings it back.");
    fixture.trustees.patch("main", &json!({"spec": {"ignoreUpstreamKeys": true}})).await?;
    finalizer_becomes(&operator, "c", false).await?;
    finalizer_becomes(&operator, "d", false).await?;
    ensure!(import(env, &[]).await?.contains(&"AttestationKey/ak-c Skip".to_owned()));
    ensure!(
        paths_of(&fixture, &claims[2]).await?.is_null()
            && paths_of(&fixture, &claims[3]).await? == json!(["default/d/*"])
    );
    ready(&fixture.trustees, "main").await?;
    // Its own list is a part of the end state, and must not depend on when it last ran.
    operator.finalize().await
}

pub async fn an_annotation_that_admission_strips_moves_no_path_and_lets_no_copy_go(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    let claim = join(&fixture, &operator, "a").await?;
    webhook.enforce(|_, request| match request["resource"]["group"].as_str() {
        Some(GROUP) => Decision::Strip("/metadata/annotations/attestation.handover.dev~1withdrawn"),
        _ => Decision::Strip("/metadata/annotations/attestation.handover.dev~1machine"),
    });
    import_as_before(&fixture, &operator, "ak-a").await?;
    says(&fixture.keys, "ak-a", "Ready", "[default/a/*]").await?;
    ensure!(fixture.verifier.read(ACCESS).await?["reserved"] == json!(["default/a/*"]));

    fixture.keys.delete("ak-a").await?;
    reaches(&fixture.keys, "ak-a", "Ready", "StillTrusted").await?;
    webhook.enforce(|_, _| Decision::Allow);
    gone(&fixture.keys, "ak-a").await?;
    some_checks_pass(&controller).await?;
    ensure!(paths_of(&fixture, &claim).await?.is_null(), "its copy has gone");
    Ok(())
}

pub async fn upstreams_deletions_wait_for_proof_and_say_why(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    fixture.excuse();
    let (a, b) = (join(&fixture, &operator, "a").await?, join(&fixture, &operator, "b").await?);

    env.say("A Machine and a key are deleted while the controller is down. Then Trustee is away.");
    controller.process().kill();
    operator.machines.delete("machine-a").await?;
    operator.keys.delete("ak-b").await?;
    operator.finalize().await?;
    fixture.verifier.stop();
    controller.restart(env).await?;
    for (objects, name) in [(&operator.machines, "machine-a"), (&operator.keys, "ak-b")] {
        event_says(env, name, "DeletionWaits", "proven to deny this node").await?;
        ensure!(has_finalizer(objects, name).await?);
    }
    fixture.verifier.restart().await?;
    gone(&operator.machines, "machine-a").await?;
    gone(&operator.keys, "ak-b").await?;
    ensure!(paths_of(&fixture, &a).await?.is_null() && paths_of(&fixture, &b).await?.is_null());

    env.say("Neither of two resources for one key goes while the other keeps it trusted.");
    for (id, is_ours_first) in [("c", true), ("d", false)] {
        let (claim, key) = (join(&fixture, &operator, id).await?, format!("ak-{id}"));
        let public_key = operator.keys.get(&key).await?["spec"]["publicKey"].take();
        fixture.keys.create(&object("AttestationKey", "twin", json!({"publicKey": public_key}))).await?;
        ready(&fixture.keys, "twin").await?;
        if is_ours_first {
            fixture.keys.delete("twin").await?;
            reaches(&fixture.keys, "twin", "Ready", "StillTrusted").await?;
            operator.keys.delete(&key).await?;
        } else {
            operator.keys.delete(&key).await?;
            says(&fixture.trustees, "main", "Ready", "pcr-store's AttestationKey twin has the same key").await?;
            event_says(env, &key, "DeletionWaits", "twin").await?;
            fixture.keys.delete("twin").await?;
        }
        gone(&fixture.keys, "twin").await?;
        gone(&operator.keys, &key).await?;
        ensure!(paths_of(&fixture, &claim).await?.is_null());
    }

    env.say("A copy is deleted while its original has no Secret. The one that the operator makes brings nothing back.");
    let claim = join(&fixture, &operator, "e").await?;
    import(env, &[]).await?;
    let mut secret = operator.secrets.get("ak-e").await?;
    operator.secrets.delete("ak-e").await?;
    finalized(&operator, &operator.secrets, "ak-e").await?;
    reaches(&fixture.keys, "ak-e", "Ready", "Superseded").await?;
    remove(&fixture.keys, "ak-e").await?;
    secret["metadata"] = json!({"name": "ak-e", "ownerReferences": secret["metadata"]["ownerReferences"]});
    operator.secrets.create(&secret).await?;
    operator.keys.patch("ak-e", &json!({"metadata": {"labels": {"read": "again"}}})).await?;
    settle(&fixture).await?;
    ensure!(paths_of(&fixture, &claim).await?.is_null(), "the node is trusted again");
    Ok(())
}

pub async fn nodes_wait_for_a_trustee_that_outlives_the_cluster(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    fixture.excuse();
    let claim = join(&fixture, &operator, "a").await?;
    fixture.verifier.stop();
    upstream(env, "trustedexecutionclusters").delete("cluster").await?;
    event_says(env, "machine-a", "DeletionWaits", "proven to deny this node").await?;
    some_checks_pass(&controller).await?;
    ensure!(has_finalizer(&operator.machines, "machine-a").await?);

    env.say("The operator's own Trustee goes with its admin key. No proof can come then, and the nodes are let go.");
    operator.secrets.delete("trustee-auth").await?;
    finalizer_becomes(&operator, "a", false).await?;
    fixture.verifier.restart().await?;
    finalized(&operator, &operator.keys, "ak-a").await?;
    fixture.share_admin_key().await?;
    comes_to_name(&fixture, &claim, Value::Null).await
}

pub async fn keys_that_are_ignored_are_neither_trusted_nor_given_a_finalizer(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    fixture.trustees.patch("main", &json!({"spec": {"ignoreUpstreamKeys": true}})).await?;
    ready(&fixture.trustees, "main").await?;
    let before = fixture.verifier.read(ACCESS).await?;
    operator.register("a", &attestation_key()?.0).await?;
    operator.register("disowned", &attestation_key()?.0).await?;
    operator.secrets.patch("ak-disowned", &json!({"metadata": {"ownerReferences": null}})).await?;
    operator.add_machine("keyless").await?;
    says(&fixture.trustees, "main", MATCHES_UPSTREAM, "ak-a").await?;
    some_checks_pass(&controller).await?;
    settle(&fixture).await?;
    ensure!(fixture.verifier.read(ACCESS).await? == before);
    let has_written = env.requests()?.iter().any(|it| it.verb == "patch" && it.uri.contains(GROUP));
    ensure!(!has_written, "an object of upstream's was changed");
    Ok(())
}

pub async fn our_finalizer_strands_none_of_upstreams_objects(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let operator = Operator::install(&fixture).await?;
    let controller = fixture.launch().start().await?;
    let take_over =
        async |on: bool| fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": on}}})).await;

    env.say("Nothing is held while the operator's policy decides, before a takeover or after one.");
    fixture.connect(json!({})).await?;
    let (public_key, claim) = attestation_key()?;
    operator.register("a", &public_key).await?;
    operator.restart().await?;
    comes_to_name(&fixture, &claim, json!(["default/a/*"])).await?;
    some_checks_pass(&controller).await?;
    finalizer_becomes(&operator, "a", false).await?;
    take_over(true).await?;
    finalizer_becomes(&operator, "a", true).await?;
    take_over(false).await?;
    ready(&fixture.trustees, "main").await?;
    operator.restart().await?;
    finalizer_becomes(&operator, "a", false).await?;
    take_over(true).await?;
    finalizer_becomes(&operator, "a", true).await?;

    env.say("The Trustee resource, the last thing of ours, goes while the controller is down.");
    controller.process().kill();
    remove(&fixture.trustees, "main").await?;
    let waiting = manual::steps(env, "pcr-store/guide.md#uninstall/2")?.run();
    let (is_stored, restarted) = tokio::join!(
        async {
            waiting.await?;
            anyhow::Ok(
                has_finalizer(&operator.machines, "machine-a").await? || has_finalizer(&operator.keys, "ak-a").await?,
            )
        },
        controller.restart(env)
    );
    restarted?;
    ensure!(!is_stored?, "the guide's wait has ended too early");
    ensure!(!paths_of(&fixture, &claim).await?.is_null(), "that withdraws nothing");

    env.say("The release goes without the steps. The guide's command removes our finalizer, and no other.");
    fixture.connect(json!({"takeOver": true})).await?;
    finalizer_becomes(&operator, "a", true).await?;
    controller.process().kill();
    manual::steps(env, "pcr-store/troubleshooting.md#the-operators-machines-keep-pcr-stores-finalizer")?.run().await?;
    finalizer_becomes(&operator, "a", false).await?;
    ensure!(operator.machines.get("machine-a").await?["metadata"]["finalizers"].as_array().map(Vec::len) == Some(1));
    Ok(())
}

pub async fn uninstalling_the_operator_by_any_crd_withdraws_nothing(env: &TestEnv) -> Result<()> {
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (operator, controller) = alongside_operator(&fixture).await?;
    join(&fixture, &operator, "copied").await?;
    import(env, &[]).await?;
    ready(&fixture.keys, "ak-copied").await?;
    join(&fixture, &operator, "followed").await?;
    let before = fixture.verifier.read(ACCESS).await?;

    env.say("The TrustedExecutionCluster goes with its CRD, and the nodes with that. Then the next CRD goes.");
    for crd in OWNER_CRDS.into_iter().rev() {
        definitions.delete(crd).await?;
        if crd != OWNER_CRDS[0] {
            for id in ["followed", "copied"] {
                // The garbage collector does this only if it has come to know the owner's kind in time.
                _ = operator.machines.delete(&format!("machine-{id}")).await;
                finalized(&operator, &operator.keys, &format!("ak-{id}")).await?;
            }
        }
        gone(&definitions, crd).await?;
        gone(&fixture.keys, "ak-copied").await?;
        controller.restart(env).await?;
        says(&fixture.trustees, "main", "Ready", crd).await?;
        ensure!(fixture.verifier.read(ACCESS).await? == before);
    }
    install_upstream(env).await?;
    controller.restart(env).await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdReinstalled").await?;
    ensure!(fixture.verifier.read(ACCESS).await? == before);
    fixture.trustees.patch("main", &json!({"spec": {"ignoreUpstreamKeys": true}})).await?;
    ensure!(ready(&fixture.trustees, "main").await?["status"]["keys"] == 0);
    Ok(())
}
