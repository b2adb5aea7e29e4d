//! `ac-finalizer release`. It needs only what is recorded on the objects, and takes off no finalizer but ours.

use std::fmt::Debug;

use anyhow::{Context, bail, ensure};
use handover_common::{
    calls::or_none,
    finalizer::{self, Edit},
    output::{OutputArgs, causes},
    process,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ObjectMeta, PartialObjectMeta},
};
use serde::{Serialize, de::DeserializeOwned};

use super::Scope;
use crate::{
    NAME,
    api::{ApplicationCredential, ISSUER_FINALIZER},
    cluster::{SecretInfo, live},
    guard::holds,
};

const ATTEMPTS: usize = 5;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Free only these Secrets [default: every Secret, and every ApplicationCredential, whose credentials then stay
    /// in Keystone].
    #[arg(value_name = "SECRET", requires = "namespaces")]
    secrets: Vec<String>,
    /// Show what would be freed, and change nothing.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Row {
    namespace: String,
    kind: &'static str,
    name: String,
    holders: Vec<String>,
    result: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub async fn execute(args: Args) -> anyhow::Result<()> {
    let client = process::connect(&args.scope.cluster).await?;
    let by_namespace = args.scope.secrets(&client).await?;
    let held =
        (by_namespace.iter().flat_map(|(namespace, secrets)| secrets.iter().map(move |secret| (namespace, secret))))
            .filter(|(_, secret)| secret.is_marked())
            .filter(|(_, secret)| args.secrets.is_empty() || args.secrets.iter().any(|name| **name == *secret.name));
    if let Some(name) = args.secrets.iter().find(|name| held.clone().all(|(_, secret)| *secret.name != ***name)) {
        bail!("there is no held Secret {name}; `ac-finalizer holds` lists those that are");
    }
    let mut resources = Vec::new();
    for api in
        args.scope.apis::<PartialObjectMeta<ApplicationCredential>>(&client).iter().filter(|_| args.secrets.is_empty())
    {
        let listed = live::list(api, |found| finalizer::has(&found.metadata, ISSUER_FINALIZER).then_some(found)).await;
        resources.extend(or_none(listed).context("cannot list ApplicationCredentials")?);
    }

    let mut rows = Vec::new();
    for (namespace, secret) in held {
        let edit = |meta: &ObjectMeta| holds::edit(&SecretInfo::new(meta), &[]);
        let (result, error) = args.free(&live::secret_metadata(&client, namespace), &secret.name, edit).await;
        let holders = secret.holds().iter().map(|hold| hold.holder.to_string()).collect();
        rows.push(Row {
            namespace: namespace.clone(),
            kind: "Secret",
            name: secret.name.to_string(),
            holders,
            result,
            error,
        });
    }
    for resource in resources {
        let (namespace, name) = (resource.namespace().unwrap_or_default(), resource.name_any());
        let api = Api::<PartialObjectMeta<ApplicationCredential>>::namespaced(client.clone(), &namespace);
        let (result, error) = args.free(&api, &name, |_| Edit::default().without(ISSUER_FINALIZER)).await;
        rows.push(Row { namespace, kind: "ApplicationCredential", name, holders: Vec::new(), result, error });
    }

    let cells = rows.iter().map(|row| {
        let result = row.error.clone().unwrap_or_else(|| row.result.to_owned());
        [row.namespace.clone(), format!("{}/{}", row.kind, row.name), row.holders.join(","), result]
    });
    args.output.print(&rows, ["NAMESPACE", "OBJECT", "HOLDERS", "RESULT"], cells)?;
    let failed = rows.iter().filter(|row| row.error.is_some()).count();
    ensure!(failed == 0, "{failed} of {} could not be freed; put that right and run this again", rows.len());
    Ok(())
}

impl Args {
    /// Returns the result, and the error if there was one.
    async fn free<K>(
        &self,
        api: &Api<K>,
        name: &str,
        edit: impl Fn(&ObjectMeta) -> Edit,
    ) -> (&'static str, Option<String>)
    where
        K: Resource + Clone + DeserializeOwned + Debug,
    {
        if self.dry_run {
            return ("WouldRelease", None);
        }
        let attempt = async || -> Result<(), finalizer::Error> {
            let Some(seen) = api.get_opt(name).await? else { return Ok(()) };
            edit(seen.meta()).apply(api, seen.meta(), NAME).await.map(drop)
        };
        let mut outcome = attempt().await;
        for _ in 1..ATTEMPTS {
            if matches!(&outcome, Err(finalizer::Error::Kube(kube::Error::Api(status))) if status.is_conflict()) {
                outcome = attempt().await;
            }
        }
        outcome.map_or_else(|error| ("Failed", Some(causes(&error))), |()| ("Released", None))
    }
}
