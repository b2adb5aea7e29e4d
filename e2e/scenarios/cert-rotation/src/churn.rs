//! cert-rotation's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Launch, Stage, churn::Churn};
use serde_json::json;

use crate::scene::{App, NAME, Pair, Scene, rule};

const STANDING: [&str; 3] = ["first", "second", "third"];

/// In each round one certificate is spoilt and renewed, one workload comes, and one goes.
pub struct Renewals(Scene);

fn passing(round: u32) -> String {
    format!("passing-{round}")
}

impl Churn for Renewals {
    const NAME: &'static str = NAME;
    const PACE: Duration = Duration::from_secs(5);

    async fn start(stage: &Stage, dress: impl Fn(Launch) -> Launch) -> Result<Self> {
        let (scene, first) = (Scene::on(stage), passing(0));
        let app = |name| App::new(name, name).spec("revisionHistoryLimit", json!(1));
        scene.open(dress(scene.launch()), STANDING.into_iter().chain([first.as_str()]).map(app)).await?;
        Ok(Self(scene))
    }

    async fn round(&mut self, number: u32) -> Result<()> {
        let (scene, name) = (&self.0, STANDING[number as usize % STANDING.len()]);
        let rolls = scene.rolls(name).await?;
        scene.spoil(name, &Pair::mismatched()?).await?;
        scene.state(name, "Rejected").await?;
        scene.renew(name).await?;
        scene.lands(name, rolls + 1).await?;

        let (old, new) = (passing(number - 1), passing(number));
        scene.renew(&new).await?;
        scene.deploy([App::new(&new, &new)]).await?;
        scene.state(&new, "current").await?;
        scene.stage.objects("apps/v1/deployments").delete(&old).await?;
        scene.secrets().delete(&old).await?;
        rule(&scene.stage).await
    }
}
