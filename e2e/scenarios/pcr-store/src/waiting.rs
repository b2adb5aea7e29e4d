//! What cannot go on says why, and asks little of the apiserver and the registry meanwhile.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::{Router, extract::Path, http::StatusCode, routing::any};
use handover_lab::{TestEnv, http_stub, registry::Fault, until};
use pcr_store::{api::TRUSTEE_LABEL, trustee::record::RECORD};
use rustix::process::Signal;
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{
        CHECK_INTERVAL, Fixture, attestation_key, condition, gone, message, object, pcr, reaches, ready, remove, says,
        some_checks_pass, withhold,
    },
    managed,
    tenants::{Tenant, namespaces},
    webhook::{Decision, REFUSAL, Webhook, is_about},
};

pub async fn every_wait_is_reported_and_takes_under_ten_requests_a_minute(env: &TestEnv) -> Result<()> {
    let (fixture, mut tenants) = (Fixture::new(env, Kind::Memory).await?, Vec::new());
    for name in
        ["down", "throttled", "unlisted", "undeployed", "restoring", "taken", "unheld", "unreleased", "stripped"]
    {
        tenants.push(Tenant::new(env, name).await?);
    }
    let [down, throttled, unlisted, undeployed, restoring, taken, unheld, unreleased, stripped] = &tenants[..] else {
        anyhow::bail!("a namespace is missing");
    };
    let answer = async |Path((code, ..)): Path<(u16, String)>| StatusCode::from_u16(code).unwrap_or_default();
    let (balancer, _server) = http_stub::serve(|_| Router::new().route("/{code}/{*rest}", any(answer))).await?;
    let all = namespaces(env, &tenants);
    let webhook = Webhook::install(env, &all).await?;
    webhook.enforce(|resource, request| match resource {
        "services" if is_about(request, "undeployed") => Decision::Refuse,
        "approvedimages" if is_about(request, "unheld") => Decision::Refuse,
        "attestationkeys" if !request["object"]["metadata"]["deletionTimestamp"].is_null() => Decision::Refuse,
        "approvedimages/status" if is_about(request, "stripped") => Decision::Strip("/status/pcrs"),
        _ => Decision::Allow,
    });
    let launch =
        fixture.launch().value("namespaces", json!(all)).value("trusteeImage", json!("registry.example/kbs:1"));
    let controller = launch.start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let reference = fixture.publish("os", 1, 1).await?["spec"]["image"].as_str().unwrap_or_default().to_owned();

    let url = |code: u16, tenant: &Tenant| format!("http://{balancer}/{code}/{}", tenant.name);
    withhold(env, &unlisted.name, |rule| rule["resources"] == json!(["attestationkeys"]), &["watch"]).await?;
    for (tenant, code) in [(down, 503), (throttled, 429), (unlisted, 503)] {
        tenant.connect(&fixture, &url(code, tenant)).await?;
    }
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let metadata = json!({"name": "main-kbs", "labels": {TRUSTEE_LABEL: "main-kbs"}});
    restoring.any("v1/persistentvolumeclaims").create(&json!({"metadata": metadata, "spec": claim})).await?;
    taken.any("v1/configmaps").create(&json!({"metadata": {"name": "main-kbs"}})).await?;
    for tenant in [undeployed, restoring, taken] {
        let managed = json!({"managed": {"url": url(503, tenant), "plainHttp": true}});
        tenant.objects("trustees").create(&object("Trustee", "main", managed)).await?;
    }
    for tenant in [unheld, stripped] {
        tenant.approve("os", &reference).await?;
    }
    let keys = unreleased.objects("attestationkeys");
    keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    reaches(&keys, "node", "Ready", "NoTrustee").await?;
    keys.delete("node").await?;

    for (tenant, plural, name, reason, words) in [
        (restoring, "trustees", "main", "Restoring", "Secret main-kbs"),
        (down, "trustees", "main", "TrusteeUnreachable", "503"),
        (throttled, "trustees", "main", "RateLimited", "429"),
        (unlisted, "trustees", "main", "ListFailed", "AttestationKeys cannot be listed"),
        (undeployed, "trustees", "main", "DeploymentFailed", REFUSAL),
        (taken, "trustees", "main", "NotOurs", "ConfigMap main-kbs"),
        (unheld, "approvedimages", "os", "FinalizerRefused", REFUSAL),
        (unreleased, "attestationkeys", "node", "FinalizerRefused", "cannot be removed"),
    ] {
        let found = reaches(&tenant.objects(plural), name, "Ready", reason).await?;
        ensure!(message(&found, "Ready").contains(words), "{found}");
    }
    let warnings = async || {
        let events = stripped.any("events.k8s.io/v1/events").list_where("fieldSelector=reason=StatusRefused").await?;
        anyhow::Ok(events.len())
    };
    until("the Warning", async || (warnings().await? > 0).then_some(()).context("there is none")).await?;

    // The controller's periods shrink with the check interval, so six of those stand for a minute. A slow machine only
    // lowers the rate.
    let checks = async |each: u32| {
        let labels = [("controller", "trustee")];
        controller.counts("handover_reconciles_total", &labels, each * 8).await
    };
    let count = || {
        let requests = Vec::from_iter(env.requests()?.into_iter().filter(|request| !request.is_upkeep()));
        let within = |namespace: &str| {
            requests.iter().filter(|it| it.uri.split(['/', '?']).any(|part| part == namespace)).count()
        };
        anyhow::Ok(Vec::from_iter(all.iter().map(|namespace| within(namespace))))
    };
    checks(20).await?;
    let (began, before) = (Instant::now(), count()?);
    checks(60).await?;
    let (after, minutes) = (count()?, began.elapsed().div_duration_f64(CHECK_INTERVAL * 6));
    let rates =
        Vec::from_iter(all.iter().zip(before.iter().zip(after)).map(|(at, (a, b))| (at, (b - a) as f64 / minutes)));
    env.say(format!("Requests a minute: {rates:.1?}"));
    // Its minute of waiting may have ended meanwhile, with the passes of a deployment.
    let is_deployed = restoring.any("v1/secrets").find("main-kbs").await?.is_some();
    ensure!(
        rates.iter().all(|(at, rate)| *rate < 10.0 || (is_deployed && **at == restoring.name)),
        "some are too many"
    );
    ensure!(warnings().await? == 1, "the Warning is repeated");

    env.say("Admission gives way, which no watch shows.");
    webhook.enforce(|_, _| Decision::Allow);
    gone(&keys, "node").await?;
    for tenant in [unheld, stripped] {
        let image = reaches(&tenant.objects("approvedimages"), "os", "Ready", "PlatformRequired").await?;
        ensure!(!pcr(&image, 4).is_empty(), "{image}");
    }
    reaches(&undeployed.objects("trustees"), "main", "Deployed", "RolledOut").await.map(drop)
}

