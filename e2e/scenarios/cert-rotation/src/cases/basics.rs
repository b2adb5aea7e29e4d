//! No missed roll, and no needless one.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use serde_json::json;

use crate::fixture::{App, Fixture, HASH, NAME, Pair, RECORD, next_second, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        every_kind_rolls_once_however_it_uses_the_secret,
        a_daemonset_that_openshift_stamped_is_taken_over_without_a_roll,
        nothing_restarts_on_install_opt_in_restart_or_opt_out,
        a_change_while_the_controller_is_down_rolls_exactly_the_stale_workloads,
        a_secret_that_is_created_again_rolls_only_if_it_differs,
        an_immutable_secret_that_is_created_again_rolls_with_a_warning,
        pods_that_waited_for_their_secret_are_not_rolled_for_it,
        encodings_keystores_and_labels_roll_nothing,
        named_secrets_and_configmaps_are_followed_whatever_they_hold,
        a_typo_in_an_annotation_does_not_lose_a_roll,
        jobs_and_cronjobs_are_left_alone,
        a_csi_certificate_is_followed_only_through_a_secret,
    ]
}

pub async fn every_kind_rolls_once_however_it_uses_the_secret(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let opted_in = |kind, name| App::bare(kind, name).with("auto", "true");
    let variable = json!([{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "tls", "key": "tls.key"}}}]);
    let init =
        json!([{"name": "init", "image": "app.example.test/init:1", "envFrom": [{"secretRef": {"name": "tls"}}]}]);
    let apps = [
        App::new("volume", "tls").spec("replicas", json!(2)),
        opted_in("StatefulSet", "projected")
            .volume("all", json!({"projected": {"sources": [{"secret": {"name": "tls"}}]}})),
        opted_in("DaemonSet", "variable").container("env", variable),
        opted_in("Deployment", "init").pod("initContainers", init),
    ];
    fixture.renew("tls").await?;
    fixture.deploy(apps.iter().cloned().chain([App::bare("Deployment", "silent").mounting("tls")])).await?;
    fixture.launch().start().await?;
    for app in &apps {
        fixture.state(app.name(), "current").await?;
    }

    let pair = fixture.renew("tls").await?;
    for name in apps.iter().map(App::name) {
        fixture.stamped(name, &pair).await?;
        fixture.completes_roll(name, 1).await?;
        if env.has_faults() {
            continue;
        }
        fixture.event(name, "PodsCurrent", "every pod").await?;
        let wanted = format!("rolling onto secret/tls (valid until {}); hash {}", pair.expires, &pair.hash()[..8]);
        let notes = env.events(name, "CertRotated").await?;
        ensure!(notes == [wanted], "{name} has the Events {notes:?}");
    }
    ensure!(
        env.has_faults() || fixture.controller()?.metric("handover_cert_rotation_rolls_total", &[]).await? == Some(4.0)
    );
    ensure!(fixture.get("silent").await?["metadata"]["generation"] == 1, "a workload that did not opt in was written");
    Ok(())
}

async fn a_daemonset_that_openshift_stamped_is_taken_over_without_a_roll(env: &TestEnv) -> Result<()> {
    const CANARY: &str = "ingress.operator.openshift.io/canary-serving-cert-hash";
    let fixture = Fixture::on(env);
    let pair = fixture.renew("tls").await?;
    fixture.deploy([App::of_kind("DaemonSet", "canary", "tls").template_annotated(CANARY, &pair.hash())]).await?;
    fixture.launch().value("hashAnnotation", json!(CANARY)).start().await?;
    fixture.state("canary", "current").await?;
    fixture.stays_at(&["canary"], 0).await?;

    let pair = fixture.renew("tls").await?;
    fixture.completes_roll("canary", 1).await?;
    ensure!(
        fixture.get("canary").await?["spec"]["template"]["metadata"]["annotations"] == json!({CANARY: pair.hash()})
    );
    fixture.status("canary", "StartedAfterChange").await.map(drop)
}

