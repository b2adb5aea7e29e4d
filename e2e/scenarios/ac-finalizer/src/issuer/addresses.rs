//! Which Keystones the issuer may call. Every address here is a server of the scenario's own, on loopback.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios};
use serde_json::json;

use crate::{
    cloud::{Cloud, LOGIN, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions},
    gateway::Gateway,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        a_keystone_that_is_not_listed_gets_no_call_also_for_an_older_credential,
        a_keystone_that_is_no_longer_listed_is_forgotten_when_its_credentials_expire,
    ]
}

async fn a_keystone_that_is_not_listed_gets_no_call_also_for_an_older_credential(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let cloud = Cloud::new(&fixture).await?;
    let gateway = Gateway::start(cloud.address).await?;
    let launch = fixture.launch().value("issuer", json!({"enabled": true}));
    let allowing = |hosts: &[_]| launch.clone().value("allowedHosts", hosts.iter().map(ToString::to_string).collect());
    cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", gateway.address))})).await?;
    let strict = allowing(&[cloud.address]).start().await?;
    cloud.create(json!({})).await?;
    ensure_mentions(&cloud.condition("Ready", "AddressRefused").await?, "allowedHosts")?;
    ensure!(gateway.calls().is_empty(), "it was called");

    strict.process().kill();
    let lenient = allowing(&[cloud.address, gateway.address]).start().await?;
    let old = cloud.after("").await?;
    lenient.process().kill();

    env.say("The resource moves to the listed address. Only the other login can revoke its old credential.");
    let keys = json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", cloud.address))});
    fixture.secrets().create(&json!({"metadata": {"name": "listed"}, "stringData": keys})).await?;
    cloud.change(json!({"authSecretRef": {"name": "listed"}})).await?;
    let calls = gateway.calls().len();
    strict.restart(env).await?;
    let new = cloud.after(&old).await?;
    cloud.condition("Ready", "AddressRefused").await?;
    cloud.published(TARGET, &new).await?;
    cloud.status("the old credential", |status| status["previous"][0]["id"] == old).await?;
    ensure!(gateway.calls().len() == calls, "it was called for the old credential");
    strict.process().kill();
    lenient.restart(env).await?;
    cloud.keystone_has(&[&new]).await
}

async fn a_keystone_that_is_no_longer_listed_is_forgotten_when_its_credentials_expire(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (lenient, cloud) = Cloud::start(&fixture).await?;
    let gateway = Gateway::start(cloud.address).await?;
    cloud.issue(json!({"lifetime": "10s", "renewBefore": "1s"})).await?;
    lenient.process().kill();

    let keys = json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", gateway.address))});
    fixture.secrets().create(&json!({"metadata": {"name": "listed"}, "stringData": keys})).await?;
    cloud.change(json!({"authSecretRef": {"name": "listed"}, "lifetime": "1h"})).await?;
    let strict = fixture.launch().value("issuer", json!({"enabled": true}));
    fixture.released_by(&[LOGIN], strict.value("allowedHosts", json!([gateway.address.to_string()])).start()).await?;
    cloud.status("no earlier credential", |status| status["previous"].is_null()).await?;
    cloud.condition("Ready", "Issued").await.map(drop)
}