pub async fn a_refused_write_is_not_repeated_at_every_event(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    let controller = fixture.launch().default_value("checkInterval").start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    webhook.enforce(|resource, _| {
        if resource == "attestationkeys" { Decision::Strip("/metadata/finalizers") } else { Decision::Allow }
    });
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    says(&fixture.keys, "node", "Ready", "an admission webhook").await?;
    reaches(&fixture.trustees, "main", "Ready", "FinalizerRefused").await?;
    ensure!(fixture.verifier.list("trusted_aks").await?.is_empty(), "a key is trusted without its finalizer");

    for number in 0..12 {
        let pass = controller.counts("handover_reconciles_total", &[("controller", "trustee")], 1);
        let change = json!({"metadata": {"labels": {"change": number.to_string()}}});
        tokio::try_join!(pass, fixture.trustees.patch("main", &change))?;
    }
    let patches = env.requests()?.iter().filter(|it| it.verb == "patch" && it.resource == "attestationkeys").count();
    ensure!(patches <= 5, "the finalizer was asked for {patches} times");
    Ok(())
}

pub async fn what_cannot_be_listed_is_unknown_and_the_rest_goes_on(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let add_key = async |name: &str| {
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": attestation_key()?.0}))).await?;
        ready(&fixture.keys, name).await
    };
    let unlist = async |plural: &str| {
        let has = |rule: &Value| {
            rule["apiGroups"][0] == "attestation.handover.dev"
                && rule["resources"].as_array().is_some_and(|all| all.contains(&json!(plural)))
        };
        withhold(env, env.namespace(), has, &["get", "watch", "patch"]).await
    };
    let is_unknown = async |objects, name, words: &str| {
        let found = says(objects, name, "Ready", words).await?;
        ensure!(condition(&found, "Ready")["status"] == "Unknown", "{found}");
        anyhow::Ok(())
    };
    let gauge = async |name: &str, labels: &[(&str, &str)], expected: Option<f64>| {
        until(name, async || {
            let found = controller.metric(&format!("handover_pcr_store_{name}"), labels).await?;
            ensure!(found == expected, "it is {found:?}");
            Ok(())
        })
        .await
    };
    fixture.publish("old", 1, 1).await?;
    add_key("first").await?;

    env.say("The keys cannot be listed. Images come and go, and a Trustee that restarts empty gets its keys back.");
    unlist("attestationkeys").await?;
    is_unknown(&fixture.trustees, "main", "AttestationKeys cannot be listed").await?;
    gauge("trustee_ready", &[], Some(0.0)).await?;
    gauge("objects", &[("kind", "AttestationKey"), ("state", "unknown")], Some(1.0)).await?;
    gauge("objects", &[("kind", "AttestationKey"), ("state", "ready")], None).await?;
    fixture.publish("new", 1, 2).await?;
    remove(&fixture.images, "old").await?;
    fixture.verifier.restart().await?;
    fixture.published("trusted_aks", 1).await?;
    fixture.published("tpm_pcr4", 1).await?;

    env.say("The images cannot be listed, also after a restart. Keys come and go, and no image does.");
    unlist("approvedimages").await?;
    is_unknown(&fixture.trustees, "main", "ApprovedImages cannot be listed").await?;
    controller.restart(env).await?;
    fixture.images.delete("new").await?;
    add_key("second").await?;
    remove(&fixture.keys, "first").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await?.len() == 1 && fixture.images.find("new").await?.is_some());

    env.say("The Trustees cannot be listed, which is not the same as there being none.");
    unlist("trustees").await?;
    is_unknown(&fixture.keys, "second", "Trustees cannot be listed").await?;
    is_unknown(&fixture.trustees, "main", "Trustees cannot be listed").await?;
    ensure!(condition(&fixture.trustees.get("main").await?, "Enforcing")["status"] == "Unknown");
    says(&fixture.images, "new", "Ready", "cannot be listed").await?;

    unlist("nothing").await?;
    gone(&fixture.images, "new").await?;
    ready(&fixture.trustees, "main").await?;

    env.say("The keys can be listed and not watched.");
    withhold(env, env.namespace(), |rule| rule["resources"] == json!(["attestationkeys"]), &["list", "patch"]).await?;
    controller.restart(env).await?;
    is_unknown(&fixture.trustees, "main", "a watch is down").await
}

