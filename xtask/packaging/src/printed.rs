//! The files that the controllers themselves print.

use std::process::Command;

use anyhow::{Context, Result};
use handover_lab::{
    output,
    workspace::{Profile, binary},
};
use serde_json::Value;

use crate::Files;

const EXAMPLE_KEY: &str = "https://example.vault.azure.net/keys/etcd/0123456789abcdef0123456789abcdef";

pub async fn files() -> Result<Files> {
    let mut files = Files::new();
    for name in ["ac-finalizer", "kms-hsm", "pcr-store"] {
        for document in print(name, &["crds"]).await?.split("---\n").filter(|document| !document.is_empty()) {
            let crd: Value = serde_saphyr::from_str(document)?;
            let plural = crd["spec"]["names"]["plural"].as_str().with_context(|| format!("{name} printed no CRD"))?;
            files.insert(format!("charts/{name}/crd/{plural}.yaml").into(), document.to_owned());
        }
    }
    for file in ["static-pod.yaml", "encryption-config.yaml", "kube-apiserver+json.yaml", "etcd-encryption.yaml"] {
        let example = print("kms-hsm", &["config", EXAMPLE_KEY, "--stage=read", "--only", file]).await?;
        files.insert(format!("deploy/kms-hsm/{file}").into(), example);
    }
    Ok(files)
}

async fn print(name: &str, args: &[&str]) -> Result<String> {
    let mut command = Command::new(binary(name, Profile::Debug).await?);
    command.args(args);
    output(command, "").await
}
