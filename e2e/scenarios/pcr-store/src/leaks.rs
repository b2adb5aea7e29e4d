//! The lab's search for secrets, tried on a secret that is sure to leak.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, until};
use serde_json::json;

use crate::fixture::{Fixture, object, reaches, remove};

/// It is also the name of a platform, which pcr-store has every right to print.
const PASSWORD: &str = "a-password-that-is-also-a-name";

pub async fn a_leak_is_found_after_its_object_and_its_process_are_gone(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "platformRefs": [{"name": PASSWORD}]});
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    reaches(&fixture.images, "os", "Ready", "PlatformNotFound").await?;
    until("the Event", async || env.events("os", "PlatformNotFound").await?.pop().context("none")).await?;
    remove(&fixture.images, "os").await?;
    controller.restart(env).await?;
    env.check_invariants().await?;

    fixture.put_secret("login", "password", PASSWORD).await?;
    let found = until("the leak", async || env.check_invariants().await.err().context("nothing is found")).await?;
    ensure!(found.to_string().contains("there is a secret"), "{found}");
    let published = env.published().await?;
    let quote = format!("there is no BootPlatform {PASSWORD}");
    for form in [format!(r#""message":"{quote}"#), format!(r#""note":"{quote}"#)] {
        ensure!(published[0].1.contains(&form), "{form} is not searched");
    }
    ensure!(published[1].1.contains(&quote), "the killed process's log is not searched");
    ensure!(published[2].1.contains("handover_pcr_store_"), "the metrics are not searched");
    // Forgets the secret, so that the run's own inspection passes.
    env.tear_down();
    Ok(())
}