pub async fn a_wrong_login_is_tried_once_across_images_and_restarts(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (registry, host) = (&fixture.registry, fixture.registry.address.to_string());
    let (reference, names) = (fixture.push(1, 1).await?, ["a", "b", "c", "d", "e", "f"]);
    let log_in = async |password: &str| {
        env.register_secret(password);
        let config = json!({"auths": {&host: {"username": "robot", "password": password}}});
        fixture.put_secret("pull", ".dockerconfigjson", &config.to_string()).await
    };
    let controller = fixture.launch().start().await?;
    let spec = json!({"image": reference, "imagePullSecrets": [{"name": "pull"}]});
    let all_reach = async |reason| {
        futures::future::try_join_all(names.map(|name| reaches(&fixture.images, name, "Committed", reason))).await
    };
    let has_been_tried = async |times: usize| {
        until("the try", async || (registry.rejected_logins() >= times).then_some(()).context("not yet")).await?;
        controller.counts("handover_pcr_store_predictions_total", &[], 6).await?;
        all_reach("LoginRejected").await?;
        ensure!(registry.rejected_logins() == times, "it was tried {} times", registry.rejected_logins());
        Ok(())
    };
    registry.require_login("robot", "correct horse", &format!("http://{host}"));
    log_in("wrong battery").await?;
    for name in names {
        fixture.images.create(&object("ApprovedImage", name, spec.clone())).await?;
    }
    has_been_tried(1).await?;
    controller.restart(env).await?;
    has_been_tried(1).await?;

    env.say("Any change to the Secret buys one more try.");
    env.objects("v1/secrets").patch("pull", &json!({"metadata": {"annotations": {"try": "again"}}})).await?;
    has_been_tried(2).await?;

    env.say("The password is mended. A registry that is busy, or whose token service is down, rejects no login.");
    registry.inject(Some(Fault::RateLimit));
    log_in("correct horse").await?;
    controller.restart(env).await?;
    ensure!(message(&reaches(&fixture.images, "a", "Committed", "RateLimited").await?, "Committed").contains("429"));
    registry.inject(Some(Fault::TokenOutage));
    says(&fixture.images, "a", "Committed", "the token service of").await?;
    registry.inject(None);
    ensure!(all_reach("ImageCommitted").await?.iter().all(|image| image["status"]["rejectedLogins"].is_null()));
    Ok(())
}

