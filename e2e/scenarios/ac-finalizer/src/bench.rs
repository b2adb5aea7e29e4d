//! The benchmark: memory, the time to place a hold, and silence at rest, in large namespaces.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use handover_lab::{Controller, TestEnv, chart, harness, kubelet, until_within, workspace};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{WatchEvent, WatchParams},
};
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{Fixture, GUARD, items, pod_spec, text},
    service::{HEATS, Heat, profiles, report},
};

const PEAK_MIB: f64 = 32.0;
const MEDIAN: Duration = Duration::from_millis(50);
const SAMPLES: usize = 50;
/// Longer than any interval at which the controller polls.
const REST: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(900);

/// The size of the benchmark.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many consumers. There are ten Secrets and five pods for each.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(50..=2000))]
    consumers: u32,
    /// How many namespaces of that size. The target for memory grows with it.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    scale: u8,
}

/// Runs it, and fails if a target is missed.
pub async fn run(args: &Args) -> Result<()> {
    let consumers = usize::try_from(args.consumers)?;
    let env = harness::bench_env().await?;
    let fixture = Fixture::of(&env);
    let heats = fixture.objects(HEATS);
    workspace::binary(NAME, workspace::Profile::Release).await?;
    chart::install_rights(&env, &chart::render(&env, NAME, &json!({})).await?).await?;
    Heat::install(&env).await?;
    profiles(&env).patch("heat", &json!({"spec": {"pods": {"nameLabel": "owner"}}})).await?;
    let mut sites = vec![fixture.clone()];
    for index in 1..args.scale {
        let namespace = format!("cloud-{index}");
        env.cluster().create_namespace(&namespace).await?;
        sites.push(Fixture { env: env.clone(), namespace });
    }
    for fixture in &sites {
        populate(fixture, consumers).await?;
    }

    let began = Instant::now();
    let controller = fixture.launch().cluster_wide().release().start().await?;
    for fixture in &sites {
        expect_holds(fixture, consumers).await?;
    }
    env.say(format!("From start to all holds placed and reported: {:.1?}", began.elapsed()));

    let (mut holds, mut patches) = (Vec::new(), Vec::new());
    for index in 0..SAMPLES {
        let next = format!("secret-{}", consumers + index);
        let rotation = json!({"spec": {"auth": {"applicationCredentialSecret": next}}});
        holds.push(time_until_written(&fixture, &next, heats.patch(&format!("heat-{index}"), &rotation)).await?);
        expect_holds(&fixture, consumers + index + 1).await?;
        let (spare, touch) = (format!("secret-{}", consumers * 2 + index), json!({"metadata": {"labels": {"a": "b"}}}));
        patches.push(time_until_written(&fixture, &spare, fixture.secrets().patch(&spare, &touch)).await?);
    }
    holds.sort();
    patches.sort();
    let (median, slow) = (holds[SAMPLES / 2], holds[SAMPLES * 9 / 10]);
    env.say(format!("From a consumer's change to its hold: median {median:.1?}, 90% {slow:.1?} (target {MEDIAN:?})"));
    env.say(format!("  A bare patch of a Secret, timed the same way: median {:.1?}", patches[SAMPLES / 2]));

    // Releases read the whole namespace live, which is when the controller needs most memory.
    each(SAMPLES * 5, async |index| fixture.pods().delete(&format!("pod-{index}")).await).await?;
    each(SAMPLES, async |index| report(&heats, &format!("heat-{index}"), true).await).await?;
    expect_holds(&fixture, consumers).await?;
    let writes = rest(&env, &controller).await?;
    let (peak, target) = (controller.process().usage()?.peak_mib, PEAK_MIB * f64::from(args.scale));
    env.say(format!("Peak memory, after {SAMPLES} rotations and their releases: {peak:.1} MiB (target {target})"));
    env.say(format!("Load average: {}", fs_err::read_to_string("/proc/loadavg")?.trim()));
    ensure!(peak <= target && median <= MEDIAN && writes == 0, "a target was missed");
    Ok(())
}

