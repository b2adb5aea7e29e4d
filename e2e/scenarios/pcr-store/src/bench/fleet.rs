//! What the policies and the test cost, in a small fleet and in a large one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, TryStreamExt};
use handover_lab::{harness, until_within};
use handover_runtime::lock;
use pcr_store::{
    api::Finding,
    trustee::{
        client::{Answer, Endpoint, Kbs},
        selftest::quote::{Pcrs, ThrowawayKey},
    },
};
use serde_json::json;
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, object, pcr, ready},
    verifier::REAL,
};

const ROUNDS: u32 = 20;

pub async fn run(sizes: &[u32]) -> Result<()> {
    let env = harness::bench_env().await?;
    let fixture = Fixture::new(&env, Kind::LocalFs).await?;
    let controller = fixture.launch().release().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let (image, key, mut pcrs) = (fixture.publish("os", 1, 1).await?, ThrowawayKey::generate()?, Pcrs::default());
    for id in [4, 14] {
        pcrs[usize::from(id)] = pcr(&image, id).parse().map_err(anyhow::Error::msg)?;
    }
    let admin_key = lock(&fixture.verifier.admin).private.clone().into_bytes();
    let endpoint = Endpoint {
        url: fixture.verifier_url().await?,
        exempt_address: None,
        admin_key,
        ca: None,
        issuer: None,
        audience: None,
    };
    let failed = |why: Finding| anyhow!(why.message);
    let (kbs, der) = (Kbs::new(endpoint, &Default::default()).map_err(failed)?, STANDARD.decode(key.ak_public()?)?);
    // Only the first attests. The others differ from it in the middle of the modulus.
    let add = async |number: u32| {
        let mut der = der.clone();
        der[100..104].iter_mut().zip(number.to_be_bytes()).for_each(|(byte, change)| *byte ^= change);
        let pem = format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----\n", STANDARD.encode(der));
        fixture.keys.create(&object("AttestationKey", &format!("node-{number}"), json!({"publicKey": pem}))).await
    };
    let checks = async |part: &str| {
        let name = format!("handover_reconcile_duration_seconds_{part}");
        controller.metric(&name, &[("controller", "trustee")]).await?.context("no reconcile was timed")
    };

    let mut count = 0;
    for size in sizes.iter().copied() {
        futures::stream::iter(count..size - 1).map(add).buffer_unordered(8).try_for_each(async |_| Ok(())).await?;
        until_within(Duration::from_secs(900), "every key", async || {
            let ready = controller
                .metric("handover_pcr_store_objects", &[("kind", "AttestationKey"), ("state", "ready")])
                .await?;
            (ready == Some(f64::from(size - 1))).then_some(()).context("not yet")
        })
        .await?;
        controller.counts("handover_reconciles_total", &[("controller", "trustee")], 3).await?;
        let began = Instant::now();
        add(size - 1).await?;
        ready(&fixture.keys, &format!("node-{}", size - 1)).await?;
        let one_more = began.elapsed();
        count = size;

        controller.counts("handover_reconciles_total", &[("controller", "trustee")], 3).await?;
        let before = (checks("sum").await?, checks("count").await?);
        controller.counts("handover_reconciles_total", &[("controller", "trustee")], ROUNDS).await?;
        let check = Duration::from_secs_f64((checks("sum").await? - before.0) / (checks("count").await? - before.1));

        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let session = kbs.open_session().await.map_err(failed)?;
            kbs.attest(&session, &key.evidence(&session.nonce, &pcrs)?).await.map_err(failed)?;
            ensure!(kbs.ask_for(&session, "default/node-0/root").await.map_err(failed)? == Answer::Allowed);
            times.push(began.elapsed());
        }
        times.sort();
        println!(
            "  {size} keys in {}: a node is served in {:.0?}; a check takes {check:.0?}; a new key is Ready after \
             {one_more:.1?}; the controller's peak memory is {:.0} MiB",
            if REAL.is_some() { "KBS_BIN" } else { "the double" },
            times[times.len() / 2],
            controller.process().usage()?.peak_mib
        );
    }
    Ok(())
}
