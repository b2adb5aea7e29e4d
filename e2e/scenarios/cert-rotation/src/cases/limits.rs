//! Huge input, under a cap on memory.

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{
    Scenario, TestEnv, memory_limit, output, scenarios,
    workspace::{self, Profile},
};

use crate::fixture::{App, Fixture, NAME, Pair, rule};

/// With the rest of a Secret, about all that the apiserver takes.
const LARGE: usize = 1_000_000;

pub fn all() -> Vec<Scenario> {
    scenarios![rule => huge_input_is_refused_by_name_and_stops_nothing]
}

async fn huge_input_is_refused_by_name_and_stops_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let launch = fixture.launch().value("reloader", serde_json::json!({"enabled": true}));
    let controller = fixture.open(launch, [App::new("web", "web")]).await?;
    memory_limit::survives(&controller.process(), async {
        annotations(&fixture).await?;
        material(&fixture).await
    })
    .await?;

    let file = env.write("huge.yaml", "")?;
    fs_err::OpenOptions::new().write(true).open(&file)?.set_len(1 << 30)?;
    let mut check = env.cluster().sandbox.command("prlimit");
    check.arg(format!("--data={}", memory_limit::LIMIT)).arg(workspace::binary(NAME, Profile::Debug).await?);
    check.args(["check", "--filename"]).arg(file);
    let refusal = output(check, "").await.err().context("a file of 1 GiB was checked")?.to_string();
    ensure!(refusal.contains("64 MiB"), "{refusal}");
    Ok(())
}

async fn annotations(fixture: &Fixture) -> Result<()> {
    let many = |form: &str| Vec::from_iter((0..10_000).map(|number| format!("{form}{number}"))).join(",");
    let reload = "secret.reloader.stakater.com/reload";
    let bare = |name| App::bare("Deployment", name).spec("replicas", 0.into());
    let ours = |name| bare(name).with("secrets", "web");
    let cases = [
        (bare("sources").with("secrets", &many("s-")), "TooManySources", "first 100"),
        (ours("exclusions").with("exclude", &many("s-")), "InvalidAnnotation", "over 100"),
        (ours("windows").with("window", &"01:00-02:00 UTC;".repeat(10_000)), "InvalidAnnotation", "1 to 32"),
        (ours("delay").with("delay", &"9".repeat(200_000)), "InvalidAnnotation", "delay"),
        (bare("patterns").annotated(reload, &many("p.*")), "InvalidAnnotation", "over 100"),
        (bare("pattern").annotated(reload, "((a{1000}){1000}){1000}"), "InvalidAnnotation", "size limit"),
        (bare("nesting").annotated(reload, &"(".repeat(200_000)), "InvalidAnnotation", "is not a valid pattern"),
    ];
    fixture.deploy(cases.iter().map(|(app, ..)| app.clone())).await?;
    for (app, reason, words) in &cases {
        fixture.event(app.name(), reason, words).await?;
    }
    fixture.annotate("web", "record", Some(&"[".repeat(200_000))).await
}

async fn material(fixture: &Fixture) -> Result<()> {
    let good = Pair::new()?;
    let block =
        |label: &str, der: &[u8]| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(der));
    let nested = [0x30, 0x80].repeat(LARGE / 3);
    for (pair, words) in [
        (Pair::raw("-----BEGIN CERTIFICATE-----\n".repeat(LARGE / 28), good.key.clone()), "a PEM block is damaged"),
        (Pair::raw(block("CERTIFICATE", &nested), good.key.clone()), "not an X.509 certificate"),
        (Pair::raw(good.certificate.clone(), block("PRIVATE KEY", &nested)), "not PKCS#1"),
    ] {
        fixture.write_unusable("web", &pair).await?;
        fixture.event("web", "CertRejected", words).await?;
    }
    fixture.env.say("A good chain is taken however long it is.");
    let chain = good.certificate.repeat(LARGE / good.certificate.len());
    fixture.write("web", &Pair::raw(chain, good.key)).await?;
    fixture.completes_roll("web", 1).await
}
