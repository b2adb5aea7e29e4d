//! Two releases at once, and one that takes the place of another.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, Launch, Scenario, TestEnv, route::Direct, scenarios, until, workspace::Profile};
use serde_json::json;

use crate::fixture::{App, Fixture, NAME, RECORD, next_second, rule};

const LEASES: &str = "coordination.k8s.io/v1/leases";
const LEASE: &str = "cert-rotation.handover.dev";

pub fn all() -> Vec<Scenario> {
    let upgrading = scenarios![rule => a_release_that_knows_of_no_others_is_left_alone];
    let alone = scenarios![rule => two_cluster_wide_releases_never_overwrite_each_other_and_one_succeeds_the_other];
    let shared = scenarios![rule =>
        one_release_serves_and_the_other_takes_over_when_it_is_gone,
        a_release_asks_takes_over_and_answers,
        a_release_that_may_not_ask_stands_by_and_says_why,
        a_move_rolls_just_what_changed_meanwhile,
        a_move_without_the_former_key_rolls_or_warns,
        a_restored_record_is_taken_over_from_a_release_that_does_not_exist,
    ];
    upgrading.into_iter().map(Scenario::upgrading).chain(alone.into_iter().map(Scenario::alone)).chain(shared).collect()
}

/// The release that lives in the namespace of `home`, as records name it.
fn release(home: &TestEnv) -> String {
    format!("{0}/{0}-{NAME}-key", home.namespace())
}

/// A release that lives in `home` and serves the fixture's namespace, with Roles alone.
fn launch(fixture: &Fixture, home: &TestEnv) -> Launch {
    home.controller(NAME).value("namespaces", json!([fixture.env.namespace()])).value("settle", json!("0s"))
}

fn taking_over_after(fixture: &Fixture, takeover_after: &str) -> Launch {
    fixture.launch().env("HANDOVER_TAKEOVER_AFTER", takeover_after)
}

/// Deploys workloads that each name a Secret of their own name with a keystore, and has `old` adopt them.
async fn open(fixture: &Fixture, old: Launch, names: &[&str]) -> Result<Controller> {
    for name in names {
        let values = json!({"keystore.jks": "first", "truststore.jks": "first"});
        fixture.secrets().create(&json!({"metadata": {"name": name}, "stringData": values})).await?;
    }
    next_second().await?;
    fixture.deploy(names.iter().map(|name| App::bare("Deployment", name).mounting(name).with("secrets", name))).await?;
    let controller = old.start().await?;
    until("the adoption", async || fixture.all_are_adopted().then_some(()).context("not yet")).await?;
    next_second().await?;
    Ok(controller)
}

async fn change(fixture: &Fixture, name: &str, keystore: &str) -> Result<()> {
    fixture.give_cause(name);
    fixture.secrets().patch(name, &json!({"stringData": {"keystore.jks": keystore}})).await.map(drop)
}

async fn rolls(fixture: &Fixture, name: &str, times: usize) -> Result<()> {
    until(&format!("roll {times} of {name}"), async || fixture.has_rolled(name, times).await).await?;
    fixture.rolled_out(name).await
}

fn patches(home: &TestEnv, resource: &str) -> Result<usize> {
    Ok(home.requests()?.iter().filter(|request| request.is_write() && request.resource == resource).count())
}