pub async fn a_leader_that_wakes_without_its_lease_writes_nothing_to_trustee(env: &TestEnv) -> Result<()> {
    const LEASE: Duration = Duration::from_secs(24);
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    let launch = fixture.launch().value("leaderElection", json!({"enabled": true}));
    let controller = launch.env("HANDOVER_LEASE_DURATION", format!("{}s", LEASE.as_secs())).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    fixture.publish("os", 1, 1).await?;
    ready(&fixture.trustees, "main").await?;
    some_checks_pass(&controller).await?;

    env.say("It freezes for its whole term, and Trustee restarts empty meanwhile.");
    controller.process().signal(Signal::STOP)?;
    let frozen = Instant::now();
    fixture.verifier.restart().await?;
    // So it lives on for a while after it wakes, as it waits for an answer about the Lease.
    webhook.enforce(|resource, _| if resource == "leases" { Decision::Delay } else { Decision::Allow });
    until("its term to end", async || (frozen.elapsed() > LEASE * 2 / 3).then_some(()).context("it lasts")).await?;
    controller.process().signal(Signal::CONT)?;
    controller.process().ended().await?;
    ensure!(fixture.verifier.storage.value(RECORD)?.is_none(), "it wrote to Trustee");
    ensure!(!controller.process().log().contains("TrusteeUnreachable"), "it blamed Trustee");

    webhook.enforce(|_, _| Decision::Allow);
    controller.crash(env)?;
    fixture.published("tpm_pcr4", 1).await.map(drop)
}

pub async fn a_managed_trustee_that_cannot_be_read_is_unknown(env: &TestEnv) -> Result<()> {
    let (fixture, _) = managed::start(env, json!({})).await?;
    ready(&fixture.trustees, "main").await?;
    withhold(env, env.namespace(), |rule| rule["resources"] == json!(["deployments"]), &["list", "watch"]).await?;
    let trustee = reaches(&fixture.trustees, "main", "Deployed", "ReadFailed").await?;
    ensure!(["Deployed", "Ready"].iter().all(|type_| condition(&trustee, type_)["status"] == "Unknown"), "{trustee}");
    fixture.publish("os", 1, 1).await?;
    withhold(env, env.namespace(), |_| false, &[]).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn a_renamed_image_keeps_its_values_until_its_successor_has_them(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let old = fixture.publish("old", 1, 1).await?;
    fixture.registry.inject(Some(Fault::Outage));
    fixture.approve("new", old["spec"]["image"].as_str().unwrap_or_default()).await?;
    says(&fixture.images, "new", "Committed", "503").await?;
    some_checks_pass(&controller).await?;
    fixture.images.delete("old").await?;
    ensure!(message(&reaches(&fixture.images, "old", "Ready", "AwaitingSuccessor").await?, "Ready").contains("new"));
    if !env.has_faults() {
        controller.restart(env).await?;
    }
    some_checks_pass(&controller).await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&old, 4)]);
    fixture.registry.inject(None);
    gone(&fixture.images, "old").await?;
    ready(&fixture.images, "new").await.map(drop)
}
