//! `kms-hsm check`: the preflight.

use std::time::Duration;

use anyhow::Context;
use handover_common::duration;
use handover_runtime::{clock, output::OutputArgs};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::subject::{PluginParser, SubjectArgs};
use crate::{
    cause::Cause,
    envelope::Algorithm,
    key::Key,
    store::{KeyInfo, KeyStore, StoreError, Version},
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
struct CheckOutput<'a> {
    key: &'a Key,
    key_id: String,
    fingerprint: String,
    hypershift_provider_name: String,
    usable: bool,
    cause: Option<Cause>,
    checks: Vec<CheckRow>,
}

#[derive(Serialize)]
struct CheckRow {
    check: &'static str,
    result: &'static str,
    detail: String,
}

pub(super) async fn run(args: &CheckArgs, parser: PluginParser) -> anyhow::Result<()> {
    let subject = args.subject.load(parser)?;
    let key = subject.key.as_ref().context("pass KEY_URL, or the plugin's arguments after --")?;
    let store: &dyn KeyStore = &subject.store(key)?;
    let deadline = Instant::now() + args.timeout;
    let (checked, attributes) =
        tokio::join!(store.check(key, None, deadline), store.describe(key, Version::Exact, deadline));

    let output = CheckOutput {
        key,
        key_id: key.id(),
        fingerprint: key.fingerprint(),
        hypershift_provider_name: key.hypershift_provider_name(),
        usable: checked.is_ok(),
        cause: checked.as_ref().err().map(|error| error.cause),
        checks: rows(key, &checked, &attributes, clock::local()),
    };
    let rows = output.checks.iter().map(|found| [found.check.into(), found.result.into(), found.detail.clone()]);
    args.output.print(&output, ["CHECK", "RESULT", "DETAIL"], rows)?;
    Ok(checked.map(drop)?)
}

fn rows(
    key: &Key,
    checked: &Result<Algorithm, StoreError>,
    attributes: &Result<KeyInfo, StoreError>,
    now: Timestamp,
) -> Vec<CheckRow> {
    let vault = match checked.as_ref().map_err(|error| error.cause) {
        Err(Cause::BlockedByFirewall | Cause::SignInFailed) => "failed",
        Err(cause) if !cause.is_definite() => "unknown",
        _ => "ok",
    };
    let round_trip = match checked {
        Ok(algorithm) => ("ok", format!("encrypts and decrypts with {}", algorithm.name())),
        Err(error) => ("failed", error.cause.to_string()),
    };
    let expiry = match attributes.as_ref().map(|attributes| attributes.expires) {
        Ok(None) => ("ok", "never expires".to_owned()),
        Ok(Some(end)) if now.checked_add(EXPIRY_WARNING).is_ok_and(|soon| soon < end) => ("ok", end.to_string()),
        Ok(Some(end)) => ("warning", format!("{end}; from then on an apiserver cannot start")),
        Err(error) => ("unknown", format!("cannot read the key's attributes: {}", error.cause)),
    };
    [("vault", (vault, key.store_name())), ("round trip", round_trip), ("expiry", expiry)]
        .map(|(check, (result, detail))| CheckRow { check, result, detail })
        .into()
}
