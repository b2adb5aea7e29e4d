//! A clock that is five minutes behind the apiserver's, or ahead of it.

use anyhow::{Result, ensure};
use handover_lab::{
    Scenario, TestEnv, output, programs, scenarios,
    workspace::{self, Profile},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, NAME, Pair, next_second, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        a_removed_root_rolls_once_with_a_clock_that_is_behind,
        a_removed_root_rolls_once_with_a_clock_that_is_ahead,
        a_restored_secret_that_is_dated_tomorrow_rolls_today,
        a_date_out_of_range_stops_no_watch,
    ]
}

async fn a_removed_root_rolls_once_with_a_clock_that_is_behind(env: &TestEnv) -> Result<()> {
    remove_roots(env, -300).await
}

async fn a_removed_root_rolls_once_with_a_clock_that_is_ahead(env: &TestEnv) -> Result<()> {
    remove_roots(env, 300).await
}

async fn a_restored_secret_that_is_dated_tomorrow_rolls_today(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    controller.process().terminate().await?;
    fixture.renew("web").await?;
    let tomorrow = second_of(Timestamp::now() + SignedDuration::from_hours(24));
    fixture.secrets().misdate("web", &tomorrow.to_string()).await?;
    controller.restart(env).await?;
    fixture.completes_roll("web", 1).await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 2).await
}

async fn a_date_out_of_range_stops_no_watch(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    fixture.secrets().date_out_of_range("web").await?;
    env.objects("apps/v1/deployments").date_out_of_range("web").await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    controller.restart(env).await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 2).await
}

/// A removal leaves no date in the Secret, so the controller has to date it.
async fn remove_roots(env: &TestEnv, offset: i64) -> Result<()> {
    let fixture = Fixture::on(env);
    let root = || Ok::<_, anyhow::Error>(String::from_utf8(Pair::new()?.certificate)?);
    let roots = json!({"a.crt": root()?, "b.crt": root()?, "c.crt": root()?});
    fixture.secrets().create(&json!({"metadata": {"name": "roots"}, "stringData": roots})).await?;
    next_second().await?;
    let controller = fixture.open(fixture.launch().wrong_clock(offset), [App::new("web", "roots")]).await?;
    let remove = async |key: &str| {
        fixture.give_cause("roots");
        fixture.secrets().patch("roots", &json!({"data": {key: null}})).await
    };
    remove("a.crt").await?;
    fixture.completes_roll("web", 1).await?;

    env.say("The next is removed while the controller is down, and `status` has the same wrong clock.");
    controller.process().terminate().await?;
    remove("b.crt").await?;
    ensure!(command(env, offset, &["status"]).await?["reason"] == "NotRecorded");
    controller.restart(env).await?;
    fixture.completes_roll("web", 2).await?;
    ensure!(command(env, offset, &["status"]).await?["state"] == "current");

    env.say("A certificate that is valid by the apiserver's clock alone is good.");
    let now = Timestamp::now();
    fixture
        .write("brief", &Pair::valid(now - SignedDuration::from_mins(1), now + SignedDuration::from_mins(4))?)
        .await?;
    ensure!(command(env, offset, &["check", "brief"]).await?["verdict"] == "good");
    Ok(())
}

/// The first row of a command's output.
async fn command(env: &TestEnv, offset: i64, args: &[&str]) -> Result<Value> {
    let mut command = env.cluster().command(workspace::binary(NAME, Profile::Debug).await?, env.namespace())?;
    command.args(args).arg("--output=json").envs(programs::wrong_clock(offset).await?);
    Ok(serde_json::from_str::<Value>(&output(command, "").await?)?[0].take())
}
