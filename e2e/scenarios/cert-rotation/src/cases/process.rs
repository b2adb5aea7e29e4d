//! The process around the controller, its chart, and what it asks of the apiserver.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use handover_common::finalizer::{self, Edit};
use handover_lab::{Controller, Scenario, TestEnv, chart, cluster::audit::Request, scenarios, until};
use k8s_openapi::api::core::v1::ConfigMap;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, NAME, rule};

pub fn all() -> Vec<Scenario> {
    let alone = scenarios![rule =>
        it_lists_in_pages_once_and_is_ready_only_while_its_watches_live,
    ];
    let shared = scenarios![rule =>
        one_replica_works_and_another_takes_over_from_a_frozen_or_stopped_one,
        the_chart_passes_lint_and_a_strict_dry_run,
        roles_alone_suffice_for_a_list_of_namespaces,
        a_missing_right_is_named_by_readiness,
        a_write_that_is_refused_is_reported_as_that,
        a_finalizer_is_never_written_from_a_stale_view,
    ];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn the_chart_passes_lint_and_a_strict_dry_run(env: &TestEnv) -> Result<()> {
    env.kubectl(&["label", "namespace", env.namespace(), "pod-security.kubernetes.io/warn=restricted"], "").await?;
    chart::verify(env, NAME, &json!({})).await?;
    let values = json!({
        "namespaces": [env.namespace(), "default"], "replicaCount": 2, "namespaceSelector": "a in (b)",
        "reloader": {"enabled": true, "autoReloadAll": true, "ignore": ["secrets"], "resourceLabelSelector": "a=b"},
        "podDisruptionBudget": {"enabled": true}, "networkPolicy": {"enabled": true},
        "proxy": {"https": "http://proxy.example.test"}, "podLabels": {"a": "b"}, "tolerations": [{"operator": "Exists"}],
    });
    chart::verify(env, NAME, &values).await?;
    for mistake in [
        json!({"replicaCount": 2, "leaderElection": {"enabled": false}}),
        json!({"reloader": {"autoReloadAll": true}}),
        json!({"setle": "5s"}),
        json!({"namespaces": "one"}),
    ] {
        ensure!(chart::render(env, NAME, &mistake).await.is_err(), "{mistake} is accepted");
    }
    Ok(())
}

async fn roles_alone_suffice_for_a_list_of_namespaces(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let (second, third) = (format!("{}-second", env.namespace()), format!("{}-third", env.namespace()));
    for namespace in [&second, &third] {
        env.cluster().create_namespace(namespace).await?;
        env.cluster().objects_in(namespace, "apps/v1/deployments").create(&App::new(namespace, "tls").0).await?;
    }
    let namespaces = json!([env.namespace(), second, third]);
    let objects = chart::render(env, NAME, &json!({"namespaces": namespaces})).await?;
    ensure!(
        objects.iter().all(|object| !object["kind"].to_string().contains("Cluster")),
        "it asks for cluster-wide rights"
    );
    let launch = fixture.launch().value("namespaces", namespaces).value("ignoreNamespaces", json!([third]));
    fixture.open(launch, [App::new("web", "web")]).await?;
    fixture.state(&second, "SourceMissing").await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    ensure!(fixture.metric("workload_state", &third, &[]).await?.is_none(), "an ignored namespace is followed");
    Ok(())
}

async fn a_missing_right_is_named_by_readiness(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::on(env);
    let launch = fixture.launch().value("rbac", json!({"create": false})).value("log", json!({"format": "json"}));
    let controller = launch.spawn().await?;
    until("a log line that names the right", async || {
        let lines: Vec<Value> =
            controller.process().log().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        lines
            .into_iter()
            .find(|line| line["error"].to_string().contains("cannot list resource \\\"secrets"))
            .context("none")
    })
    .await?;
    controller.get("/healthz").await?;
    ensure!(controller.get("/readyz").await.is_err_and(|error| error.to_string().contains("secrets in")));
    chart::install_rights(env, &chart::render(env, NAME, &json!({"namespaces": [env.namespace()]})).await?).await?;
    controller.ready().await
}

async fn a_write_that_is_refused_is_reported_as_that(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    let (roles, name) = (env.objects("rbac.authorization.k8s.io/v1/roles"), format!("{0}-{NAME}:{0}", env.namespace()));
    let rules = roles.get(&name).await?["rules"].take();
    roles
        .patch(&name, &json!({"rules": serde_json::from_str::<Value>(&rules.to_string().replace(",\"patch\"", ""))?}))
        .await?;
    let account = format!("--as=system:serviceaccount:{0}:{0}-{NAME}", env.namespace());
    until("the right to go", async || {
        env.kubectl(&["auth", "can-i", "patch", "deployments", &account], "").await.err().context("it stays")
    })
    .await?;

    fixture.renew("web").await?;
    until("two failed writes", async || {
        let errors = controller.metric("handover_reconciles_total", &[("result", "error")]).await?;
        errors.filter(|errors| *errors >= 2.0).context("not yet")
    })
    .await?;
    ensure!(env.events("web", "CertRotated").await?.is_empty());
    fixture.state("web", "WriteRefused").await?;
    fixture.event("web", "RollWaiting", "cannot patch resource").await?;
    ensure!(fixture.metric("old_pods", "web", &[]).await? == Some(1.0));
    roles.patch(&name, &json!({"rules": rules})).await?;
    fixture.completes_roll("web", 1).await?;
    fixture.event("web", "CertRotated", "secret/web").await.map(drop)
}

async fn one_replica_works_and_another_takes_over_from_a_frozen_or_stopped_one(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let replica = |lease: &str| fixture.launch().default_value("leaderElection").env("HANDOVER_LEASE_DURATION", lease);
    let leads =
        async |replica: &Controller| Ok::<_, anyhow::Error>(replica.metric("handover_leader", &[]).await? == Some(1.0));
    let first = fixture.open(replica("12s"), [App::new("web", "web")]).await?;
    let second = replica("2m").start().await?;
    let pair = fixture.renew("web").await?;
    fixture.stamped("web", &pair).await?;
    fixture.rolled_out("web").await?;
    ensure!(leads(&first).await? && !leads(&second).await?);
    ensure!(second.metric("handover_reconciles_total", &[]).await?.is_none(), "the standby works");

    env.say("The leader freezes, and a change comes while nobody leads.");
    first.process().signal(Signal::STOP)?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 2).await?;
    let patches = || Ok::<_, anyhow::Error>(env.requests()?.iter().filter(|request| request.verb == "patch").count());
    let before = patches()?;
    first.process().signal(Signal::CONT)?;
    ensure!(!first.process().ended().await?.success() && first.process().log().contains("lost the Lease"));
    ensure!(patches()? == before, "the old leader wrote after its term");

    env.say("A leader that is told to stop vacates the Lease, so nobody waits for it to lapse.");
    ensure!(second.process().terminate().await?.success());
    let lease = env.objects("coordination.k8s.io/v1/leases").get(&format!("{}-{NAME}", env.namespace())).await?;
    ensure!(lease["spec"]["holderIdentity"].is_null(), "{lease}");
    fixture.renew("web").await?;
    replica("2m").start().await?;
    fixture.completes_roll("web", 3).await
}

