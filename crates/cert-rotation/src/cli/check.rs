//! `cert-rotation check`: the controller's verdict on a Secret, before it is applied or after.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use handover_runtime::{
    clock,
    output::OutputArgs,
    process::{self, ClusterArgs},
};
use jiff::Timestamp;
use serde::Serialize;

use super::manifest::{self, Candidate};
use crate::{
    cluster::contents,
    material::{Cause, Material, Values, Verdict},
    source::{SourceId, SourceKind},
};

const NO_MATERIAL: &str = "no-material";

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// The name of a Secret in the cluster.
    #[arg(group = "input")]
    secret: Option<String>,
    /// The Secret's namespace [default: the kubeconfig's].
    #[arg(short, long, requires = "secret")]
    namespace: Option<String>,
    /// A manifest with Secrets, as YAML or JSON in UTF-8 or UTF-16. `-` is standard input.
    #[arg(short, long, group = "input", value_name = "FILE")]
    filename: Option<PathBuf>,
    /// A PEM file with the certificate chain, checked byte for byte as `tls.crt`.
    #[arg(long, group = "input", requires = "key", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// A PEM file with the private key, checked as `tls.key`.
    #[arg(long, requires = "cert", value_name = "FILE")]
    key: Option<PathBuf>,
    /// A PEM file with CA certificates, checked as `ca.crt`.
    #[arg(long, requires = "cert", value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
struct Judgement {
    name: String,
    verdict: &'static str,
    cause: Option<Cause>,
    expires: Option<Timestamp>,
    /// What a workload that follows this Secret alone would be stamped with.
    hash: Option<String>,
    message: String,
}

pub async fn run(args: Args) -> Result<()> {
    let secrets = gather(&args).await?;
    // Only now has the apiserver, if one was asked, given us its time.
    let now = clock::now();
    let judgements: Vec<Judgement> = secrets.into_iter().map(|secret| judge(secret, now)).collect();
    let rows = judgements.iter().map(|judgement| {
        let expires = judgement.expires.map(|time| time.to_string()).unwrap_or_default();
        let hash = judgement.hash.as_deref().unwrap_or_default().chars().take(8).collect();
        [judgement.name.clone(), judgement.verdict.to_owned(), expires, hash, judgement.message.clone()]
    });
    args.output.print(&judgements, ["NAME", "VERDICT", "EXPIRES", "HASH", "MESSAGE"], rows)?;
    let has_material = judgements.iter().any(|judgement| judgement.verdict != NO_MATERIAL);
    ensure!(has_material, "found no certificate material, such as tls.crt and tls.key");
    match judgements.iter().find(|judgement| judgement.cause.is_some()) {
        Some(first) => anyhow::bail!("no workload would be rolled onto {}: {}", first.name, first.message),
        None => Ok(()),
    }
}

async fn gather(args: &Args) -> Result<Vec<Candidate>> {
    if let Some(path) = &args.filename {
        return manifest::secrets(&manifest::read(path)?).with_context(|| format!("cannot read {}", path.display()));
    }
    if let Some(name) = &args.secret {
        let client = process::connect(&args.cluster).await?;
        let namespace = args.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let id = SourceId::new(SourceKind::Secret, name.strip_prefix("secret/").unwrap_or(name));
        let object = contents::read(client, &namespace, &id).await?;
        let object = object
            .with_context(|| format!("there is no {id} in {namespace}; see --namespace, or --filename for a file"))?;
        return Ok(vec![Candidate { name: id.to_string(), is_tls: false, values: object.values }]);
    }
    let mut values = Values::new();
    for (key, path) in [("tls.crt", &args.cert), ("tls.key", &args.key), ("ca.crt", &args.ca)] {
        if let Some(path) = path {
            values.insert(key.to_owned(), manifest::read(path)?);
        }
    }
    Ok(vec![Candidate {
        name: args.cert.iter().map(|path| path.display().to_string()).collect(),
        is_tls: true,
        values,
    }])
}

fn judge(Candidate { name, is_tls, values }: Candidate, now: Timestamp) -> Judgement {
    let material = Material::find(&values);
    let absent = [("tls.crt", Cause::BadCertificate), ("tls.key", Cause::BadKey)]
        .into_iter()
        .find(|(key, _)| !values.contains_key(*key));
    let is_half = absent.is_some() && values.keys().any(|key| key == "tls.crt" || key == "tls.key");
    // The controller knows what the pods have. We know only what the Secret says that it is.
    let verdict = match absent {
        Some((key, cause)) if is_tls => Some(Verdict::Rejected(cause, format!("it is a TLS Secret without {key}"))),
        Some((key, _)) if is_half => Some(Verdict::CannotTell(format!(
            "it has no {key}; pods that have both a certificate and a key would not be rolled"
        ))),
        _ => material.as_ref().map(|material| material.verdict(now)),
    };
    let (verdict, cause, message) = match verdict {
        None => (NO_MATERIAL, None, "it holds no certificate material".to_owned()),
        Some(Verdict::Good) if material.as_ref().is_some_and(Material::is_pair) => {
            ("good", None, "the key belongs to the certificate".to_owned())
        }
        Some(Verdict::Good) => {
            ("good", None, "it holds PEM material, but no certificate and key to compare".to_owned())
        }
        Some(Verdict::CannotTell(doubt)) => ("cannot-tell", None, doubt),
        Some(Verdict::NotYetValid(begins)) => ("not-yet-valid", None, format!("it would roll at {begins}")),
        Some(Verdict::Rejected(cause, detail)) => ("rejected", Some(cause), detail),
    };
    let expires = material.as_ref().and_then(|material| material.leaf).map(|(leaf, _)| leaf.expires);
    Judgement { name, verdict, cause, expires, hash: material.and_then(|material| material.canary), message }
}
