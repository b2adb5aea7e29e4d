//! pcr-store's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Controller, Launch, TestEnv, churn::Churn};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, attestation_key, object, ready, remove},
    rule::rule,
};

const APPROVED: u32 = 3;

/// In each round an image with a new kernel and a key are approved, and the oldest of each are withdrawn.
pub struct Upgrades {
    fixture: Fixture,
    controller: Controller,
}

impl Upgrades {
    async fn approve(&self, number: u32) -> Result<()> {
        let (fixture, name) = (&self.fixture, format!("os-{number}"));
        fixture.keys.create(&object("AttestationKey", &name, json!({"publicKey": attestation_key()?.0}))).await?;
        fixture.publish(&name, 1, number).await?;
        ready(&fixture.keys, &name).await.map(drop)
    }
}

impl Churn for Upgrades {
    const NAME: &'static str = "pcr-store";
    const INTERVAL: Duration = Duration::from_secs(6);

    async fn start(env: &TestEnv, configure: impl Fn(Launch) -> Launch) -> Result<Self> {
        let fixture = Fixture::new(env, Kind::Memory).await?;
        let controller = configure(fixture.launch().default_value("checkInterval")).start().await?;
        fixture.connect(json!({"takeOver": true})).await?;
        let upgrades = Self { fixture, controller };
        for number in 1..=APPROVED {
            upgrades.approve(number).await?;
        }
        Ok(upgrades)
    }

    async fn round(&mut self, number: u32) -> Result<()> {
        self.approve(number + APPROVED).await?;
        let (fixture, oldest) = (&self.fixture, format!("os-{number}"));
        remove(&fixture.images, &oldest).await?;
        remove(&fixture.keys, &oldest).await?;
        for list in ["tpm_pcr4", "trusted_aks"] {
            fixture.published(list, APPROVED as usize).await?;
        }
        rule(&fixture.env).await
    }

    async fn outside_writes(&self) -> Result<Value> {
        Ok(self.controller.metric("handover_pcr_store_trustee_writes_total", &[]).await?.into())
    }
}