async fn it_lists_in_pages_once_and_is_ready_only_while_its_watches_live(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let secrets = fixture.secrets();
    let release = async |n| {
        secrets.create(&json!({"metadata": {"name": format!("release-{n}")}, "stringData": {"v": "1"}})).await
    };
    stream::iter(0..600).map(release).buffer_unordered(8).try_for_each(async |_| Ok(())).await?;
    let controller = fixture.open(fixture.launch().cluster_wide(), [App::new("web", "web")]).await?;
    let calls = || {
        Ok::<Vec<Request>, anyhow::Error>(env.requests()?.into_iter().filter(|request| !request.is_upkeep()).collect())
    };
    let start = until("the adoption to be audited", async || {
        calls().ok().filter(|all| all.iter().any(Request::is_write)).context("not yet")
    })
    .await?;
    ensure!(start.iter().all(|request| request.verb != "list" || request.uri.contains("limit=")), "{start:?}");
    ensure!(
        start.iter().any(|request| request.resource == "secrets" && request.uri.contains("continue=")),
        "{start:?}"
    );
    ensure!(start.iter().filter(|request| request.verb == "get").count() == 1, "it reads Secrets that nobody follows");

    secrets.patch("release-1", &json!({"stringData": {"v": "2"}})).await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    until("just the requests for one change", async || {
        let made = calls()?.into_iter().skip(start.len()).filter(|request| request.code != 409);
        let made: Vec<String> = made.map(|request| format!("{} {}", request.verb, request.resource)).collect();
        // A record is written ahead of the stamp if the Deployment's controller has yet to report on the adoption.
        let rest = made.iter().filter(|request| *request != "patch deployments");
        ensure!(made.len() <= 5 && rest.eq(["get secrets", "create events", "create events"]), "{made:?}");
        Ok(())
    })
    .await?;

    let unready = until("readiness to fail", async || controller.get("/readyz").await.err().context("it passes"));
    env.cluster().without_apiserver(async { unready.await.and(controller.get("/healthz").await) }).await?;
    controller.ready().await?;
    let pair = fixture.renew("web").await?;
    fixture.stamped("web", &pair).await
}

/// cert-rotation has no finalizer, but the shared helper's preconditions are the apiserver's to enforce.
async fn a_finalizer_is_never_written_from_a_stale_view(env: &TestEnv) -> Result<()> {
    const HOLD: &str = "example.test/hold";
    let (maps, api) =
        (env.objects("v1/configmaps"), kube::Api::<ConfigMap>::namespaced(env.cluster().client(), env.namespace()));
    let (hold, release) = (Edit::default().with(HOLD), Edit::default().without(HOLD));
    maps.create(&json!({"metadata": {"name": "held"}})).await?;
    let created = api.get("held").await?.metadata;
    let held = hold.apply(&api, &created, "test").await?.context("nothing was written")?.metadata;
    maps.patch("held", &json!({"data": {"changed": "meanwhile"}})).await?;
    ensure!(release.apply(&api, &held, "test").await.is_err(), "an old resourceVersion was accepted");

    maps.delete("held").await?;
    release.apply(&api, &api.get("held").await?.metadata, "test").await?;
    maps.create(&json!({"metadata": {"name": "held", "finalizers": [HOLD]}})).await?;
    let again = api.get("held").await?.metadata;
    let impostor = kube::api::ObjectMeta { uid: held.uid, ..again };
    ensure!(release.apply(&api, &impostor, "test").await.is_err(), "another object's UID was accepted");
    ensure!(finalizer::has(&api.get("held").await?.metadata, HOLD));
    Ok(())
}