async fn one_release_serves_and_the_other_takes_over_when_it_is_gone(env: &TestEnv) -> Result<()> {
    let (fixture, home) = (Fixture::on(env), env.neighbour("old").await?);
    let reloaded = App::bare("Deployment", "reloaded").annotated("secret.reloader.stakater.com/reload", "web");
    fixture.deploy([reloaded]).await?;
    let old =
        open(&fixture, launch(&fixture, &home).value("reloader", json!({"enabled": true})), &["web", "api"]).await?;
    ensure!(patches(&home, "leases")? == 0, "a release that is alone writes a Lease");

    env.say("A second release, which does not follow Reloader's annotations, stands by and writes no workload.");
    taking_over_after(&fixture, "8s").start().await?;
    fixture.state("web", "OtherRelease").await?;
    let note = fixture.event("web", "PodsUnknown", "OtherRelease").await?;
    ensure!(!note.contains(home.namespace()), "an Event names another namespace: {note}");
    ensure!(fixture.status("web", "StartedAfterChange").await?["servedBy"] == release(&home));
    change(&fixture, "api", "second").await?;
    rolls(&fixture, "api", 1).await?;
    until("two answers", async || (patches(&home, "leases")? >= 2).then_some(()).context("not yet")).await?;
    ensure!(patches(env, "deployments")? == 0, "the second release wrote");
    ensure!(fixture.record("web").await?["serial"] == 1, "a workload at rest was written");

    env.say("The first is killed, and a keystore changes before the second has noticed.");
    old.process().kill();
    fixture.give_cause("api");
    fixture.secrets().patch("api", &json!({"data": {"truststore.jks": null}})).await?;
    fixture.completes_roll("api", 2).await?;
    fixture.state("web", "current").await?;
    fixture.event("web", "TakenOver", "does not answer").await?;
    ensure!(fixture.status("web", "StartedAfterChange").await?["servedBy"] == release(env));

    env.say("The first comes back, and it is the one that stands by now.");
    old.restart(&home).await?;
    until("it to say so", async || {
        let labels = [("workload", "web"), ("reason", "OtherRelease")];
        old.metric("handover_cert_rotation_workload_state", &labels).await?.context("not yet")
    })
    .await?;
    change(&fixture, "web", "second").await?;
    fixture.completes_roll("web", 1).await?;
    rolls(&fixture, "reloaded", 1).await?;
    ensure!(fixture.record("web").await?["servedBy"] == release(env));
    ensure!(fixture.record("reloaded").await?["servedBy"] == release(&home));
    home.check_invariants().await
}

/// Waits until the record names the release that lives in `home`.
async fn served_by(fixture: &Fixture, name: &str, home: &TestEnv) -> Result<()> {
    until(&format!("{} to serve {name}", release(home)), async || {
        (fixture.record(name).await?["servedBy"] == release(home)).then_some(()).context("it does not")
    })
    .await
}

async fn two_cluster_wide_releases_never_overwrite_each_other_and_one_succeeds_the_other(env: &TestEnv) -> Result<()> {
    let (fixture, home) = (Fixture::on(env), env.neighbour("old").await?);
    let with_defaults = |launch: Launch| launch.cluster_wide().default_value("leaderElection");
    let old = open(&fixture, with_defaults(launch(&fixture, &home)), &["web", "edited", "labelled"]).await?;
    with_defaults(taking_over_after(&fixture, "8s")).start().await?;
    fixture.state("edited", "OtherRelease").await?;

    env.say("Someone edits a record: it names the second release, and has a serial that cannot rise.");
    let mut record = fixture.record("edited").await?;
    record["serial"] = u64::MAX.into();
    for owner in [&home, env] {
        record["servedBy"] = release(owner).into();
        fixture.patch("edited", json!({"metadata": {"annotations": {RECORD: record.to_string()}}})).await?;
        // A later change goes through the first release.
        let times = fixture.rolls("web").await? + 1;
        change(&fixture, "web", &times.to_string()).await?;
        rolls(&fixture, "web", times).await?;
    }
    fixture.state("edited", "current").await?;
    until("the first to stand by", async || {
        let labels = [("workload", "edited"), ("reason", "OtherRelease")];
        old.metric("handover_cert_rotation_workload_state", &labels).await?.context("not yet")
    })
    .await?;
    let written = home.requests()?.into_iter().filter(|request| request.is_write() && request.code == 200);
    ensure!(written.filter(|request| request.uri.contains("/deployments/edited")).count() == 1, "they fight");

    env.say("The first is uninstalled. The second reads its key, and so rolls just what has changed.");
    old.process().terminate().await?;
    change(&fixture, "web", "last").await?;
    fixture.secrets().patch("labelled", &json!({"metadata": {"labels": {"a": "b"}}})).await?;
    for (name, rolls) in [("web", 3), ("edited", 0), ("labelled", 0)] {
        fixture.completes_roll(name, rolls).await?;
        served_by(&fixture, name, env).await?;
    }
    home.check_invariants().await
}