async fn each(count: usize, step: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    stream::iter(0..count).map(|index| step(index)).buffer_unordered(16).try_collect().await
}

async fn populate(fixture: &Fixture, consumers: usize) -> Result<()> {
    let (heats, secrets, pods) = (&fixture.objects(HEATS), consumers * 10, consumers * 5);
    fixture
        .env
        .say(format!("Making {consumers} consumers, {secrets} Secrets and {pods} pods in {}.", fixture.namespace));
    each(secrets, async |index| {
        let metadata =
            json!({"name": format!("secret-{index}"), "labels": {"application-credentials": "true", "team": "cloud"}});
        fixture
            .secrets()
            .create(&json!({"metadata": metadata, "stringData": {"AC_SECRET": "x".repeat(2048)}}))
            .await
            .map(drop)
    })
    .await?;
    each(consumers, async |index| {
        let spec = json!({"auth": {"applicationCredentialSecret": format!("secret-{index}")}});
        let metadata = json!({"name": format!("heat-{index}")});
        let version = "heat.openstack.org/v1beta1";
        heats.create(&json!({"apiVersion": version, "kind": "Heat", "metadata": metadata, "spec": spec})).await?;
        report(heats, text(&metadata["name"]), true).await
    })
    .await?;
    each(pods, async |index| {
        let labels = json!({"service": "heat", "component": "engine", "owner": format!("heat-{}", index / 5)});
        let mut spec = pod_spec(Some(&format!("secret-{}", consumers * 5 + index)));
        spec["nodeName"] = json!(kubelet::NODE);
        fixture
            .pods()
            .create(&json!({"metadata": {"name": format!("pod-{index}"), "labels": labels}, "spec": spec}))
            .await
            .map(drop)
    })
    .await?;
    until_within(PATIENCE, "the pods to run", async || {
        ensure!(fixture.pods().list_where("fieldSelector=status.phase=Pending&limit=1").await?.is_empty());
        Ok(())
    })
    .await?;
    fixture.guard(json!({"profiles": ["heat"]})).await
}

async fn expect_holds(fixture: &Fixture, count: usize) -> Result<()> {
    until_within(PATIENCE, &format!("{count} holds"), async || {
        let guard: Value = fixture.guards().get(GUARD).await?;
        let blocked = items(&guard["status"]["consumers"]).find_map(|entry| entry["blockedBy"].as_str());
        ensure!(guard["status"]["holds"] == count, "there are {}; {blocked:?}", guard["status"]["holds"]);
        Ok(())
    })
    .await
}

/// From just before `cause` is sent until a watch shows the next write to the Secret.
async fn time_until_written(
    fixture: &Fixture,
    secret: &str,
    cause: impl Future<Output = Result<Value>>,
) -> Result<Duration> {
    let api = Api::<Secret>::namespaced(fixture.env.cluster().client(), &fixture.namespace);
    let mut events = api.watch(&WatchParams::default().fields(&format!("metadata.name={secret}")), "0").await?.boxed();
    events.try_next().await?.context("the watch did not show the Secret")?;
    // The watch has taken our idle connection, and opening another is no part of what is measured.
    api.get_metadata(secret).await?;
    let began = Instant::now();
    let seen = async {
        let event = tokio::time::timeout(PATIENCE, events.try_next()).await??;
        ensure!(matches!(event, Some(WatchEvent::Modified(_))), "the watch showed {event:?}");
        Ok(began.elapsed())
    };
    Ok(tokio::try_join!(cause, seen)?.1)
}

/// Counts the writes while nothing changes.
async fn rest(env: &TestEnv, controller: &Controller) -> Result<usize> {
    let writes = || anyhow::Ok(env.requests()?.iter().filter(|request| request.is_write()).count());
    tokio::time::sleep(Duration::from_secs(2)).await;
    let (before, cpu) = (writes()?, controller.process().usage()?.cpu);
    tokio::time::sleep(REST).await;
    let (written, used) = (writes()? - before, controller.process().usage()?.cpu - cpu);
    env.say(format!("In {REST:?} of rest: {written} writes (target 0), and {used:?} of processor time"));
    Ok(written)
}
