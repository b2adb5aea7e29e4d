//! The manual's commands, as they are typed.

use anyhow::{Context, Result, ensure};
use handover_lab::{
    Scenario, TestEnv,
    manual::{ensure_shown, page, steps},
    scenarios, until, workspace,
};
use serde_json::{Value, json};

use crate::{
    demo,
    fixture::{App, Fixture, Pair, in_days, next_second, rule, server},
};

pub fn all() -> Vec<Scenario> {
    let alone = scenarios![rule => the_manual_installs_moves_and_uninstalls_a_release];
    let shared = scenarios![rule =>
        the_manual_leads_from_the_demo_to_a_roll_and_a_rejection,
        the_manual_opts_a_workload_in_and_finds_out_why_it_waits,
    ];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn the_manual_leads_from_the_demo_to_a_roll_and_a_rejection(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let step = |place| anyhow::Ok(steps(env, place)?.with("demo", env.namespace()));
    let renew = async |rolls| {
        fixture.give_cause("web-tls");
        // The key stays in the scenario's own folder, which is removed.
        step("cert-rotation/README.md#try-it/2")?.var("TMPDIR", ".").run().await?;
        fixture.completes_roll("web", rolls).await
    };
    demo::act().run_script(env).await?;
    let readme = page::sections(&fs_err::read_to_string(workspace::root().join("README.md"))?);
    let shown = readme.iter().flat_map(page::Section::scripts).find_map(|block| block.shown.as_deref());
    ensure_shown(shown.context("the top README shows no output of the demo")?, &env.diagnostics())?;

    // Midnight may pass during the renewal.
    let expiry = || in_days(365).strftime("%F").to_string();
    let earliest = expiry();
    renew(3).await?;
    let status = step("cert-rotation/README.md#try-it/3")?.run_until_shown().await?;
    ensure!([earliest, expiry()].iter().any(|day| status.matches(day).count() == 2), "{status}");

    step("cert-rotation/README.md#try-it/4")?.run().await?;
    step("cert-rotation/README.md#try-it/5")?.run_until_shown().await?;
    fixture.has_rolled("web", 3).await?;
    renew(4).await
}

async fn the_manual_opts_a_workload_in_and_finds_out_why_it_waits(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let step = |place, workload| anyhow::Ok(steps(env, place)?.with("WORKLOAD", workload).with("SECRET", "tls"));
    server::run_in_pods(env);
    fixture.renew("tls").await?;
    fixture.deploy(["web", "api"].map(|name| App::bare("Deployment", name).mounting("tls"))).await?;
    next_second().await?;
    let pair = fixture.renew("tls").await?;
    fixture.launch().start().await?;

    env.say("The pods are older than the Secret's last write, so each workload needs a request.");
    for (name, request) in [
        ("web", "cert-rotation/guide.md#request-a-roll"),
        ("api", "cert-rotation/troubleshooting.md#troubleshooting-cert-rotation/2"),
    ] {
        step("cert-rotation/guide.md#roll-a-workload-when-its-certificate-changes", name)?.run().await?;
        fixture.event(name, "PodsUnknown", "StartedBeforeLastWrite").await?;
        let found = step("cert-rotation/troubleshooting.md#troubleshooting-cert-rotation/1", name)?.run().await?;
        ensure!(found.contains("StartedBeforeLastWrite") && found.contains("PodsUnknown"), "{found}");
        step(request, name)?.run().await?;
        fixture.completes_roll(name, 1).await?;
    }
    step("cert-rotation/guide.md#confirm-what-the-pods-serve", "web")?.with("PORT", server::PORT).run().await?;
    fixture.state("web", "Served").await?;

    env.write("tls.crt", &pair.certificate)?;
    env.write("tls.key", &pair.key)?;
    env.write("secret.yaml", pair.secret("tls").to_string())?;
    let checked = steps(env, "cert-rotation/guide.md#check-a-certificate-before-you-apply-it")?.run().await?;
    ensure!(checked.matches(&pair.hash()[..8]).count() == 2, "{checked}");

    env.say("The window's hours are moved to where it is closed, whenever this runs.");
    let hour = |ahead| (in_days(0).to_zoned(jiff::tz::TimeZone::UTC).hour() + ahead) % 24;
    let closed = format!("{:02}:00-{:02}:00", hour(6), hour(7));
    step("cert-rotation/guide.md#choose-when-a-workload-rolls", "web")?.replace("22:00-06:00", closed).run().await?;
    fixture.catch_up().await?;
    fixture.renew("tls").await?;
    fixture.event("web", "RollWaiting", "the window that opens at").await?;
    fixture.completes_roll("api", 2).await?;

    fixture.write_unusable("tls", &Pair::mismatched()?).await?;
    let checked = step("cert-rotation/troubleshooting.md#a-certificate-is-rejected", "web")?.run().await;
    ensure!(checked.is_err_and(|error| format!("{error:#}").contains("does not belong")), "`check` names no fault");
    Ok(())
}

/// The releases' pods are simulated. `releases` has the takeover between real controllers.
async fn the_manual_installs_moves_and_uninstalls_a_release(env: &TestEnv) -> Result<()> {
    let run = async |place| steps(env, place)?.with("REGISTRY", "registry.example.test").run().await;
    let within = |namespace, resource| env.cluster().objects_in(namespace, resource);
    let container = async |namespace| {
        let deployment = within(namespace, "apps/v1/deployments").list().await?.pop().unwrap_or_default();
        anyhow::Ok(deployment["spec"]["template"]["spec"]["containers"][0].clone())
    };
    let has = |container: &Value, argument: &str| container["args"].to_string().contains(argument);
    let is_gone = async || {
        until("the release to go", async || container("handover").await?.is_null().then_some(()).context("it stays"))
            .await
    };
    run("cert-rotation/guide.md#install").await?;
    ensure!(has(&container("handover").await?, "--key-secret=cert-rotation-key"), "the guide names another Secret");
    run("cert-rotation/guide.md#uninstall").await?;
    is_gone().await?;

    run("cert-rotation/migrating.md#replace-reloader-or-wave").await?;
    let secrets = within("handover", "v1/secrets");
    secrets.create(&json!({"metadata": {"name": "cert-rotation-key"}})).await?;
    run("cert-rotation/guide.md#move-or-rename-the-release").await?;
    is_gone().await?;
    let moved = container("security").await?;
    ensure!(has(&moved, "--reloader-annotations"), "the new release lacks the old one's values: {moved}");
    ensure!(secrets.find("cert-rotation-key").await?.is_none(), "the old key stays");
    Ok(())
}
