//! From the last release to today's program.

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{Scenario, TestEnv, scenarios, upgrade, workspace::Profile};
use serde_json::json;

use crate::fixture::{App, Fixture, Pair, next_second, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule => an_upgrade_rolls_nothing_and_keeps_what_is_owed].into_iter().map(Scenario::upgrading).collect()
}

async fn an_upgrade_rolls_nothing_and_keeps_what_is_owed(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    // As a chart with no values has it, so the Lease is handed over too.
    let launch = fixture.launch().cluster_wide().default_value("leaderElection");
    let set_password = async |password: &str| {
        fixture.give_cause("password");
        let (metadata, data) = (json!({"name": "password"}), json!({"value": STANDARD.encode(password)}));
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
        fixture.secrets().apply(&secret).await
    };

    env.say("The last release stamps two workloads, one of them under its key, and holds two others back.");
    set_password("first").await?;
    let apps = [
        App::new("web", "web"),
        App::of_kind("StatefulSet", "db", "db").mounting("password").with("secrets", "password"),
        App::of_kind("DaemonSet", "adopted", "adopted"),
        App::new("paused", "paused").with("paused", "true"),
        App::new("broken", "broken"),
    ];
    fixture.open(launch.clone().profile(Profile::LastRelease), apps).await?;
    next_second().await?;
    fixture.renew("web").await?;
    set_password("second").await?;
    let owed = fixture.renew("paused").await?;
    fixture.write_unusable("broken", &Pair::mismatched()?).await?;
    fixture.completes_roll("web", 1).await?;
    fixture.completes_roll("db", 1).await?;
    let settled = async || {
        let states = [("web", "current"), ("db", "current"), ("adopted", "current")];
        for (name, state) in states.into_iter().chain([("paused", "Paused"), ("broken", "Rejected")]) {
            fixture.state(name, state).await?;
        }
        fixture.catch_up().await
    };
    settled().await?;
    let kinds = ["apps/v1/deployments", "apps/v1/statefulsets", "apps/v1/daemonsets", "v1/pods", "v1/secrets"];
    let stored = upgrade::stop(env, kinds.map(|kind| env.objects(kind))).await?;

    let mut records = Vec::new();
    for name in ["web", "db", "adopted", "paused", "broken"] {
        records.push((name, fixture.record(name).await?));
    }

    env.say("Today's program finds each in the same state, signs each record, and changes no stamp, key or pod.");
    let controller = launch.clone().start().await?;
    settled().await?;
    // A status is Kubernetes' own here, and catching up rolls the sentinel.
    stored.ensure_kept(&["/status", "/sentinel", "~1record", "/metadata/generation"]).await?;
    for (name, mut wanted) in records {
        let found = fixture.record(name).await?;
        wanted["servedBy"] = format!("{0}/{0}-cert-rotation-key", env.namespace()).into();
        wanted["serial"] = wanted["serial"].as_u64().map(|serial| serial + 1).into();
        if found["roll"]["landed"] == true {
            wanted["roll"]["landed"] = true.into();
        }
        ensure!(found == wanted, "the record of {name} is {found}, not {wanted}");
    }

    env.say("The roll that was owed is made, and each further change rolls once.");
    fixture.annotate("paused", "paused", None).await?;
    fixture.stamped("paused", &owed).await?;
    set_password("third").await?;
    for name in ["web", "adopted", "broken"] {
        let pair = fixture.renew(name).await?;
        fixture.stamped(name, &pair).await?;
    }
    for (name, rolls) in [("web", 2), ("db", 2), ("adopted", 1), ("paused", 1), ("broken", 1)] {
        fixture.completes_roll(name, rolls).await?;
    }

    env.say("After a rollback the last release reads the signed records, and rolls just what changed meanwhile.");
    controller.process().terminate().await?;
    let signed = fixture.record("adopted").await?;
    set_password("fourth").await?;
    fixture.renew("web").await?;
    launch.profile(Profile::LastRelease).start().await?;
    for (name, rolls) in [("web", 3), ("db", 3), ("adopted", 1), ("paused", 1), ("broken", 1)] {
        fixture.completes_roll(name, rolls).await?;
    }
    ensure!(fixture.record("adopted").await? == signed, "a record at rest was written");
    Ok(())
}