async fn nothing_restarts_on_install_opt_in_restart_or_opt_out(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    fixture.deploy([App::bare("Deployment", "later").mounting("web")]).await?;
    fixture.annotate("later", "auto", Some("true")).await?;
    fixture.state("later", "current").await?;
    ensure!(controller.process().terminate().await?.success());
    controller.restart(env).await?;
    fixture.stays_at(&["web", "later"], 0).await?;

    env.say("Opting out takes the record away and leaves the stamp, so a change meanwhile is no reason to roll later.");
    let pair = fixture.renew("web").await?;
    fixture.completes_roll("later", 1).await?;
    fixture.annotate("later", "auto", None).await?;
    until("the record to go", async || {
        fixture.get("later").await?["metadata"]["annotations"][RECORD].is_null().then_some(()).context("it is there")
    })
    .await?;
    ensure!(fixture.metric("workload_state", "later", &[]).await?.is_none(), "its series outlive it");
    next_second().await?;
    fixture.renew("web").await?;
    fixture.annotate("later", "auto", Some("true")).await?;
    fixture.state("later", "StartedBeforeLastWrite").await?;
    fixture.stays_at(&["later"], 1).await?;
    fixture.stamped("later", &pair).await
}

async fn a_change_while_the_controller_is_down_rolls_exactly_the_stale_workloads(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let apps = ["changed", "untouched", "restarted"].map(|name| App::new(name, name));
    let controller = fixture.open(fixture.launch(), apps).await?;
    controller.process().kill();
    next_second().await?;
    fixture.renew("restarted").await?;
    fixture.renew("changed").await?;
    let last = fixture.renew("changed").await?;
    next_second().await?;
    env.kubectl(&["rollout", "restart", "deployment/restarted"], "").await?;
    fixture.rolled_out("restarted").await?;
    ensure!(fixture.status("changed", "NotRecorded").await?["oldPods"] == 1, "`status` needs the controller");

    controller.restart(env).await?;
    fixture.stamped("changed", &last).await?;
    fixture.completes_roll("changed", 1).await?;
    fixture.state("restarted", "current").await?;
    fixture.stays_at(&["untouched"], 0).await?;
    fixture.has_rolled("restarted", 1).await
}

async fn a_secret_that_is_created_again_rolls_only_if_it_differs(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let pair = fixture.renew("tls").await?;
    fixture.deploy([App::new("web", "tls")]).await?;
    fixture.launch().start().await?;
    for (again, rolls) in [(pair, 0), (Pair::new()?, 1)] {
        fixture.state("web", "current").await?;
        fixture.secrets().delete("tls").await?;
        fixture.state("web", "SourceMissing").await?;
        fixture.has_rolled("web", 0).await?;
        fixture.write("tls", &again).await?;
        fixture.completes_roll("web", rolls).await?;
    }
    fixture.stays_at(&["web"], 1).await
}

async fn an_immutable_secret_that_is_created_again_rolls_with_a_warning(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    fixture.secrets().patch("web", &json!({"immutable": true})).await?;
    fixture.secrets().delete("web").await?;
    let mut secret = Pair::new()?.secret("web");
    secret["immutable"] = true.into();
    fixture.give_cause("web");
    fixture.secrets().create(&secret).await?;
    fixture.completes_roll("web", 1).await?;
    fixture.event("web", "ImmutableReplaced", "a new name").await.map(drop)
}

async fn pods_that_waited_for_their_secret_are_not_rolled_for_it(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.launch().start().await?;
    crate::fixture::server::run_in_pods(env);
    let app = App::new("web", "tls");
    fixture.expect(&app);
    env.objects(&app.resource()).create(&app.0).await?;
    fixture.state("web", "SourceMissing").await?;
    until("the pod", async || fixture.pods("web").await?.pop().context("none yet")).await?;
    next_second().await?;
    fixture.renew("tls").await?;
    fixture.completes_roll("web", 0).await?;
    fixture.stays_at(&["web"], 0).await
}

async fn encodings_keystores_and_labels_roll_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let pair = fixture.renew("tls").await?;
    fixture
        .deploy([App::new("auto", "tls"), App::bare("Deployment", "named").mounting("tls").with("secrets", "tls")])
        .await?;
    fixture.launch().start().await?;
    fixture.state("auto", "current").await?;
    fixture.state("named", "current").await?;

    let windows = |pem: &[u8]| format!("Bag Attributes\n{}", String::from_utf8_lossy(pem)).replace('\n', "\r\n");
    for patch in [
        json!({"data": Pair::raw(windows(&pair.certificate), windows(&pair.key)).data()}),
        json!({"stringData": {"ca.crt": ""}}),
        json!({"stringData": {"keystore.p12": "salt 1"}}),
        json!({"stringData": {"keystore.p12": "salt 2"}, "metadata": {"labels": {"renewed": "again"}}}),
    ] {
        fixture.secrets().patch("tls", &patch).await?;
        fixture.stays_at(&["auto", "named"], 0).await?;
    }
    fixture.state("auto", "current").await?;

    env.say("A new CA is new material.");
    (0..2).for_each(|_| fixture.give_cause("tls"));
    let authority = String::from_utf8(Pair::new()?.certificate)?;
    fixture.secrets().patch("tls", &json!({"stringData": {"ca.crt": authority}})).await?;
    fixture.completes_roll("auto", 1).await?;
    fixture.completes_roll("named", 1).await?;
    env.say("So is its removal, which leaves no date in the Secret.");
    fixture.secrets().patch("tls", &json!({"data": {"ca.crt": null}})).await?;
    fixture.completes_roll("auto", 2).await
}

