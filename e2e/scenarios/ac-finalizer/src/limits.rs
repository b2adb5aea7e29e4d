//! Input beyond a limit: huge, under a cap on memory, or dated out of range.

use anyhow::{Context, Result, ensure};
use axum::Router;
use handover_lab::{Scenario, TestEnv, http_stub, memory_limit, scenarios};
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, LOGIN, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{API, Fixture, GUARD, ensure_mentions, expect, expect_condition},
    service::{Heat, heat_crd, profiles},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        huge_input_is_refused_by_name_and_stops_nothing,
        a_date_out_of_range_stops_no_watch_and_no_revocation,
        a_refusal_that_quotes_the_secret_is_reported_without_it,
    ]
}

async fn a_date_out_of_range_stops_no_watch_and_no_revocation(env: &TestEnv) -> Result<()> {
    let (controller, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let first = cloud.issue(json!({})).await?;
    cloud.fixture.secrets().date_out_of_range(LOGIN).await?;
    cloud.fixture.secrets().date_out_of_range(TARGET).await?;
    cloud.resources.date_out_of_range(RESOURCE).await?;
    let second = cloud.renew(&first).await?;
    controller.restart(env).await?;
    cloud.keystone_has(&[&cloud.renew(&second).await?]).await
}

/// The search for leaks, which ends every scenario, is the check that the Secret's data is nowhere.
async fn a_refusal_that_quotes_the_secret_is_reported_without_it(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_controller, _heat) = Heat::on_a(&fixture).await?;
    let password = "correct horse battery staple";
    env.register_secret(password);
    fixture.secrets().create(&json!({"metadata": {"name": "dated"}, "stringData": {"password": password}})).await?;
    // In UTC that is the year 10000, which the apiserver writes and cannot read.
    fixture.secrets().misdate("dated", "9999-12-31T23:59:59-23:00").await?;
    Heat::create(&fixture, "second", "dated").await?;
    ensure_mentions(&fixture.guard_is("WriteFailed").await?, "cannot decode the patched object: parsing time")?;
    fixture.secrets().patch("dated", &json!({"metadata": {"managedFields": [{}]}})).await?;
    fixture.protected("dated").await.map(drop)
}

async fn huge_input_is_refused_by_name_and_stops_nothing(env: &TestEnv) -> Result<()> {
    let (controller, cloud) = Cloud::start(&Fixture::of(env)).await?;
    memory_limit::survives(&controller.process(), async {
        templates(&cloud).await?;
        logins(&cloud).await?;
        let first = cloud.issue(json!({})).await?;
        renewal_requests(&cloud, first).await?;
        consumers(&cloud.fixture).await
    })
    .await
}

/// Creates a resource that must end with this reason and these words.
async fn refused(cloud: &Cloud, name: &str, login: &str, templates: Value, why: [&str; 2]) -> Result<()> {
    let spec = json!({"authSecretRef": {"name": login}, "target": {"name": name, "templates": templates}});
    let resource =
        json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": name}, "spec": spec});
    cloud.resources.create(&resource).await?;
    ensure_mentions(&expect_condition(&cloud.resources, name, "Ready", why[0]).await?, why[1])
}

async fn templates(cloud: &Cloud) -> Result<()> {
    let one = |text: &str| json!({"a.conf": text});
    let many = |count, text: &str| Value::from_iter((0..count).map(|number| (format!("key-{number}"), text)));
    let wrap = format!("{{% set a = {}a{} %}}", "[".repeat(45), "]".repeat(45));
    for (name, templates, words) in [
        ("repeated", one("{{ 'x' * 99999999 }}"), "fuel"),
        ("doubled", one(&format!("{{% set a = 'x' %}}{}", "{% set a = a ~ a %}".repeat(40))), "fuel"),
        ("recursive", one("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), "line 1"),
        ("nested", one(&format!("{{{{ {} }}}}", "(".repeat(2000))), "line 1"),
        ("wrapped", one(&format!("{{% set a = 1 %}}{}{{{{ a }}}}", wrap.repeat(400))), "line 1"),
        ("summed", one(&format!("{{{{ 1{} }}}}", "+a".repeat(100_000))), "a tag has over 2 KiB"),
        ("longest", one(&format!("{{{{ 1{} }}}}", "+a".repeat(1020))), "line 1"),
        ("branched", one(&format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(20_000))), "over 100 elifs"),
        ("long", one("{{ 'x' * 300000 }}"), "over 256 KiB"),
        ("heavy", many(10, "{{ 'x' * 250000 }}"), "over 1 MiB"),
        ("many", many(3000, "{{ 'x' * 250000 }}"), "over 256 entries"),
    ] {
        refused(cloud, name, LOGIN, templates, ["InvalidSpec", words]).await?;
    }
    cloud.keystone_has(&[]).await
}

async fn logins(cloud: &Cloud) -> Result<()> {
    let (endless, _server) = http_stub::serve(|_| Router::new().fallback(async || http_stub::endless())).await?;
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let laughs = format!("a0: &a0 [x]\n{}", String::from_iter((1..30).map(level)));
    for (name, file, why) in [
        ("laughs", laughs, ["InvalidCloudsYaml", "clouds.yaml"]),
        ("deep", format!("a: {}", "[".repeat(900_000)), ["InvalidCloudsYaml", "clouds.yaml"]),
        ("endless", cloud.clouds_yaml(&format!("http://{endless}")), ["KeystoneError", "over 1 MiB"]),
    ] {
        let login = format!("{name}-login");
        cloud
            .fixture
            .secrets()
            .create(&json!({"metadata": {"name": login}, "stringData": {"clouds.yaml": file}}))
            .await?;
        refused(cloud, name, &login, json!({}), why).await?;
        cloud.resources.delete(name).await?;
    }
    Ok(())
}

/// Each credential in the ledger notes the request that it was made for.
async fn renewal_requests(cloud: &Cloud, first: String) -> Result<()> {
    cloud.request(&"x".repeat(200_000)).await?;
    cloud.after(&first).await?;
    let size = cloud.resources.get(RESOURCE).await?["status"].to_string().len();
    ensure!(size < 10_000, "the status has {size} bytes");
    Ok(())
}

/// Together they name more missing Secrets than a status can list.
async fn consumers(fixture: &Fixture) -> Result<()> {
    let profile = |paths: Vec<&str>| {
        let spec = json!({"group": "heat.openstack.org", "kind": "Heat", "secretPaths": paths});
        json!({"apiVersion": API, "kind": "ConsumerProfile", "metadata": {"name": fixture.namespace}, "spec": spec})
    };
    let refusal = profiles(&fixture.env).create(&profile(vec!["spec.a"; 33])).await.err().context("33 paths passed")?;
    ensure_mentions(&format!("{refusal:#}"), "at most 32")?;

    fixture.env.cluster().install_crd(&heat_crd()).await?;
    profiles(&fixture.env).create(&profile(vec!["spec.names.*"])).await?;
    let names = Vec::from_iter((0..4000).map(|number| format!("{number:0>250}")));
    for name in ["first", "second"] {
        Heat::create(fixture, name, "").await?.patch(&json!({"spec": {"names": names}})).await?;
    }
    fixture.guard(json!({"profiles": [fixture.namespace]})).await?;
    let lists_both = |guard: &Value| guard["status"]["consumers"][1]["unprotected"].is_array();
    expect(&fixture.guards(), GUARD, "a status", lists_both).await?;
    fixture.guard_is("Unprotected").await.map(drop)
}
