//! cert-rotation's act of the demo, which is a scenario like the others.

use anyhow::Result;
use handover_lab::{Scenario, TestEnv};
use serde_json::json;

use crate::fixture::{App, Fixture, NAME, Pair, in_days, rule, server};

/// What the act is about.
pub const TITLE: &str = "cert-rotation: a renewal rolls the workload, and a broken certificate does not";

/// The act.
pub fn act() -> Scenario {
    Scenario::new("a_renewal_rolls_and_a_broken_certificate_is_refused", script, rule)
}

async fn script(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    server::run_in_pods(env);
    fixture.write("web-tls", &Pair::until(in_days(10))?).await?;
    fixture.deploy([App::new("web", "web-tls").spec("replicas", json!(3)).with("tls-port", "8443")]).await?;
    env.say(
        "The Deployment web has 3 pods. Each read the Secret web-tls at its start; the certificate has 10 days left.",
    );

    env.controller(NAME).start().await?;
    fixture.state("web", "Served").await?;
    fixture.has_rolled("web", 0).await?;
    env.say("cert-rotation starts, with only its chart's rights. It follows web-tls and restarts nothing.");

    env.say("The certificate is renewed.");
    let renewed = fixture.renew("web-tls").await?;
    env.say(format!("  Event CertRotated: {}", fixture.event("web", "CertRotated", &renewed.hash()[..8]).await?));
    fixture.completes_roll("web", 1).await?;
    env.say(format!("  Event PodsCurrent: {}", fixture.event("web", "PodsCurrent", "Served").await?));

    env.say("Someone stores a certificate with the wrong key.");
    fixture.write_unusable("web-tls", &Pair::mismatched()?).await?;
    fixture.state("web", "Rejected").await?;
    env.say(format!("  Event CertRejected: {}", fixture.event("web", "CertRejected", "KeyMismatch").await?));
    fixture.has_rolled("web", 1).await?;
    env.say("  The pods stay on the certificate that works.");

    env.say("The Secret is repaired with a new certificate and key.");
    fixture.write("web-tls", &Pair::until(in_days(180))?).await?;
    fixture.completes_roll("web", 2).await?;
    fixture.status("web", "Served").await?;
    env.say("  web rolls once more, and `cert-rotation status` shows that every pod has the new certificate:");
    env.cli(NAME, &["status"], "").await?.lines().for_each(|line| env.say(format!("  {line}")));

    let namespace = env.namespace();
    env.suggest(format!("{NAME} status --namespace {namespace}"));
    env.suggest(format!("{NAME} check web-tls --namespace {namespace}"));
    env.suggest(format!("kubectl events --namespace {namespace} --for deployment/web"));
    env.suggest(format!("curl -s {}/metrics | grep cert_rotation", fixture.controller()?.admin_url()));
    Ok(())
}
