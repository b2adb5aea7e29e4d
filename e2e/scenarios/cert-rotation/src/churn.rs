//! cert-rotation's part in the soak.

use std::time::Duration;

use anyhow::Result;
use handover_lab::{Launch, TestEnv, churn::Churn};
use serde_json::json;

use crate::fixture::{App, Fixture, NAME, Pair, rule};

const PERMANENT: [&str; 3] = ["first", "second", "third"];

/// In each round one certificate is broken and renewed, one workload comes, and one goes.
pub struct Renewals(Fixture);

fn passing(round: u32) -> String {
    format!("passing-{round}")
}

impl Churn for Renewals {
    const NAME: &'static str = NAME;
    const INTERVAL: Duration = Duration::from_secs(5);

    async fn start(env: &TestEnv, configure: impl Fn(Launch) -> Launch) -> Result<Self> {
        let (fixture, first) = (Fixture::on(env), passing(0));
        let app = |name| App::new(name, name).spec("revisionHistoryLimit", json!(1));
        fixture.open(configure(fixture.launch()), PERMANENT.into_iter().chain([first.as_str()]).map(app)).await?;
        Ok(Self(fixture))
    }

    async fn round(&mut self, number: u32) -> Result<()> {
        let (fixture, name) = (&self.0, PERMANENT[number as usize % PERMANENT.len()]);
        let rolls = fixture.rolls(name).await?;
        fixture.write_unusable(name, &Pair::mismatched()?).await?;
        fixture.state(name, "Rejected").await?;
        fixture.renew(name).await?;
        fixture.completes_roll(name, rolls + 1).await?;

        let (old, new) = (passing(number - 1), passing(number));
        fixture.renew(&new).await?;
        fixture.deploy([App::new(&new, &new)]).await?;
        fixture.state(&new, "current").await?;
        fixture.env.objects("apps/v1/deployments").delete(&old).await?;
        fixture.secrets().delete(&old).await?;
        rule(&fixture.env).await
    }
}
