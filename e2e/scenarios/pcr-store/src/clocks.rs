//! Clocks that are minutes from the apiserver's: pcr-store's own, and Trustee's. And a date that no clock gives.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    response::IntoResponse,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use handover_lab::{TestEnv, http_stub};
use handover_runtime::lock;
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimePrinter};
use pcr_store::api::TRUSTEE_LABEL;
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, object, reaches, ready, remove, says},
    front::relay,
    managed::{FIRST, NAME, run_pods},
};

pub async fn a_clock_that_is_behind_and_then_ahead_changes_nothing(env: &TestEnv) -> Result<()> {
    with_clock_off_by(env, -600).await
}

pub async fn a_clock_that_is_ahead_and_then_behind_changes_nothing(env: &TestEnv) -> Result<()> {
    with_clock_off_by(env, 600).await
}

pub async fn a_date_out_of_range_stops_no_watch(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    fixture.publish("old", 1, 1).await?;
    fixture.trustees.date_out_of_range("main").await?;
    env.objects("v1/secrets").date_out_of_range("trustee-auth").await?;
    fixture.publish("new", 2, 2).await?;
    controller.restart(env).await?;
    remove(&fixture.images, "old").await
}

async fn with_clock_off_by(env: &TestEnv, seconds: i64) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    run_pods(&fixture);
    let launch = fixture.launch().value("trusteeImage", json!(FIRST));
    let controller = launch.clone().wrong_clock(seconds).start().await?;

    env.say("A restore brings a Trustee and its volume. It is new, so it waits for its Secret.");
    let (secrets, metadata) = (env.objects("v1/secrets"), json!({"name": NAME, "labels": {TRUSTEE_LABEL: NAME}}));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    env.objects("v1/persistentvolumeclaims").create(&json!({"metadata": metadata, "spec": claim})).await?;
    let spec = json!({"managed": {"url": format!("https://{}", fixture.verifier.address)}});
    fixture.trustees.create(&object("Trustee", "main", spec)).await?;
    reaches(&fixture.trustees, "main", "Deployed", "Restoring").await?;
    secrets.create(&json!({"metadata": metadata})).await?;

    env.say("Its new certificate and our admin tokens are good, and a rejected login gets the apiserver's time.");
    let reference = fixture.publish("os", 1, 1).await?["spec"]["image"].take();
    let (keys, host) = (secrets.get(NAME).await?["data"].take(), fixture.registry.address.to_string());
    fixture.registry.require_login("robot", "correct horse", &format!("http://{host}"));
    let config = json!({"auths": {&host: {"username": "robot", "password": "wrong battery"}}});
    fixture.put_secret("pull", ".dockerconfigjson", &config.to_string()).await?;
    let (spec, began) = (json!({"image": reference, "imagePullSecrets": [{"name": "pull"}]}), Timestamp::now());
    fixture.images.create(&object("ApprovedImage", "private", spec)).await?;
    let rejected = reaches(&fixture.images, "private", "Committed", "LoginRejected").await?;
    let at: Timestamp = rejected["status"]["rejectedLogins"][0]["at"].as_str().context("no time")?.parse()?;
    let leeway = SignedDuration::from_mins(1);
    ensure!((began - leeway..Timestamp::now() + leeway).contains(&at), "it was rejected at {at}");

    env.say("It moves to a node whose clock is wrong the other way.");
    controller.process().kill();
    let controller = launch.wrong_clock(-seconds).start().await?;
    controller.counts("handover_pcr_store_predictions_total", &[], 2).await?;
    ensure!(fixture.registry.rejected_logins() == 1, "the login was tried again");
    remove(&fixture.images, "private").await?;
    remove(&fixture.images, "os").await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(secrets.get(NAME).await?["data"] == keys, "a key or a certificate was made again");
    Ok(())
}

/// The times between which a request's admin token is good.
fn validity(request: &Request) -> Option<[i64; 2]> {
    let claims = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split('.').nth(1)?;
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    Some([claims["iat"].as_i64()?, claims["exp"].as_i64()?])
}

/// A double before Trustee has the wrong clock. It dates the replies, and judges `iat` and `exp` with no leeway.
pub async fn admin_tokens_follow_a_trustees_clock_by_up_to_fifteen_minutes(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (verifier, minutes) = (fixture.verifier.address, Arc::new(Mutex::new(10)));
    let offset = minutes.clone();
    let judge = async move |request: Request| {
        let now = Timestamp::now() + SignedDuration::from_mins(*lock(&offset));
        let date = [(header::DATE, DateTimePrinter::new().timestamp_to_rfc9110_string(&now).unwrap_or_default())];
        if validity(&request).is_some_and(|[from, to]| !(from..to).contains(&now.as_second())) {
            let problem = json!({"type": "https://trustee.example/kbs/errors/AdminAuthAccess", "detail": "denied"});
            return (StatusCode::UNAUTHORIZED, date, problem.to_string()).into_response();
        }
        (date, relay(verifier, request).await).into_response()
    };
    let (front, _front) = http_stub::serve(|_| Router::new().fallback(judge)).await?;
    let controller = fixture.launch().start().await?;
    fixture.connect(json!({"url": format!("http://{front}"), "takeOver": true})).await?;
    fixture.publish("ahead", 1, 1).await?;
    let reads = fixture.verifier.reads()?;
    controller.restart(env).await?;
    fixture.publish("restarted", 1, 2).await?;
    ensure!(fixture.verifier.reads()? == reads, "the first token after a restart led to reads");
    *lock(&minutes) = -10;
    fixture.publish("behind", 1, 3).await?;

    *lock(&minutes) = 25;
    says(&fixture.trustees, "main", "Ready", "its clock is over 15 minutes ahead").await?;
    *lock(&minutes) = 0;
    ready(&fixture.trustees, "main").await.map(drop)
}
