//! ac-finalizer's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Launch, TestEnv, churn::Churn};
use serde_json::{Value, json};

use crate::{
    NAME,
    cloud::{Cloud, LOGIN, TARGET, nothing_in_use_is_revoked},
    fixture::{API, Fixture, expect_condition, expect_gone, workload},
    service::Heat,
};

/// In each round a guarded Heat moves to a new Secret, a credential is renewed under its consumer, and another
/// `ApplicationCredential` comes and goes.
pub struct Rotations {
    cloud: Cloud,
    heat: Heat,
    secret: String,
    credential: String,
}

impl Churn for Rotations {
    const NAME: &'static str = NAME;
    const INTERVAL: Duration = Duration::from_secs(12);

    async fn start(env: &TestEnv, configure: impl Fn(Launch) -> Launch) -> Result<Self> {
        let fixture = Fixture::of(env);
        configure(fixture.launch().value("issuer", json!({"enabled": true}))).start().await?;
        Heat::install(env).await?;
        let (heat, cloud) = (Heat::guarded(&fixture).await?, Cloud::new(&fixture).await?);
        let credential = cloud.issue(json!({"restartConsumers": true})).await?;
        fixture.deployments().create(&workload("Deployment", "csi", Some(TARGET))).await?;
        fixture.rolled("csi").await?;
        Ok(Self { cloud, heat, secret: "a".to_owned(), credential })
    }

    async fn round(&mut self, number: u32) -> Result<()> {
        let (cloud, fixture, name) = (&self.cloud, &self.cloud.fixture, format!("passing-{number}"));
        let old = std::mem::replace(&mut self.secret, format!("heat-{number}"));
        fixture.issue(&[&self.secret]).await?;
        self.heat.names(self.secret.as_str()).await?;
        fixture.held(&self.secret, &["Heat/heat"]).await?;
        fixture.released_by(&[&old], self.heat.deploy()).await?;
        fixture.secrets().delete(&old).await?;

        self.credential = cloud.renew(&self.credential).await?;
        let spec = json!({"authSecretRef": {"name": LOGIN}, "target": {"name": name}});
        let passing =
            json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": name}, "spec": spec});
        cloud.resources.create(&passing).await?;
        expect_condition(&cloud.resources, &name, "Ready", "Issued").await?;
        nothing_in_use_is_revoked(&fixture.env).await?;
        cloud.resources.delete(&name).await?;
        expect_gone(&cloud.resources, &name).await?;
        cloud.status("the old credential revoked", |status| status["previous"].is_null()).await?;
        cloud.keystone_has(&[&self.credential]).await
    }

    async fn outside_writes(&self) -> Result<Value> {
        Ok(self.cloud.keystone.credentials(&self.cloud.user).await?.into())
    }
}