/// Faults strike the new release alone.
pub async fn a_release_asks_takes_over_and_answers(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let home = env.neighbour_by("old", Arc::new(Direct)).await?;
    let old =
        open(&fixture, launch(&fixture, &home).env("HANDOVER_TAKEOVER_AFTER", "1h"), &["changed", "same"]).await?;
    old.process().terminate().await?;
    change(&fixture, "changed", "second").await?;
    fixture.secrets().patch("same", &json!({"metadata": {"labels": {"a": "b"}}})).await?;
    taking_over_after(&fixture, "5s").value("namespaces", json!([env.namespace(), home.namespace()])).start().await?;
    for (name, rolls) in [("changed", 1), ("same", 0)] {
        fixture.completes_roll(name, rolls).await?;
        served_by(&fixture, name, env).await?;
    }

    env.say("The old release comes back. It answers the question that is still open, and asks one itself.");
    old.restart(&home).await?;
    until("both answers", async || {
        ensure!(patches(&home, "leases")? >= 2, "it has not asked");
        let open = env.objects(LEASES).get(LEASE).await?["metadata"]["annotations"].take();
        ensure!(open.is_null(), "{open} is open");
        Ok(())
    })
    .await?;
    old.process().terminate().await.map(drop)
}

async fn a_release_that_may_not_ask_stands_by_and_says_why(env: &TestEnv) -> Result<()> {
    let (fixture, home) = (Fixture::on(env), env.neighbour("old").await?);
    let old = open(&fixture, launch(&fixture, &home), &["web", "api"]).await?;
    taking_over_after(&fixture, "8s").start().await?;
    fixture.event("web", "PodsUnknown", "takes over once").await?;

    env.say("The second release loses its right to the Lease, and then the first goes.");
    env.expect_forbidden();
    let (roles, role) = (env.objects("rbac.authorization.k8s.io/v1/roles"), format!("{0}-{NAME}:{0}", env.namespace()));
    let rules = roles.get(&role).await?["rules"].take();
    let others: Vec<_> =
        rules.as_array().into_iter().flatten().filter(|rule| rule["resources"][0] != "leases").collect();
    roles.patch(&role, &json!({"rules": others})).await?;
    for name in ["web", "api"] {
        fixture.event(name, "PodsUnknown", "forbidden").await?;
    }
    old.process().terminate().await?;
    change(&fixture, "web", "second").await?;
    let refused = || Ok::<_, anyhow::Error>(env.requests()?.iter().filter(|r| r.forbidden && r.verb == "get").count());
    let before = refused()?;
    until("two more tries", async || (refused()? >= before + 2).then_some(()).context("not yet")).await?;
    fixture.state("web", "OtherRelease").await?;
    ensure!(patches(env, "deployments")? == 0, "a refusal was taken for silence");

    env.say("With the right back, it takes over.");
    roles.patch(&role, &json!({"rules": rules})).await?;
    fixture.completes_roll("api", 0).await?;
    fixture.state("web", "StartedBeforeLastWrite").await
}

/// Has a release adopt four workloads and stop. Then two sources change, one gains a label, and one stays.
async fn move_out(fixture: &Fixture) -> Result<TestEnv> {
    let home = fixture.env.neighbour("old").await?;
    let old = open(fixture, launch(fixture, &home), &["changed", "reduced", "labelled", "same"]).await?;
    old.process().terminate().await?;
    change(fixture, "changed", "second").await?;
    fixture.give_cause("reduced");
    fixture.secrets().patch("reduced", &json!({"data": {"truststore.jks": null}})).await?;
    fixture.secrets().patch("labelled", &json!({"metadata": {"labels": {"a": "b"}}})).await?;
    Ok(home)
}