pub async fn named_secrets_and_configmaps_are_followed_whatever_they_hold(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let maps = env.objects("v1/configmaps");
    maps.create(&json!({"metadata": {"name": "bundle"}, "data": {"roots": "one"}})).await?;
    for name in ["token", "password"] {
        fixture.secrets().create(&json!({"metadata": {"name": name}, "stringData": {"value": "one"}})).await?;
    }
    next_second().await?;
    let app = App::new("web", "web").mounting("password").with("secrets", "token").with("configmaps", "bundle");
    fixture.open(fixture.launch(), [app]).await?;

    fixture.secrets().patch("password", &json!({"stringData": {"value": "two"}})).await?;
    fixture.stays_at(&["web"], 0).await?;
    fixture.give_cause("bundle");
    maps.patch("bundle", &json!({"data": {"roots": "two"}})).await?;
    fixture.completes_roll("web", 1).await?;
    fixture.give_cause("token");
    fixture.secrets().patch("token", &json!({"stringData": {"value": "two"}})).await?;
    fixture.completes_roll("web", 2).await?;
    let table = env.cli(NAME, &["status"], "").await?;
    ensure!(table.contains("secret/token,secret/web,configmap/bundle"), "{table}");
    Ok(())
}

async fn a_typo_in_an_annotation_does_not_lose_a_roll(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web").with("paused", "true")]).await?;
    fixture.renew("web").await?;
    fixture.state("web", "Paused").await?;
    fixture.annotate("web", "auto", Some("ture")).await?;
    fixture.event("web", "InvalidAnnotation", "ture").await?;
    ensure!(fixture.status("web", "Paused").await?["warnings"].to_string().contains("write true or false"));
    fixture.annotate("web", "auto", Some("true")).await?;
    fixture.annotate("web", "paused", None).await?;
    fixture.completes_roll("web", 1).await
}

async fn jobs_and_cronjobs_are_left_alone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let app =
        App::new("batch", "web").annotated("reloader.stakater.com/auto", "true").pod("restartPolicy", json!("Never"));
    let (metadata, spec) = (&app.0["metadata"], json!({"template": app.0["spec"]["template"]}));
    let (jobs, cron_jobs) = (env.objects("batch/v1/jobs"), env.objects("batch/v1/cronjobs"));
    let job = jobs.create(&json!({"metadata": metadata, "spec": spec})).await?;
    cron_jobs
        .create(&json!({"metadata": metadata, "spec": {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": spec}}}))
        .await?;
    fixture.open(fixture.launch().value("reloader", json!({"enabled": true})), [App::new("web", "web")]).await?;

    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    ensure!(matches!(&jobs.list().await?[..], [only] if only["metadata"]["uid"] == job["metadata"]["uid"]));
    ensure!(cron_jobs.get("batch").await?["metadata"]["generation"] == 1);
    ensure!(env.requests()?.iter().all(|request| !request.resource.ends_with("jobs")));
    Ok(())
}

async fn a_csi_certificate_is_followed_only_through_a_secret(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let with_driver = |name, driver| App::bare("Deployment", name).volume("certs", json!({"csi": {"driver": driver}}));
    fixture.renew("copy").await?;
    next_second().await?;
    let synced = with_driver("synced", "secrets-store.csi.k8s.io").with("secrets", "copy");
    fixture.deploy([with_driver("direct", "csi.cert-manager.io").with("auto", "true"), synced]).await?;
    fixture.launch().start().await?;
    fixture.state("direct", "NothingFollowed").await?;
    fixture.event("direct", "NotCovered", "csi.cert-manager.io").await?;

    fixture.state("synced", "current").await?;
    let pair = fixture.renew("copy").await?;
    fixture.completes_roll("synced", 1).await?;
    ensure!(fixture.get("synced").await?["spec"]["template"]["metadata"]["annotations"][HASH] == pair.hash());
    ensure!(env.events("synced", "NotCovered").await?.is_empty());
    Ok(())
}
