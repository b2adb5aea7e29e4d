//! `ac-finalizer run`. It starts the watches and the reconcilers, and connects them.

use std::{sync::Arc, time::Duration};

use clap::builder::BoolishValueParser;
use handover_common::duration;
use handover_runtime::{
    egress::Egress,
    process::{self, Component, Manager, RunArgs},
};

use crate::{
    NAME,
    cluster::{Index, Trigger},
    guard::{self, Queues},
    issuer::{self, Dispatcher},
    metrics::Metrics,
    unserved,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also issue, renew and revoke credentials for ApplicationCredential resources.
    #[arg(long, env = "HANDOVER_ISSUER", value_parser = BoolishValueParser::new())]
    issuer: bool,
    /// How often the issuer tests that a published credential still logs in.
    #[arg(long, env = "HANDOVER_VERIFY_INTERVAL", default_value = "10m", value_name = "DURATION")]
    #[arg(value_parser = interval)]
    verify_interval: Duration,
    #[command(flatten)]
    egress: Egress,
    #[command(flatten)]
    process: RunArgs,
}

pub async fn execute(args: Args) -> anyhow::Result<()> {
    let component = Component { name: NAME, version: env!("CARGO_PKG_VERSION") };
    process::run(component, &args.process, async |manager| control(&args, &manager).await).await
}

async fn control(args: &Args, manager: &Manager) -> anyhow::Result<()> {
    let metrics = Metrics::new(manager.registry())?;
    let (queues, dispatcher) = (Queues::default(), args.issuer.then(Arc::<Dispatcher>::default));
    let (to_guard, to_issuer) = (queues.clone(), dispatcher.clone());
    let index = Index::start(manager, move |trigger| {
        if let Trigger::Namespace(namespace) = trigger {
            to_guard.trigger(namespace);
        }
        to_issuer.iter().for_each(|dispatcher| dispatcher.trigger(&trigger));
    });
    let issue = async {
        match &dispatcher {
            Some(dispatcher) => {
                issuer::run(manager, &index, &metrics, dispatcher, args.verify_interval, &args.egress).await;
            }
            None => unserved::run(manager, &metrics).await,
        }
    };
    tokio::select! {
        () = index.maintain() => {}
        _ = futures::future::join(issue, guard::run(manager, &index, &metrics, &queues)) => {}
    }
    Ok(())
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|error| error.to_string())?;
    if interval >= Duration::from_secs(1) { Ok(interval) } else { Err("the interval is at least 1s".to_owned()) }
}
