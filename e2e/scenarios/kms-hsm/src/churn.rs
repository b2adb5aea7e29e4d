//! kms-hsm's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Cluster, Launch, TestEnv, churn::Churn, workspace::Profile};

use crate::{
    fixture::Fixture,
    handover::{Handover, nothing_is_lost},
    traffic,
    vault::TestVault,
};

/// The encrypted cluster that it needs.
pub async fn cluster() -> Result<Cluster> {
    Fixture::encrypted(TestVault::double("prod.vault.azure.net").await?, 1, Profile::Debug).await
}

/// In each round the key is rotated, and every Secret is read back.
///
/// The last round sets `keysCheckedAt`, so the soak's rest must end within the 5 minutes after which that is renewed.
pub struct Rotations(Handover, TestEnv);

impl Churn for Rotations {
    const NAME: &'static str = "kms-hsm";
    const INTERVAL: Duration = Duration::from_secs(30);

    async fn start(env: &TestEnv, adjust: impl Fn(Launch) -> Launch) -> Result<Self> {
        traffic::seed(env, 0..30).await?;
        let handover = Handover::install_as(env, &["secrets"], adjust).await?;
        handover.resources.create(&handover.manifest().await?).await?;
        handover.verified(&handover.fixture.first_key).await?;
        Ok(Self(handover, env.clone()))
    }

    async fn round(&mut self, _: u32) -> Result<()> {
        let Self(handover, env) = self;
        let key = handover.fixture.vault.new_version().await?;
        handover.want(&key).await?;
        handover.verified(&key).await?;
        traffic::verify(env).await?;
        nothing_is_lost(env).await
    }

    async fn other_processes(env: &TestEnv) -> Result<Vec<(String, u32, String)>> {
        let plugin = Fixture::of(env)?.nodes[0].plugin()?;
        Ok(vec![("plugin".to_owned(), plugin.process.pid(), plugin.metrics().await?)])
    }
}
