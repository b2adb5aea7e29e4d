//! `kms-hsm check`: the preflight.

use std::time::Duration;

use anyhow::Context;
use handover_common::duration;
use handover_runtime::{clock, output::OutputArgs};
use jiff::Timestamp;
use prometheus::Registry;
use serde::Serialize;
use tokio::time::Instant;

use super::subject::{Subject, SubjectArgs};
use crate::{
    key::Key,
    vault::{Algorithm, Attributes, Cause, VaultError, Vaults},
};

const EXPIRY_WARNING: Duration = Duration::from_secs(30 * 86_400);

/// The arguments of `check`.
#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    subject: SubjectArgs,
    /// How long to wait for the vault.
    #[arg(long, default_value = "20s", value_name = "DURATION", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Verdict<'a> {
    key: &'a Key,
    key_id: String,
    fingerprint: String,
    hypershift_provider_name: String,
    usable: bool,
    cause: Option<Cause>,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    result: &'static str,
    detail: String,
}

pub(super) async fn run(args: &CheckArgs) -> anyhow::Result<()> {
    let Subject { key, config_file_path, route, .. } = args.subject.load()?;
    let key = &key.context("pass KEY_URL, or the plugin's arguments after --")?;
    let vaults = Vaults::new(vec![key.vault.clone()], &config_file_path, &route, &Registry::new())?;
    let deadline = Instant::now() + args.timeout;
    let (trial, attributes) = tokio::join!(vaults.try_key(key, None, deadline), vaults.attributes(key, deadline));

    let verdict = Verdict {
        key,
        key_id: key.id(),
        fingerprint: key.fingerprint(),
        hypershift_provider_name: key.provider_name(),
        usable: trial.is_ok(),
        cause: trial.as_ref().err().map(|error| error.cause),
        checks: findings(key, &trial, &attributes, clock::local()),
    };
    let rows = verdict.checks.iter().map(|found| [found.check.into(), found.result.into(), found.detail.clone()]);
    args.output.print(&verdict, ["CHECK", "RESULT", "DETAIL"], rows)?;
    Ok(trial.map(drop)?)
}

fn findings(
    key: &Key,
    trial: &Result<Algorithm, VaultError>,
    attributes: &Result<Attributes, VaultError>,
    now: Timestamp,
) -> Vec<Finding> {
    let place = format!("{} {} in {}", key.vault.type_, key.vault.name(), key.vault.cloud.name);
    let vault = match trial.as_ref().map_err(|error| error.cause) {
        Err(Cause::BlockedByFirewall | Cause::SignInFailed) => "failed",
        Err(cause) if !cause.is_definite() => "unknown",
        _ => "ok",
    };
    let round_trip = match trial {
        Ok(algorithm) => ("ok", format!("encrypts and decrypts with {}", algorithm.name())),
        Err(error) => ("failed", error.cause.to_string()),
    };
    let expiry = match attributes.as_ref().map(|attributes| attributes.expires) {
        Ok(None) => ("ok", "never expires".to_owned()),
        Ok(Some(end)) if now.checked_add(EXPIRY_WARNING).is_ok_and(|soon| soon < end) => ("ok", end.to_string()),
        Ok(Some(end)) => ("warning", format!("{end}; from then on an apiserver cannot start")),
        Err(error) => ("unknown", format!("cannot read the key's attributes: {}", error.cause)),
    };
    [("vault", (vault, place)), ("round trip", round_trip), ("expiry", expiry)]
        .map(|(check, (result, detail))| Finding { check, result, detail })
        .into()
}
