//! The addresses that tenants name. Every server here is the scenario's own, on loopback.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::{Result, ensure};
use axum::{
    Router,
    extract::Request,
    http::{StatusCode, Uri, header},
    response::{IntoResponse, Redirect},
};
use clap::{Args, Command, FromArgMatches};
use handover_lab::{TestEnv, http_stub};
use handover_runtime::{egress::Egress, lock};
use pcr_store::trustee::client::{Endpoint, Kbs};
use serde_json::json;
use trustee_double::Kind;

use crate::{
    fixture::{
        Fixture, attestation_key, condition, gone, message, object, pcr, reaches, ready, says, some_checks_pass,
    },
    front::relay,
    managed::{FIRST, NAME, run_pods},
    tenants::{Tenant, namespaces},
};

pub async fn an_address_that_is_not_listed_is_never_called_and_withdraws_nothing(env: &TestEnv) -> Result<()> {
    const PRIVATE: &str = "what only the stranger's own users may read";
    env.register_secret(PRIVATE);
    let (fixture, calls) = (Fixture::new(env, Kind::Memory).await?, Arc::new(AtomicUsize::new(0)));
    let counter = calls.clone();
    let answer = async move || {
        counter.fetch_add(1, Ordering::SeqCst);
        let body = json!({"type": "about:blank", "detail": PRIVATE, "errors": [{"message": PRIVATE}]});
        (StatusCode::IM_A_TEAPOT, body.to_string())
    };
    let (stranger, _stranger) = http_stub::serve(|_| Router::new().fallback(answer)).await?;
    let send_on = async move |uri: Uri| {
        if uri.path().contains("/redirected/") || uri.path().starts_with("/kbs/") {
            return Redirect::temporary(&format!("http://{stranger}{uri}")).into_response();
        }
        let challenge = format!("Bearer realm=\"http://{stranger}/token\"");
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response()
    };
    let (detour, _detour) = http_stub::serve(|_| Router::new().fallback(send_on)).await?;
    let (registry, verifier) = (fixture.registry.address, fixture.verifier.address);
    let mut tenants = Vec::new();
    for name in ["external", "managed", "redirected"] {
        tenants.push(Tenant::new(env, name).await?);
    }
    let launch = (fixture.launch().value("namespaces", json!(namespaces(env, &tenants))))
        .value("trusteeImage", json!(FIRST))
        .value("insecureRegistries", json!([registry, detour, stranger]));
    let controller = launch.clone().value("allowedHosts", json!([registry, detour, verifier])).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let image = fixture.publish("os", 1, 1).await?;
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&fixture.keys, "node").await?;

    env.say("The image moves to a registry that is not listed, or whose redirect or token service is not.");
    let digest = image["spec"]["image"].as_str().and_then(|it| it.split('@').nth(1)).unwrap_or_default();
    for (name, host) in [("direct", stranger), ("redirected", detour), ("token", detour)] {
        fixture.approve(name, &format!("{host}/{name}@{digest}")).await?;
        let refused = reaches(&fixture.images, name, "Committed", "AddressRefused").await?;
        ensure!(message(&refused, "Committed").contains(&format!("{stranger} is not among")), "{refused}");
    }
    fixture.images.delete("os").await?;
    reaches(&fixture.images, "os", "Ready", "AwaitingSuccessor").await?;

    env.say("Trustees name it too, or one that redirects to it.");
    tenants[0].connect(&fixture, &format!("http://{stranger}")).await?;
    let managed = json!({"managed": {"url": format!("http://{stranger}"), "plainHttp": true}});
    tenants[1].objects("trustees").create(&object("Trustee", "main", managed)).await?;
    tenants[2].connect(&fixture, &format!("http://{detour}")).await?;
    for tenant in &tenants[..2] {
        reaches(&tenant.objects("trustees"), "main", "Enforcing", "AddressRefused").await?;
    }
    says(&tenants[2].objects("trustees"), "main", "Ready", "307").await?;

    env.say("The Trustee that serves leaves the list. Nothing leaves it, and a deletion waits.");
    controller.process().kill();
    let controller = launch.clone().value("allowedHosts", json!([registry, detour])).start().await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "AddressRefused").await?;
    ensure!(condition(&trustee, "Enforcing")["status"] == "Unknown", "{trustee}");
    fixture.keys.delete("node").await?;
    says(&fixture.keys, "node", "Ready", "the deletion waits").await?;
    some_checks_pass(&controller).await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&image, 4)] && fixture.images.find("os").await?.is_some());
    ensure!(calls.load(Ordering::SeqCst) == 0, "the stranger was called");

    env.say("Without a list it is called, and only the code of its answer is repeated.");
    controller.process().kill();
    launch.start().await?;
    gone(&fixture.keys, "node").await?;
    for name in ["direct", "redirected"] {
        says(&fixture.images, name, "Committed", "answered 418").await?;
    }
    says(&fixture.images, "token", "Committed", "is denied").await?;
    says(&tenants[0].objects("trustees"), "main", "Ready", "answered 418").await.map(drop)
}

/// The lab routes no cluster IP, so the Service's name is reached through a proxy.
pub async fn a_managed_trustees_address_needs_no_listing_until_it_is_redirected(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    run_pods(&fixture);
    let verifier = fixture.verifier.address;
    let pass_on = async move |request: Request| relay(verifier, request).await;
    let (proxy, _proxy) = http_stub::serve(|_| Router::new().fallback(pass_on)).await?;
    let launch =
        fixture.launch().value("trusteeImage", json!(FIRST)).value("allowedHosts", json!(["registry.example"]));
    launch.value("proxy", json!({"http": format!("http://{proxy}"), "noProxy": "127.0.0.0/8"})).start().await?;
    fixture.trustees.create(&object("Trustee", "main", json!({"managed": {"plainHttp": true}}))).await?;
    ready(&fixture.trustees, "main").await?;

    env.say("An editor of the namespace makes the Service's name stand for another host.");
    let services = env.objects("v1/services");
    services.patch(NAME, &json!({"spec": {"type": "ExternalName", "externalName": "localhost"}})).await?;
    let refused = reaches(&fixture.trustees, "main", "Ready", "AddressRefused").await?;
    ensure!(message(&refused, "Ready").contains("no cluster IP"), "{refused}");
    services.delete(NAME).await?;
    ready(&fixture.trustees, "main").await?;

    env.say("Without a proxy, such a change cannot move a call even before it is noticed: no name is looked up.");
    let flags = Egress::augment_args(Command::new("run")).try_get_matches_from(["run", "--allowed-hosts=other"])?;
    let endpoint = Endpoint {
        url: format!("http://localhost:{}", verifier.port()),
        exempt_address: Some(verifier.ip()),
        admin_key: lock(&fixture.verifier.admin).private.clone().into_bytes(),
        ca: None,
        issuer: None,
        audience: None,
    };
    let egress = Egress::from_arg_matches(&flags)?;
    let answer = async { Kbs::new(endpoint, &egress)?.takes_token().await }.await;
    ensure!(answer == Ok(true), "{answer:?}");
    Ok(())
}
