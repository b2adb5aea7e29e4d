//! pcr-store's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Controller, Launch, Stage, churn::Churn};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    rule::rule,
    world::{World, attestation_key, object, ready, remove},
};

const STANDING: u32 = 3;

/// In each round an image with a new kernel and a key are approved, and the oldest of each are withdrawn.
pub struct Upgrades {
    world: World,
    controller: Controller,
}

impl Upgrades {
    async fn approve(&self, number: u32) -> Result<()> {
        let (world, name) = (&self.world, format!("os-{number}"));
        world.keys.create(&object("AttestationKey", &name, json!({"publicKey": attestation_key()?.0}))).await?;
        world.publish(&name, 1, number).await?;
        ready(&world.keys, &name).await.map(drop)
    }
}

impl Churn for Upgrades {
    const NAME: &'static str = "pcr-store";
    const PACE: Duration = Duration::from_secs(6);

    async fn start(stage: &Stage, dress: impl Fn(Launch) -> Launch) -> Result<Self> {
        let world = World::new(stage, Kind::Memory).await?;
        let controller = dress(world.launch().default_value("checkInterval")).start().await?;
        world.connect(json!({"takeOver": true})).await?;
        let upgrades = Self { world, controller };
        for number in 1..=STANDING {
            upgrades.approve(number).await?;
        }
        Ok(upgrades)
    }

    async fn round(&mut self, number: u32) -> Result<()> {
        self.approve(number + STANDING).await?;
        let (world, oldest) = (&self.world, format!("os-{number}"));
        remove(&world.images, &oldest).await?;
        remove(&world.keys, &oldest).await?;
        for list in ["tpm_pcr4", "trusted_aks"] {
            world.published(list, STANDING as usize).await?;
        }
        rule(&world.stage).await
    }

    async fn outside_writes(&self) -> Result<Value> {
        Ok(self.controller.metric("handover_pcr_store_trustee_writes_total", &[]).await?.into())
    }
}