async fn a_move_rolls_just_what_changed_meanwhile(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let home = move_out(&fixture).await?;
    // As with a ClusterRole, it may read the key that the old release has left behind.
    taking_over_after(&fixture, "1s").value("namespaces", json!([env.namespace(), home.namespace()])).start().await?;
    for (name, rolls) in [("changed", 1), ("reduced", 1), ("labelled", 0), ("same", 0)] {
        fixture.completes_roll(name, rolls).await?;
    }

    env.say("Its own key is deleted while it runs, which leaves no doubt either.");
    let key = fixture.record("labelled").await?["sources"][0]["key"].take();
    fixture.secrets().delete(&format!("{}-{NAME}-key", env.namespace())).await?;
    until("the new key", async || {
        (fixture.record("labelled").await?["sources"][0]["key"] != key).then_some(()).context("not yet")
    })
    .await?;
    fixture.stays_at(&["labelled", "same"], 0).await?;
    fixture.state("labelled", "current").await
}

async fn a_move_without_the_former_key_rolls_or_warns(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    move_out(&fixture).await?;
    taking_over_after(&fixture, "1s").start().await?;
    fixture.completes_roll("reduced", 1).await?;
    fixture.completes_roll("same", 0).await?;
    fixture.state("changed", "StartedBeforeLastWrite").await?;
    until("a Warning", async || {
        let query = "fieldSelector=regarding.name=changed,type=Warning";
        let events = env.objects("events.k8s.io/v1/events").list_where(query).await?;
        events.iter().any(|event| event["note"].to_string().contains("secret/changed")).then_some(()).context("none")
    })
    .await?;
    fixture.stays_at(&["labelled", "same"], 0).await?;
    fixture.annotate("changed", "roll", Some("1")).await?;
    fixture.completes_roll("changed", 1).await
}

async fn a_restored_record_is_taken_over_from_a_release_that_does_not_exist(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(taking_over_after(&fixture, "1s"), [App::new("web", "web")]).await?;
    let mut record = fixture.record("web").await?;
    record["servedBy"] = "another-cluster/cert-rotation-key".into();
    fixture.deploy([App::new("copy", "web").annotated(RECORD, &record.to_string())]).await?;
    fixture.completes_roll("copy", 0).await?;
    served_by(&fixture, "copy", env).await?;
    fixture.renew("web").await?;
    fixture.completes_roll("copy", 1).await
}

async fn a_release_that_knows_of_no_others_is_left_alone(env: &TestEnv) -> Result<()> {
    let (fixture, home) = (Fixture::on(env), env.neighbour("old").await?);
    let old = open(&fixture, launch(&fixture, &home).profile(Profile::LastRelease), &["web"]).await?;

    env.say("The last release does not answer, and writes over the one try to take its workload.");
    taking_over_after(&fixture, "8s").value("namespaces", json!([env.namespace(), home.namespace()])).start().await?;
    fixture.event("web", "TakenOver", "").await?;
    fixture.state("web", "OtherRelease").await?;
    change(&fixture, "web", "second").await?;
    rolls(&fixture, "web", 1).await?;
    let written = env.requests()?.into_iter().filter(|request| request.resource == "deployments");
    ensure!(written.filter(|request| request.is_write() && request.code == 200).count() == 1, "it fights");

    env.say("A certificate needs no key, so the last release has no cause to write first. One of the two rolls.");
    fixture.renew("tls").await?;
    fixture.deploy([App::new("plain", "tls")]).await?;
    until("the adoption", async || fixture.all_are_adopted().then_some(()).context("not yet")).await?;
    fixture.renew("tls").await?;
    rolls(&fixture, "plain", 1).await?;

    env.say("It is uninstalled, and the next change is left undone until the new release takes over.");
    old.process().terminate().await?;
    change(&fixture, "web", "third").await?;
    fixture.renew("tls").await?;
    fixture.completes_roll("web", 2).await?;
    fixture.completes_roll("plain", 2).await
}
