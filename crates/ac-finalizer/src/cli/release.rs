//! `ac-finalizer release`. It needs only what is recorded on the objects, and takes off no finalizer but ours.

use anyhow::{bail, ensure};
use clap::ArgGroup;
use handover_common::finalizer::{self, Edit};
use handover_runtime::{
    calls::is_lost_race,
    output::{OutputArgs, causes},
    process,
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PartialObjectMeta},
};
use serde::Serialize;

use super::scope::{Scope, all_read};
use crate::{
    NAME,
    api::{ApplicationCredential, ISSUER_FINALIZER},
    cluster::{SecretInfo, holds, live},
};

const ATTEMPTS: usize = 5;

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("what").required(true).args(["secrets", "all"]))]
pub struct Args {
    /// The Secrets to release.
    #[arg(value_name = "SECRET", conflicts_with = "all_namespaces")]
    secrets: Vec<String>,
    /// Release every Secret and every ApplicationCredential. Their credentials stay in Keystone until they expire, and
    /// their names are printed.
    #[arg(long)]
    all: bool,
    /// Show what would be released, and change nothing.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct ReleaseRow {
    namespace: String,
    kind: &'static str,
    name: String,
    holders: Vec<String>,
    /// The credentials that nobody will revoke.
    #[serde(rename = "leftInKeystone", skip_serializing_if = "Vec::is_empty")]
    left_in_keystone: Vec<String>,
    result: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub async fn execute(mut args: Args) -> anyhow::Result<()> {
    let client = process::connect(&args.scope.cluster).await?;
    if args.scope.namespaces.is_empty() && !args.scope.all_namespaces {
        args.scope.namespaces.push(client.default_namespace().to_owned());
    }
    let (by_namespace, mut unread) = args.scope.secrets(&client).await;
    let held =
        (by_namespace.iter().flat_map(|(namespace, secrets)| secrets.iter().map(move |secret| (namespace, secret))))
            .filter(|(_, secret)| secret.is_marked())
            .filter(|(_, secret)| args.all || args.secrets.iter().any(|name| **name == *secret.name));
    if let Some(name) = args.secrets.iter().find(|name| held.clone().all(|(_, secret)| *secret.name != ***name)) {
        all_read(&unread)?;
        let place = args.scope.namespaces.join(" or ");
        bail!("there is no held Secret {name} in namespace {place}; `ac-finalizer holds --all-namespaces` lists them");
    }
    let mut resources = Vec::new();
    if args.all {
        let is_kept = |found: &ApplicationCredential| finalizer::has(&found.metadata, ISSUER_FINALIZER);
        resources = args.scope.list(&client, &mut unread, |found| Some(found).filter(is_kept)).await;
    }

    let mut rows = Vec::new();
    for (namespace, secret) in held {
        let attempt = async || {
            // The guard's account may list Secrets, but not get one.
            let by_name = ListParams::default().fields(&format!("metadata.name={}", secret.name));
            let Some(seen) = live::secret_metadata(&client, namespace).list(&by_name).await?.items.pop() else {
                return Ok(true);
            };
            holds::send(&client, namespace, &SecretInfo::new(&seen.metadata), &[], false).await
        };
        let (result, error) = args.free(attempt).await;
        let holders = secret.holds().iter().map(|hold| hold.holder.to_string()).collect();
        rows.push(ReleaseRow {
            namespace: namespace.clone(),
            kind: "Secret",
            name: secret.name.to_string(),
            holders,
            left_in_keystone: Vec::new(),
            result,
            error,
        });
    }
    for resource in resources {
        let (namespace, name) = (resource.namespace().unwrap_or_default(), resource.name_any());
        let api = Api::<PartialObjectMeta<ApplicationCredential>>::namespaced(client.clone(), &namespace);
        let attempt = async || {
            let Some(seen) = api.get_opt(&name).await? else { return Ok(true) };
            Edit::default().without(ISSUER_FINALIZER).apply(&api, &seen.metadata, NAME).await.map(|_| true)
        };
        let (result, error) = args.free(attempt).await;
        let ledger = resource.status.iter().flat_map(|status| status.ledger());
        let left_in_keystone = ledger.map(|origin| origin.name.clone()).collect();
        let (kind, holders) = ("ApplicationCredential", Vec::new());
        rows.push(ReleaseRow { namespace, kind, name, holders, left_in_keystone, result, error });
    }

    let cells = rows.iter().map(|row| {
        let result = row.error.clone().unwrap_or_else(|| row.result.to_owned());
        let object = format!("{}/{}", row.kind, row.name);
        [row.namespace.clone(), object, abridged(&row.holders), result, row.left_in_keystone.join(",")]
    });
    args.output.print(&rows, ["NAMESPACE", "OBJECT", "HOLDERS", "RESULT", "LEFT IN KEYSTONE"], cells)?;
    let failed = rows.iter().filter(|row| row.error.is_some()).count();
    ensure!(failed == 0, "{failed} of {} could not be released; fix the errors above and run this again", rows.len());
    all_read(&unread)
}

fn abridged(holders: &[String]) -> String {
    const SHOWN: usize = 10;
    match holders.split_at_checked(SHOWN).filter(|(_, rest)| !rest.is_empty()) {
        Some((shown, rest)) => format!("{} and {} more", shown.join(","), rest.len()),
        None => holders.join(","),
    }
}

impl Args {
    /// Returns the result, and the error if there was one.
    async fn free(&self, attempt: impl AsyncFn() -> Result<bool, finalizer::Error>) -> (&'static str, Option<String>) {
        if self.dry_run {
            return ("WouldRelease", None);
        }
        let mut outcome = attempt().await;
        for _ in 1..ATTEMPTS {
            if outcome.as_ref().is_err_and(|error| is_lost_race(error)) {
                outcome = attempt().await;
            }
        }
        match outcome {
            Ok(true) => ("Released", None),
            Ok(false) => ("Failed", Some(holds::UNDONE.to_owned())),
            Err(error) => ("Failed", Some(causes(&error))),
        }
    }
}
